from lorabay.models import modern
from lorabay.models.builder import Build
from lorabay.models.config import Config


def describe(config: Config) -> Build:
    traits = modern.Traits(
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        # Despite its name, a 1 in this list marks a layer that has rotary positions.
        layers_without_rotary=[i for i, has in enumerate(config.no_rope_layers) if not has],
    )
    return modern.describe(config, traits)
