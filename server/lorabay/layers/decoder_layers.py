"""The blocks of a decoder, each with its own wiring of the residual stream.

A block gets the stream, and the output of the block before, which is yet to be added to it. It
returns its own last output likewise, so that each addition is one op with the norm that follows.
"""

from dataclasses import dataclass
from typing import Protocol

from lorabay.layers.attention import TokenMixer
from lorabay.layers.mlp import FeedForward
from lorabay.ops import LayerCache, Norm, Ops, T


class DecoderLayer(Protocol):
    @property
    def attention(self) -> TokenMixer: ...

    @property
    def mlp(self) -> FeedForward: ...

    def __call__(
        self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache
    ) -> T: ...


@dataclass(frozen=True, kw_only=True)
class PreNormLayer:
    attention_norm: Norm
    attention: TokenMixer
    mlp_norm: Norm
    mlp: FeedForward
    residual_multiplier: float = 1.0  # of what each part adds

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.attention_norm)
        hidden_states = self._scaled(ops, self.attention(ops, hidden_states, cache))
        hidden_states = ops.add_norm(residual, hidden_states, self.mlp_norm)
        return self._scaled(ops, self.mlp(ops, hidden_states))

    def _scaled(self, ops: Ops[T], x: T) -> T:
        if self.residual_multiplier != 1:
            ops.scale(x, self.residual_multiplier)
        return x


@dataclass(frozen=True, kw_only=True)
class PostNormLayer:
    """Normalises each part's output, and not its input."""

    attention: TokenMixer
    post_attention_norm: Norm
    mlp: FeedForward
    post_mlp_norm: Norm

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        hidden_states = self.attention(ops, ops.add(residual, hidden_states), cache)
        hidden_states = normed(ops, hidden_states, self.post_attention_norm)
        hidden_states = self.mlp(ops, ops.add(residual, hidden_states))
        return normed(ops, hidden_states, self.post_mlp_norm)


@dataclass(frozen=True, kw_only=True)
class EncoderLayer:
    """Normalises the stream itself, after each addition."""

    input_norm: Norm  # which transformers counts to the embeddings, or to the block before
    attention: TokenMixer
    mlp_norm: Norm
    mlp: FeedForward

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        hidden_states = self._sum(ops, residual, hidden_states, self.input_norm)
        hidden_states = self.attention(ops, hidden_states, cache)
        return self.mlp(ops, self._sum(ops, residual, hidden_states, self.mlp_norm))

    def _sum(self, ops: Ops[T], residual: T, hidden_states: T | None, norm: Norm) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, norm)
        normed(ops, residual, norm)
        return hidden_states


@dataclass(frozen=True, kw_only=True)
class SandwichNormLayer:
    """Normalises each part's input and its output."""

    attention_norm: Norm
    attention: TokenMixer
    post_attention_norm: Norm
    mlp_norm: Norm
    mlp: FeedForward
    post_mlp_norm: Norm

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        hidden_states = ops.add_norm(residual, hidden_states, self.attention_norm)
        hidden_states = self.attention(ops, hidden_states, cache)
        hidden_states = normed(ops, hidden_states, self.post_attention_norm)
        hidden_states = ops.add_norm(residual, hidden_states, self.mlp_norm)
        return normed(ops, self.mlp(ops, hidden_states), self.post_mlp_norm)


def normed(ops: Ops[T], x: T, norm: Norm) -> T:
    ops.norm_groups(x, 0, len(norm.weight), norm)
    return x
