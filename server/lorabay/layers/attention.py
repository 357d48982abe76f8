"""Attention, and the interface that it shares with recurrent layers."""

from dataclasses import dataclass
from typing import Protocol

from lorabay.layers.kv_cache import AttentionSpec, RecurrentStateSpec
from lorabay.layers.linear import Linear
from lorabay.ops import LayerCache, Ops, T


class TokenMixer(Protocol):
    """The sublayer in which a token sees other tokens: attention, or a recurrence."""

    @property
    def cache_spec(self) -> AttentionSpec | RecurrentStateSpec: ...

    @property
    def columns(self) -> int:
        """Returns the width of its widest activations, for the estimate of their memory."""

    def __call__(self, ops: Ops[T], hidden_states: T, cache: LayerCache) -> T: ...


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Computes plain multi-head attention, as GPT-2 and BERT have it."""

    qkv_proj: Linear
    o_proj: Linear
    cache_spec: AttentionSpec

    @property
    def columns(self) -> int:
        return self.qkv_proj.weight.outputs

    def __call__(self, ops: Ops[T], hidden_states: T, cache: LayerCache) -> T:
        qkv = self.qkv_proj(ops, hidden_states)
        hidden_states = ops.attention(qkv, self.cache_spec.heads, cache)
        return self.o_proj(ops, hidden_states)
