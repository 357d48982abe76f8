"""Chooses each token's experts, sorts its copies by expert, and sums the experts' outputs."""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.dependent_launch import pdl_wait
from lorabay.ops.gpu.kernels.segments import SEGMENT_ROWS

_MAX_FINITE = tl.constexpr(3e38)


@triton.jit
def topk_softmax(
    logits,  # [tokens, NUM_EXPERTS]
    scales,  # [NUM_EXPERTS], or None
    header_offsets,
    topk_ids,  # [tokens, TOP_K]. Padding tokens get the id NUM_EXPERTS
    topk_weights,  # [tokens, TOP_K], in float32
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Chooses one token's experts, and computes their routing weights."""
    row = tl.program_id(0)
    experts = tl.arange(0, BLOCK)
    expert_mask = experts < NUM_EXPERTS
    is_padding = tl.load(header_offsets + row) < 0
    pdl_wait()
    x = tl.load(logits + row * NUM_EXPERTS + experts, expert_mask, float("-inf")).to(tl.float32)
    # Even NaN logits must give valid expert ids.
    remaining = tl.where(expert_mask, tl.where(x > -_MAX_FINITE, x, -_MAX_FINITE), float("-inf"))
    ranks = tl.full((BLOCK,), TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = experts == tl.argmax(remaining, axis=0)
        ranks = tl.where(is_best, rank, ranks)
        remaining = tl.where(is_best, float("-inf"), remaining)
    is_chosen = ranks < TOP_K
    y = tl.exp(x - tl.max(x, axis=0))
    total = tl.sum(y, axis=0)
    if RENORMALIZE:  # a NaN spreads to the sum, even if its expert was not chosen
        total = tl.sum(y * is_chosen.to(tl.float32), axis=0)
    y /= total
    if scales is not None:
        y *= tl.load(scales + experts, expert_mask, 0)
    tl.store(topk_ids + row * TOP_K + ranks, tl.where(is_padding, NUM_EXPERTS, experts), is_chosen)
    tl.store(topk_weights + row * TOP_K + ranks, y, is_chosen)


@triton.jit(do_not_specialize=["num_copies"])
def sort_copies(
    topk_ids,  # [num_copies]
    sorted_rows,  # [num_copies]: each copy's row after sorting
    source_tokens,  # [num_copies]: the token that each sorted row is a copy of
    sorted_experts,  # [num_copies]: each sorted row's expert
    expert_ends,  # where each expert's sorted rows end
    num_copies,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Runs a stable counting sort, with a program for each expert and one for the padding."""
    expert = tl.program_id(0)
    end = 0
    pdl_wait()
    for first in range(0, num_copies, BLOCK):
        copies = first + tl.arange(0, BLOCK)
        expert_ids = tl.load(topk_ids + copies, copies < num_copies, expert)
        end += tl.sum((expert_ids < expert).to(tl.int32))
    for first in range(0, num_copies, BLOCK):
        copies = first + tl.arange(0, BLOCK)
        is_this_expert = tl.load(topk_ids + copies, copies < num_copies, -1) == expert
        rows = end + tl.cumsum(is_this_expert.to(tl.int32), axis=0) - 1
        tl.store(sorted_rows + copies, rows, is_this_expert)
        tl.store(source_tokens + rows, copies // TOP_K, is_this_expert)
        tl.store(sorted_experts + rows, expert, is_this_expert)
        end += tl.sum(is_this_expert.to(tl.int32))
    tl.store(expert_ends + expert, end)


@triton.jit
def find_segments(
    sorted_experts,
    source_tokens,
    adapter_slots,  # of the tokens
    expert_ends,
    segments,  # as in `Batch.segments`
    segment_count,  # a pointer
    NUM_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Cuts the sorted copies into segments, in one program.

    A segment starts where the expert or the adapter changes, and at every SEGMENT_ROWS-th row."""
    pdl_wait()
    num_rows = tl.load(expert_ends + NUM_EXPERTS - 1)  # without the copies of padding
    num_segments = 0
    for first in range(0, num_rows, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        exists = rows < num_rows
        follows = exists & (rows % SEGMENT_ROWS != 0)
        expert = tl.load(sorted_experts + rows, exists, 0)
        slot = tl.load(adapter_slots + tl.load(source_tokens + rows, exists, 0))
        previous_expert = tl.load(sorted_experts + rows - 1, follows, -1)
        previous_slot = tl.load(adapter_slots + tl.load(source_tokens + rows - 1, follows, 0))
        is_start = exists & ((expert != previous_expert) | (slot != previous_slot))
        segment = segments + 4 * (num_segments + tl.cumsum(is_start.to(tl.int32), axis=0) - 1)
        tl.store(segment, rows, is_start)
        tl.store(segment + 2, slot, is_start)
        tl.store(segment + 3, expert, is_start)
        num_segments += tl.sum(is_start.to(tl.int32))

    tl.store(segment_count, num_segments)
    tl.debug_barrier()  # other threads have stored the first rows
    for first in range(0, num_segments, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        segment = segments + 4 * indices
        start = tl.load(segment, indices < num_segments, num_rows)
        end = tl.load(segment + 4, indices + 1 < num_segments, num_rows)
        tl.store(segment + 1, end - start, indices < num_segments)


@triton.jit
def combine_copies(
    copies,
    sorted_rows,
    topk_weights,
    out,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sums the experts' outputs for one token, scaled by their routing weights."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros((BLOCK,), tl.float32)
    column_mask = columns < WIDTH
    pdl_wait()
    for rank in tl.static_range(TOP_K):
        copy_row = tl.load(sorted_rows + row * TOP_K + rank).to(tl.int64)
        copy = tl.load(copies + copy_row * WIDTH + columns, column_mask, 0).to(tl.float32)
        y += copy * tl.load(topk_weights + row * TOP_K + rank)
    tl.store(out + row * WIDTH + columns, y.to(out.dtype.element_ty), column_mask)
