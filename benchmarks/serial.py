"""What would stop a shard from scaling: the share of its steps on one thread, and `top_p`."""

import random
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.checkpoints import large_adapters, large_model
from benchmarks.shared import (
    OUTPUT,
    PROMPT,
    VOCABULARY,
    Setup,
    in_turns,
    llama_1b,
    make_adapters,
    ratio,
)
from harness.driver import Driver, Request
from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.models.loader import open_checkpoint

SAMPLINGS = {"greedy": {}, "top_p 0.9": {"temperature": 1.0, "top_p": 0.9}}


def run(setup: Setup) -> None:
    folder, config = setup.folder, llama_1b(VOCABULARY)
    _report(
        setup, "135M", open_checkpoint(str(setup.model)), make_adapters(setup.model, folder, 16)
    )
    large = open_checkpoint(
        str(large_model(config, setup.model, folder / "model")), quantize="int4"
    )
    _report(setup, "1B, int4", large, large_adapters(config, folder / "large"))


def _report(setup: Setup, name: str, checkpoint: Checkpoint, adapters: Sequence[Path]) -> None:
    driver = Driver(checkpoint, setup.folder / name, dtype="bfloat16")
    driver.preload(handles := [*map(driver.download, adapters)])
    for some in (handles, handles[1:2]):
        cpu, start = driver.shard.backend.cpu, time.perf_counter()
        before = cpu.parallel_seconds
        runs = {key: partial(_speed, driver, some, each) for key, each in SAMPLINGS.items()}
        greedy, sampled = in_turns(setup.rounds, runs).values()
        serial = 1 - (cpu.parallel_seconds - before) / (time.perf_counter() - start)
        print(
            f"{name}, {len(some)} at a time: {serial:.1%} on one thread; "
            f"top_p keeps {ratio(sampled, greedy):.1%}"
        )


def _speed(driver: Any, handles: Sequence[int], sampling: dict[str, float]) -> float:
    prompts = [random.choices(range(VOCABULARY), k=PROMPT) for _ in handles]
    requests = [Request(p, OUTPUT, id, sampling) for p, id in zip(prompts, handles, strict=True)]
    start = time.perf_counter()
    driver.run(requests)
    return len(requests) * OUTPUT / (time.perf_counter() - start)
