"""The CPU backend, which runs the ops on the Rust kernels in server/kernels.

A forward pass runs in Python only once, at startup, to record its ops and bind them to buffers.
Each step replays that recording in Rust, without the GIL.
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
    count_tokens,
    positions_of,
)
from lorabay.ops.matrix import Matrix, WeightFormat, matrix_pieces
from lorabay.ops.quantized_matrix import QuantizedLayout, QuantizedMatrix
from lorabay.utils.memory import TensorAllocator, as_array

_ProgramFactory = Callable[[], _native.Program]


class CpuBackend:
    """Implements `Backend` on a thread pool, by default with the fastest instruction set."""

    max_logits_rows = 64
    bytes_per_position = 0  # attention's buffers grow on demand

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
        self.cpu = _native.Cpu(self.name, threads, rank, shards)
        self.threads = self.cpu.threads

    def kv_block_shape(self, config: AttentionConfig) -> tuple[int, int]:
        block_size, elements_per_head = _native.kv_block_shape(
            config.head_dim, self.format.is_fixed_point
        )
        return block_size, elements_per_head * config.num_kv_heads

    def capture(
        self,
        forward: ForwardFn["Handle"],
        max_num_tokens: int,
        pool_memory: Tensor,
        adapter_table: Tensor,
        max_model_len: int = 0,
    ) -> CapturedForward:
        new_program = self._program_factory(pool_memory, adapter_table)
        recorder = _Recorder(new_program, max_num_tokens)
        out = forward(recorder)._buffer
        stages = recorder.stages
        positions = recorder.position_buffer
        for stage in stages:
            stage.program.place(self.cpu)

        def replay(chunks: Sequence[TokenChunk]) -> Tensor:
            num_tokens = count_tokens(chunks)
            if positions is not None:
                positions[:num_tokens] = positions_of(chunks)
            for stage in stages:
                stage.prologue(num_tokens)
                stage.program.run(self.cpu, chunks)
            return out[:num_tokens]

        return replay

    def eager_ops(
        self,
        max_num_tokens: int,
        pool_memory: Tensor,
        adapter_table: Tensor,
        max_model_len: int = 0,
    ) -> EagerOpsFactory:
        new_program = self._program_factory(pool_memory, adapter_table)
        return partial(_EagerOps, new_program, self.cpu)

    def _program_factory(self, pool_memory: Tensor, adapter_table: Tensor) -> _ProgramFactory:
        table_rows = as_array(adapter_table.flatten(1))
        return partial(
            _native.Program, self.format.is_fixed_point, as_array(pool_memory), table_rows
        )


class Handle:
    """Stands for an activation while a forward pass is recorded.

    It is not a tensor, because PyTorch arithmetic on it would run once and never be replayed."""

    __slots__ = ("__weakref__", "_array", "_buffer", "_columns")

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
        self._array = as_array(buffer)
        self._columns = buffer.shape[1]


class _Stage(NamedTuple):
    """A Python call, which takes the step's number of tokens, and the native ops that follow it."""

    prologue: Callable[[int], object]
    program: _native.Program


