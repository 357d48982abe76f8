"""Sampling's filters and its draw, without a sort. `lorabay/ops/filters.py` states them.

A program has one row to itself, and passes over it several times. Each sum has a fixed order.
"""

import triton
import triton.language as tl

from lorabay.ops import filters
from lorabay.ops.gpu.kernels.overlap import wait

_NEGLIGIBLE, _SMALLEST = tl.constexpr(filters.NEGLIGIBLE), tl.constexpr(filters.SMALLEST)
_FIELDS = tl.constexpr(len(filters.SamplingFilters._fields))
_TEMPERATURE, _FLOOR, _TOP_K, _TOP_P, _TYPICAL_P, _DRAW = map(tl.constexpr, range(6))
_DROPPED = tl.constexpr(float("-inf"))
_DEPTH = tl.constexpr(4)  # the blocks that are loaded at once


@triton.jit
def filter_and_sample(logits, highest, settings, out, tokens, width, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    own, row = settings + index * _FIELDS, out + index * width
    wait()
    best, temperature = tl.load(highest + index), tl.load(own + _TEMPERATURE).to(tl.float32)
    floor = tl.load(own + _FLOOR).to(tl.float32)
    for first in range(0, width, _DEPTH * BLOCK):
        columns = _columns(first, BLOCK)
        x = tl.load(logits + index * width + columns, columns < width, 0) - best
        x = tl.div_rn(x, tl.where(temperature > 0, temperature, 1.0))
        tl.store(row + columns, tl.where(x >= floor, x, _DROPPED), columns < width)
    if temperature == 0:
        return
    tl.debug_barrier()

    for kind in range(_TOP_K, _TYPICAL_P + 1):
        wanted, centre = tl.load(own + kind), tl.zeros((), tl.float32)
        if wanted >= 0:
            if kind != _TOP_K:
                total, moment = _totals(row, width, BLOCK)
                wanted = tl.maximum(wanted * total, _SMALLEST)
                # A token is typical if its surprise is near the entropy, and so near the mean.
                centre = tl.where(kind == _TYPICAL_P, moment / total, 0).to(tl.float32)
            _keep_nearest(row, width, centre, wanted, kind == _TOP_K, BLOCK)

    total, _ = _totals(row, width, BLOCK)
    tl.store(tokens + index, _reaching(row, width, total * tl.load(own + _DRAW), BLOCK))


@triton.jit
def _keep_nearest(row, width, centre, wanted, counts, BLOCK: tl.constexpr):
    """The fewest logits around `centre` that have the `wanted` weight, or number if it `counts`.

    Distances have the order of their bits, and each pass finds two more of the widest one's."""
    widest = tl.zeros((), tl.uint32)
    for done in range(16):
        step = tl.full((), 1 << 30, tl.uint32) >> (2 * done)
        near = tl.zeros((BLOCK,), tl.float32)
        middle, far = near, near
        for first in range(0, width, _DEPTH * BLOCK):
            x = _load(row, _columns(first, BLOCK), width)
            weights, distances = tl.where(counts, 1.0, _weights(x)), _distances(x, centre)
            near += tl.sum(tl.where(distances < widest + step, weights, 0), axis=0)
            middle += tl.sum(tl.where(distances < widest + 2 * step, weights, 0), axis=0)
            far += tl.sum(tl.where(distances < widest + 3 * step, weights, 0), axis=0)
        short = (_total(near) < wanted).to(tl.uint32) + (_total(middle) < wanted).to(tl.uint32)
        widest += (short + (_total(far) < wanted).to(tl.uint32)) * step
    for first in range(0, width, _DEPTH * BLOCK):
        columns = _columns(first, BLOCK)
        x = _load(row, columns, width)
        kept = tl.where(_distances(x, centre) <= widest, x, _DROPPED)
        tl.store(row + columns, kept, columns < width)
    tl.debug_barrier()


@triton.jit
def _totals(row, width, BLOCK: tl.constexpr):
    """Of the weights, and of the weighted logits."""
    total = tl.zeros((BLOCK,), tl.float32)
    moment = total
    for first in range(0, width, _DEPTH * BLOCK):
        x = _load(row, _columns(first, BLOCK), width)
        total += tl.sum(_weights(x), axis=0)
        moment += tl.sum(_weights(x) * tl.maximum(x, _NEGLIGIBLE), axis=0)
    return _total(total), _total(moment)


@triton.jit
def _reaching(row, width, wanted, BLOCK: tl.constexpr):
    """The first token with which the weights add up to `wanted`, or else the last that has any."""
    # If `left` began as `wanted`, Triton 3.6 would not see that the loop changes it.
    offsets, found, left = tl.arange(0, BLOCK), 0, tl.zeros((), tl.float64)
    for first in range(0, width, BLOCK):
        total = _total(_weights(_load(row, first + offsets, width)))
        if (total > 0) & (wanted > 0):
            found, left = first, wanted
        wanted -= total
    weights = _weights(_load(row, found + offsets, width))
    has_reached = (tl.cumsum(weights.to(tl.float64), axis=0) >= left) & (weights > 0)
    last = tl.max(tl.where(weights > 0, offsets, 0), axis=0)
    return found + tl.min(tl.where(has_reached, offsets, last), axis=0)


@triton.jit
def _columns(first, BLOCK: tl.constexpr):
    return first + tl.arange(0, _DEPTH)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _load(row, columns, width):
    return tl.load(row + columns, columns < width, _DROPPED)


@triton.jit
def _weights(x):
    return tl.where(x > _NEGLIGIBLE, tl.exp(x), 0)


@triton.jit
def _distances(x, centre):
    return tl.abs(x - centre).to(tl.uint32, bitcast=True)


@triton.jit
def _total(x):
    return tl.sum(x.to(tl.float64), axis=0)
