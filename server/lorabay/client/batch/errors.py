"""Failures that must not become a line's result."""

from lorabay.utils.errors import UserError


class Interruption(UserError):
    """Stops the job."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; run the same command again to resume")
        self.cause = cause


class PassingFailure(Interruption):
    """The same request may work later."""

    def __init__(self, cause: str, retry_after: float = 0, is_overload: bool = False) -> None:
        super().__init__(cause)
        self.retry_after, self.is_overload = retry_after, is_overload
