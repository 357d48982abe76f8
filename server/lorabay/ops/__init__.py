"""The ops that models are written in, and what a back end must offer to run them.

An activation has one row per token of the step. What feeds a matrix product has the format's
dtype, and the residual stream and logits are float32. A *site* is the number of a module that an
adapter can change.

Each back end has its own type of activation, `T`. A model can only pass one to ops, since a back
end may run the pass just once, to record it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from lorabay.ops.matrix import Matrix, WeightFormat
from lorabay.ops.patch import ActiveModules


class SwigluOai(NamedTuple):
    """gpt-oss's: g · sigmoid(alpha · g) · (u + 1), with g at most `limit` and u within ±`limit`."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid"] | SwigluOai
NormKind = Literal["rms", "layer"]
T = TypeVar("T")


@dataclass(slots=True)
class TokenChunk:
    """Consecutive tokens of one request."""

    tokens: list[int]  # ~i stands for the last step's sample i, while only the device knows it
    start: int  # the position of the first
    slot: int | None  # the adapter's row in the patch table
    # A table for each group of caches. Attention reads no entry that lies behind its window. A
    # recurrent state is updated in the last entry, and counts as zeros at position 0.
    blocks: Sequence[Sequence[int]]
    rotary_shift: int = field(default=0, kw_only=True)  # from a position to its row of the table
    active_modules: ActiveModules = field(default=ActiveModules(), kw_only=True)  # of its adapter
    # Runs of positions that see each other, each from its first to past its last.
    bidirectional: Sequence[tuple[int, int]] = field(default=(), kw_only=True)


def positions_of(spans: Sequence[TokenChunk]) -> Tensor:
    """As `Ops.positions`."""
    each = [span.start + index for span in spans for index in range(len(span.tokens))]
    return torch.tensor(each, dtype=torch.float32)[:, None]


class OutputSlice(NamedTuple):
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
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # the tokens that a query sees, its own included
    cap: float | None = None  # of the scores, as in `Ops.cap`
    sinks: Tensor | None = None  # for each head, a score in the softmax that has no value
    is_causal: bool = True  # or else each token of a span sees all up to the span's end


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNetConfig:
    """Of a gated DeltaNet. Its tensors are float32."""

    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    convolution: Tensor  # [the tokens that it sees, oldest first, the columns of qkv]
    decay_rates: Tensor  # [num_v_heads]
    dt_bias: Tensor  # [num_v_heads]

    @property
    def state_elements(self) -> int:
        """The convolution's earlier inputs, and a matrix for each value head."""
        return self.convolution[1:].numel() + self.num_v_heads * self.head_k_dim * self.head_v_dim


@dataclass(frozen=True, kw_only=True)
class FusedExperts:
    """Gated MLPs, of which each token takes the `top_k` with the highest logits."""

    top_k: int
    renormalize: bool  # the softmax is over those, and not over all experts
    scales: Tensor | None = None  # [experts]: of their weights after the softmax
    gate_up_proj: Matrix
    gate_up_bias: Tensor | None = None  # [experts, outputs], in float32
    activation: Activation
    down_proj: Matrix
    down_bias: Tensor | None = None
    # Of gate_up_proj. Those of gate_proj and up_proj, which are its halves, and down_proj follow.
    site: int


class LayerCache(NamedTuple):
    """What one layer keeps between steps."""

    blocks: Tensor  # [blocks, elements]
    group: int = 0  # which of a span's tables names them
    rotary: Tensor | None = None  # [positions, at most head_dim]: the cosines, then the sines


class WeightOps(Protocol[T]):
    """The ops that read weights or the KV cache, and so take most of the time."""

    def embed(
        self, weight: Matrix, site: int, by_position: bool, scale: float, aliases: Tensor | None
    ) -> T:
        """Each row of `aliases` has a token, and the one that is looked up in its place."""

    def linear(
        self,
        x: T,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
        width: int | None,
    ) -> T:
        """Logits have a `width`, which makes room for an adapter's larger vocabulary."""

    def attention(self, qkv: T, heads: AttentionConfig, cache: LayerCache) -> T:
        """Stores the step's keys and values, and attends to those that each token sees.

        A layer that reads what another has stored gives only its queries."""


class Ops(WeightOps[T], Protocol[T]):
    def input(self, rows: Tensor) -> T:
        """Memory that the caller fills before each step."""

    def add(self, residual: T, hidden_states: T | None) -> T:
        """Adds to `residual` in place, and returns the sum as a matrix product takes it."""

    def add_norm(self, residual: T, hidden_states: T | None, norm: Norm) -> T:
        """As `add`, but what it returns is normalised."""

    def norm_groups(self, x: T, start: int, end: int, norm: Norm) -> None:
        """Normalises in place each group of these columns that is as wide as the norm."""

    def gated_linear(
        self,
        x: T,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
        function: Activation,
        gated: bool = True,
    ) -> T:
        """Computes `activate(linear(x))`, with the activation fused into the linear layer.

        `gated=False` is for an MLP without a gate, such as GPT-2's or BERT's."""

    def activate(self, x: T, function: Activation, gated: bool) -> T:
        """If `gated`, the first half of the columns is activated and multiplied by the second."""

    def gate(self, x: T, gates: T, function: Activation) -> None:
        """x · function(gates), in place. `gates` are a product's, and `x` is of any dtype."""

    def select(self, x: T, columns: Tensor) -> T:
        """A copy of those columns of a product."""

    def gated_delta_rule(self, qkv: T, ba: T, heads: GatedDeltaNetConfig, cache: LayerCache) -> T:
        """A convolution with SiLU, which may overwrite `qkv`, and then the recurrence.

        `ba` has each value head's logit of writing, then each one's of decay. The result is like a
        product's."""

    def experts(self, x: T, router_logits: T, experts: FusedExperts) -> T:
        """The weighted sum of the chosen experts' outputs, which is like a product's."""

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


ForwardFn = Callable[[Ops[T]], T]
CapturedForward = Callable[[Sequence[TokenChunk]], Tensor]
EagerOpsFactory = Callable[[Sequence[TokenChunk]], WeightOps[Tensor]]


class Backend(Protocol):
    name: str
    threads: int
    format: WeightFormat
    bytes_per_position: (
        int  # what each token of the longest request costs, besides its keys and values
    )
    max_logits_rows: int  # logits are wide, so the head takes only this many rows at a time

    def kv_block_shape(self, heads: AttentionConfig) -> tuple[int, int]:
        """The tokens in a KV block, and the elements that it takes in one layer."""

    def capture(
        self, forward: ForwardFn[Any], max_rows: int, arena: Tensor, table: Tensor, longest: int = 0
    ) -> CapturedForward:
        """Makes a forward pass callable on batches. Each call may overwrite the last result.

        `longest` is for a pass that attends: the most tokens that a request has. Such a pass is
        worth preparing for each number of decodes.
        """

    def eager_ops(
        self, max_rows: int, arena: Tensor, table: Tensor, longest: int = 0
    ) -> EagerOpsFactory:
        """For a pass that cannot be captured: gives a batch's ops, each of which runs at once.

        They serve until the next batch's are asked for."""
