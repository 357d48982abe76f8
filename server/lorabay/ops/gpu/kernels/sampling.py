"""The sampling filters and the sampling itself, without a sort. `ops/filters.py` defines them.

Each program takes one row of logits, and passes over it several times. Every sum has a fixed order.
"""

import triton
import triton.language as tl

from lorabay.ops import filters
from lorabay.ops.gpu.kernels.dependent_launch import pdl_wait

_MIN_LOGIT = tl.constexpr(filters.MIN_LOGIT)
_MIN_WEIGHT = tl.constexpr(filters.MIN_WEIGHT)
_FIELDS = tl.constexpr(len(filters.SamplingFilters._fields))
_TEMPERATURE, _LOG_MIN_P, _TOP_K, _TOP_P, _TYPICAL_P, _UNIFORM = map(tl.constexpr, range(6))
_FILTERED = tl.constexpr(float("-inf"))
_DEPTH = tl.constexpr(4)  # the blocks that are loaded at once


@triton.jit
def filter_and_sample(
    logits, max_logits, sampling_params, out, token_ids, width, BLOCK: tl.constexpr
):
    """Writes one row's filtered logits and its token. A greedy row gets no token."""
    index = tl.program_id(0).to(tl.int64)
    row_params = sampling_params + index * _FIELDS
    row = out + index * width
    pdl_wait()
    max_logit = tl.load(max_logits + index)
    temperature = tl.load(row_params + _TEMPERATURE).to(tl.float32)
    log_min_p = tl.load(row_params + _LOG_MIN_P).to(tl.float32)
    for first in range(0, width, _DEPTH * BLOCK):
        columns = _columns(first, BLOCK)
        x = tl.load(logits + index * width + columns, columns < width, 0) - max_logit
        x = tl.div_rn(x, tl.where(temperature > 0, temperature, 1.0))
        tl.store(row + columns, tl.where(x >= log_min_p, x, _FILTERED), columns < width)
    if temperature == 0:
        return
    tl.debug_barrier()

    for kind in range(_TOP_K, _TYPICAL_P + 1):
        target = tl.load(row_params + kind)
        center = tl.zeros((), tl.float32)
        if target >= 0:
            if kind != _TOP_K:
                total, weighted_logits = _row_sums(row, width, BLOCK)
                target = tl.maximum(target * total, _MIN_WEIGHT)
                # Typical tokens have -log p near the entropy, and so logits near the mean.
                center = tl.where(kind == _TYPICAL_P, weighted_logits / total, 0).to(tl.float32)
            _keep_nearest(row, width, center, target, kind == _TOP_K, BLOCK)

    total, _ = _row_sums(row, width, BLOCK)
    tl.store(
        token_ids + index,
        _search_cumulative(row, width, total * tl.load(row_params + _UNIFORM), BLOCK),
    )


@triton.jit
def _keep_nearest(row, width, center, target, is_top_k, BLOCK: tl.constexpr):
    """Keeps the fewest logits around `center` whose weight (for top-k: count) reaches `target`.

    Distances sort like their bit patterns, so each pass finds two more bits of the cut-off."""
    max_distance = tl.zeros((), tl.uint32)
    for iteration in range(16):
        step = tl.full((), 1 << 30, tl.uint32) >> (2 * iteration)
        near = tl.zeros((BLOCK,), tl.float32)
        middle = near
        far = near
        for first in range(0, width, _DEPTH * BLOCK):
            x = _load(row, _columns(first, BLOCK), width)
            weights = tl.where(is_top_k, 1.0, _weights(x))
            distances = _distances(x, center)
            near += tl.sum(tl.where(distances < max_distance + step, weights, 0), axis=0)
            middle += tl.sum(tl.where(distances < max_distance + 2 * step, weights, 0), axis=0)
            far += tl.sum(tl.where(distances < max_distance + 3 * step, weights, 0), axis=0)
        num_short = (_sum_float64(near) < target).to(tl.uint32)
        num_short += (_sum_float64(middle) < target).to(tl.uint32)
        num_short += (_sum_float64(far) < target).to(tl.uint32)
        max_distance += num_short * step
    for first in range(0, width, _DEPTH * BLOCK):
        columns = _columns(first, BLOCK)
        x = _load(row, columns, width)
        kept = tl.where(_distances(x, center) <= max_distance, x, _FILTERED)
        tl.store(row + columns, kept, columns < width)
    tl.debug_barrier()


@triton.jit
def _row_sums(row, width, BLOCK: tl.constexpr):
    """Returns the sum of the weights, and the sum of the logits times their weights."""
    total = tl.zeros((BLOCK,), tl.float32)
    weighted_logits = total
    for first in range(0, width, _DEPTH * BLOCK):
        x = _load(row, _columns(first, BLOCK), width)
        total += tl.sum(_weights(x), axis=0)
        weighted_logits += tl.sum(_weights(x) * tl.maximum(x, _MIN_LOGIT), axis=0)
    return _sum_float64(total), _sum_float64(weighted_logits)


@triton.jit
def _search_cumulative(row, width, target, BLOCK: tl.constexpr):
    """Finds the token at which the weights add up to `target`, or else the last with weight."""
    # If `remaining` began as `target`, Triton 3.6 would not see that the loop changes it.
    offsets = tl.arange(0, BLOCK)
    block_start = 0
    remaining = tl.zeros((), tl.float64)
    for first in range(0, width, BLOCK):
        total = _sum_float64(_weights(_load(row, first + offsets, width)))
        if (total > 0) & (target > 0):
            block_start = first
            remaining = target
        target -= total
    weights = _weights(_load(row, block_start + offsets, width))
    has_reached = (tl.cumsum(weights.to(tl.float64), axis=0) >= remaining) & (weights > 0)
    last = tl.max(tl.where(weights > 0, offsets, 0), axis=0)
    return block_start + tl.min(tl.where(has_reached, offsets, last), axis=0)


@triton.jit
def _columns(first, BLOCK: tl.constexpr):
    return first + tl.arange(0, _DEPTH)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _load(row, columns, width):
    return tl.load(row + columns, columns < width, _FILTERED)


@triton.jit
def _weights(x):
    return tl.where(x > _MIN_LOGIT, tl.exp(x), 0)


@triton.jit
def _distances(x, center):
    return tl.abs(x - center).to(tl.uint32, bitcast=True)


@triton.jit
def _sum_float64(x):
    return tl.sum(x.to(tl.float64), axis=0)
