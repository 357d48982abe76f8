"""SmolLM3: a Llama in which some layers have no RoPE."""

from dataclasses import replace

from lorabay.model_loader.hf_config import HFConfig
from lorabay.models.layer_builder import DecoderSpec
from lorabay.models.llama import LlamaFamily


class SmolLM3Family(LlamaFamily):
    def __init__(self, config: HFConfig) -> None:
        super().__init__(config)
        # Despite its name, a 1 in this list marks a layer that has RoPE.
        for index, has_rope in enumerate(config.no_rope_layers[: config.num_hidden_layers]):
            if not has_rope:
                self.attention_specs[index] = replace(self.attention_specs[index], rotary=None)

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        return DecoderSpec(
            qkv_bias=config.attention_bias, o_bias=config.attention_bias, mlp_bias=config.mlp_bias
        )
