"""The ops that models are written in, and the interface of the backends that run them.

There are three backends:

- `cpu` records the forward pass once, and replays it in Rust at each step.
- `gpu` launches Triton kernels around PyTorch's matmuls, and captures them in CUDA graphs.
- `reference` is plain PyTorch. It defines each op's arithmetic, and tests compare with it.

An activation has one row per token of the step. Matmuls read the format's `activation_dtype`.
The residual stream and the logits stay in float32.

Each backend has its own activation type, `T`. A model may only pass a `T` to other ops, because a
backend may run the forward pass just once, to record it. Arithmetic that has no op goes through
`Ops.eager`.

A *module index* numbers a target module, which is a module that an adapter can change. With a
token's adapter slot, it selects an entry of the adapter table (see `patch.py`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from lorabay.ops.matrix import Matrix, WeightFormat
from lorabay.ops.patch import ActiveModules


class SwigluOai(NamedTuple):
    """gpt-oss's gated activation: gate · sigmoid(alpha · gate) · (up + 1).

    It first clamps `gate` to at most `limit`, and `up` to within ±`limit`."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid"] | SwigluOai
NormKind = Literal["rms", "layer"]
Recurrence = Literal["gated_delta", "mamba2"]
T = TypeVar("T")


@dataclass(slots=True)
class TokenChunk:
    """The consecutive tokens of one request that a step computes."""

    # Token ids. ~i is a placeholder for the previous step's sample i, which is still on the device.
    tokens: list[int]
    start: int  # the first token's position
    slot: int | None  # the adapter's row in the adapter table, or None for the base model
    # A block table for each cache group. Attention reads no entry before its sliding window. A
    # recurrent state is updated in the last entry, and counts as zeros at position 0.
    blocks: Sequence[Sequence[int]]
    # Added to a position, this gives its row in the rotary table.
    rotary_shift: int = field(default=0, kw_only=True)
    # The modules that the adapter changes.
    active_modules: ActiveModules = field(default=ActiveModules(), kw_only=True)
    # Bidirectional spans, as (start, end) positions. The tokens of a span attend to each other.
    bidirectional: Sequence[tuple[int, int]] = field(default=(), kw_only=True)
    # Nobody reads the pass's result for this many of the first tokens, so a backend may skip it.
    num_unread: int = field(default=0, kw_only=True)


def count_tokens(chunks: Sequence[TokenChunk]) -> int:
    return sum(len(chunk.tokens) for chunk in chunks)


def positions_of(chunks: Sequence[TokenChunk]) -> Tensor:
    """Returns each token's position, as one column of float32."""
    positions: list[int] = []
    for chunk in chunks:
        positions += range(chunk.start, chunk.start + len(chunk.tokens))
    return torch.tensor(positions, dtype=torch.float32)[:, None]


class OutputSlice(NamedTuple):
    """The output columns of one projection in a fused linear layer, such as k in qkv."""

    module_index: int
    start: int
    end: int


class Norm(NamedTuple):
    """The parameters of an RMSNorm or a LayerNorm."""

    kind: NormKind
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    module_index: int


