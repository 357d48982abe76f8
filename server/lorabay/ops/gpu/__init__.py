"""The ops on a GPU: Triton kernels, and CUDA graphs for all but large steps.

Under TRITON_INTERPRET=1 all of it but the graphs themselves also runs on a CPU, for tests.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorabay.ops import AttentionConfig, CapturedForward, EagerOpsFactory, ForwardFn, TokenChunk
from lorabay.ops.gpu.batch import BLOCK_SIZE, Batch, Tables
from lorabay.ops.gpu.calls import Call, Noting
from lorabay.ops.gpu.check import KernelCheck
from lorabay.ops.gpu.fusion import Fusing
from lorabay.ops.gpu.graphs import Graphs, usual_reaches
from lorabay.ops.gpu.step import GpuOps
from lorabay.ops.matrix import WeightFormat


class GpuBackend:
    name = "triton"
    threads = 1
    max_logits_rows = 128

    def __init__(self, dtype: torch.dtype, device: torch.device, max_rows: int) -> None:
        self.format = WeightFormat(dtype, in_panels=False, device=device)
        self.samples = torch.zeros(max_rows, dtype=torch.int64, device=device)
        self.bytes_per_position = Tables.bytes_per_position(max_rows)
        self._check: KernelCheck | None = KernelCheck(self.format)

    def kv_block_shape(self, heads: AttentionConfig) -> tuple[int, int]:
        return BLOCK_SIZE, BLOCK_SIZE * 2 * heads.num_kv_heads * heads.head_dim

    def capture(
        self,
        forward: ForwardFn[Any],
        max_rows: int,
        arena: Tensor,
        table: Tensor,
        longest: int = 0,
    ) -> CapturedForward:
        dtype, _, device = self.format
        tables, calls = Tables(max_rows, longest, device), list[Call]()
        forward(Noting(calls.append))
        if self._check:
            forward(Noting(self._check.note))

        def compute(batch: Batch) -> Tensor:
            return Fusing(GpuOps(batch, arena, table, self.samples, dtype)).run(forward)

        if longest:
            return Graphs(compute, tables, max_rows, usual_reaches(calls), device).run
        return lambda spans: compute(tables.fill(spans))

    def eager_ops(
        self, max_rows: int, arena: Tensor, table: Tensor, longest: int = 0
    ) -> EagerOpsFactory:
        dtype, _, device = self.format
        tables = Tables(max_rows, longest, device)

        def ops(spans: Sequence[TokenChunk]) -> Any:
            step = GpuOps(tables.fill(spans), arena, table, self.samples, dtype)
            return Noting(self._check.note, step) if self._check else step

        return ops

    def check(self) -> None:
        """Raises `StartupError` if a kind of op that was met so far differs from the reference."""
        check, self._check = self._check, None
        if check:
            check.run()
