"""Output tokens per second, in turns with transformers + PEFT."""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.shared import MB, VOCABULARY, load, make_adapters, memory
from harness.reference import load_peft
from harness.server import Server

PROMPT, OUTPUT = 128, 64


def run(model: Path, folder: Path, rounds: int) -> None:
    adapters = make_adapters(model, folder, 32)
    peft = load_peft(model, adapters[0], dtype=torch.bfloat16)
    for adapter in adapters:
        peft.load_adapter(adapter, adapter.name, autocast_adapter_dtype=False)
    workloads: dict[str, tuple[Sequence[Path | None], int]] = {
        "many": (adapters, 16),
        "base": ([None] * 32, 16),
        "single": ([adapters[1]] * 3, 1),
    }
    speeds = defaultdict(list)
    with Server(model, "--adapter-dir", folder) as server:
        print("kernels:", server.http.get("/info").json()["kernels"])
        load(server, adapters, 32, 16, prompt_tokens=8, output_tokens=2)
        _peft_speed(peft, adapters[:2], 2, output=2)
        for name, (requests, at_once) in workloads.items():
            for _ in range(rounds):
                ours = load(server, [path or model for path in requests], len(requests), at_once)
                speeds[name].append((ours.tokens_per_second, _peft_speed(peft, requests, at_once)))
            if name == "many":
                print(f"memory after {rounds} rounds of many: {memory(server) / MB:.0f} MB")

    print(f"{'tokens/s':<10}{'lorabay':>10}{'PEFT':>10}{'ratio':>10}")
    for name, pairs in speeds.items():
        medians = map(median, zip(*((a, b, a / b) for a, b in pairs), strict=True))
        print(f"{name:<10}" + "".join(f"{value:>10.1f}" for value in medians))


def _peft_speed(
    peft: Any, requests: Sequence[Path | None], at_once: int, output: int = OUTPUT
) -> float:
    """In process and in fixed batches, with PEFT's own mixed-adapter batching."""
    start = time.perf_counter()
    for first in range(0, len(requests), at_once):
        names = [path.name if path else "__base__" for path in requests[first : first + at_once]]
        prompts = torch.randint(VOCABULARY, (len(names), PROMPT))
        tokens = peft.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            adapter_names=names,
            min_new_tokens=output,
            max_new_tokens=output,
            do_sample=False,
        )
        assert tokens.shape[1] == PROMPT + output
    return len(requests) * output / (time.perf_counter() - start)
