"""Drives a shard as the router would."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.gpu.weights import RandomCheckpoint, copy, random_adapter
from benchmarks.gpu.workload import DTYPE, RANK, Handles, Workload
from harness.driver import Driver

ROUNDS, WAVES = 3, 2
MIXED_RANKS = (8, 16, 8, 32, 64)
# The adapters are copies of these in turn, so that a row with its neighbour's is wrong.
ORIGINALS = ("0", "1")


class Measures:
    def __init__(self, workload: Workload, scratch: Path, count: int) -> None:
        self._workload = workload
        settings = workload.settings | {"device": workload.device, "dtype": "bfloat16"}
        start = time.perf_counter()
        self._driver = driver = Driver(RandomCheckpoint(workload), scratch, **settings)
        self.start_seconds = time.perf_counter() - start
        self._originals = [
            random_adapter(workload, driver.shard.loader, n, RANK) for n in ORIGINALS
        ]
        self.adapter_bytes = self._originals[0].layout.size
        self._adapters: list[int] = []
        self._add_adapters(count)
        self._run(workload.uniform(self._adapters, output=2))

    def original(self, handle: int) -> str:
        return ORIGINALS[self._adapters.index(handle) % len(ORIGINALS)]

    def weight_bytes(self) -> int:
        """What a decode of one row reads: not the embedding, nor the experts that it leaves out."""
        config, target_modules = self._workload.config, self._driver.shard.loader.target_modules
        unread = target_modules.embed_tokens.shape[0] * target_modules.tokens.shape[1]
        for site in target_modules:
            if site.kind == "experts" and not site.name.endswith("gate_up_proj"):
                idle = site.num_experts - config["num_experts_per_tok"]
                unread += idle * site.shape[0] * site.shape[1]
        return int(self._driver.info.weight_bytes - unread * DTYPE.itemsize)

    def speeds(self, counts: Sequence[int]) -> dict[int, float]:
        """Output tokens per second, by the number of different adapters in the batch."""
        runs = {count: self._handles(count, self._workload.at_once) for count in counts}
        return self._in_turns([runs] * ROUNDS)

    def traffic(self, count: int, rate: float | None = None) -> list[Any]:
        """The answered requests. Without a `rate`, one arrives whenever another ends."""
        handles = self._handles(count, WAVES * self._workload.at_once)
        return self._run(self._workload.mixed(handles, rate))

    def decode_seconds(self, count: int) -> float:
        (request,) = self._run(self._workload.uniform(self._handles(count, 1)))
        return float(median(later - earlier for earlier, later in pairwise(request.times[1:])))

    def first_token_seconds(self) -> tuple[float, float]:
        """Warm, and cold in a pool that is full of idle adapters."""
        self._add_adapters(self._driver.info.pool_bytes // self.adapter_bytes + 10)

        def seconds(handle: int) -> float:
            (request,) = self._run(self._workload.uniform([handle], output=1))
            return float(request.times[1] - request.times[0])

        for handle in self._adapters:
            seconds(handle)
        evictions = self._driver.evictions
        pairs = [(seconds(handle), seconds(handle)) for handle in self._adapters[:9]]
        assert self._driver.evictions - evictions == len(pairs)
        cold, warm = map(median, zip(*pairs, strict=True))
        return warm, cold

    def speeds_by_registered(self) -> dict[int, float]:
        """With five adapters in a batch: always the same, or always others, not yet loaded."""
        few, many, loader = len(MIXED_RANKS), self._workload.registered, self._driver.shard.loader
        workload = replace(self._workload, modules=["q_proj", "v_proj"])
        originals = [random_adapter(workload, loader, "", rank) for rank in MIXED_RANKS]
        fives = [[self._driver.add(copy(each)) for each in originals] for _ in range(many // few)]
        same, *others = random.Random(0).sample(fives, 1 + ROUNDS * WAVES)
        self._run(workload.uniform(same, output=2))

        def wave(five: list[int]) -> list[int]:
            return [five[index % few] for index in range(workload.at_once)]

        def unseen() -> list[int]:
            return [handle for _ in range(WAVES) for handle in wave(others.pop())]

        return self._in_turns([{few: wave(same) * WAVES, many: unseen()} for _ in range(ROUNDS)])

    def _add_adapters(self, total: int) -> None:
        for index in range(len(self._adapters), total):
            original = self._originals[index % len(ORIGINALS)]
            self._adapters.append(self._driver.add(copy(original)))

    def _handles(self, count: int, requests: int) -> Handles:
        return [self._adapters[index % count] if count else None for index in range(requests)]

    def _in_turns(self, rounds: Sequence[Mapping[int, Handles]]) -> dict[int, float]:
        speeds = [
            {name: speed(self._run(self._workload.uniform(run))) for name, run in runs.items()}
            for runs in rounds
        ]
        return {name: median(each[name] for each in speeds) for name in speeds[0]}

    def _run(self, requests: list[Any]) -> list[Any]:
        self._driver.run(requests, self._workload.at_once)
        return requests


def speed(requests: Sequence[Any]) -> float:
    """Output tokens per second."""
    times = [time for request in requests for time in request.times]
    return float(sum(len(request.output) for request in requests) / (max(times) - min(times)))
