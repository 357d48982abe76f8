"""The base products that PyTorch has no op for: with quantised weights, or with experts'."""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.overlap import wait
from lorabay.ops.gpu.kernels.packed import PANEL, decode_tile, find_group, value


@triton.jit
def grouped_product(
    x,  # [rows, INPUTS], sorted by expert
    weights,  # [EXPERTS, OUTPUTS, INPUTS], or packed
    values,  # this, `order` and LAYOUT are those of packed weights, or None
    order,
    out,
    ends,  # of each expert's rows
    LAYOUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """As PyTorch's `grouped_mm`. An expert's programs are neighbours, to share what is cached."""
    wait()
    experts = tl.arange(0, BLOCK_EXPERTS)
    all_starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    all_counts = tl.load(ends + experts, experts < EXPERTS, 0) - all_starts
    programs = tl.cdiv(all_counts, BLOCK_ROWS) * tl.cdiv(OUTPUTS, BLOCK_COLUMNS)
    is_earlier = tl.cumsum(programs, axis=0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32), axis=0)
    if expert >= EXPERTS:
        return
    index = tl.program_id(0) - tl.sum(tl.where(is_earlier, programs, 0), axis=0)
    start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    tiles = tl.cdiv(end - start, BLOCK_ROWS)
    rows = start.to(tl.int64) + index % tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = index // tiles * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    is_row, is_column = rows < end, columns < OUTPUTS
    if LAYOUT is None:
        weight = weights + expert.to(tl.int64) * OUTPUTS * INPUTS
        steps: tl.constexpr = (INPUTS + BLOCK_INPUTS - 1) // BLOCK_INPUTS
        y = project(x, rows, is_row, weight, columns, is_column, 0, steps, INPUTS, BLOCK_INPUTS)
    else:
        outputs = expert * ((OUTPUTS + PANEL - 1) // PANEL * PANEL) + columns
        own = order if order is None else order + expert * LAYOUT.stored_inputs
        y = _project_packed(
            x, rows, is_row, weights, values, own, outputs, is_column, 0, LAYOUT.stored_inputs,
            LAYOUT, INPUTS, BLOCK_INPUTS
        )  # fmt: skip
    places = out + rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(places, y.to(out.dtype.element_ty), is_row[:, None] & is_column[None, :])


@triton.jit(do_not_specialize=["count"])
def packed_product(
    x,  # [count, INPUTS], in the stored order
    weights,
    values,
    out,  # [splits, count, OUTPUTS]: the inputs are split along the grid's last axis
    count,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    is_row, is_column = rows < count, columns < OUTPUTS
    split, splits = tl.program_id(2), tl.num_programs(2)
    steps = tl.cdiv(LAYOUT.stored_inputs, BLOCK_INPUTS)
    begin, end = (
        steps * split // splits * BLOCK_INPUTS,
        steps * (split + 1) // splits * BLOCK_INPUTS,
    )
    wait()
    y = _project_packed(
        x, rows, is_row, weights, values, None, columns, is_column, begin, end,
        LAYOUT, INPUTS, BLOCK_INPUTS
    )  # fmt: skip
    places = out + (split * count + rows)[:, None] * OUTPUTS + columns[None, :]
    tl.store(places, y.to(out.dtype.element_ty), is_row[:, None] & is_column[None, :])


@triton.jit(do_not_specialize=["splits"])
def add_splits(
    partials, out, splits, OUTPUTS: tl.constexpr, MAX_SPLITS: tl.constexpr, BLOCK: tl.constexpr
):
    columns, numbers = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, MAX_SPLITS)
    places, is_column = tl.program_id(0) * OUTPUTS + columns, columns < OUTPUTS
    each = partials + (numbers * tl.num_programs(0) * OUTPUTS)[:, None] + places[None, :]
    wait()
    y = tl.sum(tl.load(each, (numbers < splits)[:, None] & is_column[None, :], 0), axis=0)
    tl.store(out + places, y.to(out.dtype.element_ty), is_column)


@triton.jit
def packed_vector_product(
    x,  # [1, INPUTS], in the stored order
    weights,
    values,
    out,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Without tensor cores, whose tiles have 16 rows. A scale then multiplies a sum."""
    per_word: tl.constexpr = 32 // LAYOUT.bits
    run: tl.constexpr = min(LAYOUT.group_size & -LAYOUT.group_size, 32)
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    is_column, sums = columns < OUTPUTS, tl.zeros((BLOCK_INPUTS // run, BLOCK_COLUMNS), tl.float32)
    for first in tl.range(0, LAYOUT.stored_inputs, BLOCK_INPUTS, num_stages=1):
        starts = (first + tl.arange(0, BLOCK_INPUTS // run) * run)[:, None]
        mask = is_column[None, :] & (starts < LAYOUT.stored_inputs)
        groups, offsets = starts // LAYOUT.group_size, starts % LAYOUT.group_size // per_word
        codes, scale, zero = find_group(weights, columns[None, :], groups, mask, LAYOUT)
        words = ()
        for index in tl.static_range(run // per_word):
            words += (tl.load(codes + (offsets + index) * PANEL, mask, 0),)
        wait()
        total = tl.zeros(sums.shape, tl.float32)
        for index in tl.static_range(run):
            is_input = starts + (index if INPUTS % run else 0) < INPUTS
            factor = tl.load(x + starts + index, is_input, 0).to(tl.float32)
            total += factor * value(
                words[index // per_word], index % per_word, zero, values, LAYOUT
            )
        sums += total * scale
    tl.store(out + columns, tl.sum(sums, axis=0).to(out.dtype.element_ty), is_column)


@triton.jit
def unpack(
    weights,
    values,
    out,  # [OUTPUTS, INPUTS], in the stored order
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    outputs = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    first, is_output = tl.program_id(1) * BLOCK_INPUTS, outputs < OUTPUTS
    tile = decode_tile(
        weights, values, outputs, is_output, first, LAYOUT, BLOCK_INPUTS, out.dtype.element_ty
    )
    inputs = (first + tl.arange(0, BLOCK_INPUTS))[None, :]
    wait()
    places = out + outputs.to(tl.int64)[:, None] * INPUTS + inputs
    tl.store(places, tile, is_output[:, None] & (inputs < INPUTS))


@triton.jit
def _project_packed(
    x,
    rows,
    is_row,
    weights,
    values,
    order,
    outputs,
    is_output,
    begin,
    end,
    LAYOUT: tl.constexpr,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
):
    """The weights are the left operand, since Hopper's tensor cores want 64 rows of that."""
    sums = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    for first in range(begin, end, STEP):
        inputs = first + tl.arange(0, STEP)
        if order is not None:
            inputs = tl.load(order + inputs, inputs < LAYOUT.stored_inputs, INPUTS)
        is_place = (inputs < INPUTS)[:, None] & is_row[None, :]
        right = tl.load(x + rows[None, :] * INPUTS + inputs[:, None], is_place, 0)
        left = decode_tile(weights, values, outputs, is_output, first, LAYOUT, STEP, right.dtype)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return tl.trans(sums)


@triton.jit
def project(
    x,
    rows,
    is_row,
    weight,
    outputs,
    is_output,
    first,
    steps,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Some rows of x times some rows of a weight, over `steps` runs of inputs."""
    sums = tl.zeros((rows.shape[0], outputs.shape[0]), tl.float32)
    for step in range(steps):
        inputs = first + step * STEP + tl.arange(0, STEP)
        is_input = inputs < INPUTS
        left = x + rows[:, None] * INPUTS + inputs[None, :]
        right = weight + outputs[None, :] * INPUTS + inputs[:, None]
        sums = tl.dot(
            tl.load(left, is_row[:, None] & is_input[None, :], 0),
            tl.load(right, is_output[None, :] & is_input[:, None], 0),
            sums,
            input_precision="ieee",
        )
    return sums
