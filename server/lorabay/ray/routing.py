"""Finds the adapter that a request names, and leases a replica for it from Ray."""

import hashlib
import itertools
import math
import re
from contextlib import ExitStack
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.requests import Request

from lorabay.ray.replica import Target

# The fields that name an adapter or the members of a merge. A search is far cheaper than parsing,
# and works on a body's first part. A wrong match only sends the request to a colder replica.
_ADAPTER_FIELD = re.compile(
    rb'"(?:model|adapter_id|ids|lora_adapters)"\s*:\s*(?:"([^"]*)"|\[([^\[\]]*)\])'
)
_MAX_FIELDS = 4
_ADAPTER_ROUTE = re.compile(r"/adapters/(.+?)(?:/activate)?$", re.DOTALL)
_CALLER_HEADERS = ("authorization", "x-api-key", "x-lorabay-tenant")
# Ray keeps a metric for each id that it has seen, so there are only 4,096. Adapters that share an
# id simply share a replica, and 12 bits reveal no key.
_ID_HEX_DIGITS = 3
# Once a replica has this many requests, one in every few new ones looks for a less busy replica.
_BUSY_LOAD = 8
_REQUESTS_PER_SEARCH = 4


def routing_id(request: Request, body: bytes, base_model: str) -> str:
    """Returns Ray's multiplexed model id for a request, which is empty if any replica will do."""
    name = _adapter_name(request.scope["path"], body, base_model)
    if not name:
        return ""
    # Two tenants may give different adapters the same name.
    caller = [request.headers.get(header) for header in _CALLER_HEADERS]
    digest = hashlib.sha256(repr(caller).encode() + re.sub(rb"@\d+$", b"", name))
    return digest.hexdigest()[:_ID_HEX_DIGITS]


def _adapter_name(path: str, body: bytes, base_model: str) -> bytes:
    if route := _ADAPTER_ROUTE.search(path):
        return route[1].encode()
    for field in itertools.islice(_ADAPTER_FIELD.finditer(body), _MAX_FIELDS):
        name = field[1] or field[2]
        if name and name not in (base_model.encode(), b"__base_model__"):
            return name
    return b""


class Replicas:
    """Leases replicas. Each lease lasts until the given `ExitStack` closes."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._lease_method = handle.options(method_name="lease", stream=True)
        self._num_busy_requests = 0

    async def lease(self, routing_id: str, leases: ExitStack) -> Target:
        """Leases a replica that has the adapter, unless another has at most half of its load.

        That other replica then has the adapter too, and Ray balances between the two. By itself,
        Ray would spread an adapter only at `max_ongoing_requests`."""
        with ExitStack() as first_lease:
            by_adapter = self._lease_method.options(multiplexed_model_id=routing_id)
            target = await _lease(by_adapter, first_lease, routing_id)
            assert target
            if routing_id and target.load >= _BUSY_LOAD:
                self._num_busy_requests += 1
                if self._num_busy_requests % _REQUESTS_PER_SEARCH == 0:
                    other = await _lease(self._lease_method, leases, routing_id, target.load / 2)
                    if other:
                        return other
            leases.enter_context(first_lease.pop_all())
            return target


async def _lease(
    method: DeploymentHandle[Any], leases: ExitStack, routing_id: str, max_load: float = math.inf
) -> Target | None:
    call: Any = method.remote(routing_id, max_load)
    leases.callback(call.cancel)
    target: Target | None = await anext(call)
    return target
