"""The time from launch to healthy, and the CPU that an idle server uses."""

import time
from statistics import median
from typing import Any

from benchmarks.shared import Setup, processes, serve

IDLE_SECONDS = 10


def run(setup: Setup) -> None:
    launches, idle = [], []
    for _ in range(setup.rounds):
        start = time.perf_counter()
        with serve(setup.model) as server:
            server.http.get("/health").raise_for_status()
            launches.append(time.perf_counter() - start)
            server.generate("Hello")
            before = _cpu_seconds(server)
            time.sleep(IDLE_SECONDS)
            idle.append((_cpu_seconds(server) - before) / IDLE_SECONDS)
    print(f"healthy after {median(launches):.1f} s; idle, it uses {median(idle):.2%} of one core")


def _cpu_seconds(server: Any) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes(server))
