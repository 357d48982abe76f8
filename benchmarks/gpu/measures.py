"""Drives a shard as the router would. Each measure is the median of several runs."""

import random
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.gpu.weights import RandomCheckpoint, copy, random_adapter
from benchmarks.gpu.workload import DTYPE, RANK, Workload
from harness.driver import Driver, Request

ROUNDS, WAVES = 3, 3
MIXED_RANKS = (8, 16, 8, 32, 64)
# For each request its adapter's handle, or None for the base model.
Handles = Sequence[int | None]


class Measures:
    def __init__(self, workload: Workload, scratch: Path) -> None:
        torch.set_num_threads(1)  # as in a server
        self._workload, self._requests = workload, WAVES * workload.at_once
        settings = workload.settings | {"device": workload.device.type, "dtype": "bfloat16"}
        self._driver = driver = Driver(RandomCheckpoint(workload), scratch, **settings)
        adapter = random_adapter(driver.shard.loader, RANK, ["_proj"])
        self.adapter_bytes = adapter.layout.size
        # A few more than the pool holds.
        count = max(driver.info.pool_bytes // self.adapter_bytes + 10, 32)
        self._adapters: list[int] = [driver.add(copy(adapter)) for _ in range(count)]

    def weight_bytes(self) -> int:
        """What a decode reads: every matrix but the embedding."""
        sites = self._driver.shard.loader.sites
        shapes = [site.shape for site in sites if site.kind == "linear"]
        return sum(outputs * inputs for outputs, inputs in shapes) * DTYPE.itemsize

    def speeds(self, counts: Sequence[int]) -> dict[int, float]:
        """Output tokens per second, by the number of different adapters in the batch."""
        self._run(self._adapters[: max(counts)], output=2)
        every = range(self._requests)
        runs = {n: [self._adapters[i % n] if n else None for i in every] for n in counts}
        return self._in_turns([runs] * ROUNDS)

    def speeds_by_registered(self) -> dict[int, float]:
        """With five adapters in a batch: always the same, or always others, not yet loaded."""
        few, many, loader = len(MIXED_RANKS), self._workload.registered, self._driver.shard.loader
        originals = [random_adapter(loader, rank, ["q_proj", "v_proj"]) for rank in MIXED_RANKS]
        fives = [[self._driver.add(copy(each)) for each in originals] for _ in range(many // few)]
        same, *others = random.Random(0).sample(fives, 1 + ROUNDS * WAVES)
        self._run(same, output=2)

        def wave(five: list[int]) -> list[int]:
            return [five[index % few] for index in range(self._workload.at_once)]

        def unseen() -> list[int]:
            return [handle for _ in range(WAVES) for handle in wave(others.pop())]

        return self._in_turns([{few: wave(same) * WAVES, many: unseen()} for _ in range(ROUNDS)])

    def decode_seconds(self, with_adapter: bool) -> float:
        (request,) = self._run([self._adapters[0] if with_adapter else None])
        return float(median(later - earlier for earlier, later in pairwise(request.times[1:])))

    def first_token_seconds(self) -> tuple[float, float]:
        """Warm, and cold in a pool that is full of idle adapters."""
        for handle in self._adapters:
            self._run([handle], output=1)

        def seconds(handle: int) -> float:
            (request,) = self._run([handle], output=1)
            return float(request.times[1] - request.times[0])

        evictions = self._driver.evictions
        pairs = [(seconds(handle), seconds(handle)) for handle in self._adapters[:9]]
        assert self._driver.evictions - evictions == len(pairs)
        cold, warm = map(median, zip(*pairs, strict=True))
        return warm, cold

    def _in_turns(self, rounds: Sequence[Mapping[int, Handles]]) -> dict[int, float]:
        speeds = [{name: self._speed(run) for name, run in runs.items()} for runs in rounds]
        return {name: median(each[name] for each in speeds) for name in speeds[0]}

    def _speed(self, handles: Handles) -> float:
        start = time.perf_counter()
        tokens = sum(len(request.output) for request in self._run(handles))
        return tokens / (time.perf_counter() - start)

    def _run(self, handles: Handles, output: int | None = None) -> list[Any]:
        workload = self._workload
        prompts = workload.prompts(len(handles)).tolist()
        requests = [
            Request(prompt, output or workload.output, handle)
            for prompt, handle in zip(prompts, handles, strict=True)
        ]
        self._driver.run(requests, workload.at_once)
        return requests
