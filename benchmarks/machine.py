"""What the hardware allows."""

import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.shared import OUTPUT, PROMPT, Requests, rank
from lorabay import _native
from lorabay.utils.memory import MappedBuffer

_STREAMED_BYTES = 1 << 30  # far more than any cache holds


@dataclass
class Machine:
    """The best rates so far, with the threads and instructions that the server uses."""

    bytes_per_second: float = 0.0
    operations_per_second: float = 0.0

    def probe(self) -> None:
        cpu = _native.Cpu(_native.instruction_sets()[0])
        memory = MappedBuffer(_STREAMED_BYTES).bytes.view(torch.float32).fill_(1).view(-1, 1 << 20)

        def stream() -> int:
            cpu.stream(memory.numpy())
            return _STREAMED_BYTES

        peak = _best_rate(lambda: cpu.spin(10_000_000))
        self.bytes_per_second = max(self.bytes_per_second, _best_rate(stream))
        self.operations_per_second = max(self.operations_per_second, peak)

    def limit(self, model: Path, requests: Requests, at_once: int, prompt: int = PROMPT) -> float:
        """Output tokens per second, if each step took only its bytes' or its arithmetic's time."""
        config = json.loads((model / "config.json").read_text())
        width, inner = config["hidden_size"], config["intermediate_size"]
        layers = config["num_hidden_layers"]
        keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
        body = layers * width * (2 * width + 2 * keys + 3 * inner)
        head = width * config["vocab_size"]
        per_rank = layers * (9 * width + 2 * keys + 3 * inner)

        seconds = 0.0
        for first in range(0, len(requests), at_once):
            batch = requests[first : first + at_once]
            applied = per_rank * sum(rank(adapter) for adapter in batch if adapter)
            distinct = per_rank * sum(rank(adapter) for adapter in set(batch) if adapter)
            # The tokens of each request in a step, and how many they attend to on average.
            steps = [(prompt, prompt / 2), *((1, prompt + done) for done in range(1, OUTPUT))]
            for tokens, context in steps:
                attended = 2 * layers * len(batch) * context
                read = body + head + distinct + attended * keys
                products = tokens * (len(batch) * body + applied + attended * width)
                seconds += max(
                    read * torch.bfloat16.itemsize / self.bytes_per_second,
                    2 * (products + len(batch) * head) / self.operations_per_second,
                )
        return len(requests) * OUTPUT / seconds

    def __str__(self) -> str:
        rates = self.bytes_per_second / 1e9, self.operations_per_second / 1e9
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return "{}: {:.1f} GB/s, {:.0f} GFLOP/s".format(name[1] if name else "machine", *rates)


def _best_rate(work: Callable[[], int]) -> float:
    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    return max(rate() for _ in range(10))
