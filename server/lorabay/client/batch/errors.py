"""Defines the failures that must not become a line's result."""

from lorabay.utils.errors import UserError


class Interruption(UserError):
    """Stops the job, which can be resumed."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; run the same command again to resume")
        self.cause = cause


class TransientFailure(Interruption):
    """Reports a failure after which the same request may succeed."""

    def __init__(self, cause: str, retry_after: float = 0, is_overload: bool = False) -> None:
        super().__init__(cause)
        self.retry_after = retry_after
        self.is_overload = is_overload
