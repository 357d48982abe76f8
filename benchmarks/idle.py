"""What idle names cost: a step, the start, a shard's death, and requests beside a listing."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from hashlib import sha256
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.shared import Setup, in_turns, ratio, serve
from harness.adapters import make_adapter
from harness.models import tiny_model
from harness.server import wait_until

COUNTS = (10, 1_000, 10_000, 100_000)
STEPS = 4000
UNLOADED, LISTERS = 10_000, 4


def run(setup: Setup) -> None:
    """On a tiny model, so that the router's share shows."""
    model = tiny_model(setup.folder / "model")
    adapter = make_adapter(model, setup.folder / "adapter", r=1, target_modules=["q_proj"])
    with ExitStack() as running:
        servers, starts = {}, {}
        for count in COUNTS:
            catalog = setup.folder / f"{count}.json"
            catalog.write_text(json.dumps({f"n{index}": str(adapter) for index in range(count)}))
            began = time.perf_counter()
            servers[count] = running.enter_context(serve(model, "--adapter-catalog", catalog))
            starts[count] = time.perf_counter() - began
        runs = {count: partial(_router_microseconds, server) for count, server in servers.items()}
        steps = in_turns(setup.rounds, runs, lambda: None)
        print("   names  in memory  step µs  of the first  start s  resumed s  restored s")
        for count, server in servers.items():
            held, (resumed, restored) = len(server.status()["adapters"]), _recovery(server)
            print(
                f"{count:>8}{held:>11}{median(steps[count]):>9.0f}"
                f"{ratio(steps[count], steps[COUNTS[0]]):>14.2f}"
                f"{starts[count]:>9.1f}{resumed:>11.1f}{restored:>12.1f}",
                flush=True,
            )
    _listing(model, adapter, setup.folder / "registry")


def _router_microseconds(server: Any) -> float:
    router = psutil.Process(server.process.pid)
    before = sum(router.cpu_times()[:2])
    server.generate("a fox", "n0", max_new_tokens=STEPS, details=False)
    return (sum(router.cpu_times()[:2]) - before) / STEPS * 1e6


def _recovery(server: Any) -> tuple[float, float]:
    """The seconds until a request is served again, and until every idle name is back."""
    host_bytes = partial(server.metric, "lorabay_tier_used_bytes", tier="host")
    before, began = host_bytes(), time.perf_counter()
    server.shard().kill()
    wait_until(lambda: not server.is_healthy(), "the death is noticed")
    server.generate("a fox", "n0", max_new_tokens=1)
    resumed = time.perf_counter() - began
    while host_bytes() < before:
        time.sleep(0.25)
    return resumed, time.perf_counter() - began


def _listing(model: Path, adapter: Path, registry: Path) -> None:
    registry.mkdir()
    for name in map(str, range(UNLOADED)):
        record = {"format_version": 1, "name": name, "path": None, "version": 1}
        (registry / f"{sha256(name.encode()).hexdigest()}.json").write_text(json.dumps(record))
    flags = ("--adapter-registry", registry, "--lora-modules", f"a={adapter}")
    with serve(model, *flags) as server, ThreadPoolExecutor(LISTERS) as pool:
        done = threading.Event()

        def keep_listing() -> None:
            while not done.wait(0.05):
                server.names()

        def milliseconds() -> float:
            began = time.perf_counter()
            server.generate("a fox", "a")
            return (time.perf_counter() - began) * 1e3

        alone = median(milliseconds() for _ in range(100))
        listers = [pool.submit(keep_listing) for _ in range(LISTERS)]
        beside = median(milliseconds() for _ in range(100))
        done.set()
        for lister in listers:
            lister.result()
    print(
        f"With {UNLOADED} unloaded names in a registry, a request takes {alone:.0f} ms, "
        f"and {beside:.0f} ms while {LISTERS} clients list /v1/models"
    )
