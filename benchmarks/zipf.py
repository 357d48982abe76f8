"""1,000 adapters of Zipf popularity in host memory, against 32 that stay in the pool."""

import random
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.shared import Setup, load, make_adapters, rank, ratio, serve, warm

COUNT, REQUESTS, AT_ONCE = 1000, 96, 16


def run(setup: Setup) -> None:
    adapters = make_adapters(setup.model, setup.folder, COUNT)
    weights = [1 / place for place in range(1, COUNT + 1)]
    with serve(
        setup.model, "--adapter-dir", setup.folder, "--adapter-host-memory", "14GB"
    ) as server:

        def resident() -> set[Path]:
            entries = server.status()["adapters"]
            assert len(entries) == COUNT and all(entry["state"] != "disk" for entry in entries)
            return {Path(entry["id"]) for entry in entries if entry["state"] == "resident"}

        warm(server, adapters[::-1])
        speeds, few_speeds, misses = [], [], 0
        for _ in range(setup.rounds):
            # The pool is left as long traffic of this kind would leave it.
            warm(server, random.choices(adapters, weights, k=COUNT // 2))
            requests = random.choices(adapters, weights, k=REQUESTS)
            misses += len(set(requests) - resident())
            speeds.append(load(server, requests, AT_ONCE).tokens_per_second)
            warm(server, adapters[:32])
            few = _stand_ins(requests, adapters[:32])
            few_speeds.append(load(server, few, AT_ONCE).tokens_per_second)
        print(
            f"{len(resident())} resident; {misses / REQUESTS / setup.rounds:.0%} of requests miss"
        )
    print(
        f"{COUNT} adapters {median(speeds):.1f} tokens/s, 32 adapters {median(few_speeds):.1f}: "
        f"{ratio(speeds, few_speeds):.1%}"
    )


def _stand_ins(requests: Sequence[Path], few: Sequence[Path]) -> list[Path]:
    """As many different ones in each batch, and as near as can be of the same ranks."""
    result = []
    for first in range(0, len(requests), AT_ONCE):
        batch, free, chosen = requests[first : first + AT_ONCE], list(few), {}
        for adapter in dict.fromkeys(batch):
            chosen[adapter] = min(free, key=lambda other: abs(rank(other) - rank(adapter)))
            free.remove(chosen[adapter])
        result += [chosen[adapter] for adapter in batch]
    return result
