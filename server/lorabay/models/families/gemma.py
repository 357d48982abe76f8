from dataclasses import replace

from lorabay.models import modern
from lorabay.models.builder import Builder
from lorabay.models.config import Config
from lorabay.models.decoder import Decoder

# Gemma 3's larger models leave many of these out of their config.
_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def build_2(config: Config, make: Builder) -> Decoder:
    config = config.with_defaults(
        **_DEFAULTS,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    cap = config.get("attn_logit_softcapping")
    traits = replace(_traits(config), score_cap=cap, is_sliding=lambda layer: layer % 2 == 0)
    return modern.build(config, make, traits)


def build_3(config: Config, make: Builder, prefix: str = "model") -> Decoder:
    config = config.with_defaults(
        **_DEFAULTS, max_position_embeddings=131072, vocab_size=262208, rope_theta=1e6
    )
    config.require("attn_logit_softcapping", None)
    period, ropes = config.get("sliding_window_pattern", 6), config.get("rope_parameters", {})
    traits = replace(
        _traits(config),
        has_head_norms=True,
        is_sliding=lambda layer: layer % period != period - 1,
        sliding_rotary=config.changed(
            rope_theta=config.get("rope_local_base_freq", 1e4),
            rope_scaling=None,
            rope_parameters=ropes.get(modern.SLIDING),
        ),
        prefix=prefix,
    )
    return modern.build(config.changed(rope_parameters=ropes.get(modern.FULL)), make, traits)


def build_3_without_vision(config: Config, make: Builder) -> Decoder:
    decoder = build_3(config, make, "model.language_model")
    return replace(decoder, idle_modules=("model.vision_tower.", "model.multi_modal_projector."))


def _traits(config: Config) -> modern.Traits:
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("use_bidirectional_attention", False)
    bias = config.get("attention_bias", False)
    return modern.Traits(
        qkv_bias=bias,
        out_bias=bias,
        activation="gelu_tanh",
        has_out_norms=True,
        norm_offset=1.0,
        embedding_scale=config["hidden_size"] ** 0.5,
        score_scale=config["query_pre_attn_scalar"] ** -0.5,
        logit_cap=config.get("final_logit_softcapping"),
    )
