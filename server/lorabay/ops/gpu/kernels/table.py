"""Reads the adapter arena and its table. `lorabay/ops/patch.py` describes the format."""

import triton
import triton.language as tl

from lorabay.ops import matrix, patch
from lorabay.utils import memory

FIELDS = tl.constexpr(patch.TABLE_FIELDS)
OUTPUTS, RANK, SCALE, REPLACED, A_STRIDE, B_STRIDE = map(tl.constexpr, range(6))
A, B, GAIN, BIAS, ROW_IDS, ROWS = map(tl.constexpr, range(6, 12))
ALIGNMENT, LANES = tl.constexpr(memory.ALIGNMENT), tl.constexpr(matrix.LANES)


@triton.jit
def find_entry(table, slot, site, sites):
    return table + (slot.to(tl.int64) * sites + site) * FIELDS


@triton.jit
def field(entry, slot, FIELD: tl.constexpr):
    """The base model has slot -1, where every field is 0."""
    return tl.load(entry + FIELD, slot >= 0, 0)


@triton.jit
def tensor(arena, offset, DTYPE: tl.constexpr):
    # The rounding changes nothing, but lets the compiler use wide loads.
    return (arena + offset // ALIGNMENT * ALIGNMENT).to(tl.pointer_type(DTYPE))


@triton.jit
def lora_scale(entry, slot):
    return field(entry, slot, SCALE).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def find_a(arena, entry, slot, expert, DTYPE: tl.constexpr):
    return tensor(arena, field(entry, slot, A) + expert * field(entry, slot, A_STRIDE), DTYPE)


@triton.jit
def load_b(arena, entry, slot, expert, ranks, columns, DTYPE: tl.constexpr):
    """A tile of the transpose of B."""
    stride = tl.cdiv(field(entry, slot, OUTPUTS).to(tl.int32), LANES) * LANES
    own = tensor(arena, field(entry, slot, B) + expert * field(entry, slot, B_STRIDE), DTYPE)
    is_rank = ranks < field(entry, slot, RANK).to(tl.int32)
    b = own + ranks.to(tl.int64)[:, None] * stride + columns[None, :]
    return tl.load(b, is_rank[:, None] & (columns < stride)[None, :], 0)


@triton.jit
def vector_or(usual, arena, entry, slot, FIELD: tl.constexpr, columns):
    """These columns of the adapter's gain or bias, if it has one."""
    offset = field(entry, slot, FIELD)
    is_own = columns < tl.where(offset != 0, field(entry, slot, OUTPUTS), 0).to(tl.int32)
    return tl.where(is_own, tl.load(tensor(arena, offset, tl.float32) + columns, is_own, 0), usual)


@triton.jit
def find_replaced(arena, entry, wanted):
    """A binary search for each of some rows of the weight: its place, and whether it has one."""
    ids = tensor(arena, tl.load(entry + ROW_IDS), tl.int32)
    places, left = wanted.to(tl.int64) * 0, tl.load(entry + REPLACED)
    while left > 1:
        half = left // 2
        places = tl.where(tl.load(ids + places + half) <= wanted, places + half, places)
        left -= half
    return places, tl.load(ids + places) == wanted
