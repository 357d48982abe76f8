"""RMSNorm and LayerNorm, fused with the residual add."""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.adapter_table import (
    BIAS,
    GAIN,
    find_entry,
    load_field,
    load_vector_or,
)
from lorabay.ops.gpu.kernels.dependent_launch import pdl_wait


@triton.jit(do_not_specialize=["module_index", "num_modules"])
def norm(
    x,
    added,  # added to x first, or None
    out,  # may be x
    weight,
    bias,  # or None
    adapter_slots,
    pool_memory,
    adapter_table,
    module_index,
    num_modules,
    stride,
    start,
    epsilon,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_LAYER_NORM: tl.constexpr,
):
    """Normalises one group of WIDTH columns of one token. The first group begins at `start`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    offsets = row * stride + start + tl.program_id(1) * WIDTH + columns
    column_mask = columns < WIDTH
    slot = tl.load(adapter_slots + row)
    entry = find_entry(adapter_table, slot, module_index, num_modules)
    gain = tl.load(weight + columns, column_mask, 0)
    if load_field(entry, slot, GAIN) != 0:
        gain = load_vector_or(gain, pool_memory, entry, slot, GAIN, columns)
    pdl_wait()
    residual = tl.load(x + offsets, column_mask, 0).to(tl.float32)
    if added is not None:
        residual += tl.load(added + offsets, column_mask, 0).to(tl.float32)
    y = residual
    if IS_LAYER_NORM:
        y = tl.where(column_mask, y - tl.sum(y, axis=0) / WIDTH, 0)
    y *= tl.rsqrt(tl.sum(y * y, axis=0) / WIDTH + epsilon)
    y *= gain
    if bias is not None:
        y += load_vector_or(
            tl.load(bias + columns, column_mask, 0), pool_memory, entry, slot, BIAS, columns
        )
    if added is not None:
        tl.store(x + offsets, residual, column_mask)
    tl.store(out + offsets, y.to(out.dtype.element_ty), column_mask)
