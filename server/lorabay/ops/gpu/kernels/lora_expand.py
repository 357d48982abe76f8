"""Applies the rest of each segment's patch to the base matmul's output of a fused linear layer.

Finding a patch takes three dependent loads. So a program does that once, and then streams through
many columns in a pipelined loop.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.activation import act_and_mul
from lorabay.ops.gpu.kernels.adapter_table import (
    BIAS,
    FIELDS,
    GAIN,
    NUM_REPLACED,
    ROWS,
    MatrixB,
    find_a,
    find_b,
    find_entry,
    find_replaced_rows,
    load_b,
    load_field,
    load_vector_or,
    lora_scale,
    tensor_at,
)
from lorabay.ops.gpu.kernels.dependent_launch import pdl_exit, pdl_wait
from lorabay.ops.gpu.kernels.lora_shrink import BUFFERED_RANKS, RANK_STEP, find_shrunk
from lorabay.ops.gpu.kernels.matmul import matmul_tile
from lorabay.ops.gpu.kernels.segments import SEGMENT_ROWS, load_segment, segment_rows

_SLOW_PATH_STEP = tl.constexpr(32)


class _Layer(NamedTuple):
    """The kernel's arguments that its helpers need."""

    x: tl.tensor
    shrunk: tl.tensor
    out: tl.tensor
    pool_memory: tl.tensor
    width: tl.tensor


class _SlicePatch(NamedTuple):
    """What one adapter does to one slice."""

    entry: tl.tensor
    b: MatrixB
    has_vectors: tl.tensor  # whether it has a gain or a bias
    slice_index: tl.tensor
    start: tl.tensor  # the slice's first column in `out`


