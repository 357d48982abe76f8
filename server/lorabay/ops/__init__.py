"""The ops that models are written in, and what a back end must offer to run them.

An activation has one row per token of the step. What feeds a matrix product has the dtype of the
weights, and the residual stream and logits are float32. A *site* is the number of a module that an
adapter can change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from lorabay.ops.matrix import Format, Matrix

Activation = Literal["silu", "gelu_tanh"]


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one request."""

    tokens: list[int]  # ~i stands for the last step's sample i, while only the device knows it
    start: int  # the position of the first
    slot: int | None  # the adapter's row in the patch table
    blocks: list[int]


class Part(NamedTuple):
    """The output columns of one of the projections that a linear layer fuses."""

    site: int
    start: int
    end: int


class Norm(NamedTuple):
    """LayerNorm where there is a bias, RMSNorm where there is none."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float
    site: int


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int
    scale: float
    rotary: Tensor | None  # [positions, at most size]: the cosines, then the sines
    window: int | None = None  # the tokens that a query sees, its own included
    cap: float | None = None  # of the scores, as in `Ops.cap`


class Ops(Protocol):
    def embed(self, weight: Matrix, site: int, by_position: bool, scale: float) -> Tensor: ...

    def add_norm(self, total: Tensor, term: Tensor | None, norm: Norm) -> Tensor:
        """Adds `term` in place, and returns the normalised sum."""

    def norm_groups(self, x: Tensor, start: int, end: int, norm: Norm) -> None:
        """RMSNorm in place, of each group of these columns that is as wide as the norm."""

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[Part],
        width: int | None,
    ) -> Tensor:
        """Logits have a `width`, which makes room for an adapter's larger vocabulary."""

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        """If `gated`, the first half of the columns is activated and multiplied by the second."""

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor) -> Tensor:
        """Stores the step's keys and values in `cache` [blocks, elements], and attends causally."""

    def cap(self, x: Tensor, limit: float) -> None:
        """limit · tanh(x / limit), in place."""

    def sum_shards(self, x: Tensor) -> None:
        """In place."""

    def concatenate_shards(self, x: Tensor) -> Tensor: ...


Forward = Callable[[Ops], Tensor]
Program = Callable[[Sequence[Span]], Tensor]


class Backend(Protocol):
    name: str
    threads: int
    format: Format
    position_bytes: int  # what each token of the longest request costs, besides its keys and values
    head_rows: int  # logits are wide, so the head takes only this many rows at a time

    def kv_block_shape(self, heads: Heads) -> tuple[int, int]:
        """The tokens in a KV block, and the elements that it takes in one layer."""

    def capture(
        self, forward: Forward, max_rows: int, arena: Tensor, table: Tensor, longest: int = 0
    ) -> Program:
        """Makes a forward pass callable on batches. Each call may overwrite the last result.

        `longest` is for a pass that attends: the most tokens that a request has. Such a pass is
        worth preparing for each number of decodes.
        """
