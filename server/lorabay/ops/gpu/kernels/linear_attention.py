"""Linear attention, by the gated delta rule or as in Mamba-2, computed token by token.

A request's state is the convolution's history, [KERNEL_SIZE - 1, WIDTH], followed by the recurrent
state, [NUM_V_HEADS, HEAD_K_DIM, HEAD_V_DIM]. PyTorch has no such op. flash-linear-attention's
kernels autotune whenever a new shape arrives, and would need each state copied out of its block
and back.
"""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.block_table import last_block_id


@triton.jit(do_not_specialize=["cache_group"])
def causal_conv1d(
    qkv,  # [tokens, WIDTH]
    out,  # [tokens, WIDTH], in float32
    weight,  # [KERNEL_SIZE, WIDTH]
    bias,  # [WIDTH], or None
    cache,  # [blocks, STATE_ELEMENTS]
    chunks,
    block_tables,
    cache_group,
    STATE_ELEMENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Runs the convolution and SiLU on some columns of one chunk, and updates their history."""
    chunk = chunks + 4 * tl.program_id(0)
    first_row = tl.load(chunk)
    num_tokens = tl.load(chunk + 1)
    start = tl.load(chunk + 2)
    if num_tokens == 0:
        return
    columns = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    column_mask = columns < WIDTH
    origin = first_row.to(tl.int64) * WIDTH + columns
    block = last_block_id(block_tables + tl.load(chunk + 3), cache_group)
    # This points past the history's end, as the tokens before the chunk have negative indices.
    history = cache + block * STATE_ELEMENTS + (KERNEL_SIZE - 1) * WIDTH + columns
    for first_token in range(0, num_tokens, BLOCK_TOKENS):
        tokens = (first_token + tl.arange(0, BLOCK_TOKENS))[:, None]
        mask = (tokens < num_tokens) & column_mask
        y = tl.zeros((BLOCK_TOKENS, BLOCK_COLUMNS), tl.float32)
        for tap in tl.static_range(KERNEL_SIZE):
            input_tokens = tokens + (tap + 1 - KERNEL_SIZE)
            x = _load_inputs(qkv + origin, history, input_tokens, mask, start, WIDTH)
            y += x * tl.load(weight + tap * WIDTH + columns, column_mask, 0)
        if bias is not None:
            y += tl.load(bias + columns, column_mask, 0)
        tl.store(out + origin + tokens.to(tl.int64) * WIDTH, y * tl.sigmoid(y), mask)

    earlier = (tl.arange(0, BLOCK_TAPS) + (1 - KERNEL_SIZE))[:, None]
    is_kept = (earlier < 0) & column_mask
    kept = _load_inputs(qkv + origin, history, num_tokens + earlier, is_kept, start, WIDTH)
    tl.debug_barrier()  # other threads read what this one overwrites
    tl.store(history + earlier * WIDTH, kept, is_kept)


@triton.jit(do_not_specialize=["cache_group"])
def recurrent_update(
    qkv,  # the convolution's output: each token's query heads, key heads and value heads
    gates,  # [tokens, 2 with the delta rule or else 1, NUM_V_HEADS]
    out,  # [tokens, NUM_V_HEADS, HEAD_V_DIM]
    decay_rates,
    dt_bias,
    skip,  # [NUM_V_HEADS], or None
    cache,
    chunks,
    block_tables,
    cache_group,
    STATE_ELEMENTS: tl.constexpr,
    IS_DELTA_RULE: tl.constexpr,
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    HEAD_K_DIM: tl.constexpr,
    HEAD_V_DIM: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Runs the recurrence for one value head of one chunk.

    A state's columns are independent, so a program keeps some in registers for the whole chunk."""
    chunk = chunks + 4 * tl.program_id(0)
    head = tl.program_id(1)
    first_row = tl.load(chunk)
    num_tokens = tl.load(chunk + 1)
    start = tl.load(chunk + 2)
    if num_tokens == 0:
        return
    dims = tl.arange(0, BLOCK_DIMS)
    columns = tl.program_id(2) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    dim_mask = dims < HEAD_K_DIM
    column_mask = columns < HEAD_V_DIM
    block = last_block_id(block_tables + tl.load(chunk + 3), cache_group)
    matrix = cache + (block + 1) * STATE_ELEMENTS + (head - NUM_V_HEADS) * HEAD_K_DIM * HEAD_V_DIM
    state_ptrs = matrix + dims[:, None] * HEAD_V_DIM + columns[None, :]
    mask = dim_mask[:, None] & column_mask[None, :]
    state = tl.where(start > 0, tl.load(state_ptrs, mask, 0), 0)

    query_offsets = head // (NUM_V_HEADS // NUM_K_HEADS) * HEAD_K_DIM + dims
    value_offsets = head * HEAD_V_DIM + columns
    decay_rate = tl.load(decay_rates + head)
    head_dt_bias = tl.load(dt_bias + head)
    num_gates: tl.constexpr = (2 if IS_DELTA_RULE else 1) * NUM_V_HEADS
    for token in range(num_tokens):
        row = first_row.to(tl.int64) + token
        row_qkv = qkv + row * (2 * NUM_K_HEADS * HEAD_K_DIM + NUM_V_HEADS * HEAD_V_DIM)
        q = tl.load(row_qkv + query_offsets, dim_mask, 0)
        k = tl.load(row_qkv + NUM_K_HEADS * HEAD_K_DIM + query_offsets, dim_mask, 0)
        v = tl.load(row_qkv + 2 * NUM_K_HEADS * HEAD_K_DIM + value_offsets, column_mask, 0)
        head_gates = gates + row * num_gates + head
        dt_logit = tl.load(head_gates + (num_gates - NUM_V_HEADS)).to(tl.float32) + head_dt_bias
        dt = tl.maximum(dt_logit, 0) + tl.log(1 + tl.exp(-tl.abs(dt_logit)))
        state *= tl.exp(-decay_rate * dt)
        if IS_DELTA_RULE:
            q = _l2_normalize(q) * HEAD_K_DIM**-0.5
            k = _l2_normalize(k)
            beta = tl.sigmoid(tl.load(head_gates).to(tl.float32))
            update = (v - tl.sum(k[:, None] * state, axis=0)) * beta
        else:
            update = v * dt
        state += k[:, None] * update[None, :]
        y = tl.sum(q[:, None] * state, axis=0)
        if skip is not None:
            y += tl.load(skip + head) * v
        tl.store(
            out + row * NUM_V_HEADS * HEAD_V_DIM + value_offsets,
            y.to(out.dtype.element_ty),
            column_mask,
        )
    tl.store(state_ptrs, state, mask)


@triton.jit
def _load_inputs(x, history, tokens, mask, start, WIDTH: tl.constexpr):
    """Loads tokens of the chunk, or of the history if negative. Before position 0 they are 0."""
    offsets = tokens.to(tl.int64) * WIDTH
    from_chunk = tl.load(x + offsets, mask & (tokens >= 0), 0).to(tl.float32)
    return from_chunk + tl.load(history + offsets, mask & (tokens < 0) & (tokens >= -start), 0)


@triton.jit
def _l2_normalize(x):
    return x * tl.rsqrt(tl.sum(x * x, axis=0) + 1e-6)
