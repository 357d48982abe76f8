"""Variants of the workload `many`, to show that its speed is no special case."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.machine import Machine
from benchmarks.shared import (
    PROMPT,
    Requests,
    Setup,
    in_turns,
    llama_1b,
    load,
    make_adapters,
    random_model,
    ratio,
    serve,
    warm,
)


def run(setup: Setup) -> None:
    folder, large = setup.folder, random_model(llama_1b(), setup.model, setup.folder / "large")
    plain = make_adapters(setup.model, folder / "plain", 64)
    dora = make_adapters(setup.model, folder / "dora", 32, use_dora=True)
    for_large = make_adapters(large, folder / "for-large", 16)
    with (
        serve(setup.model, "--adapter-dir", folder) as server,
        serve(large, "--adapter-dir", folder) as large_server,
    ):
        warm(server, plain + dora)
        warm(large_server, for_large)
        machine = Machine()

        def variant(
            requests: Requests, at_once: int = 16, model: Path = setup.model, **shape: Any
        ) -> tuple[Callable[[], float], Callable[[], float]]:
            """Its speed and its limit."""
            target = large_server if model == large else server
            prompt = shape.get("prompt_tokens", PROMPT)
            limit = partial(machine.limit, model, requests, at_once, prompt)
            return lambda: load(target, requests, at_once, **shape).tokens_per_second, limit

        variants = {
            "many": variant(plain[:32]),
            "streamed": variant(plain[:32], stream=True),
            "top_p 0.9": variant(plain[:32], temperature=1.0, top_p=0.9),
            "DoRA": variant(dora),
            "64 at a time": variant(plain, 64),
            "2,000-token prompts": variant(plain[:8], 8, prompt_tokens=2000),
            "1B model": variant(for_large, model=large),
        }
        runs = {name: run for name, (run, _) in variants.items()}
        speeds = in_turns(setup.rounds, runs, machine.probe)
    print(machine)
    print(f"{'':<22}{'tokens/s':>10}{'of many':>10}{'of limit':>10}")
    for name, figures in speeds.items():
        speed, kept = median(figures), ratio(figures, speeds["many"])
        print(f"{name:<22}{speed:>10.1f}{kept:>10.0%}{speed / variants[name][1]():>10.0%}")
