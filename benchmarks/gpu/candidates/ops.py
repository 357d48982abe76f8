"""Runs the linear layers of a pass on a candidate's kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.candidates.fp8 import is_fp8, scaled_matmul
from benchmarks.gpu.candidates.launcher import Candidate, CandidateLauncher
from lorabay.ops import Activation, AttentionConfig, LayerCache, Norm, OutputSlice
from lorabay.ops.gpu.attention import attend_to_cache
from lorabay.ops.gpu.lora import has_adapter
from lorabay.ops.gpu.matmul import matmul
from lorabay.ops.gpu.ops import GpuOps
from lorabay.ops.matrix import Matrix


@dataclass(frozen=True)
class CandidateOps(GpuOps):
    """The LM head and the experts keep the server's kernels."""

    candidate: Candidate = field(kw_only=True)

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        width: int | None,
    ) -> Tensor:
        if width:
            return super().linear(x, weight, bias, slices, width)
        out, lora = self.matmul_and_shrink(x, weight, bias, slices)
        if lora:
            lora.expand(out)
        return out

    def linear_with_activation(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        activation: Activation,
        gated: bool = True,
    ) -> Tensor:
        gate_up, lora = self.matmul_and_shrink(x, weight, bias, slices)
        if lora and gated and lora.can_activate(gate_up):
            return lora.expand_and_activate(gate_up, activation)
        if lora:
            lora.expand(gate_up)
        return self.activate(gate_up, activation, gated)

    def matmul_and_shrink(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, slices: Sequence[OutputSlice]
    ) -> tuple[Tensor, CandidateLauncher | None]:
        """Returns the base matmul's output, and the launcher that has yet to expand into it."""
        x = x[: self.batch.num_tokens]
        if not has_adapter(self.batch, slices):
            out = self._matmul(x, weight)
            self._apply_adapters(x, out, bias, slices)  # which adds the bias
            return out, None
        lora = CandidateLauncher(
            self.batch, self.pool_memory, self.adapter_table, x, bias, slices, self.candidate
        )
        if not self.candidate.uses_side_stream:
            out = self._matmul(x, weight)
            lora.shrink()
            return out, lora

        device_module = torch.get_device_module(x.device)
        main_stream = device_module.current_stream()
        side_stream = _side_stream(x.device)
        side_stream.wait_stream(main_stream)
        with device_module.stream(side_stream):
            lora.shrink()
        out = self._matmul(x, weight)
        main_stream.wait_stream(side_stream)
        return out, lora

    def _matmul(self, x: Tensor, weight: Matrix) -> Tensor:
        if self.candidate.uses_scaled_mm and is_fp8(weight):
            return scaled_matmul(x, weight)
        return matmul(x, weight, self.dtype)


class FusingOps:
    """Holds a linear layer's expand back until the next op, which may fuse it into its kernel."""

    def __init__(self, ops: CandidateOps) -> None:
        self._ops = ops
        self._output: Tensor | None = None  # of the last base matmul
        self._lora: CandidateLauncher | None = None  # what that output still lacks

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        width: int | None,
    ) -> Tensor:
        self._expand()
        if width:  # no op need follow the LM head
            return self._ops.linear(x, weight, bias, slices, width)
        self._output, self._lora = self._ops.matmul_and_shrink(x, weight, bias, slices)
        return self._output

    def add_norm(self, residual: Tensor, hidden_states: Tensor | None, norm: Norm) -> Tensor:
        lora = self._lora
        if lora and hidden_states is self._output and lora.can_norm(norm):
            assert hidden_states is not None
            self._lora = None
            return lora.expand_add_norm(hidden_states, residual, norm)
        self._expand()
        return self._ops.add_norm(residual, hidden_states, norm)

    def attention(self, qkv: Tensor, config: AttentionConfig, cache: LayerCache) -> Tensor:
        lora = self._lora
        if lora and qkv is self._output and lora.can_rotate(config, cache):
            self._lora = None
            queries = lora.expand_rotate_and_store(qkv, config, cache)
            return attend_to_cache(self._ops.batch, queries, config, cache)
        self._expand()
        return self._ops.attention(qkv, config, cache)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def op(*arguments: Any, **options: Any) -> Any:
            self._expand()
            return getattr(self._ops, name)(*arguments, **options)

        return op

    def _expand(self) -> None:
        if self._lora and self._output is not None:
            self._lora.expand(self._output)
        self._lora = None


@cache
def _side_stream(device: torch.device) -> Any:
    """Has a high priority, or the base matmul would leave the shrink no multiprocessor."""
    return torch.get_device_module(device).Stream(priority=-1)
