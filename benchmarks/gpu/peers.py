"""What lorabay is compared with: the card's bandwidth, and PEFT."""

import time
from collections.abc import Callable, Sequence

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.workload import DTYPE, RANK, Workload

_DECODES = 16


def bytes_per_second(workload: Workload) -> float:
    memory = torch.ones(workload.streamed_bytes // 4, device=workload.device)
    return workload.streamed_bytes / min(_seconds(workload, memory.sum) for _ in range(20))


def peft_speeds(workload: Workload, counts: Sequence[int]) -> dict[int, float]:
    """Output tokens per second of one batch, by the number of different adapters in it.

    A whole run would take minutes, so the decodes that follow the first few are extrapolated.
    """
    with workload.device:
        base = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**workload.config), dtype=DTYPE
        )
        config = LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(base, config, "0")
        for index in range(1, max(counts)):
            model.add_adapter(str(index), config)
    model.to(DTYPE).eval()

    def generate(count: int, output: int) -> None:
        prompts = workload.prompts(workload.at_once).to(workload.device)
        tokens = model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            adapter_names=[str(n % count) if count else "__base__" for n in range(len(prompts))],
            min_new_tokens=output,
            max_new_tokens=output,
            do_sample=False,
            pad_token_id=0,
        )
        assert tokens.shape[1] == workload.prompt + output

    def speed(count: int) -> float:
        first = _seconds(workload, lambda: generate(count, 1))
        step = (_seconds(workload, lambda: generate(count, 1 + _DECODES)) - first) / _DECODES
        seconds = first + step * (workload.output - 1)
        return workload.at_once * workload.output / seconds

    generate(1, 2)
    return {count: speed(count) for count in counts}


def _seconds(workload: Workload, work: Callable[[], object]) -> float:
    wait = torch.get_device_module(workload.device).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start
