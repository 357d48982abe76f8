"""Gets the tokenizer that `AutoTokenizer` would load from a directory.

transformers builds many tokenizers from their class, and takes only the vocabulary from
tokenizer.json. It takes seconds to import, so a quick process first finds out whether it is needed.
"""

import json
import threading
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from lorabay.proto.shard_pb2 import TokenizerFiles
from lorabay.tokenizer import conversion, preparation
from lorabay.tokenizer.conversion_cache import ConversionCache, Files
from lorabay.utils import files
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import AdapterError, StartupError, UserError, source_unavailable
from lorabay.utils.sandbox import TRANSFORMERS_LIMITS, SandboxLimits, run_sandboxed

# What `AutoTokenizer` reads of a config.json.
_MODEL_FIELDS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
_PREPARATION_LIMITS = SandboxLimits(seconds=20, mib=2048)
# Apart, so that no quick process waits for a slow one.
_preparing = threading.Semaphore(2)
_converting = threading.Semaphore(2)
# Trainers save the same tokenizer beside every adapter, so their loads share one conversion.
_cache = ConversionCache(max_bytes=128 << 20)


def convert_for_model(folder: Path, found: Files, model_id: str) -> Files:
    """Returns the files that replace those `found` in the directory, if any do."""
    inputs = _read_inputs(folder, found, StartupError)
    if not inputs:
        return {}
    inputs[conversion.MODEL_ID] = model_id.encode(errors="replace")
    return _convert_once(inputs, StartupError)


def convert_for_adapter(folder: Path, found: Files, base: TokenizerFiles) -> Files:
    """The same for an adapter, whose base model tells what its own files leave open."""
    inputs = _read_inputs(folder, found, AdapterError)
    if not inputs:
        return {}
    inputs[preparation.BASE_TOKENIZER] = base.tokenizer
    inputs[preparation.BASE_CONFIG] = base.tokenizer_config or b"{}"
    return _convert_once(inputs, AdapterError)


def read_present(folder: Path, names: Iterable[str], error: type[UserError]) -> Files:
    """Reads those of the files that exist."""
    present = (name for name in names if (folder / name).is_file())
    return {name: files.read_bytes(folder / name, error) for name in present}


def _read_inputs(folder: Path, found: Files, error: type[UserError]) -> Files:
    """Reads all that decides the tokenizer, or nothing if no file holds a vocabulary."""
    if files.TOKENIZER in found:
        inputs = {files.TOKENIZER: found[files.TOKENIZER]}
    elif any((folder / name).is_file() for name in conversion.SOURCES):
        inputs = read_present(folder, files.SLOW_TOKENIZER_FILES, error)
    else:
        return {}
    inputs |= read_present(folder, (files.TOKENIZER_CONFIG, *files.TOKEN_LISTS), error)

    has_config = (folder / files.CONFIG).is_file()
    config = files.read_json(folder / files.CONFIG, error) if has_config else {}
    model = {key: config[key] for key in _MODEL_FIELDS if isinstance(config.get(key), str)}
    inputs[files.CONFIG] = json.dumps(model).encode()
    return inputs


def _convert_once(inputs: Files, error: type[UserError]) -> Files:
    source = next(name for name in (files.TOKENIZER, *conversion.SOURCES) if name in inputs)
    try:
        return _cache.get(inputs, _convert)
    except OSError as cause:
        raise source_unavailable(f"converting {source}", cause) from cause
    except ValueError as cause:
        if source != files.TOKENIZER:
            raise error(f"cannot convert {source} to a tokenizer: {cause}") from cause
        message = f"transformers cannot build its tokenizer from {source}: {cause}"
        refuse(Check.CUSTOM_CODE, error, message)
        return {}


def _convert(inputs: Files) -> Files:
    """Works in a directory of its own, so that transformers finds no file but these."""
    with TemporaryDirectory() as folder:
        with _preparing:
            for name, content in inputs.items():
                Path(folder, name).write_bytes(content)
            is_needed = run_sandboxed(preparation.prepare, folder, limits=_PREPARATION_LIMITS)
        if not is_needed:
            return {}
        with _converting:
            run_sandboxed(conversion.convert, folder, limits=TRANSFORMERS_LIMITS)
        outputs = (files.TOKENIZER, files.TOKENIZER_CONFIG)
        return {name: Path(folder, name).read_bytes() for name in outputs}
