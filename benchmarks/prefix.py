"""The time to the first token, with a 1,000-token prefix that is new and then repeated."""

import random
import time
from statistics import median

from benchmarks.shared import VOCABULARY, Setup, serve
from harness.adapters import make_adapter

PREFIX, SUFFIX = 1000, 16


def run(setup: Setup) -> None:
    model, folder, rounds = setup.model, setup.folder, setup.rounds
    adapter = make_adapter(model, folder / "adapter", r=16, strength=0.02)
    with serve(model, "--adapter-dir", folder) as server:

        def first_token_ms(prefix: list[int]) -> float:
            prompt, start = prefix + _tokens(SUFFIX), time.perf_counter()
            server.complete(prompt, adapter, max_tokens=1)
            return 1000 * (time.perf_counter() - start)

        first_token_ms(_tokens(PREFIX))
        prefixes = [_tokens(PREFIX) for _ in range(rounds)]
        new, repeated = (median(map(first_token_ms, prefixes)) for _ in range(2))
    print(f"new {new:.0f} ms, repeated {repeated:.0f} ms: {new / repeated:.1f} times sooner")


def _tokens(count: int) -> list[int]:
    return random.choices(range(VOCABULARY), k=count)
