"""The ops that models are written in, and what a back end must offer to run them.

An activation has one row per token of the step. What feeds a matrix product has the dtype of the
weights, and the residual stream and logits are float32. A *site* is the number of a module that an
adapter can change.

Each back end has its own type of activation, `T`. A model can only pass one to ops, since a back
end may run the pass just once, to record it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from lorabay.ops.matrix import Format, Matrix

Activation = Literal["silu", "gelu_tanh"]
NormKind = Literal["rms", "layer"]
T = TypeVar("T")


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one request."""

    tokens: list[int]  # ~i stands for the last step's sample i, while only the device knows it
    start: int  # the position of the first
    slot: int | None  # the adapter's row in the patch table
    blocks: list[int]


def positions_of(spans: Sequence[Span]) -> Tensor:
    """As `Ops.positions`."""
    each = [span.start + index for span in spans for index in range(len(span.tokens))]
    return torch.tensor(each, dtype=torch.float32)[:, None]


class Part(NamedTuple):
    """The output columns of one of the projections that a linear layer fuses."""

    site: int
    start: int
    end: int


class Norm(NamedTuple):
    kind: NormKind
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    site: int


@dataclass(frozen=True)
class Heads:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rotary: Tensor | None = None  # [positions, at most head_dim]: the cosines, then the sines
    window: int | None = None  # the tokens that a query sees, its own included
    cap: float | None = None  # of the scores, as in `Ops.cap`


class WeightOps(Protocol[T]):
    """The ops that read weights or the KV cache, and so take most of the time."""

    def embed(self, weight: Matrix, site: int, by_position: bool, scale: float) -> T: ...

    def linear(
        self, x: T, weight: Matrix, bias: Tensor | None, parts: Sequence[Part], width: int | None
    ) -> T:
        """Logits have a `width`, which makes room for an adapter's larger vocabulary."""

    def attention(self, qkv: T, heads: Heads, cache: Tensor) -> T:
        """Stores the step's keys and values in `cache` [blocks, elements], and attends causally."""


class Ops(WeightOps[T], Protocol[T]):
    def input(self, rows: Tensor) -> T:
        """Memory that the caller fills before each step."""

    def add(self, residual: T, hidden_states: T | None) -> T:
        """Adds to `residual` in place, and returns the sum as a matrix product takes it."""

    def add_norm(self, residual: T, hidden_states: T | None, norm: Norm) -> T:
        """As `add`, but what it returns is normalised."""

    def norm_groups(self, x: T, start: int, end: int, norm: Norm) -> None:
        """RMSNorm in place, of each group of these columns that is as wide as the norm."""

    def activate(self, x: T, function: Activation, gated: bool) -> T:
        """If `gated`, the first half of the columns is activated and multiplied by the second."""

    def scale(self, x: T, factor: float) -> None:
        """In place."""

    def cap(self, x: T, limit: float) -> None:
        """limit · tanh(x / limit), in place."""

    def positions(self) -> T:
        """One column of float32, for `eager` to read."""

    def empty(self, columns: int) -> T:
        """In float32, for `eager` to fill."""

    def eager(self, function: Callable[..., object], *activations: T) -> None:
        """Calls it in every step with their rows, as tensors that it may change in place.

        It may become part of a CUDA graph, so it must not read their values on the host."""


Forward = Callable[[Ops[T]], T]
Program = Callable[[Sequence[Span]], Tensor]
Direct = Callable[[Sequence[Span]], WeightOps[Tensor]]


class Backend(Protocol):
    name: str
    threads: int
    format: Format
    position_bytes: int  # what each token of the longest request costs, besides its keys and values
    head_rows: int  # logits are wide, so the head takes only this many rows at a time

    def kv_block_shape(self, heads: Heads) -> tuple[int, int]:
        """The tokens in a KV block, and the elements that it takes in one layer."""

    def capture(
        self, forward: Forward[Any], max_rows: int, arena: Tensor, table: Tensor, longest: int = 0
    ) -> Program:
        """Makes a forward pass callable on batches. Each call may overwrite the last result.

        `longest` is for a pass that attends: the most tokens that a request has. Such a pass is
        worth preparing for each number of decodes.
        """

    def direct(self, max_rows: int, arena: Tensor, table: Tensor, longest: int = 0) -> Direct:
        """For a pass that cannot be captured: gives a batch's ops, each of which runs at once.

        They serve until the next batch's are asked for."""
