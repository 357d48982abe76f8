"""The blocks of a decoder, each with its own wiring of the residual stream.

A block gets the stream, and the output of the block before, which is yet to be added to it. It
returns its own last output likewise, so that each addition is one op with the norm that follows.
"""

from dataclasses import dataclass
from typing import Protocol

from lorabay.models.cache import PagedCache, PagedSpec
from lorabay.models.layers import Linear
from lorabay.models.queries import QkTransform
from lorabay.ops import Activation, Norm, Ops, T


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv_proj: Linear
    o_proj: Linear
    cache_spec: PagedSpec
    qk_transform: QkTransform | None = None

    def __call__(self, ops: Ops[T], hidden_states: T, cache: PagedCache) -> T:
        qkv, heads = self.qkv_proj(ops, hidden_states), cache.heads
        if self.qk_transform:
            self.qk_transform(ops, qkv, heads)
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
    residual_multiplier: float = 1.0  # of what each part adds

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: PagedCache) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.attention_norm)
        hidden_states = self._scaled(ops, self.attention(ops, hidden_states, cache))
        hidden_states = ops.add_norm(residual, hidden_states, self.mlp_norm)
        return self._scaled(ops, self.mlp(ops, hidden_states))

    def _scaled(self, ops: Ops[T], x: T) -> T:
        if self.residual_multiplier != 1:
            ops.scale(x, self.residual_multiplier)
        return x


@dataclass(frozen=True, kw_only=True)
class PostNormBlock:
    """Normalises each part's output, and not its input."""

    attention: Attention
    post_attention_norm: Norm
    mlp: Mlp
    post_mlp_norm: Norm

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: PagedCache) -> T:
        hidden_states = self.attention(ops, ops.add(residual, hidden_states), cache)
        hidden_states = _normed(ops, hidden_states, self.post_attention_norm)
        hidden_states = self.mlp(ops, ops.add(residual, hidden_states))
        return _normed(ops, hidden_states, self.post_mlp_norm)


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
