"""The JSON files that describe a task. Any of them may be absent."""

import json
from pathlib import Path
from typing import Any

from lorabay.errors import TaskError
from lorabay.files import read_json


class Fields:
    def __init__(self, name: str, values: dict[str, Any]) -> None:
        self.name, self.values = name, values

    @staticmethod
    def read(folder: Path, name: str) -> "Fields":
        path = folder / name
        return Fields(name, read_json(path, TaskError) if path.is_file() else {})

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if not isinstance(value, kind):
            raise self.refusal(key)
        return value

    def number(self, key: str, least: int = 0) -> int | None:
        if (value := self.get(key, int)) is not None and not least <= value < 2**31:
            raise self.refusal(key)
        return None if value is None else int(value)

    def text(self, key: str, most_bytes: int = 16 << 10) -> str | None:
        """Replies repeat these, so they are short."""
        value: str | None = self.get(key, str)
        encoded = (value or "").encode(errors="replace")
        if len(encoded) > most_bytes:
            raise TaskError(f"{key[:80]} in {self.name} has more than {most_bytes} bytes")
        if value and encoded.decode() != value:  # protobuf takes no surrogate
            raise self.refusal(key)
        return value

    def within(self, key: str) -> "Fields":
        return Fields(self.name, self.get(key, dict, {}))

    def refusal(self, key: str) -> TaskError:
        return TaskError(f"{key} in {self.name} cannot be {json.dumps(self.values.get(key))[:80]}")
