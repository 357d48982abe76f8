"""Builds a tiny model of each native family, with its features on, and compares it with PEFT."""

import json
import os

import pytest
import torch

from harness.adapters import make_adapter
from harness.driver import Request
from harness.models import VOCABULARY_SIZE, tiny_model
from harness.reference import TOLERANCE, driven_difference, load_peft
from lorabay.proto.shard_pb2 import LogprobsParams
from lorabay.utils.distributed import TensorParallelGroup

REQUIRES_GPU = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="it is slow in Triton's interpreter"
)
RAW_LOGPROBS = LogprobsParams(mode=LogprobsParams.RAW, prompt_logprobs=True)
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
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.6,
}
GRANITE_4 = GRANITE | {
    "shared_intermediate_size": 52,
    "mamba_n_heads": 8,
    "mamba_d_state": 11,
    "mamba_chunk_size": 32,
}
ORIGINAL_CONTEXT = {"original_max_position_embeddings": 32}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


# Each entry is a model type, and the config fields that differ from `tiny_config`'s.
MODELS = {
    "llama-3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1, high_freq_factor=4, **ORIGINAL_CONTEXT),
    ),
    "llama-linear": ("llama", rope("linear", factor=3.0) | {"mlp_bias": True, "head_dim": 20}),
    "mistral": ("mistral", WINDOW | UNTIED | {"file_size": "100kB"}),
    "ministral": ("ministral", ALTERNATING | {"head_dim": 12, "hidden_act": "swish"}),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=256.0, **ORIGINAL_CONTEXT)),
    "llama-yarn": (
        "llama",
        rope(
            "yarn", factor=256.0, mscale=1.0, mscale_all_dim=0.7, truncate=False, **ORIGINAL_CONTEXT
        ),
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
        ALTERNATING
        | UNTIED
        | {"rope_scaling": {"rope_type": "yarn", "factor": 256.0, **ORIGINAL_CONTEXT}},
    ),
    "granite": ("granite", GRANITE),
    "granite4": (
        "granitemoehybrid",
        GRANITE_4
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "attention_bias": True},
    ),
    "granite4-hybrid-moe": (
        "granitemoehybrid",
        GRANITE_4
        | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
        | {"position_embedding_type": "nope", "mamba_proj_bias": True}
        | {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 20},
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


def family_model(directory, name, **overrides):
    """Saves the tiny model that `MODELS` has under this name, and returns its directory."""
    model_type, fields = MODELS[name]
    return tiny_model(directory, model_type, **fields | overrides)


def random_prompt(length):
    """Returns token ids that depend only on the length, and not on which tests ran before."""
    generator = torch.Generator().manual_seed(length)
    return torch.randint(1, VOCABULARY_SIZE, (length,), generator=generator).tolist()


def assert_matches_peft(driver, model, adapters, prompt_length, new_tokens, prompt_suffix=()):
    """Runs the adapters in one batch. Each must match PEFT, and differ from the base model."""
    assert driver.info.model_impl == "native"
    prompt = [*random_prompt(prompt_length), *prompt_suffix]
    handles = driver.download_all(adapters)
    requests = [Request(prompt, new_tokens, handle, scoring=RAW_LOGPROBS) for handle in handles]
    driver.run(requests)
    base = eager(load_peft(model))
    for request, adapter in zip(requests, adapters, strict=True):
        reference = eager(load_peft(model, adapter)) if adapter else base
        assert driven_difference(request, reference) < TOLERANCE, adapter
        if adapter:
            assert driven_difference(request, base) > 10 * TOLERANCE


def eager(reference):
    """Switches to eager attention, the only kind in transformers that soft-caps Gemma 2."""
    reference.set_attn_implementation("eager")
    return reference


def make_family_adapters(model, directory):
    """Returns None for the base model, a DoRA adapter, and one on the embedding and LM head."""
    model_type = json.loads((model / "config.json").read_text())["model_type"]
    is_gpt2 = model_type == "gpt2"
    embedding = "wte" if is_gpt2 else "embed_tokens"
    norms = ["ln_2"] if is_gpt2 else ["input_layernorm", "k_norm", "linear_attn.norm", "mamba.norm"]
    linears = "all-linear"
    if model_type in ("mixtral", "qwen3_moe"):
        # PEFT takes their experts for linear layers, and has no DoRA for experts.
        linears = ["q_proj", "v_proj", "o_proj"]
    dora = {"use_dora": True, "target_modules": linears, "modules_to_save": norms}
    return [
        None,
        make_adapter(model, directory / "dora", r=5, **dora),
        make_adapter(model, directory / "embedding", r=17, target_modules=[embedding, "lm_head"]),
    ]


class ThreadedGroup(TensorParallelGroup):
    """A tensor-parallel group whose ranks are threads, and exchange tensors through a list."""

    def __init__(self, rank, tensors, barrier):
        super().__init__(rank, len(tensors))
        vars(self).update(tensors=tensors, barrier=barrier)  # the base class is frozen

    def _exchange(self, x):
        self.tensors[self.rank] = x.clone()
        self.barrier.wait()
        parts = list(self.tensors)
        self.barrier.wait()
        return parts

    def all_reduce(self, x):
        x.copy_(sum(self._exchange(x)))

    def all_gather(self, x, out):
        torch.cat(self._exchange(x), dim=1, out=out)
