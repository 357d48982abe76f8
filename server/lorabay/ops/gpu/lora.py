"""Launches the adapters' kernels for one linear layer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from lorabay.ops import Activation, OutputSlice
from lorabay.ops.gpu.batch import NARROW_SEGMENT, Batch
from lorabay.ops.gpu.kernels import lora
from lorabay.ops.gpu.kernels.overlap import launch
from lorabay.ops.gpu.kernels.rowwise import activation_constants

# The ranks that pass from shrink to expand through a buffer. Higher ones are slow.
BUFFERED_RANKS = 512
_MAX_PARTS = 3


class _Tiling(NamedTuple):
    share: int  # the fewest inputs that a program of `shrink` takes
    splits: int  # the most programs that share them
    input_bytes: int
    ranks: int
    shrink_warps: int
    stages: int
    columns: int  # of `expand`
    expand_warps: int
    gated_columns: int
    gated_warps: int
    # A padded batch may have a segment for each row, but an idle program takes time too. So there
    # are about as many as can run at once, and each goes on to further segments.
    programs: int


_NARROW = _Tiling(512, 16, 512, 16, 2, 3, 256, 4, 128, 4, 1024)
_WIDE = _Tiling(512, 4, 256, 16, 4, 3, 128, 4, 64, 4, 1024)


def touches(batch: Batch, parts: Sequence[OutputSlice]) -> bool:
    return any(batch.reach.module_mask >> part.site & 1 for part in parts)


class Patching:
    """`shrink` needs only the layer's input. The rest needs its base product too, as `out`."""

    out: Tensor

    def __init__(
        self,
        batch: Batch,
        arena: Tensor,
        table: Tensor,
        x: Tensor,
        bias: Tensor | None,
        parts: Sequence[OutputSlice],
    ) -> None:
        if len(parts) > _MAX_PARTS:
            raise ValueError(f"a GPU fuses at most {_MAX_PARTS} projections, and not {len(parts)}")
        self._batch, self._x, self._bias, self._parts = batch, x, bias, parts
        self._tiling = tiling = _NARROW if batch.segment_rows == NARROW_SEGMENT else _WIDE
        self._splits = splits = min(cdiv(x.shape[1], tiling.share), tiling.splits)
        shape = batch.rows, len(parts) * splits * BUFFERED_RANKS
        self._shrunk = x.new_empty(shape, dtype=torch.float32)
        segments = batch.segments, len(batch.segments)
        self._tables = *segments, arena, table, parts[0].site, table.shape[1]
        self._sizes = x.shape[1], len(parts), splits, BUFFERED_RANKS, batch.segment_rows

    def shrink(self) -> None:
        if touches(self._batch, self._parts):
            tiling, x = self._tiling, self._x
            launch(
                lora.shrink,
                self._grid(self._splits * len(self._parts)),
                *(x, self._shrunk, *self._tables, *self._sizes),
                *(tiling.input_bytes // x.itemsize, tiling.ranks),
                num_warps=tiling.shrink_warps,
                num_stages=tiling.stages,
            )

    @property
    def has_halves(self) -> bool:
        """Whether no part ends within either half of the outputs."""
        return all(2 * part.start in (0, self.out.shape[1]) for part in self._parts)

    def finish(self) -> None:
        """In place."""
        block = self._tiling.columns
        blocks = sum(cdiv(end - start, block) for start, end in pairwise(self._starts))
        self._expand(blocks, None, None, block, self._tiling.expand_warps)

    def activated(self, function: Activation) -> Tensor:
        """Uses up `out`, whose first half is activated and multiplied by the second."""
        half, block = self.out.shape[1] // 2, self._tiling.gated_columns
        result = self._x.new_empty(self._batch.rows, half)
        constants = activation_constants(function)
        self._expand(cdiv(half, block), result, constants, block, self._tiling.gated_warps)
        self.out.resize_(0)  # so that a later use fails, and does not miss the adapters
        return result

    @property
    def _starts(self) -> list[int]:
        starts = [part.start for part in self._parts]
        return starts + [self.out.shape[1]] * (_MAX_PARTS + 1 - len(starts))

    def _expand(
        self, blocks: int, result: Tensor | None, activation: object, block: int, warps: int
    ) -> None:
        reach = self._batch.reach
        has_rows = any(reach.replaced_rows_mask >> part.site & 1 for part in self._parts)
        is_lean = not touches(self._batch, self._parts) or not (
            has_rows or reach.max_rank > BUFFERED_RANKS
        )
        launch(
            lora.expand,
            self._grid(blocks),
            *(self._x, self._shrunk, self.out, result, self._bias, *self._tables),
            *(*self._starts[1:], 0 if result is None else result.shape[1]),
            *(*self._sizes, block, is_lean, activation),
            num_warps=warps,
            num_stages=1,
        )

    def _grid(self, blocks: int) -> tuple[int, int]:
        count = len(self._batch.segments)
        if self._batch.is_padded:
            count = min(count, cdiv(self._tiling.programs, blocks))
        return blocks, min(count, 65535)  # CUDA's limit
