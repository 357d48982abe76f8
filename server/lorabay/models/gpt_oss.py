from dataclasses import replace
from functools import partial

from lorabay.layers.attention import Attention
from lorabay.model_loader.hf_config import HFConfig
from lorabay.models import llama
from lorabay.models.builder import BuildModel
from lorabay.ops import SwigluOai


def describe(config: HFConfig) -> BuildModel:
    traits = llama.DecoderSpec(
        attention=_attention_with_sinks,
        mlp=partial(
            llama.LayerBuilder.moe,
            count=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            intermediate_size=config.intermediate_size,
            router="mlp.router",
            has_bias=True,
            transposed=True,
            interleaved=True,
        ),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        activation=SwigluOai(config.swiglu_alpha, config.swiglu_limit),
    )
    return llama.describe_decoder(config, traits)


def _attention_with_sinks(parts: llama.LayerBuilder) -> Attention:
    attention, count = parts.attention(), parts.whole.heads.num_heads
    sinks = parts.make.parameter(f"{parts.name}.self_attn.sinks", (count,), [count])
    heads = replace(attention.cache_spec.heads, sinks=parts.make.constant(sinks))
    return replace(attention, cache_spec=replace(attention.cache_spec, heads=heads))
