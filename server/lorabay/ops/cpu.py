"""The ops on the Rust kernels.

A forward pass runs in Python only once, to record its ops and bind them to buffers. Each step
replays that record natively.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from lorabay import _native
from lorabay.ops import (
    Activation,
    AttentionConfig,
    CapturedForward,
    EagerOpsFactory,
    ForwardFn,
    FusedExperts,
    GatedDeltaNetConfig,
    LayerCache,
    Norm,
    OutputSlice,
    TokenChunk,
    positions_of,
)
from lorabay.ops.matrix import Matrix, MatrixPiece, WeightFormat, matrix_pieces
from lorabay.ops.packed import QuantizedLayout, QuantizedMatrix
from lorabay.utils.memory import TensorAllocator


class CpuBackend:
    max_logits_rows = 64
    bytes_per_position = 0  # attention's buffers grow with the requests that do come

    def __init__(
        self,
        dtype: torch.dtype,
        instruction_set: str | None = None,
        threads: int | None = None,
        rank: int = 0,
        shards: int = 1,
    ) -> None:
        self.name = instruction_set or _native.instruction_sets()[0]
        self.format = WeightFormat(dtype)
        self._is_bfloat16 = dtype == torch.bfloat16
        self.cpu = _native.Cpu(self.name, threads, rank, shards)
        self.threads = self.cpu.threads

    def kv_block_shape(self, heads: AttentionConfig) -> tuple[int, int]:
        tokens, per_head = _native.kv_block_shape(heads.head_dim, self._is_bfloat16)
        return tokens, per_head * heads.num_kv_heads

    def capture(
        self,
        forward: ForwardFn["Handle"],
        max_rows: int,
        arena: Tensor,
        table: Tensor,
        longest: int = 0,
    ) -> CapturedForward:
        recorder = _Recorder(self._programs(arena, table), self.format.dtype, max_rows)
        out = forward(recorder)._memory
        stages, positions = recorder.finish(), recorder.position_buffer
        for _, program in stages:
            program.place(self.cpu)

        def run(spans: Sequence[TokenChunk]) -> Tensor:
            rows = sum(len(span.tokens) for span in spans)
            if positions is not None:
                positions[:rows] = positions_of(spans)
            for before, program in stages:
                before(rows)
                program.run(self.cpu, spans)
            return out[:rows]

        return run

    def eager_ops(
        self, max_rows: int, arena: Tensor, table: Tensor, longest: int = 0
    ) -> EagerOpsFactory:
        return partial(_Direct, self._programs(arena, table), self.cpu, self.format.dtype)

    def _programs(self, arena: Tensor, table: Tensor) -> Callable[[], _native.Program]:
        return partial(_native.Program, self._is_bfloat16, _array(arena), _array(table.flatten(1)))


class Handle:
    """An activation while a pass is recorded.

    It is no tensor, because PyTorch's arithmetic on one would run now, and never in a step."""

    __slots__ = ("__weakref__", "_array", "_columns", "_memory")

    def __init__(self, memory: Tensor) -> None:
        self._memory, self._array, self._columns = memory, _array(memory), memory.shape[1]


_Stage = tuple[Callable[[int], object], _native.Program]


