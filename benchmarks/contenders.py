"""Defines what a contender can do, and runs the real lorabay server as one."""

import asyncio
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.models import Model, Setup
from harness.gpu import assert_on_triton, on_triton
from harness.hooks import with_shard_hook
from harness.server import Server
from lorabay.client.endpoint import Endpoint
from lorabay.client.http import connect
from lorabay.client.load import Report, complete

MB = 1e6

# --tiny leaves these out, as they are meant for a model of full size.
_MEMORY_FLAGS = re.compile(r"--(device-memory|adapter-memory-fraction|max-active-adapters) \S+")


@dataclass(frozen=True)
class Request:
    """Describes a completion that generates exactly `output_tokens`."""

    adapter: Path | None
    prompt: list[int]
    output_tokens: int
    fields: Mapping[str, Any] = field(default_factory=dict)  # of the body, such as `top_p`
    arrival_seconds: float = 0  # it is not sent earlier than this after the run's start

    def body(self) -> dict[str, Any]:
        return {
            "model": str(self.adapter or "__base_model__"),
            "prompt": self.prompt,
            "max_tokens": self.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            **self.fields,
        }


@dataclass(eq=False)
class Contender:
    """Serves workloads. A peer implements only the methods that its workloads call."""

    # The workloads that it runs, if not all, and the most rounds that it runs them for.
    only: Sequence[str] | None = field(default=None, kw_only=True)
    max_rounds: int = field(default=sys.maxsize, kw_only=True)
    setup: Setup = field(init=False)
    weight_bytes: int = field(default=0, init=False)

    def start(self, adapters: Sequence[Path]) -> None:
        """Gets ready to serve the model of `self.setup` with these adapters."""

    def stop(self) -> None:
        """Frees what `start` took."""

    def generate(self, requests: Sequence[Request], concurrency: int) -> Report:
        raise NotImplementedError

    def embed(self, texts: Sequence[str], adapters: Sequence[Path | None], concurrency: int) -> int:
        """Embeds each text with its adapter, and returns the number of embeddings."""
        raise NotImplementedError

    def logprobs(self, adapter: Path, token_ids: list[int]) -> list[float]:
        """Returns the logprob of each token but the first."""
        raise NotImplementedError

    def first_chat_token(self, messages: list[dict[str, Any]]) -> None:
        """Generates one token of the base model's response."""
        raise NotImplementedError


