"""Maps the tensor names of llama.cpp's architectures to transformers' modules.

Its converter may also reorder a tensor's values, which no shape shows. So only architectures whose
conversion is known are listed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_LLAMA_MODULES = {
    "token_embd": "embed_tokens",
    "output": "lm_head",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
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
_GEMMA_2 = {"ffn_norm": "pre_feedforward_layernorm"}
_GEMMA_4 = _GEMMA_2 | {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "per_layer_model_proj": "per_layer_model_projection",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_exps": "experts.gate_proj",
    "ffn_up_exps": "experts.up_proj",
    "ffn_down_exps": "experts.down_proj",
}
_GPT_2 = {
    "token_embd": "wte",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_GRANITE_4 = {
    "ssm_in": "mamba.in_proj",
    "ssm_out": "mamba.out_proj",
    # `BaseModelConfig.with_fused_mlps` makes these the `shared_mlp`.
    "ffn_gate_shexp": "mlp.gate_proj",
    "ffn_up_shexp": "mlp.up_proj",
    "ffn_down_shexp": "mlp.down_proj",
}
_LFM_2 = {
    "attn_output": "self_attn.out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}
_PHI_3 = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_QWEN_3_5 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_out": "linear_attn.out_proj",
}


@dataclass(frozen=True)
class Architecture:
    """How the converter writes an adapter for one value of `general.architecture`."""

    model_types: tuple[str, ...]  # of the text models that it converts to this architecture
    other_modules: Mapping[str, str] = field(default_factory=dict)  # where they are not Llama's
    norm_offset: float = 0.0  # what it adds to the weights of norms
    # It transposes the weights of GPT-2's Conv1D layers, and so swaps their LoRA factors too.
    has_conv1d_layers: bool = False

    def module(self, name: str) -> str | None:
        """Returns the module of a GGUF name, both without the part that names the layer."""
        return self.other_modules.get(name) or _LLAMA_MODULES.get(name)


ARCHITECTURES = {
    "cohere2": Architecture(("cohere2",)),
    "command-r": Architecture(("cohere",)),
    "gemma": Architecture(("gemma",), norm_offset=1.0),
    "gemma2": Architecture(("gemma2",), _GEMMA_2, norm_offset=1.0),
    "gemma3": Architecture(("gemma3_text",), _GEMMA_2, norm_offset=1.0),
    "gemma4": Architecture(("gemma4_text", "gemma4_unified_text"), _GEMMA_4),
    "gpt-oss": Architecture(("gpt_oss",)),
    "gpt2": Architecture(("gpt2",), _GPT_2, has_conv1d_layers=True),
    "granite": Architecture(("granite", "granitemoehybrid")),
    "granitehybrid": Architecture(("granitemoehybrid",), _GRANITE_4),
    "granitemoe": Architecture(("granitemoe", "granitemoehybrid"), _GRANITE_4),
    "lfm2": Architecture(("lfm2",), _LFM_2),
    "llama": Architecture(("llama", "mistral", "ministral", "mixtral")),
    "mistral3": Architecture(("mistral", "ministral3")),
    "olmo": Architecture(("olmo",)),
    "olmo2": Architecture(("olmo2", "olmo3")),
    "olmoe": Architecture(("olmoe",)),
    "phi3": Architecture(("phi3",), _PHI_3),
    "qwen2": Architecture(("qwen2",)),
    "qwen2moe": Architecture(("qwen2_moe",)),
    "qwen2vl": Architecture(("qwen2_vl_text", "qwen2_5_vl_text")),
    "qwen3": Architecture(("qwen3",)),
    "qwen35": Architecture(("qwen3_5_text",), _QWEN_3_5, norm_offset=1.0),
    "qwen35moe": Architecture(("qwen3_5_moe_text",), _QWEN_3_5, norm_offset=1.0),
    "qwen3moe": Architecture(("qwen3_moe",)),
    "qwen3vl": Architecture(("qwen3_vl_text",)),
    "smollm3": Architecture(("smollm3",)),
}
