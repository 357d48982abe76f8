"""What lorabay is compared with: the card's bandwidth, and PEFT's speed and tokens."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model

from benchmarks.gpu.measures import ORIGINALS
from benchmarks.gpu.weights import RandomCheckpoint, normal
from benchmarks.gpu.workload import RANK, TOP_P, Workload

_DECODES = 8


def bytes_per_second(device: str) -> float:
    memory = torch.ones(1 << (30 if device == "cuda" else 18), device=device)
    return memory.nbytes / min(_seconds(device, memory.sum) for _ in range(20))


class Agreement(NamedTuple):
    best: float  # the share of greedy tokens that PEFT takes too
    shortfall: float  # how far their logits lie below PEFT's highest, on average
    in_nucleus: float  # the share of sampled tokens that top-p leaves in PEFT


class Peft:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=list(workload.modules))
        base = RandomCheckpoint(workload).in_transformers()
        with torch.device(workload.device):
            self._model = get_peft_model(base, self._config, "0", autocast_adapter_dtype=False)
        self._add_adapters(len(ORIGINALS))
        for name, tensor in self._model.state_dict().items():
            if ".lora_" in name:
                tensor.copy_(normal(name, tensor.shape, workload.device))

    @torch.no_grad()
    def agreement(self, answers: Sequence[tuple[Any, str]]) -> Agreement:
        """Each request comes with an adapter's name. PEFT reads its output, and writes none."""
        shortfalls, masses = [], []
        for request, name in answers:
            output = [token.id for token in request.output]
            ids = torch.tensor([request.prompt + output], device=self._workload.device)
            options = {"adapter_names": [name], "logits_to_keep": len(output)}
            logits = self._model(input_ids=ids[:, :-1], **options).logits[0].float()
            own = logits.gather(1, ids[0, -len(output) :, None])
            if request.sampling:
                masses.append((logits.softmax(1) * (logits > own)).sum(1))
            else:
                shortfalls.append((logits - own).amax(1))
        shortfall, mass = torch.cat(shortfalls), torch.cat(masses)
        return Agreement(
            *(float(x.float().mean()) for x in (shortfall == 0, shortfall, mass < TOP_P))
        )

    def speed(self, count: int) -> float:
        """Output tokens per second of one batch, with that many different adapters in it.

        A whole run would take minutes, so the decodes that follow the first few are extrapolated.
        """
        workload, rows = self._workload, range(self._workload.at_once)
        prompts = torch.tensor([workload.tokens(workload.prompt) for _ in rows]).to(workload.device)
        self._add_adapters(count)

        def generate(output: int) -> None:
            tokens = self._model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                adapter_names=[str(row % count) if count else "__base__" for row in rows],
                min_new_tokens=output,
                max_new_tokens=output,
                do_sample=False,
                pad_token_id=0,
            )
            assert tokens.shape[1] == workload.prompt + output

        generate(1 + _DECODES)  # since each new length of the context is slow once
        first = _seconds(workload.device, lambda: generate(1))
        step = (_seconds(workload.device, lambda: generate(1 + _DECODES)) - first) / _DECODES
        return workload.at_once * workload.output / (first + step * (workload.output - 1))

    def _add_adapters(self, total: int) -> None:
        with torch.device(self._workload.device):
            for index in range(len(self._model.peft_config), total):
                self._model.add_adapter(str(index), self._config, autocast_adapter_dtype=False)
        self._model.eval()


def _seconds(device: str, work: Callable[[], object]) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start
