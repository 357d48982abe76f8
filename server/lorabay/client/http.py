"""Sends HTTP requests to a server, and turns its errors into `UserError`."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import aiohttp

from lorabay.client.background import run
from lorabay.client.endpoint import Deadline, Endpoint
from lorabay.utils.errors import UserError

_CONNECT_SECONDS = 30


class DeadlineExceeded(UserError, TimeoutError):
    """A call took longer than its timeout."""


def address(url: str, route: str) -> str:
    """Joins a route to a server's URL, which may end in the /v1 that OpenAI's clients need."""
    return url.rstrip("/").removesuffix("/v1") + route


@asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[aiohttp.ClientSession]:
    """Opens a session. At the endpoint's deadline, the block is cancelled with its requests."""
    async with (
        _enforce(endpoint.deadline),
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            headers=endpoint.headers(),
            json_serialize=partial(json.dumps, default=_as_list),
        ) as session,
    ):
        try:
            yield session
        except aiohttp.ClientError as error:
            raise UserError(connection_error_message(endpoint.url, error)) from error


def call(
    endpoint: Endpoint, route: str, body: Any = None, method: str = "", data: Any = None
) -> str:
    """Sends one request and returns the response's text. With a JSON body, it defaults to POST."""
    method = method or ("GET" if body is None else "POST")

    async def request() -> str:
        async with (
            connect(endpoint) as session,
            session.request(method, address(endpoint.url, route), json=body, data=data) as response,
        ):
            await check_status(response)
            return await response.text()

    return run(request())


async def check_status(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise UserError(error_message(response.status, await response.text()))


def error_message(status: int, text: str) -> str:
    """Extracts the message from an error response in LoRAX's or OpenAI's format."""
    try:
        error = json.loads(text)["error"]
        return str(error if isinstance(error, str) else error["message"])
    except (ValueError, TypeError, KeyError):
        return f"status {status} {text[:200]}"


def connection_error_message(url: str, error: aiohttp.ClientError) -> str:
    """Describes a failed connection. It leaves out the URL's password, which may be a key."""
    return re.sub(r"//[^/\s]*@", "//", f"no answer from {url}: {type(error).__name__}: {error}")


@asynccontextmanager
async def _enforce(deadline: Deadline | None) -> AsyncIterator[None]:
    scope = asyncio.timeout(deadline.remaining_seconds() if deadline else None)
    try:
        async with scope:
            yield
    except TimeoutError:
        if deadline and scope.expired():
            raise DeadlineExceeded(f"the call timed out after {deadline.timeout:g} s") from None
        raise


def _as_list(value: Any) -> Any:
    """Converts a tensor or an array for JSON, since token ids often come as one."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
    return value.tolist()
