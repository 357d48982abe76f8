"""Phi-3 and Phi-4: a Llama whose checkpoint has `qkv_proj` and `gate_up_proj` already fused."""

from lorabay.layers.attention import TokenMixer
from lorabay.layers.mlp import FeedForward
from lorabay.model_loader.hf_config import HFConfig, refuse
from lorabay.models.builder import FusedModules
from lorabay.models.layer_builder import DecoderSpec, LayerBuilder
from lorabay.models.llama import (
    SLIDING_ATTENTION,
    LlamaAttention,
    LlamaDecoderLayer,
    LlamaFamily,
    LlamaMLP,
)


class Phi3MLP(LlamaMLP):
    def gate_up_modules(self, name: str, intermediate_size: int) -> FusedModules:
        return {f"{name}.gate_up_proj": [intermediate_size, intermediate_size]}


class Phi3Attention(LlamaAttention):
    def qkv_modules(self, q_size: int, kv_size: int) -> FusedModules:
        return {"self_attn.qkv_proj": [q_size, kv_size, kv_size]}


class Phi3DecoderLayer(LlamaDecoderLayer):
    def build_attention(self, layer: LayerBuilder) -> TokenMixer:
        return Phi3Attention(layer)

    def build_mlp(self, layer: LayerBuilder) -> FeedForward:
        return Phi3MLP(layer)


class Phi3Family(LlamaFamily):
    layer_class = Phi3DecoderLayer
    default_layer_type = SLIDING_ATTENTION
    supports_partial_rope = True

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        refuse(config, "layer_types")
        return DecoderSpec()