@triton.jit(do_not_specialize=["first_module_index", "num_modules"])
def expand(
    x,  # [rows, INPUTS]
    shrunk,  # [rows, NUM_SLICES, BUFFERED_RANKS]
    out,  # [rows, width]: the base matmul's output, without its bias
    activated,  # [rows, width / 2] with an ACTIVATION, or None
    bias,  # [experts, width]: the base model's, or None
    segments,
    num_segments,  # a pointer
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
    BLOCK_COLUMNS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    SKIP_SLOW_PATHS: tl.constexpr,  # no adapter replaces rows or exceeds BUFFERED_RANKS
    ACTIVATION: tl.constexpr,  # a gated activation, or None
):
    """Applies B, replaced rows, the gain and the bias.

    It updates `out` in place, or with an ACTIVATION it writes only `activated`. Each segment's
    columns are cut into spans, so that there is about one task for each program."""
    layer = _Layer(x, shrunk, out, pool_memory, width)
    segment_count = tl.load(num_segments)
    max_spans = tl.num_programs(0) // tl.maximum(segment_count, 1)
    if ACTIVATION is None:
        # Each slice but the last may add a short span.
        span = _span_columns(width, max_spans - (NUM_SLICES - 1), BLOCK_COLUMNS)
        second_span = tl.cdiv(second_start, span)
        third_span = second_span + tl.cdiv(third_start - second_start, span)
        num_spans = third_span + tl.cdiv(width - third_start, span)
    else:
        span = _span_columns(half, max_spans, BLOCK_COLUMNS)
        num_spans = tl.cdiv(half, span)

    for task in range(tl.program_id(0), segment_count * num_spans, tl.num_programs(0)):
        segment = load_segment(segments, task // num_spans)
        entries = find_entry(adapter_table, segment.slot, first_module_index, num_modules)
        index = task % num_spans
        if ACTIVATION is None:
            slice_index = (index >= second_span).to(tl.int32) + (index >= third_span).to(tl.int32)
            index -= _by_slice(slice_index, 0, second_span, third_span)
            start = _by_slice(slice_index, 0, second_start, third_start)
            size = _by_slice(slice_index, second_start, third_start, width) - start
            patch = _find_patch(layer, entries, segment, slice_index, start)
            up_patch = patch
            is_changed = (patch.b.stride != 0) | (bias is not None)
            size = tl.where(is_changed, size, 0)
        else:
            patch = _find_patch(layer, entries, segment, 0, 0)
            # The second half is either a slice of its own, or the rest of the only slice.
            up_patch = _find_patch(layer, entries, segment, NUM_SLICES - 1, (NUM_SLICES - 1) * half)
            size = half
        first_column = index * span
        pdl_wait()
        _expand_span(
            layer,
            segment,
            patch,
            up_patch,
            first_column,
            tl.minimum(first_column + span, size),
            half,
            bias,
            activated,
            BLOCK_COLUMNS,
            NUM_STAGES,
            INPUTS,
            NUM_SLICES,
            SKIP_SLOW_PATHS,
            ACTIVATION,
        )
    pdl_exit()


@triton.jit
def _expand_span(
    layer,
    segment,
    patch,
    up_patch,  # with an ACTIVATION, that of its second half
    first_column,
    end_column,
    half,
    bias,
    activated,
    BLOCK_COLUMNS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    INPUTS: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    SKIP_SLOW_PATHS: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """Patches one segment's span of columns, which count from the slice's start.

    Triton pipelines only an innermost loop, so one loop runs over both tiles and their ranks."""
    rows, row_mask = segment_rows(segment)
    rank_steps = tl.maximum(tl.cdiv(tl.maximum(patch.b.rank, up_patch.b.rank), RANK_STEP), 1)
    num_tiles = tl.cdiv(end_column - first_column, BLOCK_COLUMNS)
    update = tl.zeros((SEGMENT_ROWS, BLOCK_COLUMNS), tl.float32)
    up_update = tl.zeros((SEGMENT_ROWS, BLOCK_COLUMNS), tl.float32)
    rank_step = 0
    for _ in tl.range(0, num_tiles * rank_steps, num_stages=NUM_STAGES):
        is_last_step = rank_step == rank_steps - 1
        first_rank = rank_step * RANK_STEP
        columns = tl.multiple_of(first_column, BLOCK_COLUMNS) + tl.arange(0, BLOCK_COLUMNS)
        column_mask = columns < tl.where(is_last_step, end_column, 0)
        tile = rows, row_mask, columns, column_mask
        base = _load_base(layer, segment, patch, tile, bias)
        update = _add_lora(
            update, layer, segment, patch, tile, first_rank, INPUTS, NUM_SLICES, SKIP_SLOW_PATHS
        )
        if ACTIVATION is not None:
            up_tile = rows, row_mask, columns + half - up_patch.start, column_mask
            up_base = _load_base(layer, segment, up_patch, up_tile, bias)
            up_update = _add_lora(
                *(up_update, layer, segment, up_patch, up_tile, first_rank),
                *(INPUTS, NUM_SLICES, SKIP_SLOW_PATHS),
            )
        if is_last_step:
            y = _finish(base, update, layer, segment, patch, tile, INPUTS, SKIP_SLOW_PATHS)
            if ACTIVATION is None:
                targets = layer.out + rows * layer.width + patch.start
            else:
                up = _finish(
                    up_base, up_update, layer, segment, up_patch, up_tile, INPUTS, SKIP_SLOW_PATHS
                )
                y = act_and_mul(y, up, ACTIVATION)
                targets = activated + rows * half
            mask = row_mask[:, None] & column_mask[None, :]
            tl.store(targets[:, None] + columns[None, :], y.to(targets.dtype.element_ty), mask)
            update = tl.zeros_like(update)
            up_update = tl.zeros_like(up_update)
        first_column += tl.where(is_last_step, BLOCK_COLUMNS, 0)
        rank_step = tl.where(is_last_step, 0, rank_step + 1)


@triton.jit
def _find_patch(layer, entries, segment, slice_index, start):
    entry = entries + slice_index * FIELDS
    b = find_b(layer.pool_memory, entry, segment.slot, segment.expert, layer.x.dtype.element_ty)
    vectors = load_field(entry, segment.slot, GAIN) | load_field(entry, segment.slot, BIAS)
    return _SlicePatch(entry, b, vectors != 0, slice_index, start)


@triton.jit
def _load_base(layer, segment, patch, tile, bias):
    """Returns a tile of the base matmul's output, and the base model's bias for it."""
    rows, row_mask, columns, column_mask = tile
    out_rows = layer.out + rows * layer.width + patch.start
    y = tl.load(out_rows[:, None] + columns[None, :], row_mask[:, None] & column_mask[None, :], 0)
    if bias is None:
        base_bias = tl.full(columns.shape, -0.0, tl.float32)  # the compiler drops its addition
    else:
        first = bias + segment.expert * layer.width + patch.start
        base_bias = tl.load(first + columns, column_mask, 0)
    return y, base_bias


@triton.jit
def _add_lora(
    update,
    layer,
    segment,
    patch,
    tile,
    first_rank,
    INPUTS: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    SKIP_SLOW_PATHS: tl.constexpr,
):
    """Adds the next RANK_STEP ranks to a tile's update."""
    DTYPE: tl.constexpr = layer.x.dtype.element_ty
    rows, row_mask, columns, _ = tile
    ranks = first_rank + tl.arange(0, RANK_STEP)
    num_buffered = tl.cdiv(tl.minimum(patch.b.rank, BUFFERED_RANKS), RANK_STEP) * RANK_STEP
    buffered = find_shrunk(layer.shrunk, rows, patch.slice_index, ranks, NUM_SLICES)
    sums = tl.load(buffered, row_mask[:, None] & (ranks < num_buffered)[None, :], 0)
    if not SKIP_SLOW_PATHS:  # noqa: SIM102 (resolved at compile time)
        if first_rank >= BUFFERED_RANKS:  # each program shrinks these ranks for itself
            a = find_a(layer.pool_memory, patch.entry, segment.slot, segment.expert, DTYPE)
            unscaled = _multiply(layer, tile, a, ranks, ranks < patch.b.rank, INPUTS)
            sums = (unscaled * lora_scale(patch.entry, segment.slot)).to(DTYPE)
    return tl.dot(sums, load_b(patch.b, ranks, columns), update, input_precision="ieee")


@triton.jit
def _finish(
    base, update, layer, segment, patch, tile, INPUTS: tl.constexpr, SKIP_SLOW_PATHS: tl.constexpr
):
    """Returns a tile with the whole patch applied, in float32."""
    pool_memory = layer.pool_memory
    entry = patch.entry
    _, _, columns, _ = tile
    y, base_bias = base
    y = y.to(tl.float32)
    if not SKIP_SLOW_PATHS:  # noqa: SIM102 (resolved at compile time)
        if load_field(entry, segment.slot, NUM_REPLACED) > 0:
            indices, is_replaced = find_replaced_rows(pool_memory, entry, columns)
            if tl.max(is_replaced.to(tl.int32), axis=0) > 0:
                weight = tensor_at(pool_memory, tl.load(entry + ROWS), layer.x.dtype.element_ty)
                recomputed = _multiply(layer, tile, weight, indices, is_replaced, INPUTS)
                y = tl.where(is_replaced[None, :], recomputed, y)
    y += update
    if patch.has_vectors:
        y *= load_vector_or(1.0, pool_memory, entry, segment.slot, GAIN, columns)[None, :]
        y += load_vector_or(base_bias, pool_memory, entry, segment.slot, BIAS, columns)[None, :]
    else:
        y += base_bias[None, :]
    return y


@triton.jit
def _multiply(layer, tile, weight, outputs, output_mask, INPUTS: tl.constexpr):
    """Multiplies a tile's rows of x by some rows of a weight."""
    rows, row_mask, _, _ = tile
    steps: tl.constexpr = (INPUTS + _SLOW_PATH_STEP - 1) // _SLOW_PATH_STEP
    return matmul_tile(
        layer.x, rows, row_mask, weight, outputs, output_mask, 0, steps, INPUTS, _SLOW_PATH_STEP
    )


@triton.jit
def _span_columns(width, max_spans, BLOCK_COLUMNS: tl.constexpr):
    return tl.cdiv(tl.cdiv(width, BLOCK_COLUMNS), tl.maximum(max_spans, 1)) * BLOCK_COLUMNS


@triton.jit
def _by_slice(slice_index, first, second, third):
    return tl.where(slice_index == 0, first, tl.where(slice_index == 1, second, third))