@dataclass(frozen=True)
class AttentionConfig:
    """The shape and options of one attention layer, on one shard."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # the sliding window, which includes the query's own token
    cap: float | None = None  # the soft cap of the scores, applied as in `Ops.cap`
    sinks: Tensor | None = None  # [num_heads]: a score that joins the softmax but has no value
    # If False, a token also attends ahead: to the end of its chunk, or as far as the window does.
    is_causal: bool = True
    # ALiBi, which excludes `cap`: each head adds its slope · (key's position - query's position).
    alibi_slopes: tuple[float, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class LinearAttentionConfig:
    """The shape and parameters of one recurrent layer. Its tensors are float32.

    Each value head has a state S of [head_k_dim, head_v_dim]. A token's time step is
    dt = softplus(its logit + dt_bias). It multiplies S by exp(-decay_rate · dt), updates S, and
    outputs q S + skip · v. The recurrences differ in the update:

    - `gated_delta` adds beta · kᵀ (v - k S). Its k has length 1, and its q 1 / √head_k_dim.
    - `mamba2` adds dt · kᵀ v. Mamba calls q, k and v C, B and x, the key heads groups, and skip D.
    """

    recurrence: Recurrence
    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    convolution: Tensor  # [kernel size, columns of qkv], with the oldest token's weights first
    convolution_bias: Tensor | None = None  # [columns of qkv]
    decay_rates: Tensor  # [num_v_heads]
    dt_bias: Tensor  # [num_v_heads]
    skip: Tensor | None = None  # [num_v_heads]

    @property
    def is_delta_rule(self) -> bool:
        return self.recurrence == "gated_delta"

    @property
    def num_gates(self) -> int:
        """The number of columns that `Ops.linear_attention` takes as `gates`."""
        return (2 if self.is_delta_rule else 1) * self.num_v_heads

    @property
    def state_elements(self) -> int:
        """The size of a request's state: the convolution's history, and a matrix per value head."""
        return self.convolution[1:].numel() + self.num_v_heads * self.head_k_dim * self.head_v_dim


@dataclass(frozen=True, kw_only=True)
class FusedExperts:
    """The gated MLPs of an MoE layer. Each token goes to the `top_k` with the highest logits."""

    top_k: int
    renormalize: bool  # whether the softmax is over the chosen experts, and not over all
    scales: Tensor | None = None  # [experts]: multiplies the routing weights after the softmax
    gate_up_proj: Matrix
    gate_up_bias: Tensor | None = None  # [experts, outputs], in float32
    activation: Activation
    down_proj: Matrix
    down_bias: Tensor | None = None
    # The module index of gate_up_proj. The next three are its halves, gate_proj and up_proj, and
    # then down_proj.
    module_index: int

    @property
    def slices(self) -> tuple[OutputSlice, OutputSlice, OutputSlice, OutputSlice]:
        """The outputs of gate_up_proj, gate_proj, up_proj and down_proj."""
        intermediate_size = self.down_proj.inputs
        return (
            OutputSlice(self.module_index, 0, 2 * intermediate_size),
            OutputSlice(self.module_index + 1, 0, intermediate_size),
            OutputSlice(self.module_index + 2, intermediate_size, 2 * intermediate_size),
            OutputSlice(self.module_index + 3, 0, self.down_proj.outputs),
        )


class LayerCache(NamedTuple):
    """One layer's KV cache or recurrent states."""

    blocks: Tensor  # [blocks, elements]
    group: int = 0  # its cache group, which selects one of a chunk's block tables
    rotary: Tensor | None = None  # [positions, at most head_dim]: the cosines, then the sines
    is_last: bool = False  # whether no later layer writes to a cache


class WeightOps(Protocol[T]):
    """The ops that take most of the time, and so also serve transformers' modules."""

    def embed(
        self,
        weight: Matrix,
        module_index: int,
        by_position: bool,
        scale: float,
        aliases: Tensor | None,
    ) -> T:
        """Looks up each token's id, or its position, and applies the token's adapter.

        Each row of `aliases` holds a token id, and the id to look up in its place."""

    def linear(
        self,
        x: T,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        width: int | None,
    ) -> T:
        """Runs the base matmul once for all tokens, and applies each token's adapter.

        The LM head passes a `width`, which leaves room for an adapter's larger vocabulary."""

    def attention(self, qkv: T, config: AttentionConfig, cache: LayerCache) -> T:
        """Applies RoPE, stores the step's keys and values, and runs paged attention.

        A layer that shares another layer's KV cache passes only its queries."""

    def activate(self, x: T, activation: Activation, gated: bool) -> T:
        """Applies an activation. If `gated`, it returns activation(first half) · second half."""

    def linear_attention(
        self, qkv: T, gates: T, config: LinearAttentionConfig, cache: LayerCache
    ) -> T:
        """Runs the causal convolution with SiLU, and then the recurrence. It may overwrite `qkv`.

        `gates` holds each value head's logit of its time step. With the delta rule, their logits of
        beta come first. The result has the dtype of a linear layer's output."""

    def experts(self, x: T, router_logits: T, experts: FusedExperts) -> T:
        """Returns the weighted sum of each token's experts, in a linear layer's output dtype."""


