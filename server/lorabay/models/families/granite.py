from lorabay.models import modern
from lorabay.models.builder import Build
from lorabay.models.config import Config, require


def describe(config: Config) -> Build:
    require(config, "layer_types", [modern.FULL] * config.num_hidden_layers)
    traits = modern.Traits(
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        embedding_scale=config.embedding_multiplier,
        residual_multiplier=config.residual_multiplier,
        score_scale=config.attention_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
    return modern.describe(config, traits)
