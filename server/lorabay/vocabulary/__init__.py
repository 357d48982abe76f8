"""A folder's tokenizer, templates and end-of-sequence ids, in the one form that the router reads.

The router parses the tokenizer: doing so here would hold the GIL for long."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from lorabay import files
from lorabay.confined import WITH_TRANSFORMERS, run_confined
from lorabay.errors import AdapterError, SourceUnavailable, StartError, UserError, unavailable
from lorabay.proto.shard_pb2 import Vocabulary
from lorabay.vocabulary import conversion, token_lists

_Files = tuple[tuple[str, bytes], ...]  # names and contents

_CONVERSION_INPUTS = (*files.SLOW_TOKENIZER_FILES, *files.TOKEN_LISTS, files.TOKENIZER_CONFIG)
_converters = ThreadPoolExecutor(2)
_starting = threading.Lock()  # or two loads could both miss the cache


def read_model_vocabulary(folder: Path, size: int) -> Vocabulary:
    try:
        config = _contents(folder, ("config.json",), StartError)
        vocabulary = _read(folder, size, StartError, config)
    except SourceUnavailable as error:
        raise StartError(f"cannot read the model: {error}") from error
    if not vocabulary.tokenizer:
        raise StartError(
            "the model has no tokenizer.json, tokenizer.model, vocab.json or vocab.txt"
        )
    return vocabulary


def read_adapter_vocabulary(folder: Path, size: int, base_tokenizer: bytes) -> Vocabulary:
    """A conversion takes seconds, in another process, so the caller should hold no lock."""
    return _read(folder, size, AdapterError, ((conversion.BASE, base_tokenizer),))


def _read(folder: Path, size: int, error: type[UserError], hints: _Files) -> Vocabulary:
    """`hints` tell a conversion what the tokenizer's own config leaves open."""
    found = dict(_contents(folder, tuple(files.ROUTER_FILES.values()), error))
    slow = [name for name in conversion.SOURCES if (folder / name).is_file()]
    has_lists = any((folder / name).is_file() for name in files.TOKEN_LISTS)
    if slow and files.TOKENIZER not in found:
        try:
            found.update(_converted(_contents(folder, _CONVERSION_INPUTS, error) + hints))
        except ValueError as cause:
            raise error(f"cannot convert {slow[0]} to a tokenizer: {cause}") from cause
        except OSError as cause:
            raise unavailable(f"converting {slow[0]}", cause) from cause
    elif has_lists and b'"added_tokens_decoder"' not in found.get(files.TOKENIZER_CONFIG, b""):
        try:
            config = run_confined(token_lists.into_config, str(folder))
        except ValueError as cause:
            raise error(f"cannot read its lists of tokens: {cause}") from cause
        found[files.TOKENIZER_CONFIG] = config.encode()

    generation = folder / files.GENERATION_CONFIG
    return Vocabulary(
        size=size,
        eos_ids=files.read_eos_ids(generation, error) if generation.is_file() else [],
        **{field: found.get(name, b"") for field, name in files.ROUTER_FILES.items()},
    )


def _contents(folder: Path, names: tuple[str, ...], error: type[UserError]) -> _Files:
    present = (name for name in names if (folder / name).is_file())
    return tuple((name, files.read_bytes(folder / name, error)) for name in present)


def _converted(inputs: _Files) -> _Files:
    with _starting:
        converting = _start_conversion(inputs)
    if converting.exception():
        _start_conversion.cache_clear()  # the cause may pass
    return converting.result()


# Trainers save the same tokenizer beside every adapter, so their loads share one conversion.
@lru_cache(maxsize=4)
def _start_conversion(inputs: _Files) -> Future[_Files]:
    return _converters.submit(_convert, inputs)


def _convert(inputs: _Files) -> _Files:
    """In a folder of its own, so that transformers finds no file but these."""
    with TemporaryDirectory() as folder:
        for name, content in inputs:
            Path(folder, name).write_bytes(content)
        texts = run_confined(conversion.convert, folder, limits=WITH_TRANSFORMERS)
    return tuple(
        zip((files.TOKENIZER, files.TOKENIZER_CONFIG), map(str.encode, texts), strict=True)
    )
