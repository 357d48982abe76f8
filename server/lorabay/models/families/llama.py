from lorabay.models import modern
from lorabay.models.builder import Build
from lorabay.models.config import Config, require


def describe(config: Config) -> Build:
    require(config, "layer_types", [modern.FULL] * config.num_hidden_layers)
    bias = config.attention_bias
    traits = modern.Traits(qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)
    return modern.describe(config, traits)
