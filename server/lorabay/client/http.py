import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from lorabay.errors import UserError

_CONNECT_SECONDS = 30


def address(url: str, route: str) -> str:
    """Takes a server's address with or without the /v1 that OpenAI's clients want."""
    return url.rstrip("/").removesuffix("/v1") + route


@asynccontextmanager
async def connect(url: str, key: str | None = None) -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        headers={"Authorization": f"Bearer {key.strip()}"} if key else None,
    ) as session:
        try:
            yield session
        except aiohttp.ClientError as error:
            raise UserError(no_answer(url, error)) from error


def call(url: str, route: str, body: Any = None, key: str | None = None) -> str:
    """One request: a POST if it has a body."""

    async def request() -> str:
        method = "GET" if body is None else "POST"
        async with (
            connect(url, key) as session,
            session.request(method, address(url, route), json=body) as response,
        ):
            if not response.ok:
                raise UserError(error_message(response.status, await response.text()))
            return await response.text()

    return asyncio.run(request())


def error_message(status: int, text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, TypeError, KeyError):
        return f"status {status} {text[:200]}"


def no_answer(url: str, error: aiohttp.ClientError) -> str:
    return f"no answer from {url}: {type(error).__name__}: {error}"
