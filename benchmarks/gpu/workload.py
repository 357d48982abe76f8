"""The models, and the requests that they get."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch

from harness.driver import Request

RANK = 16
DTYPE = torch.bfloat16
TOP_P = 0.9
# For each request its adapter's handle, or None for the base model.
Handles = Sequence[int | None]


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any]
    is_4_bit: bool = False
    modules: Sequence[str] = ("q_proj", "k_proj", "v_proj", "o_proj")  # that adapters change
    registered: int = 0  # the adapters of mixed rank, if the pool is measured too
    device: str = "cuda"
    at_once: int = 64
    prompt: int = 512
    output: int = 128
    settings: dict[str, Any] = field(default_factory=dict)  # of the shard

    def uniform(self, handles: Handles, output: int | None = None) -> list[Any]:
        return [Request(self.tokens(self.prompt), output or self.output, id) for id in handles]

    def mixed(self, handles: Handles, rate: float | None = None) -> list[Any]:
        """Always the same lengths. With a `rate`, that many arrive each second, at random."""
        dice, requests = random.Random(0), list[Any]()
        for handle, delay in zip(
            handles, accumulate(dice.expovariate(1) for _ in handles), strict=True
        ):
            prompt = self.tokens(round(self.prompt * 2 ** dice.uniform(-3, 2)))
            output = round(self.output * dice.uniform(0.25, 1.75))
            sampling = {"temperature": 1, "top_p": TOP_P, "seed": len(requests)}
            own = sampling if dice.random() < 0.5 else {}
            requests.append(Request(prompt, output, handle, own, delay=rate and delay / rate))
        return requests

    def tokens(self, count: int) -> list[int]:
        return torch.randint(self.config["vocab_size"], (count,)).tolist()


_LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
_QWEN3_30B_A3B = _LLAMA_3_8B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
_ALL_LINEAR = *Workload.modules, "gate_proj", "up_proj", "down_proj"
WORKLOADS = {
    "dense": Workload(_LLAMA_3_8B, modules=_ALL_LINEAR, registered=2000),
    "4-bit": Workload(_LLAMA_3_8B, is_4_bit=True, modules=_ALL_LINEAR),
    "experts": Workload(_QWEN3_30B_A3B, settings={"adapter_memory_fraction": 0.02}),
}


def tiny(workload: Workload) -> Workload:
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1}
    sizes |= {"head_dim": 32, "num_experts": 2, "num_experts_per_tok": 1, "vocab_size": 256}
    return replace(
        workload,
        config={name: sizes.get(name, value) for name, value in workload.config.items()},
        registered=workload.registered // 10,
        device="cpu",
        at_once=16,
        prompt=8,
        output=4,
        settings={"device_memory": 30 << 20},
    )