class _Recorder:
    """Implements `Ops` by recording them. Each `eager` call starts a new stage."""

    def __init__(self, new_program: _ProgramFactory, max_num_tokens: int) -> None:
        self._new_program = new_program
        self._max_num_tokens = max_num_tokens
        self._allocator = TensorAllocator()
        self._free_buffers: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        self.stages = [_Stage(lambda num_tokens: None, new_program())]
        self.position_buffer: Tensor | None = None  # set if the forward pass reads positions

    def input(self, buffer: Tensor) -> Handle:
        return Handle(buffer)

    def embed(
        self,
        weight: Matrix,
        module_index: int,
        by_position: bool,
        scale: float,
        aliases: Tensor | None,
    ) -> Handle:
        out = self.empty(weight.inputs)
        [panels] = _panels(weight)
        self._program.embed(
            panels, by_position, _optional_array(aliases), scale, module_index, out._array
        )
        return out

    def add(self, residual: Handle, hidden_states: Handle | None) -> Handle:
        out = self.empty(residual._columns)
        self._program.add(_residual_add(residual, hidden_states), out._array)
        return out

    def add_norm(self, residual: Handle, hidden_states: Handle | None, norm: Norm) -> Handle:
        out = self.empty(residual._columns)
        x = _residual_add(residual, hidden_states)
        self._program.norm(x, norm, as_array(norm.weight), _optional_array(norm.bias), out._array)
        return out

    def norm_groups(self, x: Handle, start: int, end: int, norm: Norm) -> None:
        self._program.norm_groups(
            x._array, (start, end), norm, as_array(norm.weight), _optional_array(norm.bias)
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
            x._array, _panels(weight), _optional_array(bias), slices, None, out._array
        )
        return out

    def gated_linear(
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
            x._array, _panels(weight), _optional_array(bias), slices, activate, gate_up._array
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
        out = self.empty(config.num_heads * config.head_dim)
        _record_attention(self._program, qkv._array, config, cache, out._array)
        return out

    def gated_delta_rule(
        self, qkv: Handle, ba: Handle, config: GatedDeltaNetConfig, cache: LayerCache
    ) -> Handle:
        out = self.empty(config.num_v_heads * config.head_v_dim)
        arrays = (
            qkv._array,
            ba._array,
            as_array(config.convolution),
            as_array(config.decay_rates),
            as_array(config.dt_bias),
            as_array(cache.blocks),
            out._array,
        )
        self._program.gated_delta_rule(config, cache.group, arrays)
        return out

    def experts(self, x: Handle, router_logits: Handle, experts: FusedExperts) -> Handle:
        out = self.empty(x._columns)
        # Each projection has an input and an output, with a row for each copy of a token.
        intermediates = []
        for weight in (experts.gate_up_proj, experts.down_proj):
            intermediates.append(self._allocate(weight.inputs, experts.top_k))
            intermediates.append(self._allocate(weight.outputs, experts.top_k))
        vectors = (experts.gate_up_bias, experts.down_bias, experts.scales)
        self._program.experts(
            (x._array, router_logits._array),
            experts,
            [_panels(experts.gate_up_proj), _panels(experts.down_proj)],
            [_optional_array(vector) for vector in vectors],
            [handle._array for handle in intermediates],
            out._array,
        )
        return out

    def scale(self, x: Handle, factor: float) -> None:
        self._program.scale(x._array, factor)

    def cap(self, x: Handle, limit: float) -> None:
        self._program.cap(x._array, limit)

    def positions(self) -> Handle:
        if self.position_buffer is None:
            self.position_buffer = torch.zeros(self._max_num_tokens, 1)
        return Handle(self.position_buffer)

    def empty(self, columns: int) -> Handle:
        return self._allocate(columns)

    def eager(self, function: Callable[..., object], *activations: Handle) -> None:
        buffers = [x._buffer for x in activations]

        def prologue(num_tokens: int) -> None:
            function(*(buffer[:num_tokens] for buffer in buffers))

        self.stages.append(_Stage(prologue, self._new_program()))

    @property
    def _program(self) -> _native.Program:
        return self.stages[-1].program

    def _allocate(self, columns: int, rows_per_token: int = 1) -> Handle:
        """Returns a buffer that is reused once the model drops it, so all layers share a few."""
        shape = (self._max_num_tokens * rows_per_token, columns)
        free_buffers = self._free_buffers[shape]
        buffer = free_buffers.pop() if free_buffers else self._allocator.zeros(shape, torch.float32)
        handle = Handle(buffer)
        weakref.finalize(handle, free_buffers.append, buffer)
        return handle


class _EagerOps:
    """Implements `WeightOps` for one batch, by running each op at once as a one-op program."""

    def __init__(
        self,
        new_program: _ProgramFactory,
        cpu: _native.Cpu,
        chunks: Sequence[TokenChunk],
    ) -> None:
        self._new_program = new_program
        self._cpu = cpu
        self._chunks = chunks
        self._num_tokens = count_tokens(chunks)

    def embed(
        self,
        weight: Matrix,
        module_index: int,
        by_position: bool,
        scale: float,
        aliases: Tensor | None,
    ) -> Tensor:
        out = torch.empty(self._num_tokens, weight.inputs)
        [panels] = _panels(weight)
        program = self._new_program()
        program.embed(
            panels, by_position, _optional_array(aliases), scale, module_index, as_array(out)
        )
        program.run(self._cpu, self._chunks)
        return out

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        width: int | None,
    ) -> Tensor:
        if width:
            out = torch.zeros(self._num_tokens, width)
        else:
            out = torch.empty(self._num_tokens, weight.outputs)
        program = self._new_program()
        program.linear(
            as_array(x.float()), _panels(weight), _optional_array(bias), slices, None, as_array(out)
        )
        program.run(self._cpu, self._chunks)
        return out

    def attention(self, qkv: Tensor, config: AttentionConfig, cache: LayerCache) -> Tensor:
        out = torch.empty(self._num_tokens, config.num_heads * config.head_dim)
        program = self._new_program()
        _record_attention(program, as_array(qkv.float()), config, cache, as_array(out))
        program.run(self._cpu, self._chunks)
        return out


class _Panels(NamedTuple):
    """One piece of a matrix, with the fields that server/native/src/weights.rs reads."""

    data: NDArray[Any]
    outputs: int
    layout: QuantizedLayout | None = None
    order: NDArray[Any] | None = None


def _panels(matrix: Matrix) -> list[_Panels]:
    pieces = []
    for piece in matrix_pieces(matrix):
        data = as_array(piece.data.flatten(0, -2))
        if isinstance(piece, QuantizedMatrix):
            pieces.append(_Panels(data, piece.outputs, piece.layout, _optional_array(piece.order)))
        else:
            pieces.append(_Panels(data, piece.outputs))
    return pieces


def _residual_add(
    residual: Handle, hidden_states: Handle | None
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    return residual._array, hidden_states._array if hidden_states else None


def _record_attention(
    program: _native.Program,
    qkv: NDArray[Any],
    config: AttentionConfig,
    cache: LayerCache,
    out: NDArray[Any],
) -> None:
    sinks_and_rotary = (_optional_array(config.sinks), _optional_array(cache.rotary))
    program.attention(qkv, config, sinks_and_rotary, (as_array(cache.blocks), cache.group), out)


def _optional_array(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else as_array(tensor)
