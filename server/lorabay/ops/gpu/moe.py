"""Routes tokens to their experts. No shape depends on the routing, so graphs can capture it.

A token is copied once for each of its experts. The copies are sorted by expert and then by token,
so that an adapter's copies stay together. Copies of padding come last, and belong to no expert.
"""

from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lorabay.ops import FusedExperts
from lorabay.ops.gpu.batch import SEGMENT_ROWS, Batch
from lorabay.ops.gpu.kernels import moe
from lorabay.ops.gpu.kernels.dependent_launch import launch

_BLOCK = 1024


class ExpertRouting:
    """The routing of one batch through one MoE layer."""

    def __init__(self, batch: Batch, router_logits: Tensor, experts: FusedExperts) -> None:
        self._batch = batch
        self._top_k = experts.top_k
        num_experts = len(experts.down_proj)
        num_copies = batch.num_tokens * experts.top_k
        new_int32 = batch.token_ids.new_empty
        topk_ids = new_int32(num_copies)
        self._sorted_rows = new_int32(num_copies)
        self._source_tokens = new_int32(num_copies)
        self._sorted_experts = new_int32(num_copies)
        ends = new_int32(num_experts + 1)  # the last one is the padding's
        self._topk_weights = batch.token_ids.new_empty(num_copies, dtype=torch.float32)
        launch(
            moe.topk_softmax,
            (batch.num_tokens,),
            logits=router_logits,
            scales=experts.scales,
            header_offsets=batch.header_offsets,
            topk_ids=topk_ids,
            topk_weights=self._topk_weights,
            NUM_EXPERTS=num_experts,
            TOP_K=experts.top_k,
            RENORMALIZE=experts.renormalize,
            BLOCK=next_power_of_2(num_experts),
            num_warps=1,
        )
        launch(
            moe.sort_copies,
            (num_experts + 1,),
            topk_ids=topk_ids,
            sorted_rows=self._sorted_rows,
            source_tokens=self._source_tokens,
            sorted_experts=self._sorted_experts,
            expert_ends=ends,
            num_copies=num_copies,
            TOP_K=experts.top_k,
            BLOCK=_BLOCK,
        )
        self.expert_ends = ends[:num_experts]  # where each expert's sorted copies end

    def dispatch(self, x: Tensor) -> Tensor:
        """Returns the sorted copies of the tokens."""
        return x.index_select(0, self._source_tokens)

    def combine(self, copies: Tensor) -> Tensor:
        """Returns the weighted sum of each token's copies."""
        width = copies.shape[1]
        out = copies.new_empty(self._batch.num_tokens, width)
        launch(
            moe.combine_copies,
            (len(out), cdiv(width, _BLOCK)),
            copies=copies,
            sorted_rows=self._sorted_rows,
            topk_weights=self._topk_weights,
            out=out,
            TOP_K=self._top_k,
            WIDTH=width,
            BLOCK=_BLOCK,
        )
        return out

    def batch_of_copies(self, needs_segments: bool) -> Batch:
        """Returns a batch whose tokens are the copies. Only its segments describe them."""
        batch = replace(self._batch, num_tokens=len(self._source_tokens), is_padded=True)
        if not needs_segments:
            return batch
        segments, num_segments = self._segments()
        return replace(batch, segments=segments, num_segments=num_segments)

    def _segments(self) -> tuple[Tensor, Tensor]:
        """Cuts the copies into segments with one expert and one adapter, on the device.

        It returns a table as long as any routing could need, and the number of segments in it."""
        batch = self._batch
        num_experts = len(self.expert_ends)
        num_copies = len(self._source_tokens)
        max_runs = num_experts * len(batch.segments)
        max_segments = min(max_runs + cdiv(num_copies, SEGMENT_ROWS), num_copies)
        segments = batch.segments.new_empty(max_segments, batch.segments.shape[1])
        num_segments = batch.num_segments.new_empty(1)
        launch(
            moe.find_segments,
            (1,),
            sorted_experts=self._sorted_experts,
            source_tokens=self._source_tokens,
            adapter_slots=batch.adapter_slots,
            expert_ends=self.expert_ends,
            segments=segments,
            segment_count=num_segments,
            NUM_EXPERTS=num_experts,
            BLOCK=_BLOCK,
            num_stages=1,
        )
        return segments, num_segments
