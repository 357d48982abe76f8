"""Launches the adapters' kernels for one linear layer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from lorabay.ops import Activation, Part
from lorabay.ops.gpu.batch import Batch
from lorabay.ops.gpu.kernels import lora
from lorabay.ops.gpu.kernels.overlap import launch
from lorabay.ops.gpu.kernels.rowwise import activation_constants

# The ranks that pass from shrink to expand through a buffer. Higher ones are slow.
BUFFERED_RANKS = 512
_MAX_PARTS = 3
_SPARE_TILES = 12


class _Tiling(NamedTuple):
    splits: int  # the most programs that share the inputs of `shrink`
    input_bytes: int
    shrink_warps: int
    shrink_stages: int
    columns: int  # of `expand`, over both halves where it is gated
    expand_warps: int
    expand_stages: int


_NARROW = _Tiling(16, 1024, 4, 3, 128, 4, 1)
_WIDE = _Tiling(4, 512, 4, 3, 128, 4, 1)


def touches(batch: Batch, parts: Sequence[Part]) -> bool:
    return any(batch.reach.sites >> part.site & 1 for part in parts)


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
        parts: Sequence[Part],
    ) -> None:
        if len(parts) > _MAX_PARTS:
            raise ValueError(f"a GPU fuses at most {_MAX_PARTS} projections, and not {len(parts)}")
        self._batch, self._x, self._bias, self._parts = batch, x, bias, parts
        self._tiling = tiling = _WIDE if batch.is_wide else _NARROW
        self._step = tiling.input_bytes // x.itemsize
        steps = cdiv(x.shape[1], self._step)
        self._splits = splits = cdiv(steps, cdiv(steps, tiling.splits))
        shape = batch.rows, len(parts) * splits * BUFFERED_RANKS
        self._shrunk = x.new_empty(shape, dtype=torch.float32)
        self._tables = batch.tiles, len(batch.tiles), arena, table, parts[0].site, table.shape[1]
        self._sizes = x.shape[1], len(parts), splits, BUFFERED_RANKS, *batch.tile_size
        # Padding allows for an adapter in each row, but an idle program takes time too.
        self._turns = min(len(batch.tiles), batch.rows // batch.tile_size.rows + _SPARE_TILES)

    def shrink(self) -> None:
        if touches(self._batch, self._parts):
            launch(
                lora.shrink,
                (self._batch.tile_size.segments * self._splits * len(self._parts), self._turns),
                *(self._x, self._shrunk, *self._tables, *self._sizes, self._step),
                num_warps=self._tiling.shrink_warps,
                num_stages=self._tiling.shrink_stages,
            )

    @property
    def has_halves(self) -> bool:
        """Whether no part ends within either half of the outputs."""
        return all(2 * part.start in (0, self.out.shape[1]) for part in self._parts)

    def finish(self) -> None:
        """In place."""
        block = self._tiling.columns
        blocks = sum(cdiv(end - start, block) for start, end in pairwise(self._starts))
        self._expand(blocks, None, None, block)

    def activated(self, function: Activation) -> Tensor:
        """Uses up `out`, whose first half is activated and multiplied by the second."""
        half, block = self.out.shape[1] // 2, self._tiling.columns // 2
        result = self._x.new_empty(self._batch.rows, half)
        constants = activation_constants(function)
        self._expand(cdiv(half, block), result, constants, block)
        self.out.resize_(0)  # so that a later use fails, and does not miss the adapters
        return result

    @property
    def _starts(self) -> list[int]:
        starts = [part.start for part in self._parts]
        return starts + [self.out.shape[1]] * (_MAX_PARTS + 1 - len(starts))

    def _expand(self, blocks: int, result: Tensor | None, activation: object, block: int) -> None:
        reach = self._batch.reach
        has_extras = any(reach.extras >> part.site & 1 for part in self._parts)
        is_high = reach.rank > BUFFERED_RANKS and touches(self._batch, self._parts)
        launch(
            lora.expand,
            (blocks, self._turns),
            *(self._x, self._shrunk, self.out, result, self._bias, *self._tables),
            *(*self._starts[1:], 0 if result is None else result.shape[1]),
            *(*self._sizes, block, not (has_extras or is_high), activation),
            num_warps=self._tiling.expand_warps,
            num_stages=self._tiling.expand_stages,
        )
