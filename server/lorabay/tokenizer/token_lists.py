"""Older releases of transformers listed special and added tokens in files of their own.

This runs confined."""

import json
from pathlib import Path
from typing import Any


def into_config(folder: str) -> str:
    """The tokenizer_config.json that has them all."""
    config = _read(folder, "tokenizer_config.json") | _read(folder, "special_tokens_map.json")
    special = [value for key, value in config.items() if key.endswith("_token")]
    special += config.get("additional_special_tokens") or []
    texts = {token["content"] if isinstance(token, dict) else token for token in special}
    added = {
        id: {"content": text, "special": text in texts}
        for text, id in _read(folder, "added_tokens.json").items()
    }
    return json.dumps(config | {"added_tokens_decoder": added})


def _read(folder: str, name: str) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())} if (path := Path(folder, name)).is_file() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is malformed: {error}") from error
