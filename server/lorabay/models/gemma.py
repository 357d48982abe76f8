from dataclasses import replace

from lorabay.layers.decoder_layers import DecoderLayer, SandwichNormLayer
from lorabay.model_loader.hf_config import HFConfig, require
from lorabay.models import llama
from lorabay.models.builder import BuildModel


def describe_2(config: HFConfig) -> BuildModel:
    traits = replace(_traits(config), score_cap=config.attn_logit_softcapping)
    return llama.describe_decoder(config, traits)


def describe_3(config: HFConfig) -> BuildModel:
    return llama.describe_decoder(config, _traits_3(config))


def describe_3_wrapped(config: HFConfig) -> BuildModel:
    """The head belongs to the outer model, which decides on tying and caps no logits."""
    text = config.text_config
    text.tie_word_embeddings = config.tie_word_embeddings is not False
    traits = replace(_traits_3(text), prefix="model.language_model", logit_cap=None)
    return llama.describe_decoder(text, traits)


def _traits_3(config: HFConfig) -> llama.DecoderSpec:
    require(config, "attn_logit_softcapping")
    return replace(
        _traits(config),
        qk_transform=llama.head_norms,
        has_rotary_by_layer_type=True,
        unused_modules=llama.VISION,
    )


def _traits(config: HFConfig) -> llama.DecoderSpec:
    require(config, "use_bidirectional_attention", False)
    return llama.DecoderSpec(
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        activation_key="hidden_activation",
        block=_block,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        score_scale=config.query_pre_attn_scalar**-0.5,
        logit_cap=config.final_logit_softcapping,
    )


def _block(parts: llama.LayerBuilder) -> DecoderLayer:
    return SandwichNormLayer(
        attention_norm=parts.norm("input_layernorm"),
        attention=parts.attention(),
        post_attention_norm=parts.norm("post_attention_layernorm"),
        mlp_norm=parts.norm("pre_feedforward_layernorm"),
        mlp=parts.mlp(),
        post_mlp_norm=parts.norm("post_feedforward_layernorm"),
    )
