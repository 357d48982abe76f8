"""The base matmuls that PyTorch has no op for: with quantised weights, or grouped by expert."""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.dependent_launch import pdl_wait
from lorabay.ops.gpu.kernels.quantized import (
    PANEL,
    code_value,
    dequantize_tile,
    find_group,
    load_word,
)


@triton.jit
def grouped_matmul(
    x,  # [rows, INPUTS], sorted by expert
    weights,  # [NUM_EXPERTS, OUTPUTS, INPUTS], or quantised
    code_values,  # this, `order` and LAYOUT describe quantised weights, or are None
    order,
    out,
    expert_ends,  # where each expert's rows end
    LAYOUT: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Works like PyTorch's `grouped_mm`. An expert's programs are adjacent, for cache reuse."""
    pdl_wait()
    experts = tl.arange(0, BLOCK_EXPERTS)
    all_starts = tl.load(expert_ends + experts - 1, (experts > 0) & (experts < NUM_EXPERTS), 0)
    all_counts = tl.load(expert_ends + experts, experts < NUM_EXPERTS, 0) - all_starts
    programs = tl.cdiv(all_counts, BLOCK_ROWS) * tl.cdiv(OUTPUTS, BLOCK_COLUMNS)
    is_earlier = tl.cumsum(programs, axis=0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32), axis=0)
    if expert >= NUM_EXPERTS:
        return
    index = tl.program_id(0) - tl.sum(tl.where(is_earlier, programs, 0), axis=0)
    start = tl.load(expert_ends + expert - 1, expert > 0, 0)
    end = tl.load(expert_ends + expert)
    num_row_tiles = tl.cdiv(end - start, BLOCK_ROWS)
    rows = start.to(tl.int64) + index % num_row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = index // num_row_tiles * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    row_mask = rows < end
    column_mask = columns < OUTPUTS
    if LAYOUT is None:
        weight = weights + expert.to(tl.int64) * OUTPUTS * INPUTS
        steps: tl.constexpr = (INPUTS + BLOCK_INPUTS - 1) // BLOCK_INPUTS
        y = matmul_tile(
            x, rows, row_mask, weight, columns, column_mask, 0, steps, INPUTS, BLOCK_INPUTS
        )
    else:
        outputs = expert * ((OUTPUTS + PANEL - 1) // PANEL * PANEL) + columns
        expert_order = order if order is None else order + expert * LAYOUT.stored_inputs
        y = _quantized_matmul_tile(
            x,
            rows,
            row_mask,
            weights,
            code_values,
            expert_order,
            outputs,
            column_mask,
            0,
            LAYOUT.stored_inputs,
            LAYOUT,
            INPUTS,
            BLOCK_INPUTS,
        )
    out_ptrs = out + rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(out_ptrs, y.to(out.dtype.element_ty), row_mask[:, None] & column_mask[None, :])


@triton.jit(do_not_specialize=["num_rows"])
def quantized_matmul(
    x,  # [num_rows, INPUTS], in the stored order
    weights,
    code_values,
    out,  # [splits, num_rows, OUTPUTS]: the inputs are split along the grid's last axis
    num_rows,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Computes one split of a split-K matmul, dequantising the weights in registers."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    row_mask = rows < num_rows
    column_mask = columns < OUTPUTS
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    steps = tl.cdiv(LAYOUT.stored_inputs, BLOCK_INPUTS)
    begin = steps * split // num_splits * BLOCK_INPUTS
    end = steps * (split + 1) // num_splits * BLOCK_INPUTS
    pdl_wait()
    y = _quantized_matmul_tile(
        x,
        rows,
        row_mask,
        weights,
        code_values,
        None,
        columns,
        column_mask,
        begin,
        end,
        LAYOUT,
        INPUTS,
        BLOCK_INPUTS,
    )
    out_ptrs = out + (split * num_rows + rows)[:, None] * OUTPUTS + columns[None, :]
    tl.store(out_ptrs, y.to(out.dtype.element_ty), row_mask[:, None] & column_mask[None, :])


@triton.jit(do_not_specialize=["num_splits"])
def reduce_splits(
    partials, out, num_splits, OUTPUTS: tl.constexpr, MAX_SPLITS: tl.constexpr, BLOCK: tl.constexpr
):
    """Adds up the splits of `quantized_matmul`."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    splits = tl.arange(0, MAX_SPLITS)
    offsets = tl.program_id(0) * OUTPUTS + columns
    column_mask = columns < OUTPUTS
    partial_ptrs = partials + (splits * tl.num_programs(0) * OUTPUTS)[:, None] + offsets[None, :]
    pdl_wait()
    y = tl.sum(
        tl.load(partial_ptrs, (splits < num_splits)[:, None] & column_mask[None, :], 0), axis=0
    )
    tl.store(out + offsets, y.to(out.dtype.element_ty), column_mask)


@triton.jit
def quantized_gemv(
    x,  # [1, INPUTS], in the stored order
    weights,
    code_values,
    out,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Multiplies a single row by quantised weights.

    It does without tensor cores, whose tiles have 16 rows, so a scale can multiply a whole sum."""
    codes_per_word: tl.constexpr = LAYOUT.codes_per_word
    inputs_per_scale: tl.constexpr = min(LAYOUT.group_size & -LAYOUT.group_size, 32)
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    column_mask = columns < OUTPUTS
    acc = tl.zeros((BLOCK_INPUTS // inputs_per_scale, BLOCK_COLUMNS), tl.float32)
    for first in tl.range(0, LAYOUT.stored_inputs, BLOCK_INPUTS, num_stages=1):
        scale_indices = tl.arange(0, BLOCK_INPUTS // inputs_per_scale)
        starts = (first + scale_indices * inputs_per_scale)[:, None]
        mask = column_mask[None, :] & (starts < LAYOUT.stored_inputs)
        groups = starts // LAYOUT.group_size
        offsets = starts % LAYOUT.group_size // codes_per_word
        codes, scale, zero, minimum = find_group(weights, columns[None, :], groups, mask, LAYOUT)
        words = ()
        for index in tl.static_range(inputs_per_scale // codes_per_word):
            words += (load_word(codes, offsets + index, mask, LAYOUT),)
        pdl_wait()
        total = tl.zeros(acc.shape, tl.float32)
        input_sum = tl.zeros(starts.shape, tl.float32)
        for index in tl.static_range(inputs_per_scale):
            input_mask = starts + (index if INPUTS % inputs_per_scale else 0) < INPUTS
            factor = tl.load(x + starts + index, input_mask, 0).to(tl.float32)
            word, high = words[index // codes_per_word]
            value = code_value(word, high, index % codes_per_word, zero, code_values, LAYOUT)
            total += factor * value
            input_sum += factor
        acc += total * scale
        if LAYOUT.has_mins:
            acc -= input_sum * minimum
    tl.store(out + columns, tl.sum(acc, axis=0).to(out.dtype.element_ty), column_mask)


@triton.jit
def dequantize(
    weights,
    code_values,
    out,  # [OUTPUTS, INPUTS], in the stored order
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Writes the weights as a dense matrix, for cuBLAS."""
    outputs = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    first = tl.program_id(1) * BLOCK_INPUTS
    output_mask = outputs < OUTPUTS
    tile = dequantize_tile(
        weights,
        code_values,
        outputs,
        output_mask,
        first,
        LAYOUT,
        BLOCK_INPUTS,
        out.dtype.element_ty,
    )
    inputs = (first + tl.arange(0, BLOCK_INPUTS))[None, :]
    pdl_wait()
    out_ptrs = out + outputs.to(tl.int64)[:, None] * INPUTS + inputs
    tl.store(out_ptrs, tile, output_mask[:, None] & (inputs < INPUTS))


@triton.jit
def _quantized_matmul_tile(
    x,
    rows,
    row_mask,
    weights,
    code_values,
    order,
    outputs,
    output_mask,
    begin,
    end,
    LAYOUT: tl.constexpr,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Multiplies some rows of x by some quantised outputs, over the inputs from `begin` to `end`.

    The weights are the left operand, because Hopper's tensor cores need 64 rows on that side."""
    acc = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    for first in range(begin, end, STEP):
        inputs = first + tl.arange(0, STEP)
        if order is not None:
            inputs = tl.load(order + inputs, inputs < LAYOUT.stored_inputs, INPUTS)
        mask = (inputs < INPUTS)[:, None] & row_mask[None, :]
        right = tl.load(x + rows[None, :] * INPUTS + inputs[:, None], mask, 0)
        left = dequantize_tile(
            weights, code_values, outputs, output_mask, first, LAYOUT, STEP, right.dtype
        )
        acc = tl.dot(left, right, acc, input_precision="ieee")
    return tl.trans(acc)


@triton.jit
def matmul_tile(
    x,
    rows,
    row_mask,
    weight,
    outputs,
    output_mask,
    first,
    steps,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Multiplies some rows of x by some rows of a weight, over `steps` · STEP inputs."""
    acc = tl.zeros((rows.shape[0], outputs.shape[0]), tl.float32)
    for step in range(steps):
        inputs = first + step * STEP + tl.arange(0, STEP)
        input_mask = inputs < INPUTS
        left = x + rows[:, None] * INPUTS + inputs[None, :]
        right = weight + outputs[None, :] * INPUTS + inputs[:, None]
        acc = tl.dot(
            tl.load(left, row_mask[:, None] & input_mask[None, :], 0),
            tl.load(right, output_mask[None, :] & input_mask[:, None], 0),
            acc,
            input_precision="ieee",
        )
    return acc
