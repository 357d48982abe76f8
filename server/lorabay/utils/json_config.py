"""Reads the JSON files that describe a pooling task. Any of them may be absent."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorabay.utils.checks import Check, Verdicts, refuse
from lorabay.utils.errors import TaskError
from lorabay.utils.files import MAX_PARSED_BYTES, TOKENIZER_CONFIG, read_json


class JsonConfig:
    """A JSON object whose accessors raise `TaskError` for a value of the wrong type."""

    def __init__(self, name: str, values: dict[str, Any]) -> None:
        self.name = name
        self.values = values

    @staticmethod
    def read(directory: Path, name: str) -> "JsonConfig":
        path = directory / name
        return JsonConfig(name, read_json(path, TaskError) if path.is_file() else {})

    @staticmethod
    def read_tokenizer_config(directory: Path) -> "JsonConfig":
        """Reads tokenizer_config.json. A huge one counts as empty, as only the router parses it."""
        path = directory / TOKENIZER_CONFIG
        if path.is_file() and path.stat().st_size > MAX_PARSED_BYTES:
            return JsonConfig(TOKENIZER_CONFIG, {})
        return JsonConfig.read(directory, TOKENIZER_CONFIG)

    def check(self, verdicts: Verdicts) -> None:
        """Refuses the keys that are switched on and would be ignored."""
        verdicts.check(self.values, self.name, TaskError)

    def check_arguments(self, verdicts: Verdicts) -> None:
        """Checks arguments that override a default, for which even a false value counts as set."""
        given = {key: True for key, value in self.values.items() if value is not None}
        verdicts.check(given, self.name, TaskError)

    def check_value(self, key: str, supported: Sequence[Any]) -> None:
        """Refuses a value that would be ignored. The key may be absent."""
        if self.values.get(key) not in (None, *supported):
            refuse(Check.UNKNOWN_SETTINGS, TaskError, str(self.refusal(key)))

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if not isinstance(value, kind):
            raise self.refusal(key)
        return value

    def number(self, key: str, minimum: int = 0) -> int | None:
        value = self.get(key, int)
        if value is None:
            return None
        if not minimum <= value < 2**31:
            raise self.refusal(key)
        return int(value)

    def text(self, key: str, max_bytes: int = 16 << 10) -> str | None:
        """Reads a string, which must be short because responses repeat it."""
        value: str | None = self.get(key, str)
        encoded = (value or "").encode(errors="replace")
        if len(encoded) > max_bytes:
            raise TaskError(f"{key[:80]} in {self.name} has more than {max_bytes} bytes")
        if value and encoded.decode() != value:  # protobuf takes no surrogate
            raise self.refusal(key)
        return value

    def class_name(self, key: str) -> str:
        """Reads a name that may be an import path. One outside PyTorch is returned whole."""
        name: str = self.get(key, str, "")
        return name.rpartition(".")[2] if name.startswith("torch.") else name

    def within(self, key: str) -> "JsonConfig":
        """Returns the object under a key, or an empty one."""
        return JsonConfig(f"{key} in {self.name}", self.get(key, dict, {}))

    def refusal(self, key: str) -> TaskError:
        """Makes the error for a key's value."""
        return TaskError(f"{key} in {self.name} cannot be {json.dumps(self.values.get(key))[:80]}")
