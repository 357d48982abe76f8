"""A tiny model of each native family, with its features switched on, and how they are compared."""

import json
import os

import pytest
import torch

from harness.adapters import make_adapter
from harness.driver import Request
from harness.models import VOCABULARY_SIZE
from harness.reference import TOLERANCE, driven_difference, load_peft
from lorabay.proto.shard_pb2 import LogprobsParams
from lorabay.utils.distributed import TensorParallelGroup

ONLY_ON_A_GPU = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="it is slow in Triton's interpreter"
)
SCORED = LogprobsParams(mode=LogprobsParams.RAW, prompt_logprobs=True)
WINDOW = {"sliding_window": 5}
UNTIED = {"tie_word_embeddings": False}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA = WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 9}
GEMMA_4 = ALTERNATING | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 9.0}
K_EQ_V = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
K_EQ_V |= {"num_key_value_heads": 6, "num_global_key_value_heads": 2}
MOE = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 35,
}
TRAINED = {"original_max_position_embeddings": 32}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


MODELS = {
    "llama-3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1, high_freq_factor=4, **TRAINED),
    ),
    "llama-linear": ("llama", rope("linear", factor=3.0) | {"mlp_bias": True, "head_dim": 20}),
    "mistral": ("mistral", WINDOW | UNTIED | {"file_size": "100kB"}),
    "ministral": ("ministral", ALTERNATING | {"head_dim": 12, "hidden_act": "swish"}),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=256.0, **TRAINED)),
    "llama-yarn": (
        "llama",
        rope("yarn", factor=256.0, mscale=1.0, mscale_all_dim=0.7, truncate=False, **TRAINED),
    ),
    "llama-dynamic": ("llama", rope("dynamic", factor=4.0) | {"hidden_act": "gelu_new"}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0}),
    "gemma3": ("gemma3_text", GEMMA | ALTERNATING),
    "phi3": ("phi3", WINDOW | UNTIED | {"pad_token_id": 0}),
    "phi3-longrope": (
        "phi3",
        rope("longrope", short_factor=[1, 1.5, 2], long_factor=[9] * 3, partial_rotary_factor=0.5)
        | {"pad_token_id": 0, "original_max_position_embeddings": 256},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "smollm3": (
        "smollm3",
        WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2, "pad_token_id": 0},
    ),
    "olmo3": (
        "olmo3",
        ALTERNATING | UNTIED | {"rope_scaling": {"rope_type": "yarn", "factor": 256.0, **TRAINED}},
    ),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.22,
            "attention_multiplier": 0.1,
            "logits_scaling": 1.6,
        },
    ),
    "ministral3": (
        "ministral3",
        rope("yarn", factor=2048.0, llama_4_scaling_beta=0.3, original_max_position_embeddings=4)
        | {"head_dim": 12, "sliding_window": 40},
    ),
    "mixtral": ("mixtral", WINDOW | UNTIED | {"num_local_experts": 4}),
    "qwen3-moe": (
        "qwen3_moe",
        WINDOW | MOE | {"use_sliding_window": True, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "gpt-oss": (
        "gpt_oss",
        WINDOW | UNTIED | {"head_dim": 12, "num_local_experts": 6, "swiglu_limit": 1.5},
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | MOE | {"shared_expert_intermediate_size": 26}),
    "gemma4-e2b": (
        "gemma4_text",
        GEMMA_4
        | {"num_hidden_layers": 4, "layer_types": ALTERNATING["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": VOCABULARY_SIZE},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA_4 | K_EQ_V | MOE | {"enable_moe_block": True, "top_k_experts": 3},
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA_4 | K_EQ_V),
}


def assert_matches(driver, model, adapters, length, new_tokens, ending=()):
    """All in one batch. Each adapter must also differ from the base model."""
    assert driver.info.model_impl == "native"
    prompt = [*torch.randint(1, VOCABULARY_SIZE, (length,)).tolist(), *ending]
    handles = [folder and driver.download(folder) for folder in adapters]
    requests = driver.run([Request(prompt, new_tokens, id, scoring=SCORED) for id in handles])
    base = eager(load_peft(model))
    for request, folder in zip(requests, adapters, strict=True):
        assert driven_difference(request, eager(load_peft(model, folder))) < TOLERANCE, folder
        assert not folder or driven_difference(request, base) > 10 * TOLERANCE


def eager(reference):
    """No other attention of transformers caps Gemma 2's scores."""
    reference.set_attn_implementation("eager")
    return reference


def adapters_of(model, folder):
    family = json.loads((model / "config.json").read_text())["model_type"]
    embedding, norms = "embed_tokens", ["input_layernorm", "k_norm", "linear_attn.norm"]
    if family == "gpt2":
        embedding, norms = "wte", ["ln_2"]
    # On these PEFT takes the experts for linear layers, and has no DoRA for them.
    linears = ["q_proj", "v_proj", "o_proj"] if family in ("mixtral", "qwen3_moe") else "all-linear"
    dora = {"use_dora": True, "target_modules": linears, "modules_to_save": norms}
    return [
        None,
        make_adapter(model, folder / "dora", r=5, **dora),
        make_adapter(model, folder / "ends", r=17, target_modules=[embedding, "lm_head"]),
    ]


class Neighbours(TensorParallelGroup):
    """Shards that are threads of this process, and pass their tensors through a list."""

    def __init__(self, rank, offers, barrier):
        super().__init__(rank, len(offers))
        vars(self).update(offers=offers, barrier=barrier)

    def _all(self, x):
        self.offers[self.rank] = x.clone()
        self.barrier.wait()
        parts = list(self.offers)
        self.barrier.wait()
        return parts

    def all_reduce(self, x):
        x.copy_(sum(self._all(x)))

    def all_gather(self, x, out):
        torch.cat(self._all(x), dim=1, out=out)
