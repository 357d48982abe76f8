"""Expands a segment inside the kernel that reads the result, which saves writing it in between."""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.adapter_table import GAIN, find_entry, load_b, load_vector_or
from lorabay.ops.gpu.kernels.block_table import find_block_table
from lorabay.ops.gpu.kernels.dependent_launch import pdl_wait
from lorabay.ops.gpu.kernels.lora import (
    RANK_STEP,
    apply_patch,
    by_slice,
    load_segment,
    segment_rows,
)

_RUNTIME_ARGUMENTS = ["num_segments", "first_module_index", "num_modules"]


@triton.jit(do_not_specialize=[*_RUNTIME_ARGUMENTS, "cache_group"])
def expand_rotate_and_store(
    x,
    shrunk,
    out,  # the base matmul's q, k and v
    bias,
    segments,
    num_segments,
    pool_memory,
    adapter_table,
    first_module_index,
    num_modules,
    queries,
    cache,
    rotary,  # [positions, HEAD_DIM]
    positions,
    rotary_rows,
    header_offsets,
    block_tables,
    cache_group,
    INPUTS: tl.constexpr,
    NUM_SLICES: tl.constexpr,  # 3
    NUM_SPLITS: tl.constexpr,
    BUFFERED_RANKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SKIP_SLOW_PATHS: tl.constexpr,
):
    """Patches one head of one segment as two halves, which RoPE then mixes."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    HALF: tl.constexpr = HEAD_DIM // 2
    WIDTH: tl.constexpr = (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM
    first_row, num_rows, slot, expert = load_segment(segments, tl.program_id(0), num_segments)
    if num_rows == 0:
        pdl_wait()
        return
    rows, row_mask = segment_rows(first_row, num_rows, BLOCK_ROWS)
    head = tl.program_id(1)
    slice_index = (head >= NUM_HEADS).to(tl.int32) + (head >= NUM_HEADS + NUM_KV_HEADS).to(tl.int32)
    start = by_slice(slice_index, 0, NUM_HEADS, NUM_HEADS + NUM_KV_HEADS) * HEAD_DIM
    dims = tl.arange(0, HALF)
    columns = head * HEAD_DIM - start + dims
    entry = find_entry(adapter_table, slot, first_module_index + slice_index, num_modules)
    first_b = load_b(pool_memory, entry, slot, expert, tl.arange(0, RANK_STEP), columns, DTYPE)
    second_b = load_b(
        pool_memory, entry, slot, expert, tl.arange(0, RANK_STEP), columns + HALF, DTYPE
    )

    if head < NUM_HEADS:
        targets = queries + (rows * NUM_HEADS + head) * HEAD_DIM
    else:
        position = tl.load(positions + rows, row_mask, 0)
        headers = block_tables + tl.load(header_offsets + rows, row_mask, 0)
        block = tl.load(find_block_table(headers, cache_group) + position // BLOCK_SIZE)
        cache_head = block.to(tl.int64) * 2 * NUM_KV_HEADS + head - NUM_HEADS
        targets = cache + (cache_head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM
    angles = rotary + tl.load(rotary_rows + rows, row_mask, 0).to(tl.int64) * HEAD_DIM
    is_rotated = tl.arange(0, BLOCK_ROWS)[:, None] < tl.where(slice_index < 2, num_rows, 0)
    cos = tl.load(angles[:, None] + dims[None, :], is_rotated, 1)
    sin = tl.load(angles[:, None] + HALF + dims[None, :], is_rotated, 0)

    pdl_wait()
    operands = x, shrunk, out, bias, pool_memory, rows, row_mask, slot, expert, dims < HALF
    first = apply_patch(
        *(operands, entry, first_b, slice_index, start, columns),
        *(WIDTH, INPUTS, NUM_SLICES, NUM_SPLITS, BUFFERED_RANKS, SKIP_SLOW_PATHS),
    )
    second = apply_patch(
        *(operands, entry, second_b, slice_index, start, columns + HALF),
        *(WIDTH, INPUTS, NUM_SLICES, NUM_SPLITS, BUFFERED_RANKS, SKIP_SLOW_PATHS),
    )
    pointers = targets[:, None] + dims[None, :]
    tl.store(pointers, (first * cos - second * sin).to(DTYPE), row_mask[:, None])
    tl.store(pointers + HALF, (second * cos + first * sin).to(DTYPE), row_mask[:, None])


@triton.jit(do_not_specialize=[*_RUNTIME_ARGUMENTS, "norm_index"])
def expand_add_norm(
    x,
    shrunk,
    out,  # the base matmul's output
    bias,
    segments,
    num_segments,
    pool_memory,
    adapter_table,
    first_module_index,
    num_modules,
    residual,
    normed,
    weight,
    norm_index,
    epsilon,
    INPUTS: tl.constexpr,
    NUM_SLICES: tl.constexpr,  # 1
    NUM_SPLITS: tl.constexpr,
    BUFFERED_RANKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    SKIP_SLOW_PATHS: tl.constexpr,
):
    """Adds BLOCK_ROWS patched rows of a segment to the residual stream, and applies RMSNorm.

    The rows do not fit in registers, so a second pass reads them back from the cache."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    first_row, num_rows, slot, expert = load_segment(segments, tl.program_id(0), num_segments)
    offset = tl.program_id(1) * BLOCK_ROWS
    pdl_wait()
    if num_rows <= offset:
        return
    rows, row_mask = segment_rows(first_row + offset, num_rows - offset, BLOCK_ROWS)
    entry = find_entry(adapter_table, slot, first_module_index, num_modules)
    squares = tl.zeros((BLOCK_ROWS,), tl.float32)
    for first in range(0, WIDTH, BLOCK_COLUMNS):
        columns = first + tl.arange(0, BLOCK_COLUMNS)
        mask = row_mask[:, None] & (columns < WIDTH)[None, :]
        b = load_b(pool_memory, entry, slot, expert, tl.arange(0, RANK_STEP), columns, DTYPE)
        operands = x, shrunk, out, bias, pool_memory, rows, row_mask, slot, expert, columns < WIDTH
        y = apply_patch(
            *(operands, entry, b, 0, 0, columns),
            *(WIDTH, INPUTS, NUM_SLICES, NUM_SPLITS, BUFFERED_RANKS, SKIP_SLOW_PATHS),
        )
        pointers = residual + rows[:, None] * WIDTH + columns[None, :]
        y += tl.load(pointers, mask, 0)
        tl.store(pointers, y, mask)
        squares += tl.sum(y * y, axis=1)

    tl.debug_barrier()  # other threads may have stored what this one reads
    scales = tl.rsqrt(squares / WIDTH + epsilon)
    norm_entry = find_entry(adapter_table, slot, norm_index, num_modules)
    for first in range(0, WIDTH, BLOCK_COLUMNS):
        columns = first + tl.arange(0, BLOCK_COLUMNS)
        mask = row_mask[:, None] & (columns < WIDTH)[None, :]
        offsets = rows[:, None] * WIDTH + columns[None, :]
        base_gain = tl.load(weight + columns, columns < WIDTH, 0)
        gain = load_vector_or(base_gain, pool_memory, norm_entry, slot, GAIN, columns)
        y = tl.load(residual + offsets, mask, 0) * scales[:, None] * gain[None, :]
        tl.store(normed + offsets, y.to(DTYPE), mask)
