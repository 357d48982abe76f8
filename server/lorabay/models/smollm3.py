from lorabay.model_loader.hf_config import HFConfig
from lorabay.models import llama
from lorabay.models.builder import BuildModel


def describe(config: HFConfig) -> BuildModel:
    traits = llama.DecoderSpec(
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        # Despite its name, a 1 in this list marks a layer that has rotary positions.
        layers_without_rotary=[i for i, has in enumerate(config.no_rope_layers) if not has],
    )
    return llama.describe_decoder(config, traits)
