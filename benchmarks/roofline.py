"""Measures the hardware's bandwidth and arithmetic rate, and derives the speed limit of a load."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.gpu.machine import gpu_rates
from benchmarks.loads import Load
from benchmarks.models import Setup, adapter_rank
from lorabay import _native
from lorabay.utils.memory import MappedBuffer


@dataclass
class Roofline:
    """Holds the best rates so far, with the threads and the instructions that the server uses."""

    setup: Setup
    bytes_per_second: float = 0.0
    flops: float = 0.0

    def probe(self) -> None:
        bytes_per_second, flops = gpu_rates() if self.setup.device == "cuda" else self._cpu_rates()
        self.bytes_per_second = max(self.bytes_per_second, bytes_per_second)
        self.flops = max(self.flops, flops)

    def _cpu_rates(self) -> tuple[float, float]:
        cpu = _native.Cpu(_native.instruction_sets()[0])
        size = 1 << (22 if self.setup.is_tiny else 30)  # far more than any cache holds
        memory = MappedBuffer(size).bytes.view(torch.float32).fill_(1).view(-1, 1 << 20)
        spins = self.setup.size(10_000_000, tiny=10_000)

        def stream() -> int:
            cpu.stream(memory.numpy())
            return size

        flops = _best_rate(lambda: cpu.spin(spins))
        return _best_rate(stream), flops

    def limit(self, load: Load) -> float:
        """Returns a Llama's output tokens/s, if each step took only its bytes' or FLOPs' time."""
        config = json.loads((self.setup.model_path() / "config.json").read_text())
        hidden = config["hidden_size"]
        intermediate = config["intermediate_size"]
        layers = config["num_hidden_layers"]
        kv_size = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
        layer_weights = layers * hidden * (2 * hidden + 2 * kv_size + 3 * intermediate)
        head_weights = hidden * config["vocab_size"]
        weights_per_rank = layers * (9 * hidden + 2 * kv_size + 3 * intermediate)

        requests = load.make_requests(self.setup)
        prompt_tokens = len(requests[0].prompt)
        output_tokens = requests[0].output_tokens
        seconds = 0.0
        for first in range(0, len(requests), load.concurrency):
            batch = requests[first : first + load.concurrency]
            adapters = [request.adapter for request in batch if request.adapter]
            applied_weights = weights_per_rank * sum(map(adapter_rank, adapters))
            distinct_weights = weights_per_rank * sum(map(adapter_rank, set(adapters)))
            for step in range(output_tokens):
                new_tokens = 1 if step else prompt_tokens
                mean_context = prompt_tokens + step if step else prompt_tokens / 2
                attended = 2 * layers * len(batch) * mean_context
                read = layer_weights + head_weights + distinct_weights + attended * kv_size
                per_token = len(batch) * layer_weights + applied_weights + attended * hidden
                flop = 2 * (new_tokens * per_token + len(batch) * head_weights)
                read_seconds = read * torch.bfloat16.itemsize / self.bytes_per_second
                seconds += max(read_seconds, flop / self.flops)
        return len(requests) * output_tokens / seconds


def _best_rate(work: Callable[[], int]) -> float:
    rates = []
    for _ in range(10):
        start = time.perf_counter()
        amount = work()
        rates.append(amount / (time.perf_counter() - start))
    return max(rates)
