"""OLMo 3: a Llama that normalises each sublayer's output instead of its input."""

from lorabay.layers.decoder_layers import norm_in_place
from lorabay.layers.split_norm import SplitNorm
from lorabay.model_loader.hf_config import HFConfig
from lorabay.models.layer_builder import DecoderSpec, LayerBuilder
from lorabay.models.llama import LlamaAttention, LlamaFamily, LlamaMLP
from lorabay.ops import LayerCache, Ops, T


class Olmo3Attention(LlamaAttention):
    """Normalises the queries of all heads together, and likewise the keys."""

    def __init__(self, layer: LayerBuilder) -> None:
        super().__init__(layer)
        heads = layer.attention_spec.heads
        q_size = heads.num_heads * heads.head_dim
        kv_size = heads.num_kv_heads * heads.head_dim
        q_norm = layer.rms_norm("self_attn.q_norm", q_size, is_split=True)
        k_norm = layer.rms_norm("self_attn.k_norm", kv_size, is_split=True)
        self.qk_norm = SplitNorm((q_norm, k_norm), layer.builder.group)

    def transform_qkv(self, ops: Ops[T], qkv: T) -> None:
        self.qk_norm(ops, qkv)


class Olmo3DecoderLayer:
    def __init__(self, layer: LayerBuilder) -> None:
        self.attention = self.build_attention(layer)
        self.post_attention_layernorm = layer.rms_norm("post_attention_layernorm")
        self.mlp = LlamaMLP(layer)
        self.post_feedforward_layernorm = layer.rms_norm("post_feedforward_layernorm")

    def build_attention(self, layer: LayerBuilder) -> LlamaAttention:
        return Olmo3Attention(layer)

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        hidden_states = ops.add(residual, hidden_states)
        hidden_states = self.attention(ops, hidden_states, cache)
        norm_in_place(ops, hidden_states, self.post_attention_layernorm)

        hidden_states = ops.add(residual, hidden_states)
        hidden_states = self.mlp(ops, hidden_states)
        norm_in_place(ops, hidden_states, self.post_feedforward_layernorm)
        return hidden_states


class Olmo3Family(LlamaFamily):
    layer_class = Olmo3DecoderLayer
    has_rope_per_layer_type = True

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        return DecoderSpec(qkv_bias=config.attention_bias, o_bias=config.attention_bias)
