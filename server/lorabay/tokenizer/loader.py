"""Reads a directory's tokenizer, chat templates and generation config into `TokenizerFiles`.

The router parses the tokenizer, since doing so here would hold the GIL for long."""

from pathlib import Path

from lorabay.proto.shard_pb2 import TokenizerFiles
from lorabay.tokenizer import auto_tokenizer, token_lists
from lorabay.tokenizer.generation_config import (
    GenerationConfig,
    read_generation_config,
    read_model_generation_config,
)
from lorabay.utils import files
from lorabay.utils.errors import AdapterError, SourceUnavailable, StartupError, UserError
from lorabay.utils.sandbox import run_sandboxed

_CHAT_TEMPLATE = files.ROUTER_FILES["chat_template"]


def read_model_tokenizer(directory: Path, vocab_size: int, model_id: str = "") -> TokenizerFiles:
    """Reads a base model's files. A conversion of its tokenizer takes seconds."""
    generation = read_model_generation_config(directory)
    try:
        router_files = _read_router_files(directory, StartupError)
        router_files |= auto_tokenizer.convert_for_model(directory, router_files, model_id)
        tokenizer_files = _assemble(directory, router_files, vocab_size, generation, StartupError)
    except SourceUnavailable as error:
        raise StartupError(f"cannot read the model: {error}") from error
    if not tokenizer_files.tokenizer:
        raise StartupError(
            "the model has no tokenizer.json, tokenizer.model, vocab.json or vocab.txt"
        )
    return tokenizer_files


def read_adapter_tokenizer(
    directory: Path, vocab_size: int, base: TokenizerFiles
) -> TokenizerFiles:
    """Reads an adapter's files.

    A conversion takes seconds, in another process, so the caller should hold no lock."""
    generation = read_generation_config(directory, AdapterError)
    router_files = _read_router_files(directory, AdapterError)
    router_files |= auto_tokenizer.convert_for_adapter(directory, router_files, base)
    return _assemble(directory, router_files, vocab_size, generation, AdapterError)


def _read_router_files(directory: Path, error_type: type[UserError]) -> dict[str, bytes]:
    router_files = auto_tokenizer.read_present(directory, files.ROUTER_FILES.values(), error_type)
    # A processor's template, which knows images, replaces that in the tokenizer's config.
    if not router_files.get(_CHAT_TEMPLATE) and (directory / files.PROCESSOR_TEMPLATE).is_file():
        processor = files.read_json(directory / files.PROCESSOR_TEMPLATE, error_type)
        template = processor.get("chat_template")
        router_files[_CHAT_TEMPLATE] = str(template or "").encode(errors="replace")
    return router_files


def _assemble(
    directory: Path,
    router_files: dict[str, bytes],
    vocab_size: int,
    generation: GenerationConfig,
    error_type: type[UserError],
) -> TokenizerFiles:
    has_lists = any((directory / name).is_file() for name in files.TOKEN_LISTS)
    if has_lists and b'"added_tokens_decoder"' not in router_files.get(files.TOKENIZER_CONFIG, b""):
        try:
            config = run_sandboxed(token_lists.into_config, str(directory))
        except ValueError as cause:
            raise error_type(f"cannot read its lists of tokens: {cause}") from cause
        router_files = router_files | {files.TOKENIZER_CONFIG: config.encode()}

    tokenizer_files = TokenizerFiles(vocab_size=vocab_size)
    for field, name in files.ROUTER_FILES.items():
        setattr(tokenizer_files, field, router_files.get(name, b""))
    generation.add_to(tokenizer_files)
    return tokenizer_files
