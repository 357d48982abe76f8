from lorabay.model_loader.hf_config import HFConfig, require
from lorabay.models import llama
from lorabay.models.builder import BuildModel


def describe(config: HFConfig) -> BuildModel:
    require(config, "layer_types")
    traits = llama.DecoderSpec(is_saved_fused=True, rotates_part=True, layer_type=llama.SLIDING)
    return llama.describe_decoder(config, traits)
