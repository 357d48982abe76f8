"""Defines the errors whose messages are written for the user."""

import os
from errno import EDQUOT, ENOSPC

_MAX_MESSAGE = 2000


class UserError(Exception):
    """An error that is reported as its message alone, without a traceback."""

    def __str__(self) -> str:
        # It may quote a file: at any length, and with lone surrogates, which protobuf refuses.
        return super().__str__()[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()


class StartupError(UserError):
    """The model cannot be served with these settings."""


class TaskError(UserError):
    """A directory's files do not say how to pool or classify."""


class ImageError(UserError):
    """An image cannot be served."""


class AdapterError(UserError):
    """The adapter's files cannot be served."""


class AdapterNotFound(AdapterError):
    """No source has the adapter."""


class SourceUnavailable(AdapterError):
    """The adapter's source failed, and may work later."""

    def __init__(self, message: str, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class DiskFull(SourceUnavailable):
    """A download found no room."""


class AdapterIncomplete(AdapterError):
    """A trainer may still be writing the adapter's directory."""


class AdapterTooLarge(AdapterError):
    """The adapter does not fit the adapter pool, even alone."""

    def __init__(self, size: int) -> None:
        super().__init__(f"it takes {size} bytes, more than the whole adapter pool")
        self.size = size


def abridge(names: list[str], shown: int = 3) -> str:
    """Lists the first few names, and counts the rest."""
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + rest


def safe_error_name(error: BaseException) -> str:
    """Names an error without its own message, which might quote a token or a signed URL."""
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return os.strerror(error.errno)
    return type(error).__name__


def source_unavailable(what: str, error: BaseException) -> SourceUnavailable:
    """Makes the error for a failed action, such as a download, without quoting its cause."""
    is_full = isinstance(error, OSError) and error.errno in (ENOSPC, EDQUOT)
    return (DiskFull if is_full else SourceUnavailable)(f"{what} failed ({safe_error_name(error)})")
