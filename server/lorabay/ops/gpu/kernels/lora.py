"""Applies each segment's adapter to the base product of a fused linear layer.

A segment is a few neighbouring rows of one adapter and one expert. A dense layer is expert 0. The
parts of a layer, such as q, k and v, are consecutive sites. Programs take turns with the segments,
along the grid's last axis, until they meet an empty one.
"""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.overlap import wait
from lorabay.ops.gpu.kernels.products import project
from lorabay.ops.gpu.kernels.rowwise import activated
from lorabay.ops.gpu.kernels.table import (
    BIAS,
    GAIN,
    OUTPUTS,
    RANK,
    REPLACED,
    ROWS,
    field,
    find_a,
    find_entry,
    find_replaced,
    load_b,
    lora_scale,
    tensor,
    vector_or,
)

RANK_STEP = tl.constexpr(16)
_COUNTS = ["segment_count", "first_site", "sites"]


@triton.jit(do_not_specialize=_COUNTS)
def shrink(
    x,  # [rows, INPUTS]
    shrunk,  # [rows, PARTS, SPLITS, BUFFERED], float32
    segments,
    segment_count,
    arena,
    table,
    first_site,
    sites,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BUFFERED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
):
    """x Aᵀ. The inputs are split between programs, whose sums `expand` adds in a fixed order."""
    part, split, index = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS, tl.program_id(1)
    share: tl.constexpr = (INPUTS + SPLITS * BLOCK_INPUTS - 1) // (SPLITS * BLOCK_INPUTS)
    first = split * share * BLOCK_INPUTS
    first_row, count, slot, expert = _segment(segments, index, segment_count)
    while count > 0:
        index += tl.num_programs(1)
        following = _segment(segments, index, segment_count)
        rows, is_row = _rows(first_row, count, BLOCK_ROWS)
        entry = find_entry(table, slot, first_site + part, sites)
        rank = field(entry, slot, RANK).to(tl.int32)
        a = find_a(arena, entry, slot, expert, x.dtype.element_ty)
        out = shrunk + ((rows * PARTS + part) * SPLITS + split) * BUFFERED
        for done in range(0, tl.minimum(rank, BUFFERED), BLOCK_RANKS):
            ranks = done + tl.arange(0, BLOCK_RANKS)
            wait()
            sums = project(
                x, rows, is_row, a, ranks, ranks < rank, first, share, INPUTS, BLOCK_INPUTS
            )
            tl.store(out[:, None] + ranks[None, :], sums, is_row[:, None])
        first_row, count, slot, expert = following
    wait()