class _Recorder:
    """The record is cut into stages where Python must run."""

    def __init__(
        self, new_program: Callable[[], _native.Program], dtype: torch.dtype, max_rows: int
    ) -> None:
        self._new_program, self._dtype = new_program, dtype
        self._max_rows, self._region = max_rows, TensorAllocator()
        self._unused: dict[tuple[object, ...], list[Tensor]] = defaultdict(list)
        self._stages: list[_Stage] = []
        # The last op, if it is a linear layer, and its output. An activation may yet join it.
        self._linear: tuple[Callable[..., None], NDArray[Any]] | None = None
        self.position_buffer: Tensor | None = None  # if the pass needs it
        self._cut(lambda rows: None)

    def finish(self) -> list[_Stage]:
        self._record_linear()
        return self._stages

    def input(self, rows: Tensor) -> Handle:
        return Handle(rows)

    def embed(
        self, weight: Matrix, site: int, by_position: bool, scale: float, aliases: Tensor | None
    ) -> Handle:
        out, [data] = self.empty(weight.inputs), _panels(weight)
        self._program.embed(data, by_position, _optional(aliases), scale, site, out._array)
        return out

    def add(self, residual: Handle, hidden_states: Handle | None) -> Handle:
        out = self._buffer(residual._columns, self._dtype)
        self._program.narrow(_sum(residual, hidden_states), out._array)
        return out

    def add_norm(self, residual: Handle, hidden_states: Handle | None, norm: Norm) -> Handle:
        out, x = self._buffer(residual._columns, self._dtype), _sum(residual, hidden_states)
        self._program.norm(x, norm, _array(norm.weight), _optional(norm.bias), out._array)
        return out

    def norm_groups(self, x: Handle, start: int, end: int, norm: Norm) -> None:
        weight, bias = _array(norm.weight), _optional(norm.bias)
        self._program.norm_groups(x._array, (start, end), norm, weight, bias)

    def linear(
        self,
        x: Handle,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
        width: int | None,
    ) -> Handle:
        out = self.empty(width or weight.outputs)
        record = partial(self._program.linear, x._array, _panels(weight), _optional(bias), parts)
        self._linear = record, out._array
        return out

    def gated_linear(
        self,
        x: Handle,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
        function: Activation,
        gated: bool = True,
    ) -> Handle:
        gate_up = self.empty(weight.outputs)
        out = self._buffer(weight.outputs // (2 if gated else 1), self._dtype)
        self._program.linear(
            x._array,
            _panels(weight),
            _optional(bias),
            parts,
            (function, out._array),
            gate_up._array,
        )
        return out

    def activate(self, x: Handle, function: Activation, gated: bool) -> Handle:
        out = self._buffer(x._columns // (2 if gated else 1), self._dtype)
        if self._linear and self._linear[1] is x._array:
            self._record_linear((function, out._array))
        else:
            self._program.activate(x._array, function, out._array)
        return out

    def gate(self, x: Handle, gates: Handle, function: Activation) -> None:
        self._program.gate(x._array, gates._array, function)

    def select(self, x: Handle, columns: Tensor) -> Handle:
        out = self.empty(len(columns))
        self._program.select(x._array, _array(columns), out._array)
        return out

    def attention(self, qkv: Handle, heads: AttentionConfig, cache: LayerCache) -> Handle:
        out = self._buffer(heads.num_heads * heads.head_dim, self._dtype)
        self._program.attention(qkv._array, *_attention_arguments(heads, cache), out._array)
        return out

    def gated_delta_rule(
        self, qkv: Handle, ba: Handle, heads: GatedDeltaNetConfig, cache: LayerCache
    ) -> Handle:
        out = self.empty(heads.num_v_heads * heads.head_v_dim)
        tensors = heads.convolution, heads.decay_rates, heads.dt_bias, cache.blocks
        arrays = qkv._array, ba._array, *map(_array, tensors), out._array
        self._program.gated_delta_rule(heads, cache.group, arrays)
        return out

    def experts(self, x: Handle, router_logits: Handle, experts: FusedExperts) -> Handle:
        out, stacks = self.empty(x._columns), (experts.gate_up_proj, experts.down_proj)
        copies = [
            self._buffer(columns, dtype, experts.top_k)
            for stack in stacks
            for columns, dtype in ((stack.inputs, self._dtype), (stack.outputs, torch.float32))
        ]
        self._program.experts(
            (x._array, router_logits._array),
            experts,
            [*map(_panels, stacks)],
            [*map(_optional, (experts.gate_up_bias, experts.down_bias, experts.scales))],
            [copy._array for copy in copies],
            out._array,
        )
        return out

    def scale(self, x: Handle, factor: float) -> None:
        self._program.scale(x._array, factor)

    def cap(self, x: Handle, limit: float) -> None:
        self._program.cap(x._array, limit)

    def positions(self) -> Handle:
        if self.position_buffer is None:
            self.position_buffer = torch.zeros(self._max_rows, 1)
        return Handle(self.position_buffer)

    def empty(self, columns: int) -> Handle:
        return self._buffer(columns, torch.float32)

    def eager(self, function: Callable[..., object], *activations: Handle) -> None:
        tensors = [x._memory for x in activations]
        self._cut(lambda rows: function(*(tensor[:rows] for tensor in tensors)))

    @property
    def _program(self) -> _native.Program:
        """Ready for the next op."""
        self._record_linear()
        return self._stages[-1][1]

    def _record_linear(self, activate: tuple[Activation, NDArray[Any]] | None = None) -> None:
        if self._linear:
            (record, out), self._linear = self._linear, None
            record(activate, out)

    def _cut(self, between: Callable[[int], object]) -> None:
        self._record_linear()
        self._stages.append((between, self._new_program()))

    def _buffer(self, columns: int, dtype: torch.dtype, rows_per_token: int = 1) -> Handle:
        """A buffer is used again once the model has dropped it, so all layers share a few."""
        unused = self._unused[(shape := (self._max_rows * rows_per_token, columns)), dtype]
        memory = unused.pop() if unused else self._region.zeros(shape, dtype)
        weakref.finalize(handle := Handle(memory), unused.append, memory)
        return handle


class _Direct:
    """Each op is a program of its own."""

    def __init__(
        self,
        new_program: Callable[[], _native.Program],
        cpu: _native.Cpu,
        dtype: torch.dtype,
        spans: Sequence[TokenChunk],
    ) -> None:
        self._new_program, self._cpu, self._dtype, self._spans = new_program, cpu, dtype, spans
        self._rows = sum(len(span.tokens) for span in spans)

    def embed(
        self, weight: Matrix, site: int, by_position: bool, scale: float, aliases: Tensor | None
    ) -> Tensor:
        out = torch.empty(self._rows, weight.inputs)
        arguments = *_panels(weight), by_position, _optional(aliases), scale, site
        return self._run(_native.Program.embed, out, *arguments)

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
        width: int | None,
    ) -> Tensor:
        out = torch.zeros(self._rows, width) if width else torch.empty(self._rows, weight.outputs)
        arrays = _array(x), _panels(weight), _optional(bias)
        return self._run(_native.Program.linear, out, *arrays, parts, None)

    def attention(self, qkv: Tensor, heads: AttentionConfig, cache: LayerCache) -> Tensor:
        out = torch.empty(self._rows, heads.num_heads * heads.head_dim, dtype=self._dtype)
        arguments = _array(qkv.float()), *_attention_arguments(heads, cache)
        return self._run(_native.Program.attention, out, *arguments)

    def _run(self, record: Callable[..., None], out: Tensor, *arguments: Any) -> Tensor:
        record(program := self._new_program(), *arguments, _array(out))
        program.run(self._cpu, self._spans)
        return out


class _Panels(NamedTuple):
    """A piece of a matrix, as the kernels take it."""

    data: NDArray[Any]
    outputs: int
    layout: QuantizedLayout | None = None
    order: NDArray[Any] | None = None


def _panels(matrix: Matrix) -> list[_Panels]:
    def convert(piece: MatrixPiece) -> _Panels:
        data = _array(piece.data.flatten(0, -2))
        if isinstance(piece, QuantizedMatrix):
            return _Panels(data, piece.outputs, piece.layout, _optional(piece.order))
        return _Panels(data, piece.outputs)

    return [*map(convert, matrix_pieces(matrix))]


def _sum(residual: Handle, added: Handle | None) -> tuple[NDArray[Any], NDArray[Any] | None]:
    return residual._array, added._array if added else None


def _attention_arguments(
    heads: AttentionConfig, cache: LayerCache
) -> tuple[AttentionConfig, Any, Any]:
    tables = _optional(heads.sinks), _optional(cache.rotary)
    return heads, tables, (_array(cache.blocks), cache.group)


def _array(tensor: Tensor) -> NDArray[Any]:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _optional(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else _array(tensor)
