"""The parts of a block in which a token sees earlier ones."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from lorabay.layers.kv_cache import AttentionSpec, RecurrentStateSpec
from lorabay.layers.linear import Linear
from lorabay.layers.qk_norm import QkTransform
from lorabay.ops import GatedDeltaNetConfig, LayerCache, Norm, Ops, T


class TokenMixer(Protocol):
    @property
    def cache_spec(self) -> AttentionSpec | RecurrentStateSpec: ...

    @property
    def columns(self) -> int:
        """Of its widest activations."""

    def __call__(self, ops: Ops[T], hidden_states: T, cache: LayerCache) -> T: ...


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv_proj: Linear
    o_proj: Linear
    cache_spec: AttentionSpec
    qk_transform: QkTransform | None = None
    # Which of the projection's columns are queries, keys and values, if not all in that order.
    qkv_columns: Tensor | None = None
    gate_columns: Tensor | None = None  # those whose sigmoid multiplies the output

    @property
    def columns(self) -> int:
        return self.qkv_proj.weight.outputs * (1 if self.qkv_columns is None else 2)

    def __call__(self, ops: Ops[T], hidden_states: T, cache: LayerCache) -> T:
        projected, heads = self.qkv_proj(ops, hidden_states), self.cache_spec.heads
        qkv = projected if self.qkv_columns is None else ops.select(projected, self.qkv_columns)
        if self.qk_transform:
            self.qk_transform(ops, qkv, heads)
        hidden_states = ops.attention(qkv, heads, cache)
        if self.gate_columns is not None:
            ops.gate(hidden_states, ops.select(projected, self.gate_columns), "sigmoid")
        return self.o_proj(ops, hidden_states)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    in_proj_qkv: Linear
    in_proj_ba: Linear
    in_proj_z: Linear
    heads: GatedDeltaNetConfig
    norm: Norm  # of each head
    out_proj: Linear

    @property
    def cache_spec(self) -> RecurrentStateSpec:
        return RecurrentStateSpec(self.heads.state_elements)

    @property
    def columns(self) -> int:
        return self.in_proj_qkv.weight.outputs + self.in_proj_z.weight.outputs

    def __call__(self, ops: Ops[T], hidden_states: T, cache: LayerCache) -> T:
        qkv, ba = self.in_proj_qkv(ops, hidden_states), self.in_proj_ba(ops, hidden_states)
        out = ops.gated_delta_rule(qkv, ba, self.heads, cache)
        ops.norm_groups(out, 0, self.out_proj.weight.inputs, self.norm)
        ops.gate(out, self.in_proj_z(ops, hidden_states), "silu")
        return self.out_proj(ops, ops.add(out, None))
