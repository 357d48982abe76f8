from lorabay.models import modern
from lorabay.models.builder import Builder
from lorabay.models.config import Config
from lorabay.models.decoder import Decoder


def build(config: Config, make: Builder) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096
    )
    config.require("hidden_act", "silu")
    return modern.build(config, make, modern.Traits(is_sliding=lambda layer: True))
