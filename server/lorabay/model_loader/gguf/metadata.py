"""Reads a GGUF file's metadata with checks of its types, and refuses the keys that go unread."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from lorabay.utils.checks import Verdicts
from lorabay.utils.errors import StartupError

Value = TypeVar("Value", bool, int, float, str)


@dataclass(frozen=True)
class Metadata:
    """A view of the keys under one prefix. All views of a file share the record of what is read."""

    file_name: str
    fields: Mapping[str, Any]
    prefix: str = ""
    _read_keys: set[str] = field(default_factory=set)

    def section(self, name: str) -> "Metadata":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.fields

    def is_array(self, key: str) -> bool:
        return isinstance(self.fields.get(self.prefix + key), list)

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Returns a value. Without a `default`, the file must have it."""
        if key not in self and default is not None:
            return default
        value = self._take(key)
        if type(value) is not kind:
            raise self.error(key, f"is not of type {kind.__name__}")
        if isinstance(value, float) and not math.isfinite(value):
            raise self.error(key, f"is {value}, so the file is damaged")
        # A float is saved as float32, in which 1e-5 is 9.99999975e-6.
        checked: Value = kind(str(np.float32(value)) if isinstance(value, float) else value)
        return checked

    def optional(self, key: str, kind: type[Value]) -> Value | None:
        return self.get(key, kind) if key in self else None

    def size(self, key: str, default: int | None = None) -> int:
        """Returns a positive integer, which the file may list for each layer that has one."""
        if self.is_array(key):
            sizes = set(self.array(key, int)) - {0}
        else:
            sizes = {self.get(key, int, default)}
        if len(sizes) != 1 or min(sizes) <= 0:
            raise self.error(key, f"must be one positive number, and is {sorted(sizes)}")
        return sizes.pop()

    def array(self, key: str, kind: type[Value], length: int | None = None) -> list[Value]:
        values = self._take(key)
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise self.error(key, f"is not an array of {kind.__name__}")
        if length is not None and len(values) != length:
            raise self.error(key, f"has {len(values)} entries in place of {length}")
        return values

    def require(self, key: str, supported: Any) -> None:
        """Refuses a key unless it is absent or has that value."""
        if key in self and self._take(key) != supported:
            raise self.unsupported(key)

    def ignore(self, *keys: str) -> None:
        """Notes that these keys cannot change what is served."""
        self._read_keys.update(self.prefix + key for key in keys)

    def check_unread(self) -> None:
        """Refuses this view's keys that were not read, unless they are false, zero or empty."""
        fields = {key: value for key, value in self.fields.items() if key.startswith(self.prefix)}
        Verdicts(applied=self._read_keys).check(fields, self.file_name, StartupError)

    def error(self, key: str, problem: str) -> StartupError:
        return StartupError(f"{self.prefix}{key} in {self.file_name} {problem}")

    def unsupported(self, key: str, advice: str = "") -> StartupError:
        problem = f"is {self.fields.get(self.prefix + key)!r}, which is not supported"
        return self.error(key, f"{problem}; {advice}" if advice else problem)

    def _take(self, key: str) -> Any:
        if key not in self:
            raise StartupError(f"{self.file_name} has no {self.prefix}{key} in its metadata")
        self._read_keys.add(self.prefix + key)
        return self.fields[self.prefix + key]
