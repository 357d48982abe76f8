"""Variants of the shrink: for all slices in one program, and with its splits added once."""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.adapter_table import RANK, find_a, find_entry, load_field
from lorabay.ops.gpu.kernels.dependent_launch import pdl_wait
from lorabay.ops.gpu.kernels.lora import RANK_STEP, load_segment, segment_rows


@triton.jit(do_not_specialize=["num_segments", "first_module_index", "num_modules"])
def shrink_slices(
    x,
    shrunk,
    segments,
    num_segments,
    pool_memory,
    adapter_table,
    first_module_index,
    num_modules,
    INPUTS: tl.constexpr,
    NUM_SLICES: tl.constexpr,  # 2 or 3
    NUM_SPLITS: tl.constexpr,
    BUFFERED_RANKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Works like `shrink`. A tile of A has the next ranks of every slice, so x is read once."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    TILE_SLICES: tl.constexpr = 2 if NUM_SLICES == 2 else 4
    steps: tl.constexpr = (INPUTS + NUM_SPLITS * BLOCK_INPUTS - 1) // (NUM_SPLITS * BLOCK_INPUTS)
    split = tl.program_id(0)
    lanes = tl.arange(0, TILE_SLICES * RANK_STEP)
    slices = lanes // RANK_STEP
    is_slice = slices < NUM_SLICES
    module_indices = first_module_index + slices

    segment_index = tl.program_id(1)
    first_row, num_rows, slot, expert = load_segment(segments, segment_index, num_segments)
    while num_rows > 0:
        rows, row_mask = segment_rows(first_row, num_rows, BLOCK_ROWS)
        entries = find_entry(adapter_table, slot, module_indices, num_modules)
        slots = tl.where(is_slice, slot, -1)  # a lane without a slice has the base model's rank, 0
        slice_ranks = load_field(entries, slots, RANK).to(tl.int32)
        a = find_a(pool_memory, entries, slots, expert, DTYPE)
        offsets = (
            (rows[:, None] * NUM_SLICES + slices[None, :]) * NUM_SPLITS + split
        ) * BUFFERED_RANKS
        for first_rank in range(0, tl.minimum(tl.max(slice_ranks), BUFFERED_RANKS), RANK_STEP):
            ranks = first_rank + lanes % RANK_STEP
            pdl_wait()
            sums = tl.zeros((BLOCK_ROWS, TILE_SLICES * RANK_STEP), tl.float32)
            for step in range(steps):
                inputs = (split * steps + step) * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
                left_mask = row_mask[:, None] & (inputs < INPUTS)[None, :]
                right_mask = (ranks < slice_ranks)[None, :] & (inputs < INPUTS)[:, None]
                left = tl.load(x + rows[:, None] * INPUTS + inputs[None, :], left_mask, 0)
                right = tl.load((a + ranks * INPUTS)[None, :] + inputs[:, None], right_mask, 0)
                sums = tl.dot(left, right, sums, input_precision="ieee")
            tl.store(shrunk + offsets + ranks[None, :], sums, row_mask[:, None] & is_slice[None, :])
        segment_index += tl.num_programs(1)
        first_row, num_rows, slot, expert = load_segment(segments, segment_index, num_segments)
    pdl_wait()


@triton.jit(do_not_specialize=["first_module_index", "num_modules"])
def sum_splits(
    partial_sums,  # [rows, NUM_SLICES, NUM_SPLITS, BUFFERED_RANKS]
    sums,  # [rows, NUM_SLICES, BUFFERED_RANKS]
    adapter_slots,
    adapter_table,
    first_module_index,
    num_modules,
    NUM_SLICES: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    BUFFERED_RANKS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
):
    """Adds up the splits of one token and one slice."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(adapter_slots + row)
    entry = find_entry(adapter_table, slot, first_module_index + tl.program_id(1), num_modules)
    rank = load_field(entry, slot, RANK).to(tl.int32)
    vector = row * NUM_SLICES + tl.program_id(1)
    splits = tl.arange(0, BLOCK_SPLITS)[:, None]
    pdl_wait()
    for first_rank in range(0, tl.minimum(rank, BUFFERED_RANKS), RANK_STEP):
        ranks = first_rank + tl.arange(0, RANK_STEP)
        offsets = (vector * NUM_SPLITS + splits) * BUFFERED_RANKS + ranks[None, :]
        total = tl.sum(tl.load(partial_sums + offsets, splits < NUM_SPLITS, 0), axis=0)
        tl.store(sums + vector * BUFFERED_RANKS + ranks, total)
