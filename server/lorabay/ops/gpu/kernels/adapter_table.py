"""Reads the adapter table and the pool. `lorabay/ops/patch.py` describes the format."""

from typing import NamedTuple

import triton
import triton.language as tl

from lorabay.ops import matrix, patch
from lorabay.utils import memory

FIELDS = tl.constexpr(patch.TABLE_FIELDS)
OUTPUTS, RANK, SCALE, NUM_REPLACED, A_STRIDE, B_STRIDE = map(tl.constexpr, range(6))
A, B, GAIN, BIAS, ROW_IDS, ROWS = map(tl.constexpr, range(6, 12))
ALIGNMENT = tl.constexpr(memory.ALIGNMENT)
LANES = tl.constexpr(matrix.LANES)


class MatrixB(NamedTuple):
    """A patch's transposed B, in the pool."""

    start: tl.tensor
    stride: tl.tensor  # 0 if there is no patch
    rank: tl.tensor


@triton.jit
def find_entry(adapter_table, slot, module_index, num_modules):
    return adapter_table + (slot.to(tl.int64) * num_modules + module_index) * FIELDS


@triton.jit
def load_field(entry, slot, FIELD: tl.constexpr):
    """Loads one field of an entry. The base model has slot -1, where every field is 0."""
    return tl.load(entry + FIELD, slot >= 0, 0)


@triton.jit
def tensor_at(pool_memory, offset, DTYPE: tl.constexpr):
    # The rounding changes nothing, but lets the compiler use wide loads.
    return (pool_memory + offset // ALIGNMENT * ALIGNMENT).to(tl.pointer_type(DTYPE))


@triton.jit
def lora_scale(entry, slot):
    return load_field(entry, slot, SCALE).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def find_a(pool_memory, entry, slot, expert, DTYPE: tl.constexpr):
    return tensor_at(
        pool_memory, load_field(entry, slot, A) + expert * load_field(entry, slot, A_STRIDE), DTYPE
    )


@triton.jit
def find_b(pool_memory, entry, slot, expert, DTYPE: tl.constexpr):
    offset = load_field(entry, slot, B) + expert * load_field(entry, slot, B_STRIDE)
    stride = tl.cdiv(load_field(entry, slot, OUTPUTS).to(tl.int32), LANES) * LANES
    rank = load_field(entry, slot, RANK).to(tl.int32)
    return MatrixB(tensor_at(pool_memory, offset, DTYPE), stride, rank)


@triton.jit
def load_b(b, ranks, columns):
    """Loads a tile of the transposed B, padded with zeros."""
    rows = b.start + ranks.to(tl.int64) * b.stride
    mask = (ranks < b.rank)[:, None] & (columns < b.stride)[None, :]
    return tl.load(rows[:, None] + columns[None, :], mask, 0)


@triton.jit
def load_vector_or(default, pool_memory, entry, slot, FIELD: tl.constexpr, columns):
    """Loads these columns of the adapter's gain or bias, or returns `default` if it has none."""
    offset = load_field(entry, slot, FIELD)
    mask = columns < tl.where(offset != 0, load_field(entry, slot, OUTPUTS), 0).to(tl.int32)
    return tl.where(
        mask, tl.load(tensor_at(pool_memory, offset, tl.float32) + columns, mask, 0), default
    )


@triton.jit
def find_replaced_rows(pool_memory, entry, row_ids):
    """Looks up rows of the weight among those that the adapter replaces, by binary search.

    Returns each row's index among the replacements, and whether it is replaced at all."""
    replaced_ids = tensor_at(pool_memory, tl.load(entry + ROW_IDS), tl.int32)
    indices = row_ids.to(tl.int64) * 0
    remaining = tl.load(entry + NUM_REPLACED)
    while remaining > 1:
        half = remaining // 2
        indices = tl.where(
            tl.load(replaced_ids + indices + half) <= row_ids, indices + half, indices
        )
        remaining -= half
    return indices, tl.load(replaced_ids + indices) == row_ids
