"""Records a forward pass as programs of native ops, and replays them.

A recording skips what nobody reads. Once the last layer with a KV cache has stored its keys and
values, only the tokens whose hidden states are wanted go on, in buffers of their own.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from lorabay import _native
from lorabay.ops import (
    Activation,
    AttentionConfig,
    CapturedForward,
    FusedExperts,
    LayerCache,
    LinearAttentionConfig,
    Norm,
    OutputSlice,
    TokenChunk,
    count_tokens,
    positions_of,
)
from lorabay.ops.cpu.arguments import (
    ProgramFactory,
    expert_widths,
    optional_array,
    panels_of,
    record_attention,
    record_experts,
    record_linear_attention,
)
from lorabay.ops.matrix import Matrix
from lorabay.utils.memory import TensorAllocator, as_array


class Handle:
    """Stands for an activation while a forward pass is recorded.

    It is not a tensor, because PyTorch arithmetic on it would run once and never be replayed."""

    __slots__ = ("__weakref__", "_array", "_buffer", "_columns")

    def __init__(self, buffer: Tensor) -> None:
        self._bind(buffer)

    def _bind(self, buffer: Tensor) -> None:
        """Makes the ops that are recorded from here on use this buffer."""
        self._buffer = buffer
        self._array = as_array(buffer)
        self._columns = buffer.shape[1]


class _Tokens(NamedTuple):
    """The tokens of a step that an op runs on."""

    chunks: Sequence[TokenChunk]
    num_tokens: int
    rows: Tensor | None = None  # their rows among all of the step's, if they are only some

    def wanted(self) -> "_Tokens":
        """Returns the tokens whose hidden states are read after the pass."""
        chunks = []
        rows: list[int] = []
        end = 0
        for chunk in self.chunks:
            end += len(chunk.tokens)
            num_unread = chunk.num_unread
            if num_unread == 0:
                chunks.append(chunk)
            elif num_unread < len(chunk.tokens):
                tokens = chunk.tokens[num_unread:]
                chunks.append(replace(chunk, tokens=tokens, start=chunk.start + num_unread))
            rows += range(end - len(chunk.tokens) + num_unread, end)
        if len(rows) == self.num_tokens:
            return self
        return _Tokens(chunks, len(rows), torch.tensor(rows, dtype=torch.int64))

    def gather(self, source: Tensor, target: Tensor) -> None:
        """Copies these tokens' rows of `source` to the first rows of `target`."""
        if self.rows is None:
            target[: self.num_tokens] = source[: self.num_tokens]
        else:
            torch.index_select(source, 0, self.rows, out=target[: self.num_tokens])


class _Stage(NamedTuple):
    """A Python call, and the native ops that follow it."""

    prologue: Callable[[_Tokens], object]
    program: _native.Program


