"""The ops that models are written in, and what a back end must offer to run them.

An activation has one row per token of the step. What feeds a matrix product has the dtype of the
weights; the rest is float32. A *site* is the number of a module that an adapter can change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from lorabay.ops.panels import Panels

Activation = Literal["silu", "gelu_tanh"]


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one request."""

    tokens: list[int]
    start: int  # the position of the first
    slot: int | None  # the adapter's row in the patch table
    blocks: list[int]


class Part(NamedTuple):
    """The output columns of one of the projections that a linear layer fuses."""

    site: int
    start: int
    end: int


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int
    scale: float
    rotary: Tensor | None  # [positions, size]: the cosines, then the sines


class Ops(Protocol):
    def embed(self, weight: Panels, site: int, by_position: bool) -> Tensor: ...

    def add(self, total: Tensor, term: Tensor) -> Tensor:
        """Adds in place."""

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, site: int
    ) -> Tensor:
        """LayerNorm where there is a bias, RMSNorm where there is none."""

    def linear(
        self, x: Tensor, weight: Panels, bias: Tensor | None, parts: Sequence[Part], width: int
    ) -> Tensor:
        """`width` exceeds the weight's outputs to make room for an adapter's larger vocabulary."""

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        """If `gated`, the first half of the columns is activated and multiplied by the second."""

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor) -> Tensor:
        """Stores the step's keys and values in `cache` [blocks, elements], and attends causally."""


Program = Callable[[Sequence[Span]], Tensor]


class Backend(Protocol):
    name: str
    threads: int

    def kv_block_shape(self, heads: Heads) -> tuple[int, int]:
        """The tokens in a KV block, and the elements that it takes in one layer."""

    def capture(
        self, forward: Callable[[Ops], Tensor], max_rows: int, arena: Tensor, table: Tensor
    ) -> Program:
        """Makes a forward pass callable on batches. Each call may overwrite the last result."""
