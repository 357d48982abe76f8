"""Sends tokens to their experts. No shape depends on what the router chose.

A token is copied once for each expert that it takes. The copies are sorted by expert, and then by
row, so that an adapter's stay together. Those of padding come last, and belong to no expert.
"""

from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lorabay.ops import FusedExperts
from lorabay.ops.gpu.batch import Batch
from lorabay.ops.gpu.kernels import routing
from lorabay.ops.gpu.kernels.overlap import launch

_BLOCK = 1024


class Routing:
    def __init__(self, batch: Batch, router_logits: Tensor, experts: FusedExperts) -> None:
        self._batch, self._top_k, count = batch, experts.top_k, len(experts.down_proj)
        copies, new = batch.rows * experts.top_k, batch.tokens.new_empty
        chosen, self._places, self._sources, ends = map(new, (copies, copies, copies, count + 1))
        self._weights = new(copies, dtype=torch.float32)
        launch(
            routing.choose_experts,
            (batch.rows,),
            *(router_logits, experts.scales, batch.directories, chosen, self._weights),
            *(count, experts.top_k, experts.renormalize, next_power_of_2(count)),
            num_warps=1,
        )
        tables = chosen, self._places, self._sources, ends
        launch(routing.sort_copies, (count + 1,), *tables, copies, experts.top_k, _BLOCK)
        self.ends = ends[:count]  # of each one's copies

    def copy(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._sources)

    def combine(self, copies: Tensor) -> Tensor:
        """Each token's weighted sum."""
        out = copies.new_empty(self._batch.rows, width := copies.shape[1])
        launch(
            routing.combine_copies,
            (len(out), cdiv(width, _BLOCK)),
            *(copies, self._places, self._weights, out, self._top_k, width, _BLOCK),
        )
        return out

    def batch(self, needs_segments: bool) -> Batch:
        """Has the copies as its rows, but of its tables only the segments are theirs."""
        segments = self._segments() if needs_segments else self._batch.segments[:0]
        return replace(self._batch, rows=len(self._sources), is_padded=True, segments=segments)

    def _segments(self) -> Tensor:
        """As many as there can be, of which the last are empty."""
        batch, rows = self._batch, len(self._sources)
        most = min(len(self.ends) * len(batch.segments) + rows // batch.segment_rows, rows)
        numbers = torch.arange(rows + 1, dtype=torch.int32, device=self.ends.device)
        experts = torch.searchsorted(self.ends, numbers[:-1], right=True)
        slots = batch.adapter_slots[self._sources]
        runs = ((experts != experts.roll(1)) | (slots != slots.roll(1))).cumsum(0)
        begun = ((numbers[:-1] - torch.searchsorted(runs, runs)) % batch.segment_rows == 0).cumsum(
            0
        )
        edges = torch.searchsorted(begun, numbers[: most + 1], right=True).minimum(self.ends[-1])
        first = edges[:-1].clamp(max=rows - 1)
        return torch.stack([first, edges.diff(), slots[first], experts[first]], dim=1).int()
