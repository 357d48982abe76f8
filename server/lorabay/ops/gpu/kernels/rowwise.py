"""The kernels in which each row stands alone."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from lorabay.ops import Activation, SwigluOai
from lorabay.ops.gpu.kernels.overlap import wait
from lorabay.ops.gpu.kernels.packed import decode_each
from lorabay.ops.gpu.kernels.table import (
    BIAS,
    GAIN,
    RANK,
    REPLACED,
    ROWS,
    A,
    field,
    find_entry,
    find_replaced,
    load_b,
    lora_scale,
    tensor,
    vector_or,
)

_GELU = tl.constexpr(2 * math.sqrt(2 / math.pi))


class _Function(NamedTuple):
    """An `Activation`, as a constant of the kernels."""

    name: str
    alpha: float = 0.0
    limit: float = 0.0


def activation_constants(function: Activation) -> _Function:
    is_named = not isinstance(function, SwigluOai)
    return _Function(function) if is_named else _Function("swiglu_oai", *function)


@triton.jit(do_not_specialize=["site", "sites"])
def embed(
    ids,
    samples,
    aliases,  # [ALIASES, 2], or None
    weight,  # [count, WIDTH], or packed
    values,  # this, `positions` and LAYOUT are those of packed weights, or None
    positions,
    out,
    slots,
    arena,
    table,
    site,
    sites,
    count,
    scale,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIASES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    id, slot, is_column = tl.load(ids + row).to(tl.int64), tl.load(slots + row), columns < WIDTH
    wait()
    if id < 0:
        id = tl.load(samples - 1 - id)
    given = id
    for pair in tl.static_range(ALIASES):
        id = tl.where(given == tl.load(aliases + 2 * pair), tl.load(aliases + 2 * pair + 1), id)
    entry = find_entry(table, slot, site, sites)
    is_saved = columns < tl.where(id < count, WIDTH, 0)
    if LAYOUT is None:
        y = tl.load(weight + id * WIDTH + columns, is_saved, 0).to(tl.float32)
    else:
        stored = columns if positions is None else tl.load(positions + columns, is_column, 0)
        y = decode_each(weight, values, id, stored, is_saved, LAYOUT)
    if field(entry, slot, REPLACED) > 0:
        found, is_found = find_replaced(arena, entry, id)
        if is_found:
            own = tensor(arena, tl.load(entry + ROWS), DTYPE)
            y = tl.load(own + found * WIDTH + columns, is_column, 0).to(tl.float32)
    total, rank = y, field(entry, slot, RANK).to(tl.int32)
    for done in range(0, rank, 16):
        ranks = done + tl.arange(0, 16)
        a = tl.load(tensor(arena, tl.load(entry + A), DTYPE) + id * rank + ranks, ranks < rank, 0)
        b = load_b(arena, entry, slot, 0, ranks, columns, DTYPE)
        update = tl.sum(a.to(tl.float32)[:, None] * b.to(tl.float32), axis=0)
        total += lora_scale(entry, slot) * update
    total *= vector_or(1.0, arena, entry, slot, GAIN, columns) * scale
    tl.store(out + row * WIDTH + columns, total, is_column)


@triton.jit(do_not_specialize=["site", "sites"])
def norm(
    x,
    added,  # added to x first, or None
    out,  # may be x
    weight,
    bias,  # or None
    slots,
    arena,
    table,
    site,
    sites,
    stride,
    start,
    epsilon,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_CENTRED: tl.constexpr,  # LayerNorm, and not RMSNorm
):
    """Of one group of WIDTH columns, counted from `start`."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    places, is_column = row * stride + start + tl.program_id(1) * WIDTH + columns, columns < WIDTH
    slot = tl.load(slots + row)
    entry = find_entry(table, slot, site, sites)
    gain = tl.load(weight + columns, is_column, 0)
    if field(entry, slot, GAIN) != 0:
        gain = vector_or(gain, arena, entry, slot, GAIN, columns)
    wait()
    residual = tl.load(x + places, is_column, 0).to(tl.float32)
    if added is not None:
        residual += tl.load(added + places, is_column, 0).to(tl.float32)
    y = residual
    if IS_CENTRED:
        y = tl.where(is_column, y - tl.sum(y, axis=0) / WIDTH, 0)
    y *= tl.rsqrt(tl.sum(y * y, axis=0) / WIDTH + epsilon)
    y *= gain
    if bias is not None:
        y += vector_or(tl.load(bias + columns, is_column, 0), arena, entry, slot, BIAS, columns)
    if added is not None:
        tl.store(x + places, residual, is_column)
    tl.store(out + places, y.to(out.dtype.element_ty), is_column)


@triton.jit
def activate(
    x,
    factors,  # or None
    out,  # [rows, WIDTH]; may be `factors`
    STRIDE: tl.constexpr,  # of `x` and `factors`
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, is_column = row * STRIDE + columns, columns < WIDTH
    wait()
    y, factor = tl.load(x + places, is_column, 0).to(tl.float32), tl.full((BLOCK,), 1, tl.float32)
    if factors is not None:
        factor = tl.load(factors + places, is_column, 0).to(tl.float32)
    y = activated(y, factor, FUNCTION)
    tl.store(out + row * WIDTH + columns, y.to(out.dtype.element_ty), is_column)


@triton.jit
def activated(y, factor, FUNCTION: tl.constexpr):
    if FUNCTION.name == "sigmoid":
        y = tl.sigmoid(y)
    elif FUNCTION.name == "silu":
        y *= tl.sigmoid(y)
    elif FUNCTION.name == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.5**0.5)
    elif FUNCTION.name == "gelu_tanh":
        y *= tl.sigmoid((y + 0.044715 * y * y * y) * _GELU)  # 1 + tanh(u) = 2 sigmoid(2u)
    else:
        tl.static_assert(FUNCTION.name == "swiglu_oai")
        limit: tl.constexpr = FUNCTION.limit
        y, factor = _at_most(y, limit), 1 - _at_most(-_at_most(factor, limit), limit)
        y *= tl.sigmoid(FUNCTION.alpha * y)
    return y * factor


@triton.jit
def _at_most(x, limit):
    """`tl.minimum` would hide what is not a number."""
    return tl.where(x > limit, limit, x)
