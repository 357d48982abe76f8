from dataclasses import replace

from lorabay.models import modern
from lorabay.models.builder import Build
from lorabay.models.config import Config, require


def describe(config: Config) -> Build:
    return modern.describe(config, _traits(config))


def describe_smolvlm(config: Config) -> Build:
    """The head belongs to the outer model, which decides on tying."""
    require(text := config.text_config, "model_type", "llama")
    text.tie_word_embeddings = config.tie_word_embeddings
    idle = "vision_model.", "connector."
    return modern.describe(
        text, replace(_traits(text), prefix="model.text_model", idle_modules=idle)
    )


def _traits(config: Config) -> modern.Traits:
    require(config, "layer_types", [modern.FULL] * config.num_hidden_layers)
    bias = config.attention_bias
    return modern.Traits(qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)
