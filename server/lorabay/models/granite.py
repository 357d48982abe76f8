from lorabay.model_loader.hf_config import HFConfig, require
from lorabay.models import llama
from lorabay.models.builder import BuildModel


def describe(config: HFConfig) -> BuildModel:
    require(config, "layer_types", [llama.FULL] * config.num_hidden_layers)
    traits = llama.DecoderSpec(
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        embedding_scale=config.embedding_multiplier,
        residual_multiplier=config.residual_multiplier,
        score_scale=config.attention_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
    return llama.describe_decoder(config, traits)
