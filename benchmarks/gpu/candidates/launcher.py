"""Describes a candidate, and launches its LoRA kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from benchmarks.gpu.candidates.kernels import fused, rows, shrink
from lorabay.ops import Activation, AttentionConfig, LayerCache, Norm, OutputSlice
from lorabay.ops.gpu.batch import BLOCK_SIZE, NARROW_SEGMENT_ROWS, Batch
from lorabay.ops.gpu.kernels.activation import activation_spec
from lorabay.ops.gpu.kernels.dependent_launch import launch
from lorabay.ops.gpu.lora import BUFFERED_RANKS, LoraLauncher, choose_tiling
from lorabay.utils.memory import dtype_name

_ROW_COLUMNS = 512
_NORM_COLUMNS = 512


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A combination of changes to the server's kernels."""

    uses_side_stream: bool = False  # the shrink runs beside the base matmul
    shrinks_slices_together: bool = False  # so that x is read once for q, k and v
    sums_splits_once: bool = False  # in a kernel of its own, and not in each program of the expand
    expands_by_row: bool = False  # without segments and tensor cores. It needs `sums_splits_once`
    fuses_into_consumer: bool = False  # the expand is part of the next norm, or of RoPE
    tiling: Mapping[str, int] = field(default_factory=dict)  # replaces fields of `LoraTiling`
    has_fp8_weights: bool = False  # what it is checked and timed on
    uses_scaled_mm: bool = False  # which rounds the activations to FP8 too
    is_vllm: bool = False  # a peer, which is only compared with the others

    @property
    def is_shipped(self) -> bool:
        return self == Candidate(has_fp8_weights=self.has_fp8_weights)


