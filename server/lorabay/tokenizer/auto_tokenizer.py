"""Gets the tokenizer that `AutoTokenizer` would load from a directory.

transformers builds many tokenizers from their class, and takes only the vocabulary from
tokenizer.json. It takes seconds to import, so a quick process first finds out whether it is needed.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from lorabay.proto.shard_pb2 import TokenizerFiles
from lorabay.tokenizer import conversion, preparation
from lorabay.tokenizer.conversion_cache import ConversionCache, Files
from lorabay.utils import files
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import AdapterError, StartupError, UserError, source_unavailable
from lorabay.utils.fair_queue import FairQueue
from lorabay.utils.sandbox import SandboxLimits, run_sandboxed

# What `AutoTokenizer` reads of a config.json.
_MODEL_FIELDS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
_PREPARATION_LIMITS = SandboxLimits(seconds=20, mib=2048)
TRANSFORMERS_LIMITS = SandboxLimits(seconds=60, mib=2048, has_packages=True)
# The queues are separate, so that no quick preparation waits for a slow conversion.
_preparing = FairQueue(2)
_converting = FairQueue(2)
# Trainers save the same tokenizer beside every adapter, so their loads share one conversion.
_cache = ConversionCache(max_bytes=128 << 20)


def convert_for_model(directory: Path, router_files: Files, model_id: str) -> Files:
    """Returns the files that replace a base model's `router_files`, if any do."""
    inputs = _read_inputs(directory, router_files, StartupError)
    if not inputs:
        return {}
    inputs[conversion.MODEL_ID] = model_id.encode(errors="replace")
    return _convert_once(inputs, StartupError)


def convert_for_adapter(directory: Path, router_files: Files, base: TokenizerFiles) -> Files:
    """Returns the files that replace an adapter's `router_files`, if any do.

    The base model's tokenizer decides what the adapter's own files leave open."""
    inputs = _read_inputs(directory, router_files, AdapterError)
    if not inputs:
        return {}
    inputs[preparation.BASE_TOKENIZER] = base.tokenizer
    inputs[preparation.BASE_CONFIG] = base.tokenizer_config or b"{}"
    return _convert_once(inputs, AdapterError)


def read_present(directory: Path, names: Iterable[str], error_type: type[UserError]) -> Files:
    """Reads those of the files that exist."""
    present = (name for name in names if (directory / name).is_file())
    return {name: files.read_bytes(directory / name, error_type) for name in present}


def _read_inputs(directory: Path, router_files: Files, error_type: type[UserError]) -> Files:
    """Reads all that decides the tokenizer, or nothing if no file holds a vocabulary."""
    if files.TOKENIZER in router_files:
        inputs = {files.TOKENIZER: router_files[files.TOKENIZER]}
    elif any((directory / name).is_file() for name in conversion.SOURCES):
        inputs = read_present(directory, files.SLOW_TOKENIZER_FILES, error_type)
    else:
        return {}
    inputs |= read_present(directory, (files.TOKENIZER_CONFIG, *files.TOKEN_LISTS), error_type)

    has_config = (directory / files.CONFIG).is_file()
    config = files.read_json(directory / files.CONFIG, error_type) if has_config else {}
    model = {key: config[key] for key in _MODEL_FIELDS if isinstance(config.get(key), str)}
    inputs[files.CONFIG] = json.dumps(model).encode()
    return inputs


def _convert_once(inputs: Files, error_type: type[UserError]) -> Files:
    """Converts the files, unless the cache has the result for equal ones."""
    source = next(name for name in (files.TOKENIZER, *conversion.SOURCES) if name in inputs)
    try:
        return _cache.get(inputs, _convert)
    except OSError as cause:
        raise source_unavailable(f"converting {source}", cause) from cause
    except ValueError as cause:
        if source != files.TOKENIZER:
            raise error_type(f"cannot convert {source} to a tokenizer: {cause}") from cause
        message = f"transformers cannot build its tokenizer from {source}: {cause}"
        refuse(Check.CUSTOM_CODE, error_type, message)
        return {}


def _convert(inputs: Files) -> Files:
    """Converts the files in a temporary directory, so that transformers finds no others."""
    with TemporaryDirectory() as work_dir:
        with _preparing.turn():
            for name, content in inputs.items():
                Path(work_dir, name).write_bytes(content)
            is_needed = run_sandboxed(preparation.prepare, work_dir, limits=_PREPARATION_LIMITS)
        if not is_needed:
            return {}
        with _converting.turn():
            run_sandboxed(conversion.convert, work_dir, limits=TRANSFORMERS_LIMITS)
        outputs = (files.TOKENIZER, files.TOKENIZER_CONFIG)
        return {name: Path(work_dir, name).read_bytes() for name in outputs}
