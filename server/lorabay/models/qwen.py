from dataclasses import replace
from functools import partial

from lorabay.layers.mlp import FeedForward
from lorabay.model_loader.hf_config import HFConfig, require
from lorabay.models import llama
from lorabay.models.builder import BuildModel
from lorabay.models.rope_config import mrope_axes


def describe_2(config: HFConfig) -> BuildModel:
    return llama.describe_decoder(config, llama.DecoderSpec(qkv_bias=True))


def describe_3(config: HFConfig) -> BuildModel:
    return llama.describe_decoder(config, traits_of_3(config))


def describe_3_moe(config: HFConfig) -> BuildModel:
    def mlp(parts: llama.LayerBuilder) -> FeedForward:
        is_sparse = config.num_local_experts and (parts.index + 1) % config.decoder_sparse_step == 0
        if not is_sparse or parts.index in config.mlp_only_layers:
            return parts.mlp()
        return parts.moe(
            count=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            intermediate_size=config.moe_intermediate_size,
            renormalize=config.norm_topk_prob,
        )

    require(config, "layer_types")
    return llama.describe_decoder(
        config, replace(traits_of_3(config), mlp=mlp, layer_type=llama.SLIDING)
    )


def describe_2_vl(config: HFConfig) -> BuildModel:
    axes = partial(mrope_axes, is_interleaved=False, usual=[16, 24, 24])
    return _describe_wrapped(config, llama.DecoderSpec(qkv_bias=True, image_axes=axes))


def describe_3_vl(config: HFConfig) -> BuildModel:
    axes = partial(mrope_axes, is_interleaved=True, usual=[24, 20, 20])
    return _describe_wrapped(config, replace(traits_of_3(config.text_config), image_axes=axes))


def _describe_wrapped(config: HFConfig, traits: llama.DecoderSpec) -> BuildModel:
    """The head belongs to the outer model, which decides on tying."""
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    traits = replace(traits, prefix="model.language_model", unused_modules=("visual.",))
    return llama.describe_decoder(config.text_config, traits)


def traits_of_3(config: HFConfig) -> llama.DecoderSpec:
    bias = config.attention_bias
    return llama.DecoderSpec(qkv_bias=bias, out_bias=bias, qk_transform=llama.head_norms)
