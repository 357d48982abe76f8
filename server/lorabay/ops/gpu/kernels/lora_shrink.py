"""Computes the first half of each segment's LoRA: its scale times x Aᵀ.

The slices of a fused layer, such as q, k and v, have consecutive module indices. A graph's grid is
fixed, while the number of segments is not. So the programs divide the work among themselves, and
with few segments they split the inputs (split-K).
"""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.adapter_table import RANK, find_a, find_entry, load_field, lora_scale
from lorabay.ops.gpu.kernels.dependent_launch import pdl_exit, pdl_wait
from lorabay.ops.gpu.kernels.matmul import matmul_tile
from lorabay.ops.gpu.kernels.segments import SEGMENT_ROWS, load_segment, segment_rows

# This many ranks pass from shrink to expand through a buffer. Higher ones take a slow path.
BUFFERED_RANKS = tl.constexpr(512)
RANK_STEP = tl.constexpr(16)
MAX_SPLITS = tl.constexpr(16)
_RUNTIME_ARGUMENTS = ["first_module_index", "num_modules", "max_partials"]


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def shrink(
    x,  # [rows, INPUTS]
    shrunk,  # [rows, NUM_SLICES, BUFFERED_RANKS]: gets the result if the inputs are not split
    partials,  # [max_partials, SEGMENT_ROWS, BUFFERED_RANKS], float32: gets it if they are
    segments,
    num_segments,  # a pointer
    pool_memory,
    adapter_table,
    first_module_index,
    num_modules,
    max_partials,
    INPUTS: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Runs tasks, each of which is one split of one slice of one segment."""
    num_splits, num_results, num_steps = _num_splits(
        num_segments, max_partials, INPUTS, NUM_SLICES, BLOCK_INPUTS
    )
    for task in range(tl.program_id(0), num_results * num_splits, tl.num_programs(0)):
        split = task % num_splits
        slice_index = task // num_splits % NUM_SLICES
        segment = load_segment(segments, task // num_splits // NUM_SLICES)
        rows, row_mask = segment_rows(segment)
        slot = segment.slot
        entry = find_entry(adapter_table, slot, first_module_index + slice_index, num_modules)
        rank = load_field(entry, slot, RANK).to(tl.int32)
        scale = lora_scale(entry, slot)
        a = find_a(pool_memory, entry, slot, segment.expert, x.dtype.element_ty)
        first_step = num_steps * split // num_splits
        steps = num_steps * (split + 1) // num_splits - first_step
        first_input = first_step * BLOCK_INPUTS
        for first_rank in range(0, tl.minimum(rank, BUFFERED_RANKS), RANK_STEP):
            ranks = first_rank + tl.arange(0, RANK_STEP)
            pdl_wait()
            sums = scale * matmul_tile(
                x, rows, row_mask, a, ranks, ranks < rank, first_input, steps, INPUTS, BLOCK_INPUTS
            )
            if num_splits == 1:
                results = find_shrunk(shrunk, rows, slice_index, ranks, NUM_SLICES)
                tl.store(results, sums.to(x.dtype.element_ty), row_mask[:, None])
            else:
                tl.store(partials + _partial_offsets(task, ranks), sums, row_mask[:, None])
    pdl_exit()


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def sum_splits(
    shrunk,
    partials,
    segments,
    num_segments,
    adapter_table,
    first_module_index,
    num_modules,
    max_partials,
    INPUTS: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Adds up the splits of one slice of one segment, in a fixed order, if there are any."""
    num_splits, num_results, _ = _num_splits(
        num_segments, max_partials, INPUTS, NUM_SLICES, BLOCK_INPUTS
    )
    result = tl.program_id(0)
    if (result >= num_results) | (num_splits == 1):
        pdl_exit()
        return
    slice_index = result % NUM_SLICES
    segment = load_segment(segments, result // NUM_SLICES)
    rows, row_mask = segment_rows(segment)
    entry = find_entry(adapter_table, segment.slot, first_module_index + slice_index, num_modules)
    rank = load_field(entry, segment.slot, RANK).to(tl.int32)
    splits = tl.arange(0, MAX_SPLITS)[:, None, None]
    mask = (splits < num_splits) & row_mask[None, :, None]
    pdl_wait()
    for first_rank in range(0, tl.minimum(rank, BUFFERED_RANKS), RANK_STEP):
        ranks = first_rank + tl.arange(0, RANK_STEP)
        offsets = _partial_offsets(result * num_splits, ranks)[None, :, :]
        sums = tl.sum(
            tl.load(partials + offsets + splits * SEGMENT_ROWS * BUFFERED_RANKS, mask, 0), axis=0
        )
        results = find_shrunk(shrunk, rows, slice_index, ranks, NUM_SLICES)
        tl.store(results, sums.to(shrunk.dtype.element_ty), row_mask[:, None])


@triton.jit
def find_shrunk(shrunk, rows, slice_index, ranks, NUM_SLICES: tl.constexpr):
    return shrunk + (rows[:, None] * NUM_SLICES + slice_index) * BUFFERED_RANKS + ranks[None, :]


@triton.jit
def _num_splits(
    num_segments,
    max_partials,
    INPUTS: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Returns the number of splits of each result, the number of results, and each one's steps.

    A result is one slice of one segment, and a step reads BLOCK_INPUTS of its inputs."""
    num_steps: tl.constexpr = (INPUTS + BLOCK_INPUTS - 1) // BLOCK_INPUTS
    num_results = tl.load(num_segments) * NUM_SLICES
    wanted = max_partials // tl.maximum(num_results, 1)
    num_splits = tl.maximum(tl.minimum(wanted, min(num_steps, MAX_SPLITS)), 1)
    return num_splits, num_results, num_steps


@triton.jit
def _partial_offsets(task, ranks):
    rows = task * SEGMENT_ROWS + tl.arange(0, SEGMENT_ROWS)
    return rows[:, None] * BUFFERED_RANKS + ranks[None, :]
