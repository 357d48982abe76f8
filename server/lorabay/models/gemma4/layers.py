"""The wiring that only Gemma 4 has."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from torch import Tensor

from lorabay.layers.attention import Attention, TokenMixer
from lorabay.layers.decoder_layers import normed
from lorabay.layers.embedding import Embedding
from lorabay.layers.kv_cache import AttentionSpec, RecurrentStateSpec
from lorabay.layers.linear import Linear
from lorabay.layers.mlp import MLP, FeedForward
from lorabay.layers.moe import SparseMoE
from lorabay.models.decoder import Decoder
from lorabay.models.input_embeddings import InputEmbeddings
from lorabay.ops import Activation, AttentionConfig, LayerCache, Norm, Ops, T


@dataclass(frozen=True)
class HeadNorms:
    """Of the queries, and of the keys and the values where the layer has its own."""

    norms: list[Norm]

    def __call__(self, ops: Ops[T], qkv: T, heads: AttentionConfig) -> None:
        counts = 0, heads.num_heads, heads.num_kv_heads, heads.num_kv_heads
        for norm, (start, end) in zip(self.norms, pairwise(accumulate(counts)), strict=False):
            ops.norm_groups(qkv, start * heads.head_dim, end * heads.head_dim, norm)


@dataclass(frozen=True, kw_only=True)
class ParallelMoe:
    """Experts beside the MLP. Their router and they each normalise the stream for themselves."""

    post_mlp_norm: Norm
    router_norm: Norm
    moe_norm: Norm
    moe: SparseMoE
    post_moe_norm: Norm

    def add_to(self, ops: Ops[T], mlp_output: T, residual: T) -> None:
        x, routed_by = (ops.add_norm(residual, None, n) for n in (self.moe_norm, self.router_norm))
        out = normed(ops, self.moe(ops, x, routed_by), self.post_moe_norm)
        ops.add(normed(ops, mlp_output, self.post_mlp_norm), out)


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding:
    """Makes each token's inputs for all layers, side by side."""

    embed_tokens: Embedding
    projection: Linear
    norm: Norm

    def __call__(self, ops: Ops[T], embedded: T) -> T:
        weight, projected = self.projection.weight, self.projection(ops, ops.add(embedded, None))
        ops.scale(projected, weight.inputs**-0.5)
        ops.norm_groups(projected, 0, weight.outputs, self.norm)
        ops.add(inputs := self.embed_tokens(ops), projected)
        ops.scale(inputs, 2**-0.5)
        return inputs


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    columns: Tensor  # this layer's
    gate: Linear
    activation: Activation
    projection: Linear
    norm: Norm

    def __call__(self, ops: Ops[T], hidden_states: T, inputs: T) -> T:
        own = ops.select(inputs, self.columns)
        ops.gate(own, self.gate(ops, hidden_states), self.activation)
        return normed(ops, self.projection(ops, ops.add(own, None)), self.norm)


@dataclass(frozen=True, kw_only=True)
class Gemma4DecoderLayer:
    attention_norm: Norm
    attention: Attention
    post_attention_norm: Norm
    mlp_norm: Norm
    mlp: MLP
    moe: ParallelMoe | None
    post_mlp_norm: Norm
    per_layer_input: PerLayerInput | None
    layer_scalar: float  # of the whole stream

    def __call__(
        self,
        ops: Ops[T],
        residual: T,
        hidden_states: T | None,
        cache: LayerCache,
        inputs: T | None = None,
    ) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.attention_norm)
        hidden_states = self.attention(ops, hidden_states, cache)
        hidden_states = normed(ops, hidden_states, self.post_attention_norm)
        hidden_states = self.mlp(ops, ops.add_norm(residual, hidden_states, self.mlp_norm))
        if self.moe:
            self.moe.add_to(ops, hidden_states, residual)
        hidden_states = normed(ops, hidden_states, self.post_mlp_norm)
        if self.per_layer_input and inputs is not None:
            hidden_states = self.per_layer_input(ops, ops.add(residual, hidden_states), inputs)
        ops.scale(residual, self.layer_scalar)
        ops.scale(hidden_states, self.layer_scalar)
        return hidden_states


@dataclass(frozen=True, kw_only=True)
class Gemma4Decoder(Decoder):
    layers: Sequence[Gemma4DecoderLayer]
    per_layer_embedding: PerLayerEmbedding | None
    kv_layers: list[int]  # for each layer, the one whose keys and values it reads

    def forward(self, ops: Ops[T], caches: Sequence[LayerCache], feed: InputEmbeddings) -> T:
        residual, hidden_states = self.embed_tokens(ops), None
        inputs = self.per_layer_embedding(ops, residual) if self.per_layer_embedding else None
        for block, layer in zip(self.layers, self.kv_layers, strict=True):
            hidden_states = block(ops, residual, hidden_states, caches[layer], inputs)
        return ops.add_norm(residual, hidden_states, self.norm)

    @property
    def _parts(self) -> list[TokenMixer | FeedForward]:
        return super()._parts + [block.moe.moe for block in self.layers if block.moe]

    @property
    def cache_specs(self) -> list[AttentionSpec | RecurrentStateSpec]:
        return super().cache_specs[: max(self.kv_layers) + 1]
