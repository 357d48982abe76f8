"""Reads the files in which older releases of transformers listed special and added tokens.

It runs in a sandbox."""

import json
from pathlib import Path
from typing import Any


def into_config(directory: str) -> str:
    """Returns a tokenizer_config.json that lists all of those tokens."""
    config = _read(directory, "tokenizer_config.json") | _read(directory, "special_tokens_map.json")
    special = [value for key, value in config.items() if key.endswith("_token")]
    special += config.get("additional_special_tokens") or []
    special_texts = {token["content"] if isinstance(token, dict) else token for token in special}
    added = {
        token_id: {"content": text, "special": text in special_texts}
        for text, token_id in _read(directory, "added_tokens.json").items()
    }
    return json.dumps(config | {"added_tokens_decoder": added})


def _read(directory: str, name: str) -> dict[str, Any]:
    path = Path(directory, name)
    try:
        return {**json.loads(path.read_bytes())} if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is malformed: {error}") from error
