"""The small files beside a model's or an adapter's weights."""

import json
from pathlib import Path
from typing import Any

from lorabay.errors import UserError
from lorabay.proto.shard_pb2 import Vocabulary

GENERATION_CONFIG = "generation_config.json"
# By their fields in `Vocabulary`.
_ROUTER_FILES = {
    "tokenizer": "tokenizer.json",
    "tokenizer_config": "tokenizer_config.json",
    "chat_template": "chat_template.jinja",
    "tool_use_template": "additional_chat_templates/tool_use.jinja",
}
VOCABULARY_FILES = (*_ROUTER_FILES.values(), GENERATION_CONFIG)


def read_json(path: Path, error: type[UserError]) -> dict[str, Any]:
    try:
        content = json.loads(_read(path, error))
    except (ValueError, RecursionError) as cause:
        raise error(f"{path.name} is not valid JSON: {cause}") from cause
    if not isinstance(content, dict):
        raise error(f"{path.name} does not hold a JSON object")
    return content


def read_vocabulary(folder: Path, size: int, error: type[UserError]) -> Vocabulary:
    """The router parses the tokenizer: doing so here would hold the GIL for long."""
    paths = {field: folder / name for field, name in _ROUTER_FILES.items()}
    generation = folder / GENERATION_CONFIG
    return Vocabulary(
        size=size,
        eos_ids=read_eos_ids(generation, error) if generation.is_file() else [],
        **{field: _read(path, error) for field, path in paths.items() if path.is_file()},
    )


def read_eos_ids(path: Path, error: type[UserError]) -> list[int]:
    value = read_json(path, error).get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int and token < 2**32 for token in ids):
        raise error(f"eos_token_id in {path.name} is neither a token id nor a list of them")
    return [token for token in ids if token >= 0]


def _read(path: Path, error: type[UserError]) -> bytes:
    try:
        return path.read_bytes()
    except OSError as cause:
        raise error(f"cannot read {path.name}: {cause.strerror}") from cause
