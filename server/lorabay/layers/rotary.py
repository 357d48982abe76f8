"""Rotary position embeddings, as a table of cosines and sines."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class RotaryEmbedding:
    frequencies: Tensor
    amplitude: float
    context_length: int
    # LongRoPE gives a sequence beyond `longrope_threshold` other frequencies, at all its positions.
    longrope_threshold: int | None = None
    long_frequencies: Tensor | None = None
    axes: Tensor | None = (
        None  # within an image, whether each frequency turns with time, row or column
    )

    @property
    def bytes_per_position(self) -> int:
        return (4 if self.longrope_threshold else 2) * self.frequencies.nbytes

    def table(self, positions: int) -> Tensor:
        """As `LayerCache.rotary`. A long sequence's rows follow those of a short one."""
        short = self.longrope_threshold
        if not short or self.long_frequencies is None or positions <= short:
            return self._table(positions, self.frequencies)
        tables = self._table(short, self.frequencies), self._table(positions, self.long_frequencies)
        return torch.cat(tables)

    def _table(self, positions: int, frequencies: Tensor) -> Tensor:
        """In place, as it may have a million rows."""
        table = torch.outer(torch.arange(positions).float(), frequencies.repeat(2))
        cosines, sines = table.chunk(2, dim=1)
        cosines.cos_()
        sines.sin_()
        return table.mul_(self.amplitude)
