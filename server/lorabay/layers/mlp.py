"""The parts of a block in which each token stands alone."""

from dataclasses import dataclass
from typing import Protocol

from lorabay.layers.linear import Linear
from lorabay.ops import Activation, Ops, T


class FeedForward(Protocol):
    @property
    def columns(self) -> int:
        """Of its widest activations."""

    def __call__(self, ops: Ops[T], hidden_states: T) -> T: ...


@dataclass(frozen=True, kw_only=True)
class MLP:
    up_proj: Linear  # after the gate's outputs, if it has one
    activation: Activation
    down_proj: Linear

    @property
    def columns(self) -> int:
        return self.up_proj.weight.outputs

    def __call__(self, ops: Ops[T], hidden_states: T) -> T:
        gated = self.up_proj.weight.outputs == 2 * self.down_proj.weight.inputs
        hidden_states = ops.activate(self.up_proj(ops, hidden_states), self.activation, gated)
        return self.down_proj(ops, hidden_states)