class Recorder:
    """Implements `Ops` by recording them. Each `eager` call starts a new stage."""

    def __init__(self, new_program: ProgramFactory, max_num_tokens: int) -> None:
        self._new_program = new_program
        self._max_num_tokens = max_num_tokens
        self._allocator = TensorAllocator()
        self._free_buffers: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        self._live_handles: weakref.WeakSet[Handle] = weakref.WeakSet()
        self._stages = [_Stage(lambda tokens: None, new_program())]
        self._first_stage_on_wanted: int | None = None  # the first that skips the unread tokens
        self._position_buffer: Tensor | None = None  # set if the forward pass reads positions

    def finish(self, result: Handle, cpu: _native.Cpu) -> CapturedForward:
        """Returns the function that replays the recording, and returns `result` for each token."""
        stages = self._stages
        first_on_wanted = self._first_stage_on_wanted or len(stages)
        positions = self._position_buffer
        out = result._buffer
        spread_out = self._allocator.zeros(tuple(out.shape), out.dtype)
        for stage in stages:
            stage.program.place(cpu)

        def run(stages: Sequence[_Stage], tokens: _Tokens) -> None:
            for stage in stages:
                stage.prologue(tokens)
                stage.program.run(cpu, tokens.chunks)

        def replay(chunks: Sequence[TokenChunk]) -> Tensor:
            tokens = _Tokens(chunks, count_tokens(chunks))
            if positions is not None:
                positions[: tokens.num_tokens] = positions_of(chunks)
            run(stages[:first_on_wanted], tokens)
            wanted = tokens.wanted() if first_on_wanted < len(stages) else tokens
            if wanted.num_tokens:
                run(stages[first_on_wanted:], wanted)
            if wanted.rows is None:
                return out[: tokens.num_tokens]
            spread_out[wanted.rows] = out[: wanted.num_tokens]
            return spread_out[: tokens.num_tokens]

        return replay

    def input(self, buffer: Tensor) -> Handle:
        handle = Handle(buffer)
        self._live_handles.add(handle)
        if self._first_stage_on_wanted:
            self._keep_wanted_rows([handle])
        return handle

    def embed(
        self,
        weight: Matrix,
        module_index: int,
        by_position: bool,
        scale: float,
        aliases: Tensor | None,
    ) -> Handle:
        out = self.empty(weight.inputs)
        [panels] = panels_of(weight)
        self._program.embed(
            panels, by_position, optional_array(aliases), scale, module_index, out._array
        )
        return out

    def add(self, residual: Handle, hidden_states: Handle | None) -> Handle:
        out = self.empty(residual._columns)
        self._program.add(_residual_add(residual, hidden_states), out._array)
        return out

    def add_norm(self, residual: Handle, hidden_states: Handle | None, norm: Norm) -> Handle:
        out = self.empty(residual._columns)
        x = _residual_add(residual, hidden_states)
        self._program.norm(x, norm, as_array(norm.weight), optional_array(norm.bias), out._array)
        return out

    def norm_groups(self, x: Handle, start: int, end: int, norm: Norm) -> None:
        self._program.norm_groups(
            x._array, (start, end), norm, as_array(norm.weight), optional_array(norm.bias)
        )

    def linear(
        self,
        x: Handle,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        width: int | None,
    ) -> Handle:
        out = self.empty(width or weight.outputs)
        self._program.linear(
            x._array, panels_of(weight), optional_array(bias), slices, None, out._array
        )
        return out

    def linear_with_activation(
        self,
        x: Handle,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        activation: Activation,
        gated: bool = True,
    ) -> Handle:
        gate_up = self.empty(weight.outputs)
        out = self.empty(weight.outputs // (2 if gated else 1))
        activate = (activation, out._array)
        self._program.linear(
            x._array, panels_of(weight), optional_array(bias), slices, activate, gate_up._array
        )
        return out

    def activate(self, x: Handle, activation: Activation, gated: bool) -> Handle:
        out = self.empty(x._columns // (2 if gated else 1))
        self._program.activate(x._array, activation, out._array)
        return out

    def gate(self, x: Handle, gates: Handle, activation: Activation) -> None:
        self._program.gate(x._array, gates._array, activation)

    def select(self, x: Handle, columns: Tensor) -> Handle:
        out = self.empty(len(columns))
        self._program.select(x._array, as_array(columns), out._array)
        return out

    def attention(self, qkv: Handle, config: AttentionConfig, cache: LayerCache) -> Handle:
        if cache.is_last and not self._first_stage_on_wanted:
            record_attention(self._program, qkv._array, config, cache, out=None)
            self._first_stage_on_wanted = len(self._stages)
            self._keep_wanted_rows(list(self._live_handles))
        out = self.empty(config.num_heads * config.head_dim)
        stores = not self._first_stage_on_wanted
        record_attention(self._program, qkv._array, config, cache, out._array, stores)
        return out

    def linear_attention(
        self, qkv: Handle, gates: Handle, config: LinearAttentionConfig, cache: LayerCache
    ) -> Handle:
        out = self.empty(config.num_v_heads * config.head_v_dim)
        record_linear_attention(self._program, qkv._array, gates._array, config, cache, out._array)
        return out

    def experts(self, x: Handle, router_logits: Handle, experts: FusedExperts) -> Handle:
        out = self.empty(x._columns)
        handles = [self._allocate(columns, experts.top_k) for columns in expert_widths(experts)]
        intermediates = [handle._array for handle in handles]
        inputs = (x._array, router_logits._array)
        record_experts(self._program, inputs, experts, intermediates, out._array)
        return out

    def scale(self, x: Handle, factor: float) -> None:
        self._program.scale(x._array, factor)

    def cap(self, x: Handle, limit: float) -> None:
        self._program.cap(x._array, limit)

    def positions(self) -> Handle:
        if self._position_buffer is None:
            self._position_buffer = torch.zeros(self._max_num_tokens, 1)
        return self.input(self._position_buffer)

    def empty(self, columns: int) -> Handle:
        return self._allocate(columns)

    def eager(self, function: Callable[..., object], *activations: Handle) -> None:
        buffers = [x._buffer for x in activations]

        def prologue(tokens: _Tokens) -> None:
            function(*(buffer[: tokens.num_tokens] for buffer in buffers))

        self._stages.append(_Stage(prologue, self._new_program()))

    @property
    def _program(self) -> _native.Program:
        return self._stages[-1].program

    def _keep_wanted_rows(self, handles: Sequence[Handle]) -> None:
        """Starts a stage that copies the wanted tokens' rows to new buffers for these handles."""
        copies = []
        for handle in handles:
            source = handle._buffer
            handle._bind(self._allocator.zeros(tuple(source.shape), source.dtype))
            copies.append((source, handle._buffer))

        def prologue(tokens: _Tokens) -> None:
            for source, target in copies:
                tokens.gather(source, target)

        self._stages.append(_Stage(prologue, self._new_program()))

    def _allocate(self, columns: int, rows_per_token: int = 1) -> Handle:
        """Returns a buffer that is reused once the model drops it, so all layers share a few."""
        shape = (self._max_num_tokens * rows_per_token, columns)
        free_buffers = self._free_buffers[shape]
        buffer = free_buffers.pop() if free_buffers else self._allocator.zeros(shape, torch.float32)
        handle = Handle(buffer)
        self._live_handles.add(handle)
        weakref.finalize(handle, free_buffers.append, buffer)
        return handle


def _residual_add(
    residual: Handle, hidden_states: Handle | None
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    return residual._array, hidden_states._array if hidden_states else None
