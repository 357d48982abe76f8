"""Qwen3: a Llama that normalises each head's queries and keys."""

from lorabay.layers.attention import TokenMixer
from lorabay.layers.mlp import FeedForward
from lorabay.layers.qk_norm import QKNorm
from lorabay.layers.rotary import RotaryEmbedding
from lorabay.model_loader.hf_config import HFConfig, read_text_config, refuse
from lorabay.models.layer_builder import DecoderSpec, LayerBuilder
from lorabay.models.llama import (
    SLIDING_ATTENTION,
    LlamaAttention,
    LlamaDecoderLayer,
    LlamaFamily,
    LlamaMLP,
)
from lorabay.models.rope_config import with_mrope
from lorabay.ops import Ops, T


class Qwen3Attention(LlamaAttention):
    def __init__(self, layer: LayerBuilder) -> None:
        super().__init__(layer)
        head_dim = self.cache_spec.heads.head_dim
        self.qk_norm = QKNorm(
            q_norm=layer.rms_norm("self_attn.q_norm", head_dim),
            k_norm=layer.rms_norm("self_attn.k_norm", head_dim),
        )

    def transform_qkv(self, ops: Ops[T], qkv: T) -> None:
        self.qk_norm(ops, qkv, self.cache_spec.heads)


class Qwen3DecoderLayer(LlamaDecoderLayer):
    def build_attention(self, layer: LayerBuilder) -> TokenMixer:
        return Qwen3Attention(layer)


class Qwen3Family(LlamaFamily):
    layer_class = Qwen3DecoderLayer

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        return DecoderSpec(qkv_bias=config.attention_bias, o_bias=config.attention_bias)


class Qwen3MoeDecoderLayer(Qwen3DecoderLayer):
    def build_mlp(self, layer: LayerBuilder) -> FeedForward:
        config = layer.config
        is_sparse = config.num_local_experts and (layer.index + 1) % config.decoder_sparse_step == 0
        if not is_sparse or layer.index in config.mlp_only_layers:
            return LlamaMLP(layer)
        return layer.moe(
            num_experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            intermediate_size=config.moe_intermediate_size,
            renormalize=config.norm_topk_prob,
        )


class Qwen3MoeFamily(Qwen3Family):
    layer_class = Qwen3MoeDecoderLayer
    default_layer_type = SLIDING_ATTENTION

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        refuse(config, "layer_types")
        return super().read_spec(config)


class Qwen3VLFamily(Qwen3Family):
    """The text model of Qwen3-VL uses interleaved M-RoPE."""

    def __init__(self, config: HFConfig) -> None:
        super().__init__(
            read_text_config(config), prefix="model.language_model", unused_modules=("visual.",)
        )

    def read_rope(self, config: HFConfig, layer_type: str, head_dim: int) -> RotaryEmbedding:
        rotary = super().read_rope(config, layer_type, head_dim)
        return with_mrope(rotary, config, is_interleaved=True, default_sections=[24, 20, 20])
