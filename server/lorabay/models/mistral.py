from dataclasses import replace
from functools import partial

from lorabay.layers.qk_norm import QueryScale
from lorabay.model_loader.hf_config import HFConfig, require, unsupported
from lorabay.models import llama
from lorabay.models.builder import BuildModel

# Ministral is a Mistral that has `layer_types`.
_TRAITS = llama.DecoderSpec(layer_type=llama.SLIDING)


def describe(config: HFConfig) -> BuildModel:
    return llama.describe_decoder(config, _TRAITS)


def describe_mixtral(config: HFConfig) -> BuildModel:
    require(config, "layer_types")
    moe = partial(
        llama.LayerBuilder.moe,
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
    )
    return llama.describe_decoder(config, replace(_TRAITS, mlp=moe))


def describe_ministral_3(config: HFConfig) -> BuildModel:
    return llama.describe_decoder(config, _traits_of_ministral_3(config))


def describe_3_without_vision(config: HFConfig) -> BuildModel:
    """The head belongs to the outer model, which decides on tying."""
    require(text := config.text_config, "model_type", "mistral", "ministral3")
    require(text, "layer_types")
    text.tie_word_embeddings = config.tie_word_embeddings
    traits = _traits_of_ministral_3(text) if text.model_type == "ministral3" else _TRAITS
    return llama.describe_decoder(
        text, replace(traits, prefix="model.language_model", unused_modules=llama.VISION)
    )


def _traits_of_ministral_3(config: HFConfig) -> llama.DecoderSpec:
    require(config, "layer_types")
    rope = config.rope_parameters
    beta, period = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    if beta is None or not period:
        raise unsupported("rope_parameters", rope)
    return replace(_TRAITS, qk_transform=lambda _: QueryScale(beta, period))
