"""The interface of a decoder layer. Each family's file in `models/` has its own layers."""

from typing import Protocol

from lorabay.layers.attention import TokenMixer
from lorabay.layers.mlp import FeedForward
from lorabay.ops import LayerCache, Norm, Ops, T


class DecoderLayer(Protocol):
    @property
    def attention(self) -> TokenMixer: ...

    @property
    def mlp(self) -> FeedForward: ...

    def __call__(self, ops: Ops[T], residual: T, hidden_states: T | None, cache: LayerCache) -> T:
        """Runs the layer, and updates `residual` in place.

        `hidden_states` is the previous layer's output, which is yet to be added to `residual`. The
        layer returns its own output likewise, so that each addition fuses with the next norm.
        """


def norm_in_place(ops: Ops[T], hidden_states: T, norm: Norm) -> None:
    """Normalises all columns of `hidden_states`."""
    ops.norm_groups(hidden_states, 0, len(norm.weight), norm)
