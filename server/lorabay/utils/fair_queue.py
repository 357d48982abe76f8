"""Shares the shard's work beside the steps among tenants, with the router's own fair queue.

router/types/src/fair has the rules."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

from lorabay import _native

_POLL_SECONDS = 0.1

T = TypeVar("T")


class Requester(Protocol):
    """The `Requester` message of proto/shard.proto."""

    @property
    def tenant(self) -> str: ...

    @property
    def weight(self) -> float: ...

    @property
    def priority(self) -> int: ...


_requester: ContextVar[Requester | None] = ContextVar("requester", default=None)


def run_in_background(requester: Requester, job: Callable[[], T]) -> T:
    """Runs a job on a new thread that yields to the steps. Its turns count as the requester's."""

    def run() -> T:
        _native.lower_thread_priority()
        _requester.set(requester)
        return job()

    # A thread's priority cannot be raised again, and gRPC reuses its threads for the steps.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


class FairQueue:
    """Lets `jobs` run at once. With a reserve, each further tenant can also start one."""

    def __init__(self, jobs: int, has_reserve: bool = True) -> None:
        self._queue = _native.FairQueue(jobs, has_reserve)

    @contextmanager
    def turn(self, is_wanted: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Waits for the requester's turn. Raises `CancelledError` if `is_wanted` turns false."""
        if requester := _requester.get():
            turn = self._queue.join(requester.tenant or None, requester.weight, requester.priority)
        else:
            turn = self._queue.join(None, 1, 0)
        try:
            while not turn.wait(_POLL_SECONDS):
                if not is_wanted():
                    raise CancelledError
            yield
        finally:
            turn.end()