class CandidateLauncher(LoraLauncher):
    def __init__(
        self,
        batch: Batch,
        pool_memory: Tensor,
        adapter_table: Tensor,
        x: Tensor,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        candidate: Candidate,
    ) -> None:
        tiling = choose_tiling(batch)._replace(**candidate.tiling)
        super().__init__(batch, pool_memory, adapter_table, x, bias, slices, tiling)
        self._candidate = candidate
        self._table_arguments: dict[str, Any] = {
            "adapter_slots": batch.adapter_slots,
            "adapter_table": adapter_table,
            "first_module_index": slices[0].module_index,
            "num_modules": adapter_table.shape[1],
            "NUM_SLICES": len(slices),
            "BUFFERED_RANKS": BUFFERED_RANKS,
        }
        # `shrink` may run on a side stream, whose memory the allocator would keep apart.
        self._sums = None
        if candidate.sums_splits_once and self._num_splits > 1:
            shape = (batch.num_tokens, len(slices) * BUFFERED_RANKS)
            self._sums = x.new_empty(shape, dtype=torch.float32)
        self._partial_sums = self._shared_arguments["shrunk"]
        self._is_by_row = candidate.expands_by_row and self._skips_slow_paths and bias is None

    def shrink(self) -> None:
        if self._candidate.shrinks_slices_together and len(self._slices) > 1:
            launch(
                shrink.shrink_slices,
                self._grid(self._num_splits),
                **self._shared_arguments,
                BLOCK_INPUTS=self._tiling.input_bytes // 2 // self._x.itemsize,
                num_warps=self._tiling.shrink_warps,
                num_stages=self._tiling.shrink_stages,
            )
        else:
            super().shrink()
        if self._sums is not None:
            launch(
                shrink.sum_splits,
                (self._batch.num_tokens, len(self._slices)),
                partial_sums=self._partial_sums,
                sums=self._sums,
                **self._table_arguments,
                NUM_SPLITS=self._num_splits,
                BLOCK_SPLITS=next_power_of_2(self._num_splits),
                num_warps=1,
            )
            self._shared_arguments |= {"shrunk": self._sums, "NUM_SPLITS": 1}

    def expand(self, out: Tensor) -> None:
        if not self._is_by_row:
            return super().expand(out)
        _, second_start, third_start, width = edges = self._slice_edges(out)
        widest = max(end - start for start, end in pairwise(edges))
        launch(
            rows.expand_rows,
            (self._batch.num_tokens, cdiv(widest, _ROW_COLUMNS), len(self._slices)),
            **self._row_arguments,
            out=out,
            second_start=second_start,
            third_start=third_start,
            width=width,
            BLOCK=_ROW_COLUMNS,
        )

    def expand_and_activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        if not self._is_by_row or len(self._slices) != 2:
            return super().expand_and_activate(gate_up, activation)
        half = gate_up.shape[1] // 2
        activated = self._x.new_empty(self._batch.num_tokens, half)
        launch(
            rows.expand_and_activate_rows,
            (self._batch.num_tokens, cdiv(half, _ROW_COLUMNS)),
            **self._row_arguments,
            gate_up=gate_up,
            activated=activated,
            HALF=half,
            ACTIVATION=activation_spec(activation),
            BLOCK=_ROW_COLUMNS,
        )
        return activated

    def can_norm(self, norm: Norm) -> bool:
        return len(self._slices) == 1 and norm.kind == "rms" and norm.bias is None

    def expand_add_norm(self, out: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        """Does `expand` and `Ops.add_norm` in one kernel, and leaves `out` unchanged."""
        width = out.shape[1]
        normed = self._x.new_empty(self._batch.num_tokens, width)
        arguments = {
            "out": out,
            "residual": residual,
            "normed": normed,
            "weight": norm.weight,
            "norm_index": norm.module_index,
            "epsilon": norm.epsilon,
            "WIDTH": width,
        }
        if self._is_by_row:
            block = next_power_of_2(width)
            launch(
                rows.expand_add_norm_rows,
                (self._batch.num_tokens,),
                **self._row_arguments,
                **arguments,
                BLOCK=block,
                num_warps=min(max(block // 256, 1), 16),
            )
        else:
            launch(
                fused.expand_add_norm,
                (len(self._batch.segments), self._batch.segment_rows // NARROW_SEGMENT_ROWS),
                **self._shared_arguments | {"BLOCK_ROWS": NARROW_SEGMENT_ROWS},
                **arguments,
                bias=self._bias,
                BLOCK_COLUMNS=_NORM_COLUMNS,
                SKIP_SLOW_PATHS=self._skips_slow_paths,
                num_warps=8,
                num_stages=1,
            )
        return normed

    def can_rotate(self, config: AttentionConfig, cache: LayerCache) -> bool:
        """Returns whether this is q, k and v, and whole heads rotate as two tiles."""
        head_dim = config.head_dim
        rotates_whole_heads = cache.rotary is not None and cache.rotary.shape[1] == head_dim
        return len(self._slices) == 3 and rotates_whole_heads and head_dim in (32, 64, 128, 256)

    def expand_rotate_and_store(
        self, qkv: Tensor, config: AttentionConfig, cache: LayerCache
    ) -> Tensor:
        """Does `expand` and `rotate_and_store` in one kernel, and returns the queries."""
        batch = self._batch
        queries = self._x.new_empty(batch.num_tokens, config.num_heads * config.head_dim)
        launch(
            fused.expand_rotate_and_store,
            (len(batch.segments), qkv.shape[1] // config.head_dim),
            **self._shared_arguments,
            out=qkv,
            bias=self._bias,
            queries=queries,
            cache=cache.blocks,
            rotary=cache.rotary,
            positions=batch.positions,
            rotary_rows=batch.rotary_rows,
            header_offsets=batch.header_offsets,
            block_tables=batch.block_tables,
            cache_group=cache.group,
            NUM_HEADS=config.num_heads,
            NUM_KV_HEADS=config.num_kv_heads,
            HEAD_DIM=config.head_dim,
            BLOCK_SIZE=BLOCK_SIZE,
            SKIP_SLOW_PATHS=self._skips_slow_paths,
            num_stages=1,
        )
        return queries

    @property
    def _row_arguments(self) -> dict[str, Any]:
        return self._table_arguments | {
            "sums": self._shared_arguments["shrunk"],
            "pool_memory": self._shared_arguments["pool_memory"],
            "DTYPE": getattr(tl, dtype_name(self._x.dtype)),
        }
