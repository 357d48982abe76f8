"""Failures whose message is written for the user."""


class UserError(Exception):
    """Reported as its message alone, without a traceback."""


class StartError(UserError):
    """The model cannot be served with these settings."""


class AdapterError(UserError):
    """The adapter's files cannot be served."""


class AdapterNotFound(AdapterError):
    """No source has the adapter."""


class SourceUnavailable(AdapterError):
    """The adapter's source failed, and may work later."""


class AdapterTooLarge(AdapterError):
    def __init__(self, size: int) -> None:
        super().__init__(f"it takes {size} bytes, more than the whole adapter pool")
        self.size = size
