"""Refuses input that lorabay would otherwise ignore.

Every file, tensor and setting is applied, known to be harmless, or refused by name. A refusal
belongs to a check, which the operator can lift with `--skip-check`."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from loguru import logger

from lorabay.utils.errors import UserError, abridge


class Check(StrEnum):
    BASE_MODEL = "base-model"
    UNUSED_WEIGHTS = "unused-weights"
    CUSTOM_CODE = "custom-code"
    UNKNOWN_SETTINGS = "unknown-settings"


# The flag holds for the whole process, whichever thread reads a file.
_skipped: list[Check] = []


@contextmanager
def skipping(*checks: Check | str) -> Iterator[None]:
    """Lifts these checks for as long as the context lasts."""
    before = list(_skipped)
    _skipped.extend(map(Check, checks))
    try:
        yield
    finally:
        _skipped[:] = before


def is_skipped(check: Check) -> bool:
    return check in _skipped


def refuse(check: Check, error_type: type[UserError], message: str) -> None:
    """Raises the error with the check's name, or only logs it if the check is lifted."""
    if not is_skipped(check):
        raise error_type(f"{message} (--skip-check {check} serves it anyway)")
    logger.warning("Serving despite the check {}: {!r}", check, message)


@dataclass(frozen=True)
class Verdicts:
    """Says what lorabay does with each key of one kind of settings file."""

    applied: Collection[str] = ()
    harmless: Collection[str] = ()
    # Features that lorabay lacks, each with the values that switch it off. Null always does.
    unsupported: Mapping[str, Collection[Any]] = field(default_factory=dict)

    def __contains__(self, key: str) -> bool:
        return key in self.applied or key in self.harmless or key in self.unsupported

    def check(self, fields: Mapping[str, Any], source: str, error_type: type[UserError]) -> None:
        """Refuses the settings of the file `source` if they switch on what would be ignored."""
        if ignored := list(self._ignored(fields)):
            message = f"{source} sets {abridge(ignored)}, which lorabay does not apply"
            refuse(Check.UNKNOWN_SETTINGS, error_type, message)

    def _ignored(self, fields: Mapping[str, Any]) -> Iterable[str]:
        for key, value in fields.items():
            if value is None or key in self.applied or key in self.harmless:
                continue
            # An unknown key counts as off if it is false, zero or empty.
            is_off = value in list(self.unsupported[key]) if key in self.unsupported else not value
            if not is_off:
                yield key