class Ops(WeightOps[T], Protocol[T]):
    """All the ops that a native model's forward pass may use."""

    def input(self, buffer: Tensor) -> T:
        """Wraps a buffer that the caller fills before each step."""

    def add(self, residual: T, hidden_states: T | None) -> T:
        """Adds to `residual` in place, and returns a copy of the sum as a matmul's input."""

    def add_norm(self, residual: T, hidden_states: T | None, norm: Norm) -> T:
        """Adds to `residual` in place, and returns the normalised sum as a matmul's input."""

    def norm_groups(self, x: T, start: int, end: int, norm: Norm) -> None:
        """Normalises these columns in place, in groups as wide as the norm, such as heads."""

    def linear_with_activation(
        self,
        x: T,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        activation: Activation,
        gated: bool = True,
    ) -> T:
        """Computes `activate(linear(x))`, with the activation fused into the linear layer.

        `gated=False` is for an MLP without a gate, such as GPT-2's or BERT's."""

    def gate(self, x: T, gates: T, activation: Activation) -> None:
        """Computes x · activation(gates) in place.

        `gates` must be the output of a linear layer. `x` may have any dtype."""

    def select(self, x: T, columns: Tensor) -> T:
        """Copies those columns of a linear layer's output."""

    def scale(self, x: T, factor: float) -> None:
        """Multiplies `x` by `factor` in place."""

    def cap(self, x: T, limit: float) -> None:
        """Applies the soft cap limit · tanh(x / limit) in place."""

    def positions(self) -> T:
        """Returns each token's position as one column of float32, for `eager` to read."""

    def empty(self, columns: int) -> T:
        """Returns an uninitialised float32 activation, for `eager` to fill."""

    def eager(self, function: Callable[..., object], *activations: T) -> None:
        """Calls `function` at every step, with the activations as tensors that it may modify.

        The call may be captured in a CUDA graph, so it must not read their values on the host."""


ForwardFn = Callable[[Ops[T]], T]
CapturedForward = Callable[[Sequence[TokenChunk]], Tensor]
EagerOpsFactory = Callable[[Sequence[TokenChunk]], WeightOps[Tensor]]


class Backend(Protocol):
    """Runs forward passes on one kind of device."""

    name: str
    threads: int
    format: WeightFormat
    bytes_per_position: int  # the memory for each token of `max_model_len`, besides the KV cache
    max_logits_rows: int  # logits are wide, so the LM head takes only this many tokens at a time

    def kv_block_shape(self, config: AttentionConfig) -> tuple[int, int]:
        """Returns the number of tokens in a KV block, and its number of elements in one layer."""

    def capture(
        self,
        forward: ForwardFn[Any],
        max_num_tokens: int,
        pool_memory: Tensor,
        adapter_table: Tensor,
        max_model_len: int = 0,
    ) -> CapturedForward:
        """Returns a function that runs `forward` on a batch. A call may overwrite the last result.

        Only a forward pass with attention needs `max_model_len`, and only such a pass gets CUDA
        graphs.
        """

    def eager_ops(
        self,
        max_num_tokens: int,
        pool_memory: Tensor,
        adapter_table: Tensor,
        max_model_len: int = 0,
    ) -> EagerOpsFactory:
        """Returns a factory of ops that run at once, for a forward pass that cannot be captured.

        The ops for one batch are valid until the factory is called for the next."""
