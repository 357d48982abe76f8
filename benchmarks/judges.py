"""How soon eight judges of a new conversation answer, as aLoRAs and as plain adapters."""

import random
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.shared import VOCABULARY, Setup, in_turns, make_adapters, ratio, serve, warm
from harness.adapters import edit_config
from harness.server import concurrently

JUDGES, CONVERSATION, QUESTION, VERDICT = 8, 2000, 8, 4


def run(setup: Setup) -> None:
    adapters = make_adapters(setup.model, setup.folder, 2 * JUDGES)
    kinds = {"plain": adapters[:JUDGES], "aLoRA": adapters[JUDGES:]}
    questions = [random.choices(range(VOCABULARY), k=QUESTION) for _ in range(JUDGES)]
    for adapter, question in zip(kinds["aLoRA"], questions, strict=True):
        edit_config(adapter, alora_invocation_tokens=question)
    with serve(setup.model, "--adapter-dir", setup.folder) as server:

        def seconds(judges: list[Path]) -> float:
            conversation, start = (
                random.choices(range(VOCABULARY), k=CONVERSATION),
                time.perf_counter(),
            )
            ask = partial(server.complete, max_tokens=VERDICT, ignore_eos=True)
            concurrently(lambda n: ask(conversation + questions[n], judges[n]), range(JUDGES))
            return time.perf_counter() - start

        warm(server, adapters)
        times = in_turns(
            setup.rounds, {name: partial(seconds, each) for name, each in kinds.items()}
        )
    for name, figures in times.items():
        print(
            f"{name:<8}{median(figures):>8.2f} s{ratio(times['plain'], figures):>8.1f} times sooner"
        )
