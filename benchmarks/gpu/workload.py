from dataclasses import dataclass
from typing import Any

import torch

RANK = 16
DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Workload:
    device: torch.device
    config: dict[str, Any]
    at_once: int
    prompt: int
    output: int
    registered: int  # the adapters of mixed rank
    streamed_bytes: int  # far more than any cache holds
    settings: dict[str, Any]  # of the shard

    def prompts(self, count: int) -> torch.Tensor:
        return torch.randint(self.config["vocab_size"], (count, self.prompt))


def _llama(width: int, inner: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
    }


LLAMA_3_8B = Workload(
    device=torch.device("cuda", 0),
    config=_llama(4096, 14336, 32, 32, 128256),
    at_once=64,
    prompt=512,
    output=128,
    registered=2000,
    streamed_bytes=4 << 30,
    settings={},
)
TINY = Workload(
    device=torch.device("cpu"),
    config=_llama(64, 128, 1, 4, 256),
    at_once=32,
    prompt=8,
    output=4,
    registered=200,
    streamed_bytes=1 << 20,
    settings={"device_memory": 20 << 20},
)
