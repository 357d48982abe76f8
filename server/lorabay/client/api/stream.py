"""Implements `lorabay.Stream`."""

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, Self

from lorabay.client.api.outputs import Delta, Output
from lorabay.client.api.requests import Request
from lorabay.client.api.responses import OutputBuilder
from lorabay.client.background import BackgroundTask
from lorabay.client.concurrency import connect_with_retries
from lorabay.client.endpoint import Endpoint
from lorabay.utils.errors import UserError

_STREAM_FIELDS = {"stream": True, "stream_options": {"include_usage": True}}
_CANCELLED = "the stream was closed before its end, so its request was cancelled"

# A chunk, the error that ended the response, or `None` for its end.
_Event = dict[str, Any] | Exception | None


class Stream:
    """Yields a `Delta` for each token of one request, as it is generated.

    Leaving its loop or its `with` block, closing it or dropping it cancels the request."""

    def __init__(self, endpoint: Endpoint, request: Request, client: object) -> None:
        """Sends the request and waits for its first token, so that a refusal raises here."""
        self._client = client  # An `LLM` stops its server once nothing refers to it.
        self._builder = OutputBuilder(request.adapter)
        self._deltas: deque[Delta] = deque()
        self._error: Exception | None = None
        # A thread fills this, so the timeout applies even while the caller does something else.
        self._events: SimpleQueue[_Event] = SimpleQueue()
        task = BackgroundTask(_receive(endpoint, request, self._events))
        self._cancel = weakref.finalize(self, task.cancel)
        self._read_event()

    def __iter__(self) -> Iterator[Delta]:
        if self._is_closed and not self._builder.is_complete:
            raise self._error or UserError(_CANCELLED)
        with self:
            while delta := next(self, None):
                yield delta

    def __next__(self) -> Delta:
        while not self._is_closed:
            if self._deltas:
                return self._deltas.popleft()
            self._read_event()
        raise StopIteration

    def get_final_outputs(self) -> list[Output]:
        """Waits for the stream's end, and returns what the call would without `stream`."""
        for _ in self:
            pass
        if not self._builder.is_complete:
            raise UserError(_CANCELLED)
        return self._builder.outputs()

    def close(self) -> None:
        """Cancels the request, if it has not ended."""
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _is_closed(self) -> bool:
        return not self._cancel.alive

    def _read_event(self) -> None:
        """Waits for the next event. A chunk adds to the deltas, and any other closes the stream."""
        try:
            event = self._events.get()
        except BaseException:  # Ctrl-C
            self.close()
            raise
        if isinstance(event, dict):
            self._deltas.extend(self._builder.add(event))
            return
        was_cancelled = self._is_closed  # by another thread
        self.close()
        if not (was_cancelled or self._builder.is_complete):
            self._error = event or UserError("the connection closed before the stream's end")
            raise self._error


async def _receive(endpoint: Endpoint, request: Request, events: SimpleQueue[_Event]) -> None:
    streamed = replace(request, body=request.body | _STREAM_FIELDS)
    try:
        async with connect_with_retries(endpoint) as server:
            await streamed.send(server, events.put)
    except Exception as error:
        events.put(error)
    finally:
        events.put(None)
