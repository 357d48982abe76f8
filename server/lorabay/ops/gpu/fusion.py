"""Lets a gated activation share a kernel with the adapters of the linear layer before it.

Otherwise they would read and write that layer's output once more, which is the widest of a block.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lorabay.ops import Activation, OutputSlice
from lorabay.ops.gpu.lora import Patching
from lorabay.ops.gpu.step import GpuOps
from lorabay.ops.matrix import Matrix


class Fusing:
    """A step's ops, of which `linear` leaves its last kernel to the op that follows."""

    def __init__(self, step: GpuOps) -> None:
        self._step = step
        self._pending: Patching | None = None

    def run(self, forward: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        out = forward(self, *arguments)
        self._finish()
        return out

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
        width: int | None,
    ) -> Tensor:
        self._finish()
        out, self._pending = self._step.start_linear(x, weight, bias, parts, width)
        return out

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        if gated and (pending := self._pending) and pending.out is x and pending.has_halves:
            self._pending = None
            return pending.activated(function)
        self._finish()
        return self._step.activate(x, function, gated)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def op(*arguments: Any, **named: Any) -> Any:
            self._finish()
            return getattr(self._step, name)(*arguments, **named)

        return op

    def _finish(self) -> None:
        if pending := self._pending:
            self._pending = None
            pending.finish()
