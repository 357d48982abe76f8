"""Runs the same job through each interface that users call: HTTP, the Python API and a batch."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.contenders import Lorabay
from benchmarks.models import Adapters
from benchmarks.report import Figures
from harness.server import lorabay as run_command
from lorabay import Client
from lorabay.client.endpoint import Endpoint
from lorabay.client.http import connect

Feature = Literal["generate", "chat", "embed"]
Interface = Literal["HTTP", "Python", "batch"]
INTERFACES: tuple[Interface, ...] = ("HTTP", "Python", "batch")

_CONCURRENCY = 32  # the default of the Python API and of `lorabay batch`
_ROUTES = {"generate": "/v1/completions", "chat": "/v1/chat/completions", "embed": "/v1/embeddings"}
_INPUT_FIELDS = {"generate": "prompt", "chat": "messages", "embed": "input"}
_WORDS = ["river", "stone", "cloud", "paper", "light", "green", "table", "north", "seven", "music"]


@dataclass(frozen=True)
class Job:
    """Sends fresh random texts, which take the adapters in turn. Each adapter is loaded first."""

    interface: Interface
    feature: Feature
    adapters: Adapters
    texts: int
    words: int
    output_tokens: int = 0

    def __call__(self, lorabay: Lorabay) -> Figures:
        paths = lorabay.setup.adapter_paths(self.adapters)
        self._over_http(lorabay, [self._random_input(1) for _ in paths], list(map(str, paths)))
        count = lorabay.setup.size(self.texts, tiny=3)
        adapters = [str(paths[index % len(paths)]) for index in range(count)]
        inputs = [self._random_input(lorabay.setup.size(self.words, tiny=5)) for _ in adapters]
        send = {"HTTP": self._over_http, "Python": self._in_python, "batch": self._as_batch}
        start = time.perf_counter()
        num_results = send[self.interface](lorabay, inputs, adapters)
        return {"texts/s": num_results / (time.perf_counter() - start), "results": num_results}

    def _random_input(self, words: int) -> Any:
        text = " ".join(random.choices(_WORDS, k=words))
        return [{"role": "user", "content": text}] if self.feature == "chat" else text

    @property
    def _options(self) -> dict[str, Any]:
        if self.feature == "embed":
            return {}
        return {"max_tokens": self.output_tokens, "temperature": 0, "ignore_eos": True}

    def _bodies(self, inputs: list[Any], adapters: list[str]) -> list[dict[str, Any]]:
        field = _INPUT_FIELDS[self.feature]
        pairs = zip(inputs, adapters, strict=True)
        return [{"model": adapter, field: input, **self._options} for input, adapter in pairs]

    def _over_http(self, lorabay: Lorabay, inputs: list[Any], adapters: list[str]) -> int:
        url = lorabay.server.url + _ROUTES[self.feature]
        waiting = iter(self._bodies(inputs, adapters))
        responses = []

        async def user(session: Any) -> None:
            for body in waiting:
                async with session.post(url, json=body, raise_for_status=True) as response:
                    responses.append(await response.json())

        async def run() -> None:
            async with connect(Endpoint(url)) as session:
                await asyncio.gather(*(user(session) for _ in range(_CONCURRENCY)))

        asyncio.run(run())
        return len(responses)

    def _in_python(self, lorabay: Lorabay, inputs: list[Any], adapters: list[str]) -> int:
        method = getattr(Client(lorabay.server.url), self.feature)
        return len(method(inputs, adapter=adapters, **self._options))

    def _as_batch(self, lorabay: Lorabay, inputs: list[Any], adapters: list[str]) -> int:
        """Includes the command's start."""
        input_file = lorabay.directory / "in.jsonl"
        output_file = lorabay.directory / "out.jsonl"
        output_file.unlink(missing_ok=True)
        with input_file.open("w") as file:
            for index, body in enumerate(self._bodies(inputs, adapters)):
                line = {"custom_id": str(index), "method": "POST", "url": _ROUTES[self.feature]}
                print(json.dumps(line | {"body": body}), file=file)
        arguments = ("batch", input_file, "-o", output_file, "--url", lorabay.server.url)
        run_command(*arguments).check_returncode()
        return len(output_file.read_text().splitlines())
