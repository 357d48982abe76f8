"""Generates closed-loop load on /v1/completions."""

import asyncio
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import aiohttp
import numpy as np

from lorabay.client.endpoint import Endpoint
from lorabay.client.http import address, connect, error_message
from lorabay.client.sse import read_chunks
from lorabay.utils.errors import UserError

PERCENTILES = (50, 90, 99, 100)
_STREAM_FIELDS = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass(frozen=True)
class Workload:
    models: Sequence[str]
    requests: int
    concurrency: int
    prompt_tokens: int = 128
    output_tokens: int = 64
    mix: str = "cycle"
    vocab_size: int = 256
    seed: int | None = None
    stream: bool = True
    temperature: float = 0.0
    top_p: float = 1.0

    def bodies(self) -> Iterator[dict[str, Any]]:
        """Yields the body of each request."""
        rng = random.Random(self.seed)
        num_models = len(self.models)
        cum_weights = None
        if self.mix == "zipf":
            cum_weights = list(accumulate(1 / rank for rank in range(1, num_models + 1)))
        for index in range(self.requests):
            [sampled] = rng.choices(self.models, cum_weights=cum_weights)
            yield {
                "model": self.models[index % num_models] if self.mix == "cycle" else sampled,
                "prompt": rng.choices(range(self.vocab_size), k=self.prompt_tokens),
                "max_tokens": self.output_tokens,
                "temperature": self.temperature,
                "top_p": self.top_p,
                "ignore_eos": True,
                **(_STREAM_FIELDS if self.stream else {}),
            }


@dataclass
class Report:
    """Collects the results of a run. The three lists of latencies are in seconds."""

    seconds: float = 0.0
    output_tokens: int = 0
    errors: list[str] = field(default_factory=list)
    first_token: list[float] = field(default_factory=list)
    token_gap: list[float] = field(default_factory=list)
    request: list[float] = field(default_factory=list)

    @property
    def tokens_per_second(self) -> float:
        return self.output_tokens / self.seconds

    def latencies_ms(self) -> dict[str, dict[str, float]]:
        """Returns the percentiles of each latency that was measured."""
        latencies = {}
        for name in ("first_token", "token_gap", "request"):
            if values := getattr(self, name):
                latencies[name] = {
                    f"p{rank}": 1000 * float(np.percentile(values, rank)) for rank in PERCENTILES
                }
        return latencies

    def figures(self) -> dict[str, Any]:
        return {
            "completed": len(self.request),
            "failed": len(self.errors),
            "seconds": self.seconds,
            "output_tokens": self.output_tokens,
            "output_tokens_per_second": self.tokens_per_second,
            "latency_ms": self.latencies_ms(),
        }

    def __str__(self) -> str:
        lines = [
            f"{len(self.request)} requests in {self.seconds:.2f} s, {len(self.errors)} failed",
            f"{self.tokens_per_second:.1f} output tokens/s",
            f"{'ms':<12}" + "".join(f"{f'p{rank}':>10}" for rank in PERCENTILES),
        ]
        for name, values in self.latencies_ms().items():
            lines.append(f"{name:<12}" + "".join(f"{value:>10.1f}" for value in values.values()))
        return "\n".join(lines)


async def measure(endpoint: Endpoint, workload: Workload) -> Report:
    """Runs the workload with `concurrency` users, who each send one request at a time."""
    report = Report()
    bodies = workload.bodies()
    async with connect(endpoint) as session:

        async def user() -> None:
            for body in bodies:
                await complete(session, endpoint.url, body, report)

        start = time.perf_counter()
        await asyncio.gather(*(user() for _ in range(workload.concurrency)))
        report.seconds = time.perf_counter() - start
    return report


async def complete(
    session: aiohttp.ClientSession, url: str, body: dict[str, Any], report: Report
) -> None:
    """Sends one request, and adds it to the report."""
    start = time.perf_counter()
    arrivals = []
    usage = None
    async with session.post(address(url, "/v1/completions"), json=body) as response:
        if not response.ok:
            report.errors.append(error_message(response.status, await response.text()))
            return
        if not body.get("stream"):
            report.output_tokens += (await response.json())["usage"]["completion_tokens"]
            report.request.append(time.perf_counter() - start)
            return
        try:
            async for chunk in read_chunks(response):
                if chunk.get("choices"):
                    arrivals.append(time.perf_counter())
                usage = chunk.get("usage") or usage
        except UserError as error:
            report.errors.append(str(error))
            return
    if not arrivals:
        report.errors.append("the stream had no tokens")
        return
    # Some servers send several tokens in a chunk.
    report.output_tokens += usage["completion_tokens"] if usage else len(arrivals)
    report.first_token.append(arrivals[0] - start)
    report.token_gap += [later - earlier for earlier, later in pairwise(arrivals)]
    report.request.append(arrivals[-1] - start)
