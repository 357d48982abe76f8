"""Chooses each token's experts, sorts its copies by expert, and sums their outputs."""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.overlap import wait

_LARGEST = tl.constexpr(3e38)


@triton.jit
def choose_experts(
    logits,  # [rows, EXPERTS]
    scales,  # [EXPERTS], or None
    directories,
    chosen,  # [rows, TOP_K]. Padding gets EXPERTS
    weights,  # the same, in float32
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, experts = tl.program_id(0), tl.arange(0, BLOCK)
    is_expert, is_padding = experts < EXPERTS, tl.load(directories + row) < 0
    wait()
    x = tl.load(logits + row * EXPERTS + experts, is_expert, float("-inf")).to(tl.float32)
    # Even logits that are not numbers give valid experts.
    left = tl.where(is_expert, tl.where(x > -_LARGEST, x, -_LARGEST), float("-inf"))
    turns = tl.full((BLOCK,), TOP_K, tl.int32)
    for turn in tl.static_range(TOP_K):
        is_best = experts == tl.argmax(left, axis=0)
        turns, left = tl.where(is_best, turn, turns), tl.where(is_best, float("-inf"), left)
    is_chosen, y = turns < TOP_K, tl.exp(x - tl.max(x, axis=0))
    total = tl.sum(y, axis=0)
    if RENORMALIZE:  # what is not a number spoils the sum, though it was not chosen
        total = tl.sum(y * is_chosen.to(tl.float32), axis=0)
    y /= total
    if scales is not None:
        y *= tl.load(scales + experts, is_expert, 0)
    tl.store(chosen + row * TOP_K + turns, tl.where(is_padding, EXPERTS, experts), is_chosen)
    tl.store(weights + row * TOP_K + turns, y, is_chosen)


@triton.jit(do_not_specialize=["count"])
def sort_copies(
    chosen,  # [count]
    places,  # [count]: where each copy goes
    sources,  # [count]: the row of the copy in each place
    ends,  # of each expert's places
    count,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A stable counting sort, with a program for each expert and one for the padding."""
    expert, end = tl.program_id(0), 0
    wait()
    for first in range(0, count, BLOCK):
        copies = first + tl.arange(0, BLOCK)
        end += tl.sum((tl.load(chosen + copies, copies < count, expert) < expert).to(tl.int32))
    for first in range(0, count, BLOCK):
        copies = first + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + copies, copies < count, -1) == expert
        own = end + tl.cumsum(is_own.to(tl.int32), axis=0) - 1
        tl.store(places + copies, own, is_own)
        tl.store(sources + own, copies // TOP_K, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(ends + expert, end)


@triton.jit
def combine_copies(
    copies, places, weights, out, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y, is_column = tl.zeros((BLOCK,), tl.float32), columns < WIDTH
    wait()
    for turn in tl.static_range(TOP_K):
        own = copies + tl.load(places + row * TOP_K + turn).to(tl.int64) * WIDTH + columns
        y += tl.load(own, is_column, 0).to(tl.float32) * tl.load(weights + row * TOP_K + turn)
    tl.store(out + row * WIDTH + columns, y.to(out.dtype.element_ty), is_column)
