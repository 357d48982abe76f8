import asyncio
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from harness.adapters import edit_config, make_adapter
from harness.server import Server
from lorabay.client.load import Report, Workload, measure

RANKS = (8, 16, 8, 32, 16, 8, 16, 64)
VOCABULARY = 49152
PROMPT, OUTPUT = 128, 64
MB = 1e6
WEIGHTS = "adapter_model.safetensors"

Name = TypeVar("Name")
# For each request its adapter, or None for the base model.
Requests = Sequence[Path | None]
# Output tokens per second, for some requests and how many of them run at once.
Speed = Callable[[Requests, int], float]
# Each value of `--quantize`, and llama.cpp's weights of the same size.
PEER_WEIGHTS = {"int8": "Q8_0", "int4": "Q4_0"}


@dataclass(frozen=True)
class Setup:
    model: Path
    folder: Path  # empty, and removed afterwards
    rounds: int
    llama_server: Path | None
    with_peft: bool
    plot: Path | None


def serve(model: Path, *flags: object, **options: Any) -> Any:
    """Without drafts, since greedy output from random prompts repeats itself."""
    return Server(model, "--speculative-tokens", 0, *flags, **options)


def llama_1b(vocab_size: int = 128256) -> LlamaConfig:
    """The shapes of Llama 3.2 1B."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return LlamaConfig.from_dict(
        {"vocab_size": vocab_size, **sizes, **heads}, tie_word_embeddings=True
    )


def random_model(config: Any, small: Path, folder: Path) -> Path:
    """With the small model's tokenizer."""
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for file in small.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def make_adapters(model: Path, folder: Path, count: int, **config: Any) -> list[Path]:
    """Of mixed rank, and by default on every linear layer.

    Past the first of each rank they link to its weights, which spares the disk. Each has its own
    alpha, so a server holds and reads each apart.
    """
    adapters = [folder / f"a{index}" for index in range(count)]
    for index, (adapter, r) in enumerate(zip(adapters, cycle(RANKS))):
        if index < len(RANKS):
            make_adapter(model, adapter, r=r, strength=0.02, **config)
        else:
            original = adapters[index % len(RANKS)]
            adapter.mkdir()
            (adapter / WEIGHTS).hardlink_to(original / WEIGHTS)
            shutil.copy(original / "adapter_config.json", adapter)
        edit_config(adapter, lora_alpha=8 + index / count)
    return adapters


def rank(adapter: Path) -> int:
    return RANKS[int(adapter.name.removeprefix("a")) % len(RANKS)]


def load(server: Any, requests: Requests, at_once: int, **shape: Any) -> Report:
    names = [str(adapter or "__base_model__") for adapter in requests]
    shape = {"prompt_tokens": PROMPT, "output_tokens": OUTPUT, "stream": False} | shape
    workload = Workload(names, len(names), at_once, vocab_size=VOCABULARY, **shape)
    report = asyncio.run(measure(server.url, workload))
    assert not report.errors, report.errors[0]
    assert report.output_tokens == len(names) * workload.output_tokens
    return report


def speed(server: Any, requests: Requests, at_once: int) -> float:
    return load(server, requests, at_once).tokens_per_second


def warm(server: Any, requests: Requests) -> None:
    load(server, requests, 16, prompt_tokens=2, output_tokens=2)


def in_turns(
    rounds: int,
    runs: Mapping[Name, Callable[[], float]],
    before_each: Callable[[], None] = lambda: None,
) -> dict[Name, list[float]]:
    """Shared machines drift, so only figures of one round are compared with each other."""
    figures: dict[Name, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        before_each()
        for name, run in runs.items():
            figures[name].append(run())
    return figures


def ratio(figures: Sequence[float], others: Sequence[float]) -> float:
    return median(a / b for a, b in zip(figures, others, strict=True))


def processes(server: Any) -> list[psutil.Process]:
    launcher = psutil.Process(server.process.pid)
    return [launcher, *launcher.children()]


def peak_memory(server: Any) -> int:
    """The sum of each process's peak, library files included."""
    texts = (Path(f"/proc/{process.pid}/status").read_text() for process in processes(server))
    return sum(1024 * int(text.split("VmHWM:")[1].split()[0]) for text in texts)


def memory(server: Any) -> int:
    """The bytes of all its processes: each shared page once, and no library files."""
    regions = [region for process in processes(server) for region in process.memory_maps()]
    return sum(r.anonymous if re.search(r"\.so(\.|$)", r.path) else r.pss for r in regions)
