"""Qwen3.5 and its successors, in which most layers have a gated DeltaNet in place of attention."""

from dataclasses import replace
from functools import partial

import torch

from lorabay.layers.attention import Attention, GatedDeltaNet
from lorabay.layers.moe import SharedExpertMoE
from lorabay.model_loader.hf_config import HFConfig, require, unsupported
from lorabay.models import llama, qwen
from lorabay.models.builder import BuildModel
from lorabay.models.rope_config import mrope_axes
from lorabay.ops import GatedDeltaNetConfig

_LINEAR = "linear_attention"


def describe(config: HFConfig, prefix: str = "model") -> BuildModel:
    require(config, "hidden_act", "silu", "swish")
    kinds = config.layer_types
    if len(kinds) != config.num_hidden_layers or set(kinds) - {_LINEAR, llama.FULL}:
        raise unsupported("layer_types", kinds)
    if config.linear_conv_kernel_dim < 2:
        raise unsupported("linear_conv_kernel_dim", config.linear_conv_kernel_dim)
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise unsupported("linear_num_key_heads", config.linear_num_key_heads)
    traits = replace(
        qwen.traits_of_3(config),
        attention=lambda parts: (_delta_net if kinds[parts.index] == _LINEAR else _gated)(parts),
        mlp=_moe if config.model_type == "qwen3_5_moe_text" else llama.LayerBuilder.mlp,
        norm_offset=1.0,
        rotates_part=True,
        image_axes=partial(mrope_axes, is_interleaved=True, usual=[11, 11, 10]),
        prefix=prefix,
        unused_modules=("visual.", "mtp."),
    )
    return llama.describe_decoder(HFConfig(**vars(config) | {"layer_types": None}), traits)


def describe_wrapped(config: HFConfig) -> BuildModel:
    """transformers ties the head by either config, depending on the class that is loaded."""
    config.text_config.tie_word_embeddings |= config.tie_word_embeddings
    return describe(config.text_config, "model.language_model")


def _gated(parts: llama.LayerBuilder) -> Attention:
    """Each head of `q_proj` has its queries, and then as many gates."""
    attention = parts.attention(q=2)
    heads, columns = attention.cache_spec.heads, torch.arange(attention.qkv_proj.weight.outputs)
    paired, keys_and_values = columns.tensor_split([2 * heads.num_heads * heads.head_dim])
    queries, gates = paired.view(-1, 2, heads.head_dim).transpose(0, 1).flatten(1)
    return replace(
        attention,
        qkv_columns=parts.make.constant(torch.cat([queries, keys_and_values])),
        gate_columns=parts.make.constant(gates),
    )


def _delta_net(parts: llama.LayerBuilder) -> GatedDeltaNet:
    make, config, name = parts.make, parts.config, f"{parts.name}.linear_attn"
    hidden_size, count = config.hidden_size, config.linear_num_value_heads
    key_size = config.linear_num_key_heads * config.linear_key_head_dim
    sections = [key_size, key_size, value_size := count * config.linear_value_head_dim]
    shape = sum(sections), 1, config.linear_conv_kernel_dim
    heads = GatedDeltaNetConfig(
        num_k_heads=make.group.divide(config.linear_num_key_heads, "linear attention key heads"),
        num_v_heads=count // make.group.size,
        head_k_dim=config.linear_key_head_dim,
        head_v_dim=config.linear_value_head_dim,
        convolution=make.constant(make.parameter(f"{name}.conv1d.weight", shape, sections)[:, 0].T),
        decay_rates=make.constant(make.parameter(f"{name}.A_log", (count,), [count]).exp()),
        dt_bias=make.constant(make.parameter(f"{name}.dt_bias", (count,), [count])),
    )
    return GatedDeltaNet(
        in_proj_qkv=make.column_parallel(hidden_size, {f"{name}.in_proj_qkv": sections}),
        in_proj_ba=make.column_parallel(
            hidden_size, {f"{name}.in_proj_{x}": [count] for x in "ba"}
        ),
        in_proj_z=make.column_parallel(hidden_size, {f"{name}.in_proj_z": [value_size]}),
        heads=heads,
        # Unlike the family's other norms, it adds nothing to its weight.
        norm=make.norm(f"{name}.norm", "rms", heads.head_v_dim, config.rms_norm_eps),
        out_proj=make.row_parallel(f"{name}.out_proj", value_size, hidden_size),
    )


def _moe(parts: llama.LayerBuilder) -> SharedExpertMoE:
    make, config, gate = parts.make, parts.config, f"{parts.name}.mlp.shared_expert_gate"
    return SharedExpertMoE(
        moe=parts.moe(
            count=config.num_experts,
            top_k=config.num_experts_per_tok,
            intermediate_size=config.moe_intermediate_size,
        ),
        shared_expert=parts.mlp("mlp.shared_expert", config.shared_expert_intermediate_size),
        shared_expert_gate=make.replicated(gate, config.hidden_size, 1),
        broadcast=make.constant(torch.zeros(config.hidden_size, dtype=torch.int64)),
    )
