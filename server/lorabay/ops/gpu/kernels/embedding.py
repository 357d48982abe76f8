"""The embedding lookup, with each token's adapter applied."""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.adapter_table import (
    GAIN,
    NUM_REPLACED,
    RANK,
    ROWS,
    A,
    find_b,
    find_entry,
    find_replaced_rows,
    load_b,
    load_field,
    load_vector_or,
    lora_scale,
    tensor_at,
)
from lorabay.ops.gpu.kernels.dependent_launch import pdl_wait
from lorabay.ops.gpu.kernels.quantized import dequantize_row


@triton.jit(do_not_specialize=["module_index", "num_modules"])
def embed(
    ids,
    samples,
    aliases,  # [NUM_ALIASES, 2], or None
    weight,  # [num_embeddings, WIDTH], or quantised
    code_values,  # this, `stored_positions` and LAYOUT describe quantised weights, or are None
    stored_positions,
    out,
    adapter_slots,
    pool_memory,
    adapter_table,
    module_index,
    num_modules,
    num_embeddings,
    scale,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    NUM_ALIASES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Computes BLOCK columns of one token. A negative id refers to one of `samples`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    id = tl.load(ids + row).to(tl.int64)
    slot = tl.load(adapter_slots + row)
    column_mask = columns < WIDTH
    pdl_wait()
    if id < 0:
        id = tl.load(samples - 1 - id)
    original_id = id
    for pair in tl.static_range(NUM_ALIASES):
        id = tl.where(
            original_id == tl.load(aliases + 2 * pair), tl.load(aliases + 2 * pair + 1), id
        )
    entry = find_entry(adapter_table, slot, module_index, num_modules)
    base_mask = columns < tl.where(id < num_embeddings, WIDTH, 0)
    if LAYOUT is None:
        y = tl.load(weight + id * WIDTH + columns, base_mask, 0).to(tl.float32)
    else:
        stored = (
            columns
            if stored_positions is None
            else tl.load(stored_positions + columns, column_mask, 0)
        )
        y = dequantize_row(weight, code_values, id, stored, base_mask, LAYOUT)
    if load_field(entry, slot, NUM_REPLACED) > 0:
        replacement_index, is_replaced = find_replaced_rows(pool_memory, entry, id)
        if is_replaced:
            replacements = tensor_at(pool_memory, tl.load(entry + ROWS), DTYPE)
            row_ptrs = replacements + replacement_index * WIDTH + columns
            y = tl.load(row_ptrs, column_mask, 0).to(tl.float32)
    total = y
    rank = load_field(entry, slot, RANK).to(tl.int32)
    for first_rank in range(0, rank, 16):
        ranks = first_rank + tl.arange(0, 16)
        a = tl.load(
            tensor_at(pool_memory, tl.load(entry + A), DTYPE) + id * rank + ranks, ranks < rank, 0
        )
        b = load_b(find_b(pool_memory, entry, slot, 0, DTYPE), ranks, columns)
        update = tl.sum(a.to(tl.float32)[:, None] * b.to(tl.float32), axis=0)
        total += lora_scale(entry, slot) * update
    total *= load_vector_or(1.0, pool_memory, entry, slot, GAIN, columns) * scale
    tl.store(out + row * WIDTH + columns, total, column_mask)
