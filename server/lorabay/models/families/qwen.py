from dataclasses import replace
from functools import partial

from lorabay.models import modern
from lorabay.models.builder import Build
from lorabay.models.config import Config, require
from lorabay.models.mlp import FeedForward
from lorabay.models.rotary import image_axes


def describe_2(config: Config) -> Build:
    return modern.describe(config, modern.Traits(qkv_bias=True))


def describe_3(config: Config) -> Build:
    return modern.describe(config, traits_of_3(config))


def describe_3_moe(config: Config) -> Build:
    def mlp(parts: modern.Parts) -> FeedForward:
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
    return modern.describe(config, replace(traits_of_3(config), mlp=mlp, layer_type=modern.SLIDING))


def describe_2_vl(config: Config) -> Build:
    axes = partial(image_axes, is_interleaved=False, usual=[16, 24, 24])
    return _describe_wrapped(config, modern.Traits(qkv_bias=True, image_axes=axes))


def describe_3_vl(config: Config) -> Build:
    axes = partial(image_axes, is_interleaved=True, usual=[24, 20, 20])
    return _describe_wrapped(config, replace(traits_of_3(config.text_config), image_axes=axes))


def _describe_wrapped(config: Config, traits: modern.Traits) -> Build:
    """The head belongs to the outer model, which decides on tying."""
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    traits = replace(traits, prefix="model.language_model", idle_modules=("visual.",))
    return modern.describe(config.text_config, traits)


def traits_of_3(config: Config) -> modern.Traits:
    bias = config.attention_bias
    return modern.Traits(qkv_bias=bias, out_bias=bias, qk_transform=modern.head_norms)
