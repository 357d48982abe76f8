from lorabay.models import modern
from lorabay.models.builder import Builder
from lorabay.models.config import Config
from lorabay.models.decoder import Decoder


def build(config: Config, make: Builder) -> Decoder:
    config = config.with_defaults(max_position_embeddings=2048)
    config.require("hidden_act", "silu")
    config.require("layer_types", None)
    bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    traits = modern.Traits(qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)
    return modern.build(config, make, traits)
