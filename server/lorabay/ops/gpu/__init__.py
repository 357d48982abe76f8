"""The GPU backend: Triton kernels around PyTorch's matmuls, and CUDA graphs for most steps.

- `batch.py` describes a step to the kernels, as one small buffer of tables.
- `ops.py` implements each op, through `matmul.py`, `lora.py`, `attention.py` and `moe.py`.
- `graphs.py` pads a step to one of a few shapes, and replays a CUDA graph for it.
- `filters.py` launches sampling, whose tokens stay on the device for the next step's embedding.
- `check.py` compares the kernels with the reference backend at startup.

The logits can vary with the batch, because its size selects the kernels and their tilings.

With TRITON_INTERPRET=1, everything but the graphs themselves also runs on a CPU, for tests.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from lorabay.ops import AttentionConfig, CapturedForward, EagerOpsFactory, ForwardFn, TokenChunk
from lorabay.ops.gpu.batch import BLOCK_SIZE, Batch, BatchBuffer
from lorabay.ops.gpu.check import KernelCheck
from lorabay.ops.gpu.graphs import GraphRunner, capture_module_sets
from lorabay.ops.gpu.ops import GpuOps
from lorabay.ops.gpu.tracing import OpCall, TracingOps
from lorabay.ops.matrix import WeightFormat


class GpuBackend:
    """Implements `Backend` on one CUDA device."""

    name = "triton"
    threads = 1
    max_logits_rows = 128

    def __init__(self, dtype: torch.dtype, device: torch.device, max_num_tokens: int) -> None:
        self.format = WeightFormat(dtype, in_panels=False, device=device)
        # The sampler writes each step's tokens here, and the next step's embedding reads them.
        self.samples = torch.zeros(max_num_tokens, dtype=torch.int64, device=device)
        self.bytes_per_position = BatchBuffer.bytes_per_position(max_num_tokens)
        self._pending_check: KernelCheck | None = KernelCheck(self.format)
        self._graph_runners: WeakSet[GraphRunner] = WeakSet()

    def kv_block_shape(self, config: AttentionConfig) -> tuple[int, int]:
        return BLOCK_SIZE, BLOCK_SIZE * 2 * config.num_kv_heads * config.head_dim

    def capture(
        self,
        forward: ForwardFn[Any],
        max_num_tokens: int,
        pool_memory: Tensor,
        adapter_table: Tensor,
        max_model_len: int = 0,
    ) -> CapturedForward:
        dtype, _, device = self.format
        buffer = BatchBuffer(max_num_tokens, max_model_len, device)
        calls: list[OpCall] = []
        forward(TracingOps(calls.append))
        if self._pending_check:
            for call in calls:
                self._pending_check.add(call)

        def run_batch(batch: Batch) -> Tensor:
            out: Tensor = forward(GpuOps(batch, pool_memory, adapter_table, self.samples, dtype))
            return out

        if not max_model_len:
            return lambda chunks: run_batch(buffer.fill(chunks))
        module_sets = capture_module_sets(calls)
        runner = GraphRunner(run_batch, buffer, max_num_tokens, module_sets, device)
        self._graph_runners.add(runner)
        return runner.run

    def capture_graphs(self) -> None:
        """Captures the graphs of every shape now, for each forward pass that is still in use."""
        for runner in self._graph_runners:
            runner.capture_all()

    def eager_ops(
        self,
        max_num_tokens: int,
        pool_memory: Tensor,
        adapter_table: Tensor,
        max_model_len: int = 0,
    ) -> EagerOpsFactory:
        dtype, _, device = self.format
        buffer = BatchBuffer(max_num_tokens, max_model_len, device)

        def ops_for(chunks: Sequence[TokenChunk]) -> Any:
            ops = GpuOps(buffer.fill(chunks), pool_memory, adapter_table, self.samples, dtype)
            return TracingOps(self._pending_check.add, ops) if self._pending_check else ops

        return ops_for

    def check(self) -> None:
        """Checks each kind of op seen so far, and raises `StartupError` if one is wrong."""
        check = self._pending_check
        self._pending_check = None
        if check:
            check.run()
