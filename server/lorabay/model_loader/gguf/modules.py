"""Relates llama.cpp's modules to transformers', for base models and for adapters."""

from torch import Tensor

# These map GGUF's modules to transformers' canonical names, within a layer if they are in one.
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_GEMMA_MODULES = {"ffn_norm": "pre_feedforward_layernorm"}
_RECURRENT_MODULES = {
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt": "dt_bias",
    "ssm_norm": "norm",
    "ssm_in": "in_proj",
    "ssm_out": "out_proj",
}
_DELTA_NET_MODULES = {
    **{module: f"linear_attn.{name}" for module, name in _RECURRENT_MODULES.items()},
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
}
_MODULES_BY_MODEL_TYPE = {
    "gemma2": _GEMMA_MODULES,
    "gemma3_text": _GEMMA_MODULES,
    "gemma4_text": _GEMMA_MODULES
    | {
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale": "layer_scalar",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_exps": "experts.gate_proj",
        "ffn_up_exps": "experts.up_proj",
        "ffn_down_exps": "experts.down_proj",
    },
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "qwen3_5_text": _DELTA_NET_MODULES,
    "qwen3_5_moe_text": _DELTA_NET_MODULES,
    "lfm2": {
        "attn_output": "self_attn.out_proj",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.out_proj": "conv.out_proj",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
    },
    "granitemoehybrid": {
        **{module: f"mamba.{name}" for module, name in _RECURRENT_MODULES.items()},
        "ffn_gate": "shared_mlp.input_linear",
        "ffn_down": "shared_mlp.output_linear",
    },
    "gpt2": {
        "token_embd": "wte",
        "position_embd": "wpe",
        "output_norm": "ln_f",
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
}
_TYPES_WITH_NORM_OFFSET = ("gemma", "gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")


def module_name(model_type: str, module: str) -> str | None:
    """Returns transformers' name for one of GGUF's modules, both without their layer."""
    return _MODULES_BY_MODEL_TYPE.get(model_type, {}).get(module) or _MODULES.get(module)


def layer_prefix(model_type: str, layer: str | None) -> str:
    """Returns how the canonical names in a layer begin, or nothing for a module outside all."""
    return "" if layer is None else f"{'h' if model_type == 'gpt2' else 'layers'}.{layer}."


def has_norm_offset(model_type: str, module: str) -> bool:
    """Returns whether a norm multiplies by 1 + its weight in transformers. GGUF stores that sum."""
    is_plain_norm = module.endswith("_norm") and module != "ssm_norm"
    return is_plain_norm and model_type in _TYPES_WITH_NORM_OFFSET


def regroup_value_heads(indices: Tensor, num_key_heads: int, num_value_heads: int) -> Tensor:
    """Puts the indices of the values in Qwen3.5's linear attention into transformers' order.

    There, the value heads that share a key head are adjacent. In GGUF the key heads take turns."""
    tiled = indices.view(num_value_heads // num_key_heads, num_key_heads, -1)
    return tiled.transpose(0, 1).flatten()
