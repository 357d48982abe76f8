"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values."""

from lorabay.layers.rotary import RotaryEmbedding
from lorabay.model_loader.hf_config import HFConfig, read_text_config
from lorabay.models.layer_builder import DecoderSpec
from lorabay.models.llama import LlamaFamily
from lorabay.models.rope_config import with_mrope


class Qwen2Family(LlamaFamily):
    def read_spec(self, config: HFConfig) -> DecoderSpec:
        return DecoderSpec(qkv_bias=True)


class Qwen2VLFamily(Qwen2Family):
    """The text model of Qwen2-VL and Qwen2.5-VL uses M-RoPE."""

    def __init__(self, config: HFConfig) -> None:
        super().__init__(
            read_text_config(config), prefix="model.language_model", unused_modules=("visual.",)
        )

    def read_rope(self, config: HFConfig, layer_type: str, head_dim: int) -> RotaryEmbedding:
        rotary = super().read_rope(config, layer_type, head_dim)
        return with_mrope(rotary, config, is_interleaved=False, default_sections=[16, 24, 24])
