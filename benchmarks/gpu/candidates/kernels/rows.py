"""Expands one token in each program, without segments or tensor cores.

In a batch of many adapters, most segments have a row or two. A program here has one dependent load
less before it reads B, and all programs run at once.
"""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.activation import act_and_mul
from lorabay.ops.gpu.kernels.adapter_table import (
    BIAS,
    GAIN,
    RANK,
    find_entry,
    load_b,
    load_field,
    load_vector_or,
    lora_scale,
)
from lorabay.ops.gpu.kernels.dependent_launch import pdl_wait
from lorabay.ops.gpu.kernels.lora import RANK_STEP, by_slice

_RUNTIME_ARGUMENTS = ["first_module_index", "num_modules", "norm_index"]


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def expand_rows(
    sums,  # [rows, NUM_SLICES, BUFFERED_RANKS]
    out,
    adapter_slots,
    pool_memory,
    adapter_table,
    first_module_index,
    num_modules,
    second_start,
    third_start,
    width,
    DTYPE: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    BUFFERED_RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Updates BLOCK columns of one slice in place."""
    row = tl.program_id(0).to(tl.int64)
    slice_index = tl.program_id(2)
    start = by_slice(slice_index, 0, second_start, third_start)
    size = by_slice(slice_index, second_start, third_start, width) - start
    slot = tl.load(adapter_slots + row)
    if (slot < 0) | (tl.program_id(1) * BLOCK >= size):
        pdl_wait()
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    entry = find_entry(adapter_table, slot, first_module_index + slice_index, num_modules)
    b = load_b(pool_memory, entry, slot, 0, tl.arange(0, RANK_STEP), columns, DTYPE)
    pdl_wait()
    pointers = out + row * width + start + columns
    row_sums = sums + (row * NUM_SLICES + slice_index) * BUFFERED_RANKS
    y = _patch_row(
        tl.load(pointers, columns < size, 0), row_sums, b, pool_memory, entry, slot, columns
    )
    tl.store(pointers, y.to(DTYPE), columns < size)


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def expand_and_activate_rows(
    sums,
    gate_up,  # [rows, 2 HALF]
    activated,  # [rows, HALF]
    adapter_slots,
    pool_memory,
    adapter_table,
    first_module_index,
    num_modules,
    DTYPE: tl.constexpr,
    NUM_SLICES: tl.constexpr,  # 2
    BUFFERED_RANKS: tl.constexpr,
    HALF: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(adapter_slots + row)
    gate_entry = find_entry(adapter_table, slot, first_module_index, num_modules)
    up_entry = find_entry(adapter_table, slot, first_module_index + 1, num_modules)
    gate_b = load_b(pool_memory, gate_entry, slot, 0, tl.arange(0, RANK_STEP), columns, DTYPE)
    up_b = load_b(pool_memory, up_entry, slot, 0, tl.arange(0, RANK_STEP), columns, DTYPE)
    pdl_wait()
    gate = tl.load(gate_up + row * 2 * HALF + columns, columns < HALF, 0)
    up = tl.load(gate_up + row * 2 * HALF + HALF + columns, columns < HALF, 0)
    row_sums = sums + row * NUM_SLICES * BUFFERED_RANKS
    gate = _patch_row(gate, row_sums, gate_b, pool_memory, gate_entry, slot, columns)
    up = _patch_row(up, row_sums + BUFFERED_RANKS, up_b, pool_memory, up_entry, slot, columns)
    y = act_and_mul(gate, up, ACTIVATION)
    tl.store(activated + row * HALF + columns, y.to(DTYPE), columns < HALF)


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def expand_add_norm_rows(
    sums,
    out,  # the base matmul's output
    residual,
    normed,
    weight,
    adapter_slots,
    pool_memory,
    adapter_table,
    first_module_index,
    norm_index,
    num_modules,
    epsilon,
    DTYPE: tl.constexpr,
    NUM_SLICES: tl.constexpr,  # 1
    BUFFERED_RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Adds one token's patched output to the residual stream, and applies RMSNorm."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    offsets = row * WIDTH + columns
    mask = columns < WIDTH
    slot = tl.load(adapter_slots + row)
    entry = find_entry(adapter_table, slot, first_module_index, num_modules)
    norm_entry = find_entry(adapter_table, slot, norm_index, num_modules)
    b = load_b(pool_memory, entry, slot, 0, tl.arange(0, RANK_STEP), columns, DTYPE)
    pdl_wait()
    row_sums = sums + row * BUFFERED_RANKS
    y = _patch_row(tl.load(out + offsets, mask, 0), row_sums, b, pool_memory, entry, slot, columns)
    y += tl.load(residual + offsets, mask, 0)
    tl.store(residual + offsets, y, mask)
    y *= tl.rsqrt(tl.sum(y * y, axis=0) / WIDTH + epsilon)
    base_gain = tl.load(weight + columns, mask, 0)
    y *= load_vector_or(base_gain, pool_memory, norm_entry, slot, GAIN, columns)
    tl.store(normed + offsets, y.to(DTYPE), mask)


@triton.jit
def _patch_row(base, row_sums, first_b, pool_memory, entry, slot, columns):
    """Returns part of the base matmul's row with the patch applied, in float32."""
    rank = load_field(entry, slot, RANK).to(tl.int32)
    ranks = tl.arange(0, RANK_STEP)
    update = tl.sum(tl.load(row_sums + ranks, ranks < rank, 0)[:, None] * first_b, axis=0)
    for first_rank in range(RANK_STEP, rank, RANK_STEP):
        next_ranks = first_rank + ranks
        b = load_b(pool_memory, entry, slot, 0, next_ranks, columns, first_b.dtype)
        update += tl.sum(tl.load(row_sums + next_ranks, next_ranks < rank, 0)[:, None] * b, axis=0)
    y = base.to(tl.float32) + update * lora_scale(entry, slot)
    if (load_field(entry, slot, GAIN) | load_field(entry, slot, BIAS)) != 0:
        y *= load_vector_or(1.0, pool_memory, entry, slot, GAIN, columns)
        y += load_vector_or(0.0, pool_memory, entry, slot, BIAS, columns)
    return y
