"""The ops on the Rust kernels.

A forward pass runs in Python only once, to record its ops and bind them to buffers. Each step
replays that record natively.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lorabay import _native
from lorabay.memory import Region
from lorabay.ops import Activation, Forward, Heads, Norm, Part, Program, Span
from lorabay.ops.matrix import Format, Matrix
from lorabay.parallel import ALONE, Group


class CpuBackend:
    head_rows = 64
    position_bytes = 0  # attention's buffers grow with the requests that do come

    def __init__(
        self,
        dtype: torch.dtype,
        instruction_set: str | None = None,
        threads: int | None = None,
        group: Group = ALONE,
    ) -> None:
        self.name = instruction_set or _native.instruction_sets()[0]
        self.format, self._group = Format(dtype), group
        self._is_bfloat16 = dtype == torch.bfloat16
        self._cpu = _native.Cpu(self.name, threads, group.size)
        self.threads = self._cpu.threads

    def kv_block_shape(self, heads: Heads) -> tuple[int, int]:
        tokens, per_head = _native.kv_block_shape(heads.size, self._is_bfloat16)
        return tokens, per_head * heads.keys

    def capture(
        self, forward: Forward, max_rows: int, arena: Tensor, table: Tensor, longest: int = 0
    ) -> Program:
        arrays = _array(arena), _array(table.flatten(1))
        new_program = partial(_native.Program, self._is_bfloat16, *arrays)
        recorder = _Recorder(new_program, self.format.dtype, max_rows, self._group)
        out = forward(recorder)
        stages = recorder.stages

        def run(spans: Sequence[Span]) -> Tensor:
            rows = sum(len(span.tokens) for span in spans)
            for before, program in stages:
                before(rows)
                program.run(self._cpu, spans)
            return out[:rows]

        return run


class _Recorder:
    """Shards communicate in Python, so the record is cut into stages where they do."""

    def __init__(
        self,
        new_program: Callable[[], _native.Program],
        dtype: torch.dtype,
        max_rows: int,
        group: Group,
    ) -> None:
        self._new_program, self._dtype = new_program, dtype
        self._max_rows, self._group, self._region = max_rows, group, Region()
        self._unused: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
        self.stages: list[tuple[Callable[[int], None], _native.Program]] = []
        self._cut(lambda rows: None)

    def embed(self, weight: Matrix, site: int, by_position: bool, scale: float) -> Tensor:
        out = self._buffer(weight.inputs, torch.float32)
        self._program.embed(_array(weight.data), by_position, scale, site, _array(out))
        return out

    def add_norm(self, total: Tensor, term: Tensor | None, norm: Norm) -> Tensor:
        if term is not None:
            self._program.add(_array(total), _array(term))
        out, (weight, bias, epsilon, site) = self._buffer(total.shape[1], self._dtype), norm
        self._program.norm(
            _array(total), _array(weight), _optional(bias), epsilon, site, _array(out)
        )
        return out

    def norm_groups(self, x: Tensor, start: int, end: int, norm: Norm) -> None:
        weight = _array(norm.weight)
        self._program.norm_groups(_array(x), (start, end), weight, norm.epsilon, norm.site)

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[Part],
        width: int | None,
    ) -> Tensor:
        out = self._buffer(width or weight.outputs, torch.float32)
        self._program.linear(_array(x), _array(weight.data), _optional(bias), parts, _array(out))
        return out

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        out = self._buffer(x.shape[1] // (2 if gated else 1), self._dtype)
        self._program.activate(_array(x), function, _array(out))
        return out

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor) -> Tensor:
        out, rotary = self._buffer(heads.queries * heads.size, self._dtype), _optional(heads.rotary)
        self._program.attention(_array(qkv), heads, rotary, _array(cache), _array(out))
        return out

    def cap(self, x: Tensor, limit: float) -> None:
        self._program.cap(_array(x), limit)

    def sum_shards(self, x: Tensor) -> None:
        terms = x.detach()
        self._cut(lambda rows: self._group.sum(terms[:rows]))

    def concatenate_shards(self, x: Tensor) -> Tensor:
        out = self._buffer(x.shape[1] * self._group.size, x.dtype)
        part, whole = x.detach(), out.detach()
        self._cut(lambda rows: self._group.concatenate(part[:rows], whole[:rows]))
        return out

    def _cut(self, between: Callable[[int], None]) -> None:
        self._program = self._new_program()
        self.stages.append((between, self._program))

    def _buffer(self, columns: int, dtype: torch.dtype) -> Tensor:
        """A buffer is used again once the model has dropped it, so all layers share a few."""
        unused = self._unused[columns, dtype]
        memory = unused.pop() if unused else self._region.zeros((self._max_rows, columns), dtype)
        buffer = memory.detach()
        weakref.finalize(buffer, unused.append, memory)
        return buffer


def _array(tensor: Tensor) -> NDArray[Any]:
    # Detached, so that the program keeps the memory alive but not the tensor object.
    tensor = tensor.detach()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _optional(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else _array(tensor)
