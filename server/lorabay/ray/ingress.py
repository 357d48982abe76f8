"""Defines the Ray Serve deployment that forwards each HTTP request to a replica's server."""

import asyncio
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

import aiohttp
import grpc
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from yarl import URL

from lorabay.ray.body import Body, receive_body
from lorabay.ray.replica import Target
from lorabay.ray.routing import Replicas, routing_id

_HOP_BY_HOP_HEADERS = {b"connection", b"expect", b"keep-alive", b"te", b"transfer-encoding"}
# Ray's proxy adds its own.
_PROXY_HEADERS = {b"date", b"x-request-id"}
# The dashboard computes rates from these, so they must keep describing the same replica.
_STATUS_ROUTES = ("/adapters", "/info", "/metrics")
_REPLICA_WAIT_SECONDS = 60
_ATTEMPT_SECONDS = 5
_RETRY_DELAY_SECONDS = 0.2
_DEAD_NODE_SECONDS = 20
# Ray raises RuntimeError if a replica dies before it has accepted or rejected a call.
_LEASE_ERRORS = (RayError, RayServeException, grpc.RpcError, RuntimeError, TimeoutError)


class _NoReplica(Exception):
    pass


class _AsgiResponse(Response):
    """Lets an ASGI application write the response."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await self._app(scope, receive, send)


class Ingress:
    """A reverse proxy. If a client leaves, Ray cancels its task, which closes its connection."""

    def __init__(
        self, replicas: DeploymentHandle[Any], base_model: str, stream_interval_s: float
    ) -> None:
        self._replicas = Replicas(replicas)
        self._base_model = base_model
        self._stream_interval_s = stream_interval_s
        self._status_target: Target | None = None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_keepalive_socket),
            timeout=aiohttp.ClientTimeout(sock_connect=_ATTEMPT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
            auto_decompress=False,
            middlewares=[_send_changes_once],
        )

    async def __call__(self, _: Request) -> Response:
        return _AsgiResponse(self._forward)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        async with receive_body(request) as body:
            with ExitStack() as leases:
                try:
                    target, response = await self._send_to_a_replica(request, body, leases)
                except (_NoReplica, aiohttp.ClientError) as error:
                    await _unavailable(request, body.error or error)(scope, receive, send)
                    return
                async with response:
                    await self._relay(target, response, send)

    async def _send_to_a_replica(
        self, request: Request, body: Body, leases: ExitStack
    ) -> tuple[Target, aiohttp.ClientResponse]:
        """Tries replicas until one can be reached, since Ray needs a while to notice a failure."""
        deadline = time.monotonic() + _REPLICA_WAIT_SECONDS
        while time.monotonic() < deadline and not body.error:
            if target := await self._choose_target(request, body, leases):
                try:
                    return target, await self._send(request, body, target)
                except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                    # Only these errors prove that the server has not seen the request.
                    if target == self._status_target:
                        self._status_target = None
            leases.close()
            await asyncio.sleep(_RETRY_DELAY_SECONDS)
        raise _NoReplica

    async def _choose_target(
        self, request: Request, body: Body, leases: ExitStack
    ) -> Target | None:
        """Returns None if Ray has no replica, or has chosen a dead one."""
        with suppress(*_LEASE_ERRORS):
            async with asyncio.timeout(_ATTEMPT_SECONDS):
                if _path(request) not in _STATUS_ROUTES:
                    adapter = routing_id(request, body.head, self._base_model)
                    return await self._replicas.lease(adapter, leases)
                if self._status_target is None:
                    target = await self._replicas.lease("", leases)
                    self._status_target = self._status_target or target
                return self._status_target
        return None

    async def _send(self, request: Request, body: Body, target: Target) -> aiohttp.ClientResponse:
        query = request.scope["query_string"].decode("latin-1")
        url = URL(f"{target.url}{_path(request)}?{query}", encoded=True)
        headers = [
            (name.decode(), value.decode(errors="replace"))
            for name, value in request.headers.raw
            if name not in _HOP_BY_HOP_HEADERS
        ]
        return await self._session.request(
            request.method, url, headers=headers, data=body.content(), allow_redirects=False
        )

    async def _relay(self, target: Target, response: aiohttp.ClientResponse, send: Send) -> None:
        """Copies the response. If it breaks off, so does the client's connection."""
        headers = [(b"x-lorabay-replica", target.replica_id.encode())]
        for name, value in response.raw_headers:
            if name.lower() not in _HOP_BY_HOP_HEADERS | _PROXY_HEADERS:
                headers.append((name, value))
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        is_stream = response.content_type == "text/event-stream"
        while True:
            chunk = await response.content.readany()
            has_more = not response.content.at_eof()
            await send({"type": "http.response.body", "body": chunk, "more_body": has_more})
            if not has_more:
                return
            if is_stream and self._stream_interval_s:
                # Ray's cost is for each message, so the events of one interval share a message.
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._stream_interval_s):
                        await response.content.wait_eof()


def _path(request: Request) -> str:
    """Returns the path as the client encoded it, without the application's `route_prefix`."""
    path: str = request.scope["raw_path"].decode("latin-1")
    return "/" + path.removeprefix(request.scope["root_path"]).removeprefix("/")


async def _send_changes_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Keeps aiohttp from repeating a PUT or DELETE, which would store an upload twice."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        if request.method in ("GET", "HEAD") or isinstance(error, aiohttp.ClientConnectorError):
            raise
        raise aiohttp.ClientConnectionError from error


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Returns a socket that fails if its peer vanishes, even while a request is only waiting."""
    family, kind, protocol, _, _ = address
    connection = socket.socket(family, kind, protocol)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _ATTEMPT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _ATTEMPT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_NODE_SECONDS * 1000)
    return connection


def _unavailable(request: Request, cause: Exception) -> Response:
    """Returns a 503 in the route's error format."""
    if isinstance(cause, _NoReplica):
        message = f"no replica could be reached within {_REPLICA_WAIT_SECONDS} s"
    elif isinstance(cause, aiohttp.ClientError):  # Its text may quote the request.
        message = "the replica failed before it answered"
    else:
        message = f"the ingress could not keep the request: {cause}"
    content: dict[str, Any] = {"error": message, "error_type": "unavailable"}
    if _path(request).startswith(("/v1/", "/adapters/")):
        error = {"message": message, "type": "ServiceUnavailableError", "param": None, "code": 503}
        content = {"error": error}
    return JSONResponse(content, status_code=503, headers={"Retry-After": "1"})
