"""Defines the workloads that send many requests and measure their throughput."""

import random
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.contenders import MB, Contender, Lorabay, Request
from benchmarks.models import Adapters, Setup, adapter_rank
from benchmarks.report import Figures
from harness.server import concurrently

TOP_P = 0.9
SAMPLED = {"temperature": 1.0, "top_p": TOP_P}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass(frozen=True)
class Load:
    """Sends fresh random prompts to /v1/completions. The requests take the adapters in turn."""

    adapters: Adapters | None
    requests: int
    concurrency: int
    prompt_tokens: int = 128
    output_tokens: int = 64
    fields: Mapping[str, Any] = field(default_factory=dict)  # of each body
    first_fields: Mapping[str, Any] = field(default_factory=dict)  # of the first body alone
    # Varies prompts from 1/8 to 4 times their length and outputs from 1/4 to 7/4 times, and makes
    # half of the requests sample with top-p. Every run has the same lengths.
    mixed: bool = False

    def __call__(self, contender: Contender) -> Figures:
        return self.run(contender, self.make_requests(contender.setup))

    def run(self, contender: Contender, requests: Sequence[Request]) -> Figures:
        report = contender.generate(requests, self.concurrency)
        assert not report.errors, report.errors[0]
        assert report.output_tokens == sum(request.output_tokens for request in requests)
        figures = {
            "tokens/s": report.tokens_per_second,
            "seconds": report.seconds,
            "output tokens": report.output_tokens,
        }
        for name, percentiles in report.latencies_ms().items():
            if name != "request":
                figures[f"{name.replace('_', ' ')} p50 ms"] = percentiles["p50"]
                figures[f"{name.replace('_', ' ')} p99 ms"] = percentiles["p99"]
        return figures

    def make_requests(self, setup: Setup, adapters: Sequence[Path | None] = ()) -> list[Request]:
        """Makes the requests of one run, or one request for each of the given adapters."""
        lengths = random.Random(0)
        requests: list[Request] = []
        for adapter in adapters or _take_in_turn(setup, self.adapters, self.requests):
            prompt_tokens = setup.size(self.prompt_tokens, tiny=16)
            output_tokens = setup.size(self.output_tokens, tiny=8)
            fields = self.fields if requests else {**self.fields, **self.first_fields}
            if self.mixed:
                prompt_tokens = max(round(prompt_tokens * 2 ** lengths.uniform(-3, 2)), 1)
                output_tokens = round(output_tokens * lengths.uniform(0.25, 1.75))
                if len(requests) % 4 >= 2:
                    fields = {**fields, **SAMPLED, "seed": len(requests)}
            prompt = setup.random_tokens(prompt_tokens)
            requests.append(Request(adapter, prompt, output_tokens, fields))
        return requests


def warm_up(contender: Contender, adapters: Sequence[Path | None]) -> None:
    """Sends a short request for each adapter, in order."""
    load = Load(None, len(adapters), concurrency=16, prompt_tokens=2, output_tokens=2)
    load.run(contender, load.make_requests(contender.setup, adapters))


def arrivals(lorabay: Lorabay, load: Load, utilization: float) -> Figures:
    """Streams requests that arrive at random, at a share of the rate that the base model serves."""
    base_speed = replace(load, adapters=None)(lorabay)["tokens/s"]
    rate = utilization * base_speed / lorabay.setup.size(load.output_tokens, tiny=8)
    delays = random.Random(0)
    seconds = 0.0
    requests = []
    for request in replace(load, fields=STREAMED).make_requests(lorabay.setup):
        seconds += delays.expovariate(rate)
        requests.append(replace(request, arrival_seconds=seconds))
    figures = load.run(lorabay, requests)
    return {"first token p50 ms": figures["first token p50 ms"], "requests/s": rate} | figures


def soak(lorabay: Lorabay, load: Load, seconds: int) -> Figures:
    """Repeats a load, and measures how its speed and the shard's memory change."""
    deadline = time.monotonic() + lorabay.setup.size(seconds, tiny=0)
    speeds = [load(lorabay)["tokens/s"]]
    first_rss = lorabay.shard().memory_info().rss
    while time.monotonic() < deadline:
        speeds.append(load(lorabay)["tokens/s"])
    return {
        "tokens/s": median(speeds),
        "slowest tokens/s": min(speeds),
        "repeats": len(speeds),
        "shard's growth MB": (lorabay.shard().memory_info().rss - first_rss) / MB,
    }


def choices(lorabay: Lorabay, context_tokens: int, concurrency: int | None) -> Figures:
    """Times four choices after one new context, with and without their prompt logprobs.

    Without a `concurrency`, they are one request, as lm-evaluation-harness sends them.
    """
    setup = lorabay.setup

    def seconds(**fields: Any) -> float:
        context = setup.random_tokens(setup.size(context_tokens, tiny=70))
        prompts = [context + setup.random_tokens(5) for _ in range(4)]
        start = time.perf_counter()
        concurrently(
            lambda prompt: lorabay.server.complete(prompt, max_tokens=1, **fields),
            prompts if concurrency else [prompts],
            concurrency,
        )
        return time.perf_counter() - start

    unscored = seconds()
    scored = seconds(echo=True, logprobs=1)
    return {"scored / unscored": scored / unscored, "scored s": scored, "unscored s": unscored}


