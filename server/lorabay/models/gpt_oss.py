"""gpt-oss: a Llama with attention sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from lorabay.layers.attention import TokenMixer
from lorabay.layers.mlp import FeedForward
from lorabay.model_loader.hf_config import HFConfig
from lorabay.models.layer_builder import DecoderSpec, LayerBuilder
from lorabay.models.llama import LlamaAttention, LlamaDecoderLayer, LlamaFamily
from lorabay.ops import Activation, SwigluOai


class GptOssAttention(LlamaAttention):
    def __init__(self, layer: LayerBuilder) -> None:
        super().__init__(layer)
        num_heads = layer.attention_spec.heads.num_heads
        sinks = layer.parameter("self_attn.sinks", (num_heads,), sections=[num_heads])
        heads = replace(self.cache_spec.heads, sinks=layer.builder.to_device(sinks))
        self.cache_spec = replace(self.cache_spec, heads=heads)


class GptOssDecoderLayer(LlamaDecoderLayer):
    def build_attention(self, layer: LayerBuilder) -> TokenMixer:
        return GptOssAttention(layer)

    def build_mlp(self, layer: LayerBuilder) -> FeedForward:
        return layer.moe(
            num_experts=layer.config.num_local_experts,
            top_k=layer.config.num_experts_per_tok,
            intermediate_size=layer.config.intermediate_size,
            router_name="mlp.router",
            has_bias=True,
            transposed=True,
            interleaved=True,
        )


class GptOssFamily(LlamaFamily):
    layer_class = GptOssDecoderLayer

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        return DecoderSpec(qkv_bias=config.attention_bias, o_bias=config.attention_bias)

    def read_activation(self, config: HFConfig) -> Activation:
        return SwigluOai(config.swiglu_alpha, config.swiglu_limit)