@triton.jit(do_not_specialize=_COUNTS)
def expand(
    x,
    shrunk,
    out,  # [rows, width]: the base product, without its bias
    result,  # [rows, width / 2] with an ACTIVATION, or None
    bias,  # [experts, width]: the base model's, or None
    segments,
    segment_count,
    arena,
    table,
    first_site,
    sites,
    second,  # where that part starts. One that is absent starts at `width`
    third,
    width,
    half,  # of it, with an ACTIVATION
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BUFFERED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    IS_LEAN: tl.constexpr,  # no adapter replaces rows, or has more ranks than are buffered
    ACTIVATION: tl.constexpr,  # gated, or None
):
    """Everything else in a patch: in place, or with the activation that follows."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    block, index, first_ranks = tl.program_id(0), tl.program_id(1), tl.arange(0, RANK_STEP)
    if ACTIVATION is None:
        second_block = tl.cdiv(second, BLOCK_COLUMNS)
        third_block = second_block + tl.cdiv(third - second, BLOCK_COLUMNS)
        part = (block >= second_block).to(tl.int32) + (block >= third_block).to(tl.int32)
        block -= _of(part, 0, second_block, third_block)
        start, size = _of(part, 0, second, third), _of(part, second, third - second, width - third)
    else:
        part, start, size = 0, 0, half
    columns = block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    is_column = columns < size

    first_row, count, slot, expert = _segment(segments, index, segment_count)
    while count > 0:
        index += tl.num_programs(1)
        following = _segment(segments, index, segment_count)
        rows, is_row = _rows(first_row, count, BLOCK_ROWS)
        is_place = is_row[:, None] & is_column[None, :]
        entry = find_entry(table, slot, first_site + part, sites)
        b = load_b(arena, entry, slot, expert, first_ranks, columns, DTYPE)
        layer = x, shrunk, out, bias, arena, rows, is_row, slot, expert, is_column
        if ACTIVATION is None:
            if (field(entry, slot, OUTPUTS) != 0) | (bias is not None):
                wait()
                y = _patched(
                    *(layer, entry, b, part, start, columns),
                    *(width, INPUTS, PARTS, SPLITS, BUFFERED, IS_LEAN),
                )
                places = out + rows[:, None] * width + (start + columns)[None, :]
                tl.store(places, y.to(out.dtype.element_ty), is_place)
        else:
            # The second half is a part of its own, or the rest of the only one.
            up_entry = find_entry(table, slot, first_site + PARTS - 1, sites)
            up_start, up_columns = (half, columns) if PARTS == 2 else (0, half + columns)
            up_b = load_b(arena, up_entry, slot, expert, first_ranks, up_columns, DTYPE)
            wait()
            y = _patched(
                *(layer, entry, b, 0, 0, columns),
                *(width, INPUTS, PARTS, SPLITS, BUFFERED, IS_LEAN),
            )
            up = _patched(
                *(layer, up_entry, up_b, PARTS - 1, up_start, up_columns),
                *(width, INPUTS, PARTS, SPLITS, BUFFERED, IS_LEAN),
            )
            places = result + rows[:, None] * half + columns[None, :]
            tl.store(places, activated(y, up, ACTIVATION).to(DTYPE), is_place)
        first_row, count, slot, expert = following
    wait()


@triton.jit
def _patched(
    layer,
    entry,
    b,  # its first ranks, which were loaded while the last kernel ran
    part,
    start,
    columns,  # counted from the part's start
    width,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BUFFERED: tl.constexpr,
    IS_LEAN: tl.constexpr,
):
    x, shrunk, out, bias, arena, rows, is_row, slot, expert, is_column = layer
    DTYPE: tl.constexpr = x.dtype.element_ty
    steps: tl.constexpr = (INPUTS + 31) // 32
    rank, scale = field(entry, slot, RANK).to(tl.int32), lora_scale(entry, slot)
    places = out + rows[:, None] * width + (start + columns)[None, :]
    y = tl.load(places, is_row[:, None] & is_column[None, :], 0).to(tl.float32)
    if not IS_LEAN:  # noqa: SIM102 (the compiler decides this one)
        if field(entry, slot, REPLACED) > 0:
            found, is_found = find_replaced(arena, entry, columns)
            if tl.max(is_found.to(tl.int32), axis=0) > 0:
                own = tensor(arena, tl.load(entry + ROWS), DTYPE)
                anew = project(x, rows, is_row, own, found, is_found, 0, steps, INPUTS, 32)
                y = tl.where(is_found[None, :], anew, y)

    buffered, ranks = shrunk + (rows * PARTS + part) * SPLITS * BUFFERED, tl.arange(0, RANK_STEP)
    y = _add(y, _summed(buffered, is_row, ranks, rank, SPLITS, BUFFERED) * scale, b)
    for done in range(RANK_STEP, tl.minimum(rank, BUFFERED), RANK_STEP):
        sums = _summed(buffered, is_row, done + ranks, rank, SPLITS, BUFFERED)
        y = _add(y, sums * scale, load_b(arena, entry, slot, expert, done + ranks, columns, DTYPE))
    if not IS_LEAN:
        # No buffer fits every rank. Each program shrinks the rest for itself: slow, but right.
        for done in range(BUFFERED, rank, RANK_STEP):
            a, some = find_a(arena, entry, slot, expert, DTYPE), done + ranks
            sums = project(x, rows, is_row, a, some, some < rank, 0, steps, INPUTS, 32)
            y = _add(y, sums * scale, load_b(arena, entry, slot, expert, some, columns, DTYPE))

    shift = tl.zeros(columns.shape, tl.float32)
    if bias is not None:
        shift = tl.load(bias + expert * width + start + columns, is_column, 0)
        if (field(entry, slot, GAIN) | field(entry, slot, BIAS)) == 0:
            y += shift[None, :]
    if (field(entry, slot, GAIN) | field(entry, slot, BIAS)) != 0:
        y *= vector_or(1.0, arena, entry, slot, GAIN, columns)[None, :]
        y += vector_or(shift, arena, entry, slot, BIAS, columns)[None, :]
    return y


@triton.jit
def _summed(buffered, is_row, ranks, rank, SPLITS: tl.constexpr, BUFFERED: tl.constexpr):
    sums = tl.zeros((buffered.shape[0], RANK_STEP), tl.float32)
    is_stored = is_row[:, None] & (ranks < tl.cdiv(rank, RANK_STEP) * RANK_STEP)[None, :]
    for split in tl.static_range(SPLITS):
        sums += tl.load(buffered[:, None] + split * BUFFERED + ranks[None, :], is_stored, 0)
    return sums


@triton.jit
def _add(y, sums, b):
    return tl.dot(sums.to(b.dtype), b, y, input_precision="ieee")


@triton.jit
def _segment(segments, index, count):
    segment, exists = segments + 4 * index, index < count
    first_row, rows = tl.load(segment, exists, 0), tl.load(segment + 1, exists, 0)
    return first_row, rows, tl.load(segment + 2, exists, 0), tl.load(segment + 3, exists, 0)


@triton.jit
def _rows(first_row, count, BLOCK_ROWS: tl.constexpr):
    offsets = tl.arange(0, BLOCK_ROWS)
    return first_row.to(tl.int64) + offsets, offsets < count


@triton.jit
def _of(part, first, second, third):
    return tl.where(part == 0, first, tl.where(part == 1, second, third))
