"""Applies each segment's adapter to the base matmul of a fused linear layer.

A segment is a few adjacent rows with one adapter and one expert. A dense layer is expert 0. The
slices of a layer, such as q, k and v, have consecutive module indices. The programs along the
grid's last axis take the segments in turn, until they meet an empty one.
"""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.activation import act_and_mul
from lorabay.ops.gpu.kernels.adapter_table import (
    BIAS,
    GAIN,
    NUM_REPLACED,
    OUTPUTS,
    RANK,
    ROWS,
    find_a,
    find_entry,
    find_replaced_rows,
    load_b,
    load_field,
    load_vector_or,
    lora_scale,
    tensor_at,
)
from lorabay.ops.gpu.kernels.dependent_launch import pdl_wait
from lorabay.ops.gpu.kernels.matmul import matmul_tile

RANK_STEP = tl.constexpr(16)
_RUNTIME_ARGUMENTS = ["num_segments", "first_module_index", "num_modules"]


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def shrink(
    x,  # [rows, INPUTS]
    shrunk,  # [rows, NUM_SLICES, NUM_SPLITS, BUFFERED_RANKS], float32
    segments,
    num_segments,
    pool_memory,
    adapter_table,
    first_module_index,
    num_modules,
    INPUTS: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    BUFFERED_RANKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
):
    """Computes x Aᵀ. Programs split the inputs, and `expand` adds their sums in a fixed order."""
    slice_index = tl.program_id(0) % NUM_SLICES
    split = tl.program_id(0) // NUM_SLICES
    segment_index = tl.program_id(1)
    steps_per_split: tl.constexpr = (INPUTS + NUM_SPLITS * BLOCK_INPUTS - 1) // (
        NUM_SPLITS * BLOCK_INPUTS
    )
    first_input = split * steps_per_split * BLOCK_INPUTS
    first_row, num_rows, slot, expert = load_segment(segments, segment_index, num_segments)
    while num_rows > 0:
        segment_index += tl.num_programs(1)
        next_segment = load_segment(segments, segment_index, num_segments)
        rows, row_mask = segment_rows(first_row, num_rows, BLOCK_ROWS)
        entry = find_entry(adapter_table, slot, first_module_index + slice_index, num_modules)
        rank = load_field(entry, slot, RANK).to(tl.int32)
        a = find_a(pool_memory, entry, slot, expert, x.dtype.element_ty)
        out = shrunk + ((rows * NUM_SLICES + slice_index) * NUM_SPLITS + split) * BUFFERED_RANKS
        for first_rank in range(0, tl.minimum(rank, BUFFERED_RANKS), BLOCK_RANKS):
            ranks = first_rank + tl.arange(0, BLOCK_RANKS)
            pdl_wait()
            sums = matmul_tile(
                x,
                rows,
                row_mask,
                a,
                ranks,
                ranks < rank,
                first_input,
                steps_per_split,
                INPUTS,
                BLOCK_INPUTS,
            )
            tl.store(out[:, None] + ranks[None, :], sums, row_mask[:, None])
        first_row, num_rows, slot, expert = next_segment
    pdl_wait()


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def expand(
    x,
    shrunk,
    out,  # [rows, width]: the base matmul's output, without its bias
    activated,  # [rows, width / 2] with an ACTIVATION, or None
    bias,  # [experts, width]: the base model's, or None
    segments,
    num_segments,
    pool_memory,
    adapter_table,
    first_module_index,
    num_modules,
    second_start,  # the second slice's first column. An absent slice starts at `width`
    third_start,
    width,
    half,  # width / 2, with an ACTIVATION
    INPUTS: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    BUFFERED_RANKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    SKIP_SLOW_PATHS: tl.constexpr,  # no adapter replaces rows or exceeds BUFFERED_RANKS
    ACTIVATION: tl.constexpr,  # a gated activation, or None
):
    """Applies the rest of each patch: B, replaced rows, the gain and the bias.

    It updates `out` in place, or with an ACTIVATION it writes only `activated`."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    block = tl.program_id(0)
    segment_index = tl.program_id(1)
    first_ranks = tl.arange(0, RANK_STEP)
    if ACTIVATION is None:
        second_block = tl.cdiv(second_start, BLOCK_COLUMNS)
        third_block = second_block + tl.cdiv(third_start - second_start, BLOCK_COLUMNS)
        slice_index = (block >= second_block).to(tl.int32) + (block >= third_block).to(tl.int32)
        block -= by_slice(slice_index, 0, second_block, third_block)
        start = by_slice(slice_index, 0, second_start, third_start)
        size = by_slice(slice_index, second_start, third_start - second_start, width - third_start)
    else:
        slice_index = 0
        start = 0
        size = half
    columns = block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    column_mask = columns < size

    first_row, num_rows, slot, expert = load_segment(segments, segment_index, num_segments)
    while num_rows > 0:
        segment_index += tl.num_programs(1)
        next_segment = load_segment(segments, segment_index, num_segments)
        rows, row_mask = segment_rows(first_row, num_rows, BLOCK_ROWS)
        mask = row_mask[:, None] & column_mask[None, :]
        entry = find_entry(adapter_table, slot, first_module_index + slice_index, num_modules)
        b = load_b(pool_memory, entry, slot, expert, first_ranks, columns, DTYPE)
        operands = x, shrunk, out, bias, pool_memory, rows, row_mask, slot, expert, column_mask
        if ACTIVATION is None:
            if (load_field(entry, slot, OUTPUTS) != 0) | (bias is not None):
                pdl_wait()
                y = apply_patch(
                    *(operands, entry, b, slice_index, start, columns),
                    *(width, INPUTS, NUM_SLICES, NUM_SPLITS, BUFFERED_RANKS, SKIP_SLOW_PATHS),
                )
                out_ptrs = out + rows[:, None] * width + (start + columns)[None, :]
                tl.store(out_ptrs, y.to(out.dtype.element_ty), mask)
        else:
            # The second half is either a slice of its own, or the rest of the only slice.
            up_entry = find_entry(
                adapter_table, slot, first_module_index + NUM_SLICES - 1, num_modules
            )
            up_start, up_columns = (half, columns) if NUM_SLICES == 2 else (0, half + columns)
            up_b = load_b(pool_memory, up_entry, slot, expert, first_ranks, up_columns, DTYPE)
            pdl_wait()
            y = apply_patch(
                *(operands, entry, b, 0, 0, columns),
                *(width, INPUTS, NUM_SLICES, NUM_SPLITS, BUFFERED_RANKS, SKIP_SLOW_PATHS),
            )
            up = apply_patch(
                *(operands, up_entry, up_b, NUM_SLICES - 1, up_start, up_columns),
                *(width, INPUTS, NUM_SLICES, NUM_SPLITS, BUFFERED_RANKS, SKIP_SLOW_PATHS),
            )
            out_ptrs = activated + rows[:, None] * half + columns[None, :]
            tl.store(out_ptrs, act_and_mul(y, up, ACTIVATION).to(DTYPE), mask)
        first_row, num_rows, slot, expert = next_segment
    pdl_wait()


@triton.jit
def apply_patch(
    operands,
    entry,
    b,  # B's first ranks, which were loaded while the previous kernel ran
    slice_index,
    start,
    columns,  # counted from the slice's start
    width,
    INPUTS: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    BUFFERED_RANKS: tl.constexpr,
    SKIP_SLOW_PATHS: tl.constexpr,
):
    """Returns a tile of `out` with the patch applied, in float32."""
    x, shrunk, out, bias, pool_memory, rows, row_mask, slot, expert, column_mask = operands
    DTYPE: tl.constexpr = x.dtype.element_ty
    steps: tl.constexpr = (INPUTS + 31) // 32
    rank = load_field(entry, slot, RANK).to(tl.int32)
    scale = lora_scale(entry, slot)
    out_ptrs = out + rows[:, None] * width + (start + columns)[None, :]
    y = tl.load(out_ptrs, row_mask[:, None] & column_mask[None, :], 0).to(tl.float32)
    if not SKIP_SLOW_PATHS:  # noqa: SIM102 (resolved at compile time)
        if load_field(entry, slot, NUM_REPLACED) > 0:
            replacement_indices, is_replaced = find_replaced_rows(pool_memory, entry, columns)
            if tl.max(is_replaced.to(tl.int32), axis=0) > 0:
                replacements = tensor_at(pool_memory, tl.load(entry + ROWS), DTYPE)
                recomputed = matmul_tile(
                    x,
                    rows,
                    row_mask,
                    replacements,
                    replacement_indices,
                    is_replaced,
                    0,
                    steps,
                    INPUTS,
                    32,
                )
                y = tl.where(is_replaced[None, :], recomputed, y)

    buffered = shrunk + (rows * NUM_SLICES + slice_index) * NUM_SPLITS * BUFFERED_RANKS
    ranks = tl.arange(0, RANK_STEP)
    y = _add_lora(
        y, _sum_splits(buffered, row_mask, ranks, rank, NUM_SPLITS, BUFFERED_RANKS) * scale, b
    )
    for first_rank in range(RANK_STEP, tl.minimum(rank, BUFFERED_RANKS), RANK_STEP):
        sums = _sum_splits(buffered, row_mask, first_rank + ranks, rank, NUM_SPLITS, BUFFERED_RANKS)
        y = _add_lora(
            y,
            sums * scale,
            load_b(pool_memory, entry, slot, expert, first_rank + ranks, columns, DTYPE),
        )
    if not SKIP_SLOW_PATHS:
        # Each program shrinks the ranks beyond the buffer for itself, which is slow but correct.
        for first_rank in range(BUFFERED_RANKS, rank, RANK_STEP):
            a = find_a(pool_memory, entry, slot, expert, DTYPE)
            extra_ranks = first_rank + ranks
            sums = matmul_tile(
                x, rows, row_mask, a, extra_ranks, extra_ranks < rank, 0, steps, INPUTS, 32
            )
            y = _add_lora(
                y,
                sums * scale,
                load_b(pool_memory, entry, slot, expert, extra_ranks, columns, DTYPE),
            )

    base_bias = tl.zeros(columns.shape, tl.float32)
    if bias is not None:
        base_bias = tl.load(bias + expert * width + start + columns, column_mask, 0)
        if (load_field(entry, slot, GAIN) | load_field(entry, slot, BIAS)) == 0:
            y += base_bias[None, :]
    if (load_field(entry, slot, GAIN) | load_field(entry, slot, BIAS)) != 0:
        y *= load_vector_or(1.0, pool_memory, entry, slot, GAIN, columns)[None, :]
        y += load_vector_or(base_bias, pool_memory, entry, slot, BIAS, columns)[None, :]
    return y


@triton.jit
def _sum_splits(
    buffered, row_mask, ranks, rank, NUM_SPLITS: tl.constexpr, BUFFERED_RANKS: tl.constexpr
):
    """Adds up the partial sums that `shrink` left for these ranks."""
    sums = tl.zeros((buffered.shape[0], RANK_STEP), tl.float32)
    is_stored = row_mask[:, None] & (ranks < tl.cdiv(rank, RANK_STEP) * RANK_STEP)[None, :]
    for split in tl.static_range(NUM_SPLITS):
        sums += tl.load(buffered[:, None] + split * BUFFERED_RANKS + ranks[None, :], is_stored, 0)
    return sums


@triton.jit
def _add_lora(y, sums, b):
    return tl.dot(sums.to(b.dtype), b, y, input_precision="ieee")


@triton.jit
def load_segment(segments, index, num_segments):
    """Returns a segment's first row, row count, adapter slot and expert; zeros past the end."""
    segment = segments + 4 * index
    exists = index < num_segments
    first_row = tl.load(segment, exists, 0)
    num_rows = tl.load(segment + 1, exists, 0)
    return first_row, num_rows, tl.load(segment + 2, exists, 0), tl.load(segment + 3, exists, 0)


@triton.jit
def segment_rows(first_row, num_rows, BLOCK_ROWS: tl.constexpr):
    offsets = tl.arange(0, BLOCK_ROWS)
    return first_row.to(tl.int64) + offsets, offsets < num_rows


@triton.jit
def by_slice(slice_index, first, second, third):
    return tl.where(slice_index == 0, first, tl.where(slice_index == 1, second, third))
