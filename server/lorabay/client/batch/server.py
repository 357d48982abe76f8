"""Sends a job's requests, and retries transient failures. An outage stops the job."""

import json
import time
from asyncio import sleep
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote

import aiohttp

from lorabay.client.batch.digests import Digests, digests_in_headers
from lorabay.client.batch.errors import Interruption, TransientFailure
from lorabay.client.http import address, connection_error_message, error_message
from lorabay.client.sse import read_chunks

_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)
_INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30

ChunkHandler = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Response:
    status: int
    text: str
    digests: Digests

    @property
    def error(self) -> str:
        return error_message(self.status, self.text)


class Server:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        max_retries: int,
        on_retry: Callable[[str], None],
        may_restart: bool = True,
        priority: int = 0,
    ) -> None:
        self._session = session
        self._url = url
        self._max_retries = max_retries
        self._on_retry = on_retry
        self._may_restart = may_restart  # if so, a lost connection is retried
        self._priority = priority  # of the requests that set none
        self._model_id: str | None = None
        self._open_since: list[float] = []  # when each open request was sent
        self._last_response_time = 0.0

    async def base_model(self) -> str | None:
        """Returns the model's id and any Hub commit. A proxy or another server may report none."""
        response = await self._send("GET", "/info")
        # A refused `--tenant` would otherwise fail every line.
        if response.status == 401 or "X-Lorabay-Tenant" in response.error:
            raise Interruption(f"the server failed: {response.error}")
        try:
            info = json.loads(response.text)
            self._model_id = info["model_id"]
        except (ValueError, TypeError, KeyError):
            return None
        return "@".join(filter(None, (self._model_id, info.get("model_sha"))))

    async def get(self, route: str) -> Response:
        return await self._send("GET", route)

    async def post(
        self, route: str, body: dict[str, Any], on_chunk: ChunkHandler | None = None
    ) -> Response:
        """Posts a request. If it is for a stream, `on_chunk` gets the chunks as they arrive."""
        assert not (on_chunk and self._may_restart), "a retry would repeat the stream's chunks"
        response = await self._send("POST", route, body, on_chunk)
        if response.status in (401, 403) or response.status >= 500:
            raise Interruption(f"the server failed: {response.error}")
        return response

    async def _send(
        self, method: str, route: str, body: Any = None, on_chunk: ChunkHandler | None = None
    ) -> Response:
        retries = 0
        backoff = _INITIAL_BACKOFF_SECONDS
        last_failure_time = None
        while True:
            try:
                return await self._send_once(method, route, body, on_chunk)
            except TransientFailure as failure:
                if (
                    failure.is_overload
                    and last_failure_time
                    and self._has_served_since(last_failure_time)
                ):
                    # It only waits for its turn, perhaps behind the job's own requests.
                    retries = 0
                    backoff = _INITIAL_BACKOFF_SECONDS
                if retries == self._max_retries:
                    raise
                self._on_retry(failure.cause)
                last_failure_time = time.monotonic()
                await sleep(max(backoff, failure.retry_after))
                retries += 1
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _has_served_since(self, moment: float) -> bool:
        """Says whether the server is making progress.

        A refusal comes at once, so a request that is still open was admitted."""
        return self._last_response_time > moment or min(self._open_since, default=moment) < moment

    async def _send_once(
        self, method: str, route: str, body: Any, on_chunk: ChunkHandler | None
    ) -> Response:
        sent_at = time.monotonic()
        self._open_since.append(sent_at)
        url = address(self._url, route)
        # Unlike a field, a header is ignored by servers that have no priorities.
        needs_header = self._priority and body is not None and body.get("priority") is None
        headers = {"X-Vllm-Priority": str(self._priority)} if needs_header else None
        try:
            async with self._session.request(method, url, json=body, headers=headers) as response:
                status = response.status
                if on_chunk and status == 200:
                    async for chunk in read_chunks(response):
                        on_chunk(chunk)
                text = await response.text(errors="replace")
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            error_type = TransientFailure if self._may_restart else Interruption
            raise error_type(connection_error_message(self._url, error)) from error
        finally:
            self._open_since.remove(sent_at)
        if status in _TRANSIENT_STATUSES:
            retry_after = _parse_retry_after(response.headers.get("Retry-After", ""))
            raise TransientFailure(error_message(status, text), retry_after, status == 429)
        # A restart or a rollout may put another model at the same address.
        model_id = unquote(response.headers.get("x-model-id", ""))
        if model_id and self._model_id and model_id != unquote(self._model_id):
            raise Interruption(f"the server's model changed from {self._model_id} to {model_id}")
        self._last_response_time = time.monotonic()
        return Response(status, text, digests_in_headers(response.headers))


def _parse_retry_after(retry_after: str) -> float:
    """Parses a Retry-After header, which holds seconds or a date."""
    with suppress(ValueError):
        return int(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
