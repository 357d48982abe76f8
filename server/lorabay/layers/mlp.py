"""The MLP, and the interface that it shares with mixtures of experts."""

from dataclasses import dataclass
from typing import Protocol

from lorabay.layers.linear import Linear
from lorabay.ops import Activation, Ops, T


class FeedForward(Protocol):
    """The sublayer that transforms each token by itself."""

    @property
    def columns(self) -> int:
        """Returns the width of its widest activations, for the estimate of their memory."""

    def __call__(self, ops: Ops[T], hidden_states: T) -> T: ...


@dataclass(frozen=True, kw_only=True)
class MLP:
    """Computes `down_proj(activation(up_proj(x)))`."""

    up_proj: Linear
    activation: Activation
    down_proj: Linear
    gated: bool = False  # whether `up_proj` has a second half, which multiplies the activated first

    @property
    def columns(self) -> int:
        return self.up_proj.weight.outputs

    def __call__(self, ops: Ops[T], hidden_states: T) -> T:
        hidden_states = self.up_proj.with_activation(
            ops, hidden_states, self.activation, self.gated
        )
        return self.down_proj(ops, hidden_states)