@dataclass(eq=False)
class Lorabay(Contender):
    """Runs `lorabay serve` in a child process, on loopback."""

    flags: str = ""
    # Greedy output from random prompts repeats itself, so drafts would inflate most figures.
    speculation: bool = False
    model: Model | None = None  # in place of the benchmark's
    kernels: str | None = None  # an instruction set, in place of the fastest
    # Runs before the start. It may write files, and add to `flags` and `environment`.
    prepare: Callable[["Lorabay"], None] | None = None
    baseline: Path | None = None  # another build: a checkout or a Python
    candidate: str | None = None  # GPU kernels, in place of the server's

    directory: Path = field(init=False)
    environment: dict[str, str] = field(init=False)
    server: Server = field(init=False)
    api_key: str | None = field(default=None, init=False)
    start_seconds: float = field(init=False)
    first_start_seconds: float = field(init=False)

    def start(self, adapters: Sequence[Path]) -> None:
        self.directory = Path(tempfile.mkdtemp(dir=self.setup.directory))
        self.environment = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        self.environment["LORABAY_WEIGHT_CACHE_DIR"] = str(self.directory / "weights")
        if self.baseline:
            is_checkout = self.baseline.is_dir()
            self.environment["PYTHONPATH"] = str(self.baseline / "server") if is_checkout else ""
        if self.setup.uses_triton:
            self.environment = on_triton(self.environment, self.setup.is_interpreted)
        if self.candidate:
            self.add_shard_hook("benchmarks.gpu.candidates:install", self.candidate)
        if self.kernels:
            self.environment["LORABAY_KERNELS"] = self.kernels
        if self.setup.is_tiny:  # the small pool makes even a few adapters evict each other
            slots = 2 if self.setup.is_interpreted else 4
            self.flags = _MEMORY_FLAGS.sub("", self.flags) + f" --max-active-adapters {slots}"
        if self.setup.is_interpreted:
            self.flags += " --dtype float16"  # the interpreter cannot multiply bfloat16
        if not self.speculation:
            self.flags += " --speculative-tokens 0"
        if self.prepare:
            self.prepare(self)
        self._launch()
        self.first_start_seconds = self.start_seconds

    def stop(self) -> None:
        if self.setup.uses_triton and self.server.process.returncode is None:
            print(self.server.log)  # a GPU's run cannot easily be repeated
        self.server.__exit__()

    def model_path(self) -> Path:
        return self.setup.model_path(self.model)

    def add_shard_hook(self, function: str, *arguments: object) -> None:
        self.environment = with_shard_hook(self.environment, function, *arguments)

    def restart(self) -> None:
        self.stop()
        self._launch()

    def generate(self, requests: Sequence[Request], concurrency: int) -> Report:
        bodies = [request.body() for request in requests]
        report = asyncio.run(send(self.server.url, requests, bodies, concurrency))
        # The router would replay the requests, and a faulty kernel would seem merely slow.
        if self.setup.uses_triton:
            assert self.server.metric("lorabay_shard_restarts_total") == 0, "the shard has crashed"
        return report

    def embed(self, texts: Sequence[str], adapters: Sequence[Path | None], concurrency: int) -> int:
        url = f"{self.server.url}/v1/embeddings"
        waiting = zip(texts, adapters, strict=True)
        embeddings = []

        async def user(session: Any) -> None:
            for text, adapter in waiting:
                body = {"model": str(adapter or ""), "input": text, "encoding_format": "base64"}
                async with session.post(url, json=body, raise_for_status=True) as response:
                    embeddings.extend((await response.json())["data"])

        async def run() -> None:
            async with connect(Endpoint(url)) as session:
                await asyncio.gather(*(user(session) for _ in range(concurrency)))

        asyncio.run(run())
        return len(embeddings)

    def logprobs(self, adapter: Path, token_ids: list[int]) -> list[float]:
        response = self.server.complete(token_ids, adapter, echo=True, logprobs=0, max_tokens=0)
        return list(response["choices"][0]["logprobs"]["token_logprobs"][1:])

    def first_chat_token(self, messages: list[dict[str, Any]]) -> None:
        self.server.chat(messages, max_tokens=1)

    def info(self) -> dict[str, Any]:
        return dict(self.server.http.get("/info").json())

    def adapter_states(self) -> dict[Path, str]:
        """Returns the tier of each adapter: "resident", "host" or "disk"."""
        return {Path(entry["id"]): entry["state"] for entry in self.server.status()["adapters"]}

    def processes(self) -> list[psutil.Process]:
        """Returns the launcher, in which the router runs, and then its children."""
        launcher = psutil.Process(self.server.process.pid)
        return [launcher, *launcher.children()]

    def shard(self) -> psutil.Process:
        return next(child for child in self.processes() if "lorabay.shard" in child.cmdline())

    def _launch(self) -> None:
        python = self.baseline if self.baseline and self.baseline.is_file() else sys.executable
        model = self.model_path()
        start = time.perf_counter()
        self.server = Server(
            model,
            *("--device", self.setup.device, "--adapter-dir", self.setup.directory),
            *self.flags.split(),
            env=self.environment,
            command=[python, "-m", "lorabay"],
        )
        if self.api_key:
            self.server = self.server.with_key(self.api_key)
        self.server.http.get("/health").raise_for_status()
        self.start_seconds = time.perf_counter() - start
        if self.setup.uses_triton:
            assert_on_triton(self.server, self.setup.is_interpreted)
        info = self.info()
        self.weight_bytes = info["weight_bytes"]
        self.setup.threads = info["threads"]


async def send(
    url: str, requests: Sequence[Request], bodies: Sequence[dict[str, Any]], concurrency: int
) -> Report:
    """Posts the bodies to /v1/completions in order, with at most `concurrency` in flight."""
    report = Report()
    waiting = zip(requests, bodies, strict=True)
    async with connect(Endpoint(url)) as session:

        async def user() -> None:
            for request, body in waiting:
                await asyncio.sleep(start + request.arrival_seconds - time.perf_counter())
                await complete(session, url, body, report)

        start = time.perf_counter()
        await asyncio.gather(*(user() for _ in range(concurrency)))
        report.seconds = time.perf_counter() - start
    return report
