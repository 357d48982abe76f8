"""Passes a request's body on in bounded memory.

Ray's proxy has no backpressure: it queues all that a client sends in the ingress's memory. So the
ingress empties that queue at once, and keeps on disk what the server has not yet taken. The proxy
itself still holds whatever arrives faster than the ingress can fetch it."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

from starlette.requests import ClientDisconnect, Request

_MAX_BYTES_IN_MEMORY = 4 << 20
_CHUNK_BYTES = 256 << 10
# The most that may wait before a server reads the body, and so before any key has been checked.
_MAX_BACKLOG_BEFORE_READ = 256 << 20
# A server refuses a body past its limits as it reads, so this only guards against a slow one.
_MAX_BACKLOG = 8 << 30


class Body:
    """A body whose first part, `head`, is known. The rest may still be arriving."""

    def __init__(self, head: bytes, is_complete: bool, backlog: IO[bytes]) -> None:
        self.head = head
        # Why the rest was dropped, if it was.
        self.error: Exception | None = None
        self._is_complete = is_complete
        self._has_rest = not is_complete
        self._backlog = backlog
        self._read_offset = 0
        self._max_backlog = _MAX_BACKLOG_BEFORE_READ
        self._changed = asyncio.Event()

    def content(self) -> bytes | AsyncIterator[bytes] | None:
        """Returns the whole body, as aiohttp takes it."""
        return self._chunks() if self._has_rest else self.head or None

    async def receive_rest(self, stream: AsyncIterator[bytes]) -> None:
        try:
            async for chunk in stream:
                if not self.error:
                    self._append(chunk)
                self._changed.set()
        except ClientDisconnect as error:
            self.error = error
        self._is_complete = True
        self._changed.set()

    def _append(self, chunk: bytes) -> None:
        try:
            if self._backlog.seek(0, io.SEEK_END) + len(chunk) > self._max_backlog:
                raise OSError(f"over {self._max_backlog} bytes of the body waited for a replica")
            self._backlog.write(chunk)
        except OSError as error:
            self.error = error

    async def _chunks(self) -> AsyncIterator[bytes]:
        self._max_backlog = _MAX_BACKLOG
        yield self.head
        while not self.error:
            self._backlog.seek(self._read_offset)
            if chunk := self._backlog.read(_CHUNK_BYTES):
                self._read_offset += len(chunk)
                yield chunk
            elif self._is_complete:
                return
            else:
                self._backlog.truncate(0)
                self._read_offset = 0
                self._changed.clear()
                await self._changed.wait()
        raise self.error


@asynccontextmanager
async def receive_body(request: Request) -> AsyncIterator[Body]:
    """Yields the body once its head has arrived, and receives the rest in the background."""
    stream = request.stream()
    head = bytearray()
    is_complete = True
    async for chunk in stream:
        head += chunk
        if len(head) > _MAX_BYTES_IN_MEMORY:
            is_complete = False
            break
    with SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY) as backlog:
        body = Body(bytes(head), is_complete, backlog)
        del head
        receiving = asyncio.create_task(body.receive_rest(stream))
        try:
            yield body
        finally:
            receiving.cancel()
