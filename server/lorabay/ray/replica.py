"""Defines the Ray Serve replica that runs one lorabay server."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
import ray
from ray import serve

from lorabay.client.embedded import EmbeddedServer, to_arguments
from lorabay.client.launcher import KEY_VARIABLES
from lorabay.utils.errors import UserError


@dataclass(frozen=True)
class Target:
    """The server that a request should go to."""

    url: str
    replica_id: str
    # The requests that it had before this one.
    load: int


class Replica:
    """Runs a server in a child process, which ends with this process even if that is killed."""

    def __init__(self, flags: Mapping[str, Any], adapters_per_replica: int) -> None:
        context = ray.get_runtime_context()
        check_keys(context.runtime_env.env_vars())
        defaults = flags_for_resources(context.get_assigned_resources(), flags)
        flags = {**defaults, **flags, **flags_for_node(ray.util.get_node_ip_address())}
        self._server = EmbeddedServer(list(to_arguments(flags)))
        self._id = serve.get_replica_context().replica_id.unique_id
        self._load = 0

        async def advertise(routing_id: str) -> None:
            """Has Ray route this id here. The server loads and evicts adapters by itself."""

        multiplexed = serve.multiplexed(max_num_models_per_replica=adapters_per_replica)
        self._advertise = multiplexed(advertise)

    async def lease(
        self, routing_id: str, max_load: float = math.inf
    ) -> AsyncIterator[Target | None]:
        """Yields the server, and then counts as an ongoing request until the caller cancels.

        Yields None instead if the server has more than `max_load` requests."""
        if self._load > max_load:
            yield None
            return
        target = Target(self._server.url, self._id, self._load)
        self._load += 1
        try:
            if routing_id:
                await self._advertise(routing_id)
            yield target
            await asyncio.Future()
        finally:
            self._load -= 1

    async def check_health(self) -> None:
        """Accepts any status, since a server that restarts its shards keeps its requests."""
        async with aiohttp.request("GET", f"{self._server.url}/health"):
            pass

    async def __del__(self) -> None:
        """Ray awaits this once the last lease has ended, and also if the constructor failed."""
        if hasattr(self, "_server"):
            await asyncio.to_thread(self._server.stop)


def check_keys(runtime_env_variables: Mapping[str, str]) -> None:
    """Requires an admin key that Ray has not logged. Without one, nobody could upload."""
    for variable in KEY_VARIABLES:
        if variable in runtime_env_variables:
            raise UserError(f"Ray logs runtime_env, so set a new {variable} where Ray starts")
    if not os.environ.get("LORABAY_ADMIN_KEY"):
        raise UserError("set LORABAY_ADMIN_KEY in the environment of `ray start`, on every node")


def flags_for_node(address: str) -> dict[str, Any]:
    """A single node's address may be loopback, while Ray's proxy lets remote callers in."""
    return {"hostname": address, "behind_proxy": True}


def flags_for_resources(resources: Mapping[str, float], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags that keep a server to the GPUs or cores that Ray assigned to it."""
    if num_gpus := math.ceil(resources.get("GPU", 0)):
        return {"device": "cuda", "num_shard": num_gpus}
    threads = int(resources.get("CPU", 0)) // int(flags.get("num_shard") or 1)
    return {"device": "cpu", "threads": max(threads, 1)}
