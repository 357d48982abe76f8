"""Granite: a Llama that scales its embeddings, attention scores, residuals and logits."""

from dataclasses import replace

from lorabay.model_loader.hf_config import HFConfig
from lorabay.models.layer_builder import DecoderSpec, LayerBuilder
from lorabay.models.llama import LlamaDecoderLayer, LlamaFamily
from lorabay.ops import AttentionConfig, LayerCache, Ops, T


class GraniteDecoderLayer(LlamaDecoderLayer):
    def __init__(self, layer: LayerBuilder) -> None:
        super().__init__(layer)
        self.residual_multiplier = layer.config.residual_multiplier

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.input_layernorm)
        hidden_states = self.attention(ops, hidden_states, cache)
        self._scale(ops, hidden_states)

        hidden_states = ops.add_norm(residual, hidden_states, self.post_attention_layernorm)
        hidden_states = self.mlp(ops, hidden_states)
        self._scale(ops, hidden_states)
        return hidden_states

    def _scale(self, ops: Ops[T], hidden_states: T) -> None:
        if self.residual_multiplier != 1:
            ops.scale(hidden_states, self.residual_multiplier)


class GraniteFamily(LlamaFamily):
    layer_class = GraniteDecoderLayer

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        return with_multipliers(super().read_spec(config), config)

    def read_heads(self, config: HFConfig, layer_type: str) -> AttentionConfig:
        heads = super().read_heads(config, layer_type)
        if config.attention_multiplier is None:
            return heads
        return replace(heads, scale=config.attention_multiplier)


def with_multipliers(spec: DecoderSpec, config: HFConfig) -> DecoderSpec:
    """Adds the scales of the embeddings and the logits."""
    return replace(
        spec, embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling
    )
