"""Runs coroutines for synchronous callers, whose thread may already have an event loop."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import closing, suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class BackgroundTask(Generic[T]):
    """Starts a coroutine on a thread and an event loop of its own."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._task = self._loop.create_task(coroutine)
        self._finished = threading.Event()
        # It is a daemon, so that a stream that nobody reads cannot keep the process alive.
        threading.Thread(target=self._run, daemon=True).start()

    def wait(self) -> None:
        self._finished.wait()

    def result(self) -> T:
        """Waits for the coroutine, and returns its result or raises its exception."""
        self.wait()
        return self._task.result()

    def cancel(self) -> None:
        """Cancels the coroutine if it still runs, and does not wait. Any thread may call this."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._task.cancel)

    def _run(self) -> None:
        with closing(self._runner):
            try:
                self._loop.run_until_complete(asyncio.wait([self._task]))
            finally:
                self._finished.set()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to its end. Ctrl-C cancels it."""
    task = BackgroundTask(coroutine)
    try:
        return task.result()
    finally:
        task.cancel()
        task.wait()
