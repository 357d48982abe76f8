"""The CPU backend, which runs the ops on the Rust kernels in server/kernels.

A forward pass runs in Python only once, at startup, to record its ops and bind them to buffers.
Each step replays that recording in Rust, without the GIL.

Most of the time goes to matmuls, and large ones run at nine tenths of what AVX2 allows. In a
profile of SmolLM2-135M with 16 adapters in each batch, the base model's took about 70% and the
adapters' 14%. For a prompt of 6,000 tokens, matmuls took 80% and the softmax 12%.
"""

from functools import partial

import torch
from torch import Tensor

from lorabay import _native
from lorabay.ops import (
    AttentionConfig,
    CapturedForward,
    EagerOpsFactory,
    ForwardFn,
)
from lorabay.ops.cpu.arguments import ProgramFactory
from lorabay.ops.cpu.eager import EagerOps, PanelCache
from lorabay.ops.cpu.recorder import Handle, Recorder
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.memory import as_array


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
        forward: ForwardFn[Handle],
        max_num_tokens: int,
        pool_memory: Tensor,
        adapter_table: Tensor,
        max_model_len: int = 0,
    ) -> CapturedForward:
        new_program = self._program_factory(pool_memory, adapter_table)
        recorder = Recorder(new_program, max_num_tokens)
        return recorder.finish(forward(recorder), self.cpu)

    def eager_ops(
        self,
        max_num_tokens: int,
        pool_memory: Tensor,
        adapter_table: Tensor,
        max_model_len: int = 0,
    ) -> EagerOpsFactory:
        new_program = self._program_factory(pool_memory, adapter_table)
        return partial(EagerOps, new_program, self.cpu, PanelCache())

    def _program_factory(self, pool_memory: Tensor, adapter_table: Tensor) -> ProgramFactory:
        table_rows = as_array(adapter_table.flatten(1))
        return partial(
            _native.Program, self.format.is_fixed_point, as_array(pool_memory), table_rows
        )