def zipf(lorabay: Lorabay, load: Load, num_resident: int) -> Figures:
    """Draws adapters with Zipf popularity, and compares that with a few that stay in the pool."""
    assert load.adapters
    setup = lorabay.setup
    adapters = setup.adapter_paths(load.adapters)
    if not lorabay.adapter_states().keys() >= set(adapters):
        warm_up(lorabay, adapters[::-1])
    weights = [1 / rank for rank in range(1, len(adapters) + 1)]
    # This leaves the pool as long traffic of this kind would.
    warm_up(lorabay, random.choices(adapters, weights, k=len(adapters) // 2))
    states = lorabay.adapter_states()
    tiers = Counter(states[adapter] for adapter in adapters)
    assert tiers["resident"] + tiers["host"] == len(adapters), "host memory must hold them all"

    drawn = random.choices(adapters, weights, k=setup.size(load.requests, tiny=6))
    figures = load.run(lorabay, load.make_requests(setup, drawn))
    warm_up(lorabay, adapters[:num_resident])
    stand_ins = _stand_ins(drawn, adapters[:num_resident], load.concurrency)
    resident_speed = load.run(lorabay, load.make_requests(setup, stand_ins))["tokens/s"]
    return figures | {
        f"of the speed with {num_resident}": figures["tokens/s"] / resident_speed,
        "resident": tiers["resident"],
        "miss rate": sum(states[adapter] != "resident" for adapter in set(drawn)) / len(drawn),
    }


def adapter_waves(lorabay: Lorabay, load: Load, per_wave: int, are_new: bool) -> Figures:
    """Gives each wave of requests `per_wave` adapters: always the same, or ones in host memory."""
    assert load.adapters
    setup = lorabay.setup
    adapters = setup.adapter_paths(load.adapters)
    per_wave = setup.size(per_wave, tiny=2)
    if not lorabay.adapter_states().keys() >= set(adapters):
        warm_up(lorabay, adapters)
    groups = [adapters[first : first + per_wave] for first in range(0, len(adapters), per_wave)]
    if are_new:
        states = lorabay.adapter_states()
        groups = [group for group in groups if all(states[path] == "host" for path in group)]
        assert groups, "every adapter is in the pool"
        random.shuffle(groups)
    else:
        groups = groups[:1]
        warm_up(lorabay, groups[0])
    order = []
    for index in range(setup.size(load.requests, tiny=6)):
        group = groups[index // load.concurrency % len(groups)]
        order.append(group[index % len(group)])
    return load.run(lorabay, load.make_requests(setup, order))


def chat(lorabay: Lorabay, load: Load, question: str) -> Figures:
    """Sends chats with the load's fields. A response may end before the load's output length."""

    def ask(request: Request) -> int:
        messages = [{"role": "user", "content": question.format(random.randrange(10**6))}]
        response = lorabay.server.chat(
            messages, request.adapter, max_tokens=request.output_tokens, **request.fields
        )
        return int(response["usage"]["completion_tokens"])

    requests = load.make_requests(lorabay.setup)
    warm_up(lorabay, [request.adapter for request in requests])
    ask(requests[0])  # compiles the grammar
    start = time.perf_counter()
    output_tokens = sum(concurrently(ask, requests, load.concurrency))
    seconds = time.perf_counter() - start
    return {"tokens/s": output_tokens / seconds, "output tokens": output_tokens}


def embeddings(
    contender: Contender, adapters: Adapters | None, texts: int, tokens: range, concurrency: int
) -> Figures:
    """Embeds random texts whose lengths are drawn from `tokens`. Every run has the same texts."""
    setup = contender.setup
    # Each of these words is one token, and the tokenizer adds two more.
    vocab = setup.tokenizer.vocab
    # A byte-level vocabulary marks the tokens that begin a word.
    entries = [token[1:] for token in vocab if token.startswith("Ġ")] or vocab
    words = sorted(word for word in entries if word.isascii() and word.isalpha())
    rng = random.Random(0)
    text_adapters = _take_in_turn(setup, adapters, texts)
    inputs = [" ".join(rng.choices(words, k=rng.choice(tokens) - 2)) for _ in text_adapters]
    contender.embed(inputs[:32], text_adapters[:32], concurrency)  # warms up
    start = time.perf_counter()
    count = contender.embed(inputs, text_adapters, concurrency)
    return {"texts/s": count / (time.perf_counter() - start), "embeddings": count}


def _take_in_turn(setup: Setup, adapters: Adapters | None, count: int) -> list[Path | None]:
    """Returns the adapter of each of `count` requests."""
    paths: Sequence[Path | None] = setup.adapter_paths(adapters) if adapters else [None]
    return [paths[index % len(paths)] for index in range(setup.size(count, tiny=6))]


def _stand_ins(drawn: Sequence[Path], resident: Sequence[Path], batch_size: int) -> list[Path]:
    """Replaces each batch's adapters by as many resident ones, of the nearest ranks."""
    result = []
    for first in range(0, len(drawn), batch_size):
        batch = drawn[first : first + batch_size]
        unused = {adapter: adapter_rank(adapter) for adapter in resident}
        chosen = {}
        for adapter in dict.fromkeys(batch):
            rank = adapter_rank(adapter)
            distances = {other: abs(other_rank - rank) for other, other_rank in unused.items()}
            chosen[adapter] = min(distances, key=distances.__getitem__)
            del unused[chosen[adapter]]
        result += [chosen[adapter] for adapter in batch]
    return result
