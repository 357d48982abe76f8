"""Gemma 2 and Gemma 3: a Llama that normalises each sublayer's output as well as its input."""

from dataclasses import replace

from lorabay.layers.attention import TokenMixer
from lorabay.layers.decoder_layers import norm_in_place
from lorabay.model_loader.hf_config import HFConfig, read_activation, refuse, require
from lorabay.models.layer_builder import DecoderSpec, LayerBuilder
from lorabay.models.llama import LlamaAttention, LlamaFamily, LlamaMLP
from lorabay.models.qwen3 import Qwen3Attention
from lorabay.ops import Activation, AttentionConfig, LayerCache, Ops, T


class Gemma2DecoderLayer:
    def __init__(self, layer: LayerBuilder) -> None:
        self.input_layernorm = layer.rms_norm("input_layernorm")
        self.attention = self.build_attention(layer)
        self.post_attention_layernorm = layer.rms_norm("post_attention_layernorm")
        self.pre_feedforward_layernorm = layer.rms_norm("pre_feedforward_layernorm")
        self.mlp = LlamaMLP(layer)
        self.post_feedforward_layernorm = layer.rms_norm("post_feedforward_layernorm")

    def build_attention(self, layer: LayerBuilder) -> TokenMixer:
        return LlamaAttention(layer)

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.input_layernorm)
        hidden_states = self.attention(ops, hidden_states, cache)
        norm_in_place(ops, hidden_states, self.post_attention_layernorm)

        hidden_states = ops.add_norm(residual, hidden_states, self.pre_feedforward_layernorm)
        hidden_states = self.mlp(ops, hidden_states)
        norm_in_place(ops, hidden_states, self.post_feedforward_layernorm)
        return hidden_states


class Gemma2Family(LlamaFamily):
    layer_class = Gemma2DecoderLayer

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        require(config, "use_bidirectional_attention", False)
        return DecoderSpec(
            qkv_bias=config.attention_bias,
            o_bias=config.attention_bias,
            norm_offset=1.0,
            embedding_scale=config.hidden_size**0.5,
            logit_cap=config.final_logit_softcapping,
        )

    def read_activation(self, config: HFConfig) -> Activation:
        return read_activation(config, "hidden_activation")

    def read_heads(self, config: HFConfig, layer_type: str) -> AttentionConfig:
        return replace(
            super().read_heads(config, layer_type),
            scale=config.query_pre_attn_scalar**-0.5,
            cap=config.attn_logit_softcapping,
        )


class Gemma3DecoderLayer(Gemma2DecoderLayer):
    def build_attention(self, layer: LayerBuilder) -> TokenMixer:
        return Qwen3Attention(layer)  # which has the same QK norm


class Gemma3Family(Gemma2Family):
    layer_class = Gemma3DecoderLayer
    has_rope_per_layer_type = True

    def __init__(self, config: HFConfig, prefix: str = "model") -> None:
        super().__init__(config, prefix, unused_modules=("vision_tower.", "multi_modal_projector."))

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        refuse(config, "attn_logit_softcapping")
        return super().read_spec(config)


class Gemma3MultimodalFamily(Gemma3Family):
    """The head belongs to the outer model, which decides on tying and does not cap the logits."""

    def __init__(self, config: HFConfig) -> None:
        config.text_config.tie_word_embeddings = config.tie_word_embeddings is not False
        super().__init__(config.text_config, prefix="model.language_model")

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        return replace(super().read_spec(config), logit_cap=None)
