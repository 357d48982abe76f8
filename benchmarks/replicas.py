"""Measures Ray Serve in front of lorabay: the adapter loads that it saves, and what it costs.

    PYTHONPATH=integration-tests .venv/bin/python -m benchmarks.replicas loads    # or costs

It runs on the tests' isolated cluster of two nodes. Direct requests and those through Ray both pass
the relay into that cluster, so their difference is Ray's."""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import aiohttp

from benchmarks.__main__ import describe_machine
from benchmarks.models import TINY_LLAMA, Adapters, Setup
from benchmarks.report import Figures
from harness.hosts import ADMIN_KEY
from harness.models import tiny_model
from harness.ray_cluster import HEAD_IP, ray_cluster
from harness.remote import Remote
from harness.seaweedfs import SeaweedFS
from harness.server import concurrently

NUM_ADAPTERS = 200
ROOM = 100
NUM_REQUESTS = 800
NUM_CLIENTS = 4
NUM_STREAMS = 8
NUM_ROUNDS = 3
IDLE_SECONDS = 2
# With these sizes a stream gets tens of tokens a second, as a large model's does on a GPU.
PACED_MODEL = {"hidden_size": 384, "intermediate_size": 2048, "num_hidden_layers": 12}


class Client:
    """Sends streamed completions to a server, or to one application of Ray's."""

    def __init__(self, session: aiohttp.ClientSession, prefix: str = "") -> None:
        self._session = session
        self._url = f"http://localhost{prefix}/v1/completions"

    async def first_token_ms(self, adapter: str | None, max_tokens: int = 1) -> float:
        """Reads the whole stream, and returns the time to its first token."""
        body = {"model": adapter, "prompt": "a fox", "max_tokens": max_tokens, "stream": True}
        start = time.perf_counter()
        async with self._session.post(self._url, json=body | {"ignore_eos": True}) as response:
            first_line = await response.content.readline()
            elapsed = time.perf_counter() - start
            rest = await response.content.read()
        assert rest.endswith(b"data: [DONE]\n\n") and b'"error"' not in rest, first_line + rest
        return elapsed * 1000


@asynccontextmanager
async def connect(remote: Any, prefix: str = "") -> AsyncIterator[Client]:
    connector = aiohttp.UnixConnector(remote.socket_path)
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        yield Client(session, prefix)


async def send_all(clients: Sequence[Client], adapters: Sequence[str], at_once: int) -> list[float]:
    """Sends a request for each adapter, to the clients in turn."""
    requests = zip(itertools.cycle(clients), adapters)
    times = []

    async def user() -> None:
        for client, adapter in requests:
            times.append(await client.first_token_ms(adapter))

    await asyncio.gather(*(user() for _ in range(at_once)))
    return times


async def adapter_loads(
    clients: Sequence[Client], servers: Sequence[Any], exponent: float, at_once: int
) -> Figures:
    """Counts the loads once warm. An adapter's popularity is its rank to the power `-exponent`."""

    def num_loads() -> float:
        name = "lorabay_adapter_load_seconds_count"
        return float(sum(server.metric(name, tier="source") for server in servers))

    generator = random.Random(0)
    names = [f"a{index}" for index in range(NUM_ADAPTERS)]
    weights = [rank**-exponent for rank in range(1, NUM_ADAPTERS + 1)]
    warm_up = generator.sample(names, NUM_ADAPTERS) + generator.choices(names, weights, k=2 * ROOM)
    await send_all(clients, warm_up, at_once)
    before = num_loads()
    times = await send_all(clients, generator.choices(names, weights, k=NUM_REQUESTS), at_once)
    return {"loads": num_loads() - before, "first token p50 ms": median(times)}


@contextmanager
def cpu_ms(cluster: Any, application: str, per: int) -> Iterator[Figures]:
    """Yields a dict that afterwards has the CPU time of Ray's processes, divided by `per`.

    What they use while idle is measured first, and subtracted."""
    groups = {
        "proxy": cluster.head.processes("ProxyActor"),
        "ingress": cluster.head.processes(f"{application}:Ingress"),
        "replicas": [
            process
            for node in cluster.nodes
            for process in node.processes(f"{application}:Replica")
        ],
    }

    def read() -> Figures:
        return {name: sum(sum(p.cpu_times()[:2]) for p in group) for name, group in groups.items()}

    figures: Figures = {}
    before_idle = read()
    time.sleep(IDLE_SECONDS)
    before = read()
    start = time.perf_counter()
    yield figures
    elapsed = time.perf_counter() - start
    for name, seconds in read().items():
        idle = (before[name] - before_idle[name]) * elapsed / IDLE_SECONDS
        figures[f"{name} CPU ms"] = (seconds - before[name] - idle) * 1000 / per


async def request_cost(cluster: Any, ingress: Client, direct: Client) -> Figures:
    """Sends requests for one resident adapter one at a time, directly and through Ray in turn."""
    await send_all([ingress, direct], ["a0"] * 20, at_once=1)
    count = 200
    with cpu_ms(cluster, "tiny", per=count) as figures:
        times = await send_all([ingress, direct], ["a0"] * 2 * count, at_once=1)
    for name, samples in (("Ray", times[::2]), ("direct", times[1::2])):
        figures[f"{name} p50 ms"] = median(samples)
        figures[f"{name} p95 ms"] = quantiles(samples, n=20)[-1]
    return figures


