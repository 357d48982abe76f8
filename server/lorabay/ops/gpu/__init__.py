"""The ops on a GPU: Triton kernels, and CUDA graphs for all but large steps.

Under TRITON_INTERPRET=1 all of it but the graphs themselves also runs on a CPU, for tests.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorabay.ops import Direct, Forward, Heads, Program, Span
from lorabay.ops.gpu.batch import BLOCK_SIZE, Batch, Tables
from lorabay.ops.gpu.calls import Call, Noting
from lorabay.ops.gpu.check import Check
from lorabay.ops.gpu.fusion import Fusing
from lorabay.ops.gpu.graphs import Graphs, usual_reaches
from lorabay.ops.gpu.step import Step
from lorabay.ops.matrix import Format


class GpuBackend:
    name = "triton"
    threads = 1
    head_rows = 128

    def __init__(self, dtype: torch.dtype, device: torch.device, max_rows: int) -> None:
        self.format = Format(dtype, in_panels=False, device=device)
        self.samples = torch.zeros(max_rows, dtype=torch.int64, device=device)
        self.position_bytes = Tables.position_bytes(max_rows)
        self._check: Check | None = Check(self.format)

    def kv_block_shape(self, heads: Heads) -> tuple[int, int]:
        return BLOCK_SIZE, BLOCK_SIZE * 2 * heads.num_kv_heads * heads.head_dim

    def capture(
        self,
        forward: Forward[Any],
        max_rows: int,
        arena: Tensor,
        table: Tensor,
        longest: int = 0,
    ) -> Program:
        dtype, _, device = self.format
        tables, calls = Tables(max_rows, longest, device), list[Call]()
        forward(Noting(calls.append))
        if self._check:
            forward(Noting(self._check.note))

        def compute(batch: Batch) -> Tensor:
            return Fusing(Step(batch, arena, table, self.samples, dtype)).run(forward)

        if longest:
            return Graphs(compute, tables, max_rows, usual_reaches(calls), device).run
        return lambda spans: compute(tables.fill(spans))

    def direct(self, max_rows: int, arena: Tensor, table: Tensor, longest: int = 0) -> Direct:
        dtype, _, device = self.format
        tables = Tables(max_rows, longest, device)

        def ops(spans: Sequence[Span]) -> Any:
            step = Step(tables.fill(spans), arena, table, self.samples, dtype)
            return Noting(self._check.note, step) if self._check else step

        return ops

    def check(self) -> None:
        """Raises `StartError` if a kind of op that was met so far differs from the reference."""
        check, self._check = self._check, None
        if check:
            check.run()
