"""Rotary position embeddings (RoPE), as a table of cosines and sines."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class RotaryEmbedding:
    """Describes the table from which `ops.attention` rotates queries and keys."""

    frequencies: Tensor  # transformers' `inv_freq`
    attention_factor: float  # scales the cosines and sines
    context_length: int
    # With LongRoPE, a sequence longer than the threshold uses `long_frequencies` at all positions.
    longrope_threshold: int | None = None
    long_frequencies: Tensor | None = None
    # With M-RoPE, each frequency follows one axis of an image: time (0), height (1) or width (2).
    axes: Tensor | None = None

    @property
    def bytes_per_position(self) -> int:
        return (4 if self.longrope_threshold else 2) * self.frequencies.nbytes

    def table(self, num_positions: int) -> Tensor:
        """Computes `LayerCache.rotary`. With LongRoPE, the long table follows the short one."""
        threshold = self.longrope_threshold
        if not threshold or self.long_frequencies is None or num_positions <= threshold:
            return self._cos_sin(num_positions, self.frequencies)
        short_table = self._cos_sin(threshold, self.frequencies)
        long_table = self._cos_sin(num_positions, self.long_frequencies)
        return torch.cat([short_table, long_table])

    def _cos_sin(self, num_positions: int, frequencies: Tensor) -> Tensor:
        # This works in place, as the table may have a million rows.
        table = torch.outer(torch.arange(num_positions).float(), frequencies.repeat(2))
        cosines, sines = table.chunk(2, dim=1)
        cosines.cos_()
        sines.sin_()
        return table.mul_(self.attention_factor)