async def token_cost(cluster: Any, application: str, tokens: int) -> Figures:
    """Runs several long streams at once."""
    async with connect(cluster.ingress, f"/{application}") as client:
        await client.first_token_ms(None)
        with cpu_ms(cluster, application, per=NUM_STREAMS * tokens) as figures:
            start = time.perf_counter()
            await asyncio.gather(*(client.first_token_ms(None, tokens) for _ in range(NUM_STREAMS)))
    return figures | {"tokens/s of a stream": tokens / (time.perf_counter() - start)}


async def measure_costs(cluster: Any, server: Any) -> None:
    async with connect(cluster.ingress, "/tiny") as ingress, connect(server) as direct:
        for _ in range(NUM_ROUNDS):
            show("each request", await request_cost(cluster, ingress, direct))
    for _ in range(NUM_ROUNDS):
        for application in ("batched", "unbatched"):
            show(f"each token, {application}", await token_cost(cluster, application, 200))


async def measure_loads(cluster: Any, servers: Sequence[Any]) -> None:
    async with AsyncExitStack() as stack:
        balancers = {
            "round robin": [await stack.enter_async_context(connect(each)) for each in servers],
            "by adapter": [await stack.enter_async_context(connect(cluster.ingress, "/tiny"))],
        }
        for balancer, clients in balancers.items():
            for at_once in (NUM_CLIENTS, 8 * NUM_CLIENTS):
                for traffic, exponent in (("uniform", 0), ("Zipf", 1)):
                    figures = await adapter_loads(clients, servers, exponent, at_once)
                    show(f"{balancer}, {traffic}, {at_once} at once", figures)


def show(name: str, figures: Figures) -> None:
    print(
        f"{name}: {json.dumps({key: round(value, 3) for key, value in figures.items()})}",
        flush=True,
    )


def deploy(cluster: Any, args_by_name: Mapping[str, Mapping[str, Any]], num_replicas: int) -> None:
    """Starts an application under each name's path, and waits for them."""
    replica = {"name": "Replica", "num_replicas": num_replicas, "max_replicas_per_node": 1}
    applications = [
        {
            "name": name,
            "route_prefix": f"/{name}",
            "import_path": "lorabay.ray:build_app",
            "args": args,
            "deployments": [replica | {"ray_actor_options": {"num_cpus": 0}}],
        }
        for name, args in args_by_name.items()
    ]
    cluster.deploy({"applications": applications})
    for name in args_by_name:
        Remote(cluster.head, f"{HEAD_IP}:8000", f"/{name}").wait_for_replicas(num_replicas)


def run_loads(cluster: Any, setup: Setup, args: dict[str, Any]) -> None:
    room = {"max_active_adapters": ROOM, "adapter_host_memory": 0, "adapter_disk_cache": 0}
    paths = setup.adapter_paths(Adapters(NUM_ADAPTERS, ranks=[8]))
    with SeaweedFS(HEAD_IP, prefix=cluster.head.enter()) as s3:
        cluster.variables = s3.environment
        cluster.start()
        args |= room | {"adapter_registry": s3.new_registry(), "adapters_per_replica": ROOM}
        deploy(cluster, {"tiny": args}, num_replicas=2)
        servers = [cluster.server(node) for node in cluster.nodes]
        concurrently(lambda path: servers[0].upload(path.name, path).raise_for_status(), paths, 12)
        asyncio.run(measure_loads(cluster, servers))


def run_costs(cluster: Any, setup: Setup, args: dict[str, Any]) -> None:
    """Each application has one replica here, so its registry can be on that node's own disk."""
    cluster.start()
    args |= {"adapter_registry": "registry"}
    paced_model = tiny_model(setup.directory / "paced", **PACED_MODEL)
    paced = args | {"model_id": str(paced_model), "adapter_registry": "paced-registry"}
    applications = {
        "tiny": args | {"port": 3000},
        "batched": paced,
        "unbatched": paced | {"stream_interval_ms": 0},
    }
    deploy(cluster, applications, num_replicas=1)
    [node] = [node for node in cluster.nodes if node.processes("tiny:Replica")]
    server = Remote(cluster.head, f"{node.address}:3000")
    [adapter] = setup.adapter_paths(Adapters(1, ranks=[8]))
    server.upload(adapter.name, adapter).raise_for_status()
    asyncio.run(measure_costs(cluster, server))


def main() -> None:
    parts = {"loads": run_loads, "costs": run_costs}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replicas")
    parser.add_argument("part", choices=parts)
    run = parts[parser.parse_args().part]
    print(describe_machine())
    with tempfile.TemporaryDirectory() as directory, ray_cluster() as cluster:
        setup = Setup(TINY_LLAMA, Path(directory), is_tiny=False, device="cpu")
        run(cluster, setup, {"model_id": str(setup.model_path()), "speculative_tokens": 0})


if __name__ == "__main__":
    main()
