"""The speed of decoding with drafts and without, for three kinds of work."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import median
from threading import Barrier
from typing import Any

from benchmarks.habits import STEPS, WORK, train
from benchmarks.shared import Setup, ratio
from harness.server import Server

AT_ONCE = (1, 4, 16)
REQUESTS = {1: 4, 4: 8, 16: 16}  # in a round
EARLIER_REPLIES = 50
ACCEPTED, DRAFTED = "lorabay_accepted_draft_tokens_total", "lorabay_draft_tokens_total"


def run(setup: Setup) -> None:
    flags = setup.model, "--adapter-dir", setup.folder
    print(f"{'':<8}{'at once':>8}{'off':>8}{'on':>8}{'times':>8}{'accepted':>10}")
    for name, kind in WORK.items():
        examples, is_chat = kind(), name == "chat"
        adapter = train(setup.model, examples, setup.folder / name, 4 if is_chat else STEPS)
        questions = (question for question, _ in examples)
        options = {"temperature": 1, "max_tokens": 64} if is_chat else {"temperature": 0}
        with Server(*flags, "--speculative-tokens", 0) as off, Server(*flags) as on:
            earlier = list(islice(questions, EARLIER_REPLIES if name == "JSON" else 1))
            for server in (off, on):
                _decode(server, adapter, earlier, 16, options)
            for at_once in AT_ONCE:
                speeds, before = dict[Any, list[float]](), [on.metric(ACCEPTED), on.metric(DRAFTED)]
                for _ in range(setup.rounds):
                    some, texts = list(islice(questions, REQUESTS[at_once])), []
                    assert len(some) == REQUESTS[at_once], "too many rounds for these examples"
                    for server in (off, on):
                        speed, answers = _decode(server, adapter, some, at_once, options)
                        speeds.setdefault(server, []).append(speed)
                        texts.append(answers)
                    assert texts[0] == texts[1]
                accepted, drafted = on.metric(ACCEPTED) - before[0], on.metric(DRAFTED) - before[1]
                print(
                    f"{name:<8}{at_once:>8}{median(speeds[off]):>8.0f}{median(speeds[on]):>8.0f}"
                    f"{ratio(speeds[on], speeds[off]):>8.2f}{f'{accepted:.0f}/{drafted:.0f}':>10}",
                    flush=True,
                )


def _decode(
    server: Any, adapter: Path, questions: Sequence[str], at_once: int, options: dict[str, Any]
) -> tuple[float, list[str]]:
    """Output tokens per second, and the answers.

    Requests start in waves. A wave's time runs from when all have their first token, so that no
    prompt counts, to when the last has ended.
    """

    def ask(question: str, start: Barrier) -> tuple[list[float], str]:
        start.wait()
        chunks = server.openai.chat.completions.create(
            model=str(adapter),
            messages=[{"role": "user", "content": question}],
            **{"max_tokens": 200, "seed": 0, "stream": True} | options,
        )
        pieces = [(time.perf_counter(), chunk.choices[0].delta.content or "") for chunk in chunks]
        return [moment for moment, _ in pieces], "".join(text for _, text in pieces)

    tokens, seconds, answers = 0, 0.0, list[str]()
    with ThreadPoolExecutor(at_once) as pool:
        for first in range(0, len(questions), at_once):
            wave = questions[first : first + at_once]
            times, texts = zip(*pool.map(ask, wave, [Barrier(len(wave))] * len(wave)), strict=True)
            start = max(own[0] for own in times)
            tokens += sum(moment > start for own in times for moment in own)
            seconds += max(own[-1] for own in times) - start
            answers += texts
    return tokens / seconds, answers
