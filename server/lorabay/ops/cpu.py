"""The ops on the Rust kernels.

A forward pass runs in Python only once, to record its ops and bind them to buffers. Each step
replays that record natively.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lorabay import _native
from lorabay.memory import Region
from lorabay.ops import Activation, Heads, Ops, Part, Program, Span
from lorabay.ops.panels import Panels


class CpuBackend:
    def __init__(
        self, dtype: torch.dtype, instruction_set: str | None = None, threads: int | None = None
    ) -> None:
        self.name = instruction_set or _native.instruction_sets()[0]
        self._dtype = dtype
        self._cpu = _native.Cpu(self.name, threads)
        self.threads = self._cpu.threads

    def kv_block_shape(self, heads: Heads) -> tuple[int, int]:
        tokens, per_head = _native.kv_block_shape(heads.size, self._dtype == torch.bfloat16)
        return tokens, per_head * heads.keys

    def capture(
        self, forward: Callable[[Ops], Tensor], max_rows: int, arena: Tensor, table: Tensor
    ) -> Program:
        bfloat16 = self._dtype == torch.bfloat16
        program = _native.Program(bfloat16, _array(arena), _array(table.flatten(1)))
        out = forward(_Recorder(program, self._dtype, max_rows))

        def run(spans: Sequence[Span]) -> Tensor:
            program.run(self._cpu, spans)
            return out[: sum(len(span.tokens) for span in spans)]

        return run


class _Recorder:
    def __init__(self, program: _native.Program, dtype: torch.dtype, max_rows: int) -> None:
        self._program, self._dtype, self._max_rows = program, dtype, max_rows
        self._region = Region()
        self._unused: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def embed(self, weight: Panels, site: int, by_position: bool) -> Tensor:
        out = self._buffer(weight.inputs, torch.float32)
        self._program.embed(_array(weight.data), by_position, site, _array(out))
        return out

    def add(self, total: Tensor, term: Tensor) -> Tensor:
        self._program.add(_array(total), _array(term))
        return total

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, site: int
    ) -> Tensor:
        out = self._buffer(x.shape[1], self._dtype)
        self._program.norm(_array(x), _array(weight), _optional(bias), epsilon, site, _array(out))
        return out

    def linear(
        self, x: Tensor, weight: Panels, bias: Tensor | None, parts: Sequence[Part], width: int
    ) -> Tensor:
        out = self._buffer(width, torch.float32)
        self._program.linear(_array(x), _array(weight.data), _optional(bias), parts, _array(out))
        return out

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        out = self._buffer(x.shape[1] // (2 if gated else 1), self._dtype)
        self._program.activate(_array(x), function, _array(out))
        return out

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor) -> Tensor:
        out = self._buffer(heads.queries * heads.size, self._dtype)
        shape, rotary = (heads.keys, heads.size), _optional(heads.rotary)
        self._program.attention(_array(qkv), shape, heads.scale, rotary, _array(cache), _array(out))
        return out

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
