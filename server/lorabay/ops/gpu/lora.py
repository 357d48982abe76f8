"""Launches the LoRA kernels, shrink and expand, for one linear layer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from lorabay.ops import Activation, OutputSlice
from lorabay.ops.gpu.batch import NARROW_SEGMENT_ROWS, Batch
from lorabay.ops.gpu.kernels import lora
from lorabay.ops.gpu.kernels.activation import activation_spec
from lorabay.ops.gpu.kernels.dependent_launch import launch

# This many ranks pass from shrink to expand through a buffer. Higher ones take a slow path.
BUFFERED_RANKS = 512
_MAX_SLICES = 3
_MAX_GRID_Y = 65535  # CUDA's limit


class LoraTiling(NamedTuple):
    max_splits: int  # the most programs of `shrink` that share the inputs
    input_bytes: int  # how much of a row `shrink` reads in one iteration
    shrink_warps: int
    expand_columns: int
    gated_columns: int  # takes the place of `expand_columns` when the activation is fused
    min_split_inputs: int = 512
    shrink_ranks: int = 16
    shrink_stages: int = 3
    expand_warps: int = 4
    gated_warps: int = 4
    # A padded batch may have a segment for each token, but an idle program takes time too. So only
    # about as many are launched as can run at once, and each goes on to further segments.
    max_programs: int = 1024


_NARROW_TILING = LoraTiling(
    max_splits=16, input_bytes=512, shrink_warps=2, expand_columns=256, gated_columns=128
)
_WIDE_TILING = LoraTiling(
    max_splits=4, input_bytes=256, shrink_warps=4, expand_columns=128, gated_columns=64
)
# The experts of a large batch have segments enough to fill a GPU, and splits would multiply their
# buffer, which has a row for each copy of a token.
_WIDE_EXPERTS_TILING = _WIDE_TILING._replace(max_splits=1)


def choose_tiling(batch: Batch) -> LoraTiling:
    if batch.segment_rows == NARROW_SEGMENT_ROWS:
        return _NARROW_TILING
    return _WIDE_EXPERTS_TILING if batch.has_experts else _WIDE_TILING


def module_mask(slices: Sequence[OutputSlice]) -> int:
    """Returns the bits of these projections, as in `ActiveModules.module_mask`."""
    return sum(1 << output_slice.module_index for output_slice in slices)


def has_adapter(batch: Batch, slices: Sequence[OutputSlice]) -> bool:
    """Returns whether any adapter in the batch may change one of these projections."""
    return bool(batch.active_modules.module_mask & module_mask(slices))


class LoraLauncher:
    """Applies the adapters and the bias of one linear layer, to one batch.

    Call `shrink`, which needs only the layer's input. Then pass the base matmul's output to either
    `expand` or `expand_and_activate`."""

    def __init__(
        self,
        batch: Batch,
        pool_memory: Tensor,
        adapter_table: Tensor,
        x: Tensor,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        tiling: LoraTiling | None = None,
    ) -> None:
        if len(slices) > _MAX_SLICES:
            raise ValueError(
                f"a GPU fuses at most {_MAX_SLICES} projections, and not {len(slices)}"
            )
        self._batch = batch
        self._x = x
        self._bias = bias
        self._slices = slices
        self._has_adapter = has_adapter(batch, slices)
        active = batch.active_modules
        replaces_rows = bool(active.replaced_rows_mask & module_mask(slices))
        exceeds_buffer = active.max_rank > BUFFERED_RANKS
        self._skips_slow_paths = not (self._has_adapter and (replaces_rows or exceeds_buffer))
        self._tiling = tiling or choose_tiling(batch)
        inputs = x.shape[1]
        self._num_splits = min(cdiv(inputs, self._tiling.min_split_inputs), self._tiling.max_splits)
        shrunk_width = len(slices) * self._num_splits * BUFFERED_RANKS
        self._shared_arguments: dict[str, Any] = {
            "x": x,
            "shrunk": x.new_empty(batch.num_tokens, shrunk_width, dtype=torch.float32),
            "segments": batch.segments,
            "num_segments": len(batch.segments),
            "pool_memory": pool_memory,
            "adapter_table": adapter_table,
            "first_module_index": slices[0].module_index,
            "num_modules": adapter_table.shape[1],
            "INPUTS": inputs,
            "NUM_SLICES": len(slices),
            "NUM_SPLITS": self._num_splits,
            "BUFFERED_RANKS": BUFFERED_RANKS,
            "BLOCK_ROWS": batch.segment_rows,
        }

    def shrink(self) -> None:
        """Computes x Aᵀ into the buffer."""
        if self._has_adapter:
            tiling = self._tiling
            launch(
                lora.shrink,
                self._grid(self._num_splits * len(self._slices)),
                **self._shared_arguments,
                BLOCK_INPUTS=tiling.input_bytes // self._x.itemsize,
                BLOCK_RANKS=tiling.shrink_ranks,
                num_warps=tiling.shrink_warps,
                num_stages=tiling.shrink_stages,
            )

    def expand(self, out: Tensor) -> None:
        """Applies the adapters and the bias to the base matmul's output, in place."""
        block = self._tiling.expand_columns
        edges = self._slice_edges(out)
        num_blocks = sum(cdiv(end - start, block) for start, end in pairwise(edges))
        self._launch_expand(out, None, None, num_blocks, block, self._tiling.expand_warps)

    def can_activate(self, gate_up: Tensor) -> bool:
        """Returns whether no slice starts within either half, as `expand_and_activate` needs."""
        width = gate_up.shape[1]
        return all(2 * output_slice.start in (0, width) for output_slice in self._slices)

    def expand_and_activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Does `expand` and a gated activation in one kernel, and leaves `gate_up` unchanged.

        That saves writing and reading back `gate_up`, which is a layer's widest activation."""
        half = gate_up.shape[1] // 2
        block = self._tiling.gated_columns
        activated = self._x.new_empty(self._batch.num_tokens, half)
        self._launch_expand(
            gate_up, activated, activation, cdiv(half, block), block, self._tiling.gated_warps
        )
        return activated

    def _slice_edges(self, out: Tensor) -> list[int]:
        """Returns where each of three slices starts, and then the width. Absent ones are empty."""
        starts = [output_slice.start for output_slice in self._slices]
        return starts + [out.shape[1]] * (_MAX_SLICES + 1 - len(starts))

    def _launch_expand(
        self,
        out: Tensor,
        activated: Tensor | None,
        activation: Activation | None,
        num_blocks: int,
        block_columns: int,
        num_warps: int,
    ) -> None:
        _, second_start, third_start, width = self._slice_edges(out)
        launch(
            lora.expand,
            self._grid(num_blocks),
            **self._shared_arguments,
            out=out,
            activated=activated,
            bias=self._bias,
            second_start=second_start,
            third_start=third_start,
            width=width,
            half=0 if activated is None else activated.shape[1],
            BLOCK_COLUMNS=block_columns,
            SKIP_SLOW_PATHS=self._skips_slow_paths,
            ACTIVATION=None if activation is None else activation_spec(activation),
            num_warps=num_warps,
            num_stages=1,
        )

    def _grid(self, programs_per_segment: int) -> tuple[int, int]:
        num_segments = len(self._batch.segments)
        if self._batch.is_padded:
            num_segments = min(num_segments, cdiv(self._tiling.max_programs, programs_per_segment))
        return programs_per_segment, min(num_segments, _MAX_GRID_Y)
