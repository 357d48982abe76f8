"""The server as a job sees it: a request gets its own answer, or the job stops."""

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
from lorabay.client.batch.errors import Interruption, PassingFailure
from lorabay.client.http import address, error_message, no_answer

_PASSING_STATUSES = (408, 429, 502, 503, 504)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30


@dataclass(frozen=True)
class Reply:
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
    ) -> None:
        self._session, self._url = session, url
        self._max_retries, self._on_retry, self._may_restart = max_retries, on_retry, may_restart
        self._model_id: str | None = None
        self._unanswered: list[float] = []  # when each open request was sent
        self._last_answer = 0.0

    async def base_model(self) -> str | None:
        """With its commit, if it is from the Hub. A proxy or another make of server may not say."""
        reply = await self._send("GET", "/info")
        if reply.status == 401:
            raise Interruption(f"the server failed: {reply.error}")
        try:
            info = json.loads(reply.text)
            self._model_id = info["model_id"]
        except (ValueError, TypeError, KeyError):
            return None
        return "@".join(filter(None, (self._model_id, info.get("model_sha"))))

    async def post(self, route: str, body: dict[str, Any]) -> Reply:
        reply = await self._send("POST", route, body)
        if reply.status in (401, 403) or reply.status >= 500:
            raise Interruption(f"the server failed: {reply.error}")
        return reply

    async def _send(self, method: str, route: str, body: Any = None) -> Reply:
        retries, backoff, paused = 0, _FIRST_PAUSE_SECONDS, None
        while True:
            try:
                return await self._send_once(method, route, body)
            except PassingFailure as failure:
                if failure.is_overload and paused and self._has_served_since(paused):
                    # It only waits for its turn, perhaps behind the job's own requests.
                    retries, backoff = 0, _FIRST_PAUSE_SECONDS
                if retries == self._max_retries:
                    raise
                self._on_retry(failure.cause)
                paused = time.monotonic()
                await sleep(max(backoff, failure.retry_after))
                retries, backoff = retries + 1, min(2 * backoff, _LONGEST_PAUSE_SECONDS)

    def _has_served_since(self, moment: float) -> bool:
        """A refusal comes at once, so a request that has stayed open was let in."""
        return self._last_answer > moment or min(self._unanswered, default=moment) < moment

    async def _send_once(self, method: str, route: str, body: Any) -> Reply:
        self._unanswered.append(sent := time.monotonic())
        try:
            async with self._session.request(method, address(self._url, route), json=body) as reply:
                status, text = reply.status, await reply.text(errors="replace")
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            kind = PassingFailure if self._may_restart else Interruption
            raise kind(no_answer(self._url, error)) from error
        finally:
            self._unanswered.remove(sent)
        if status in _PASSING_STATUSES:
            retry_after = _seconds(reply.headers.get("Retry-After", ""))
            raise PassingFailure(error_message(status, text), retry_after, status == 429)
        # A restart or a rollout may put another model at the same address.
        model_id = unquote(reply.headers.get("x-model-id", ""))
        if model_id and self._model_id and model_id != unquote(self._model_id):
            raise Interruption(f"the server's model changed from {self._model_id} to {model_id}")
        self._last_answer = time.monotonic()
        return Reply(status, text, digests_in_headers(reply.headers))


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        return int(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
