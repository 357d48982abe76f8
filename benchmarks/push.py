"""From the start of a push to the new version's first token, and a stream beside it."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

from benchmarks.shared import Setup, serve
from harness.adapters import make_adapter
from harness.reference import load_peft
from lorabay import Client

PUSHES = 5  # in a round


def run(setup: Setup) -> None:
    folder = make_adapter(setup.model, setup.folder / "adapter", r=16, strength=0.02)
    sources = {"folder": folder, "live model": load_peft(setup.model, folder)}
    print(f"{'':<12}{'beside':<10}median s  longest s  median gap ms  longest gap ms")
    with serve(setup.model, "--adapter-registry", setup.folder / "registry") as server:
        for name, source in sources.items():
            push = partial(_seconds_to_first_token, Client(server.url), source)
            push()
            alone = [push() for _ in range(PUSHES * setup.rounds)]
            print(f"{name:<12}{'nothing':<10}{median(alone):>8.2f}{max(alone):>11.2f}")
            times, gaps = zip(*(_beside_a_stream(server, push) for _ in alone), strict=True)
            usual, longest = median(gap for some in gaps for gap in some), [*map(max, gaps)]
            print(
                f"{name:<12}{'a stream':<10}{median(times):>8.2f}{max(times):>11.2f}"
                f"{1000 * usual:>15.1f}{1000 * max(longest):>16.1f}"
                f"  (in the median push {1000 * median(longest):.1f})"
            )


def _seconds_to_first_token(client: Client, source: Any) -> float:
    start = time.perf_counter()
    version = client.push("policy", source)
    [output] = client.generate("Hello", "policy", max_tokens=1)
    assert output.adapter_version == version
    return time.perf_counter() - start


def _beside_a_stream(server: Any, push: Any) -> tuple[float, list[float]]:
    with ThreadPoolExecutor() as pool, server.stream("Hello", max_new_tokens=4000) as events:
        next(events)
        arrivals, pushing = [time.perf_counter()], pool.submit(push)
        for _ in events:
            arrivals.append(time.perf_counter())
            if pushing.done() and len(arrivals) >= 100:
                break
    return pushing.result(), [later - earlier for earlier, later in pairwise(arrivals)]
