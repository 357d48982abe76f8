"""The blocks of a decoder, each with its own wiring of the residual stream.

A block gets the stream, and the output of the block before, which is yet to be added to it. It
returns its own last output likewise, so that each addition is one op with the norm that follows.
"""

from dataclasses import dataclass
from typing import Protocol

from lorabay.models.cache import PagedCache, PagedSpec
from lorabay.models.layers import Linear
from lorabay.ops import Activation, Norm, Ops, T


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv_proj: Linear
    o_proj: Linear
    cache_spec: PagedSpec
    qk_norms: tuple[Norm, Norm] | None = None  # of each query, and of each key

    def __call__(self, ops: Ops[T], hidden_states: T, cache: PagedCache) -> T:
        qkv, heads = self.qkv_proj(ops, hidden_states), cache.heads
        q_size, kv_size = heads.num_heads * heads.head_dim, heads.num_kv_heads * heads.head_dim
        if self.qk_norms:
            ops.norm_groups(qkv, 0, q_size, self.qk_norms[0])
            ops.norm_groups(qkv, q_size, q_size + kv_size, self.qk_norms[1])
        return self.o_proj(ops, ops.attention(qkv, heads, cache.blocks))


@dataclass(frozen=True, kw_only=True)
class Mlp:
    up_proj: Linear  # after the gate's outputs, if it has one
    activation: Activation
    down_proj: Linear

    def __call__(self, ops: Ops[T], hidden_states: T) -> T:
        gated = self.up_proj.weight.outputs == 2 * self.down_proj.weight.inputs
        hidden_states = ops.activate(self.up_proj(ops, hidden_states), self.activation, gated)
        return self.down_proj(ops, hidden_states)


class Block(Protocol):
    @property
    def attention(self) -> Attention: ...

    @property
    def mlp(self) -> Mlp: ...

    def __call__(
        self, ops: Ops[T], residual: T, hidden_states: T | None, cache: PagedCache
    ) -> T: ...


@dataclass(frozen=True, kw_only=True)
class PreNormBlock:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: PagedCache) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.attention_norm)
        hidden_states = self.attention(ops, hidden_states, cache)
        hidden_states = ops.add_norm(residual, hidden_states, self.mlp_norm)
        return self.mlp(ops, hidden_states)


@dataclass(frozen=True, kw_only=True)
class SandwichBlock:
    """Normalises each part's input and its output."""

    attention_norm: Norm
    attention: Attention
    post_attention_norm: Norm
    mlp_norm: Norm
    mlp: Mlp
    post_mlp_norm: Norm

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: PagedCache) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.attention_norm)
        hidden_states = self.attention(ops, hidden_states, cache)
        hidden_states = _normed(ops, hidden_states, self.post_attention_norm)
        hidden_states = ops.add_norm(residual, hidden_states, self.mlp_norm)
        return _normed(ops, self.mlp(ops, hidden_states), self.post_mlp_norm)


def _normed(ops: Ops[T], x: T, norm: Norm) -> T:
    ops.norm_groups(x, 0, len(norm.weight), norm)
    return x
