from dataclasses import replace

from lorabay.models import modern
from lorabay.models.builder import Builder
from lorabay.models.config import Config
from lorabay.models.decoder import Decoder


def build_2(config: Config, make: Builder) -> Decoder:
    return _build(config, make, modern.Traits(qkv_bias=True))


def build_3(config: Config, make: Builder) -> Decoder:
    bias = config.get("attention_bias", False)
    traits = modern.Traits(qkv_bias=bias, out_bias=bias, has_head_norms=True)
    return _build(config.with_defaults(head_dim=128), make, traits)


def _build(config: Config, make: Builder, traits: modern.Traits) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=32768, num_key_value_heads=32, sliding_window=4096
    )
    config.require("hidden_act", "silu")
    if not config.get("use_sliding_window"):
        config = config.changed(sliding_window=None)
    first = config.get("max_window_layers", 28)
    return modern.build(config, make, replace(traits, is_sliding=lambda layer: layer >= first))
