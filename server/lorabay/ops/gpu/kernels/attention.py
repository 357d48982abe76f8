"""Paged attention. A KV block is [keys and values, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM]."""

import math

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.block_table import find_block_table
from lorabay.ops.gpu.kernels.dependent_launch import pdl_exit, pdl_wait

# This stands in for -inf, because -inf minus itself is NaN.
_MIN_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are scaled for exp2, which is cheaper than exp
# The floats after a split's accumulator: its maximum score and its sum of exponentials, padded.
SPLIT_STATS = tl.constexpr(4)


@triton.jit(do_not_specialize=["cache_group"])
def rotate_and_store(
    qkv,  # [tokens, NUM_HEADS + 2 NUM_KV_HEADS, HEAD_DIM]
    queries,  # [tokens, NUM_HEADS, HEAD_DIM]
    cache,
    rotary,  # [positions, ROTARY_DIM], or None
    positions,
    rotary_rows,
    header_offsets,
    block_tables,
    cache_group,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,  # 0 in a layer that shares another layer's KV cache
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
):
    """Applies RoPE to one token's q and k, writes q to `queries`, and caches k and v."""
    row = tl.program_id(0).to(tl.int64)
    header_offset = tl.load(header_offsets + row)
    position = tl.load(positions + row)
    if header_offset < 0:
        pdl_exit()
        return
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    mask = (heads < NUM_HEADS + 2 * NUM_KV_HEADS) & (dims < HEAD_DIM)
    block_table = find_block_table(block_tables + header_offset, cache_group)
    block = tl.load(block_table + position // BLOCK_SIZE)
    half: tl.constexpr = ROTARY_DIM // 2
    if rotary is not None:
        angles = rotary + tl.load(rotary_rows + row).to(tl.int64) * ROTARY_DIM + dims % half
        cos = tl.load(angles)
        sin = tl.load(angles + half)
    pdl_wait()
    source = qkv + (row * (NUM_HEADS + 2 * NUM_KV_HEADS) + heads) * HEAD_DIM
    y = tl.load(source + dims, mask, 0).to(tl.float32)
    if rotary is not None:
        is_rotated = (heads < NUM_HEADS + NUM_KV_HEADS) & (dims < ROTARY_DIM)
        partner = tl.load(source + (dims + half) % ROTARY_DIM, is_rotated, 0).to(tl.float32)
        y = tl.where(is_rotated, y * cos + partner * tl.where(dims < half, -sin, sin), y)
    y_cast = y.to(cache.dtype.element_ty)
    tl.store(
        queries + (row * NUM_HEADS + heads) * HEAD_DIM + dims, y_cast, mask & (heads < NUM_HEADS)
    )
    cache_head = block.to(tl.int64) * 2 * NUM_KV_HEADS + heads - NUM_HEADS
    cache_row = cache_head * BLOCK_SIZE + position % BLOCK_SIZE
    tl.store(cache + cache_row * HEAD_DIM + dims, y_cast, mask & (heads >= NUM_HEADS))


@triton.jit(do_not_specialize=["cache_group"])
def attend(
    queries,
    cache,
    out,  # [tokens, heads, HEAD_DIM]
    partials,  # for decodes: [tiles, heads, HEAD_DIM + SPLIT_STATS], or None
    tiles,
    block_tables,
    cache_group,
    sinks,  # [heads], or None
    alibi_slopes,  # [heads], or None
    scale,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # the query heads that share a KV head
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PROGRAMS_PER_TILE: tl.constexpr,  # the programs that share a tile's queries
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
):
    """Runs flash attention for one KV head, over one split of one tile's context.

    A tile is consecutive tokens of one request, and a query is one head of one of those tokens."""
    tile_index = tl.program_id(0) // (PROGRAMS_PER_TILE * NUM_KV_HEADS)
    kv_head = tl.program_id(0) // PROGRAMS_PER_TILE % NUM_KV_HEADS
    tile = tiles + 8 * tile_index
    first_query = tl.program_id(0) % PROGRAMS_PER_TILE * BLOCK_QUERIES
    first_row = tl.load(tile)
    num_tokens = tl.load(tile + 1)
    start = tl.load(tile + 2)
    header_offset = tl.load(tile + 3)
    visible_end = tl.load(tile + (7 if IS_CAUSAL else 4))
    split = tl.load(tile + 5)
    num_splits = tl.load(tile + 6)
    if first_query >= num_tokens * GROUP_SIZE:
        pdl_exit()
        return
    query_indices = first_query + tl.arange(0, BLOCK_QUERIES)
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    tokens = query_indices // GROUP_SIZE
    heads = kv_head * GROUP_SIZE + query_indices % GROUP_SIZE
    query_mask = tokens < num_tokens
    query_rows = (first_row.to(tl.int64) + tokens) * NUM_KV_HEADS * GROUP_SIZE + heads
    offsets = query_rows[:, None] * HEAD_DIM + dims
    mask = query_mask[:, None] & (dims < HEAD_DIM)

    positions = (start + tokens)[:, None]
    first_position = start + first_query // GROUP_SIZE
    queries_end = start + tl.minimum(num_tokens, tl.cdiv(first_query + BLOCK_QUERIES, GROUP_SIZE))
    context_len = tl.maximum(queries_end, visible_end)
    first_key_tile = 0
    if WINDOW is not None:
        first_key_tile = tl.maximum(first_position + 1 - WINDOW, 0) // BLOCK_KEYS
        if not IS_CAUSAL:  # the window also reaches ahead, so each query has its own end
            context_len = tl.minimum(context_len, queries_end + WINDOW - 1)
            visible_end = tl.minimum(visible_end, positions + WINDOW)
    num_key_tiles = tl.cdiv(context_len, BLOCK_KEYS) - first_key_tile
    begin = first_key_tile + num_key_tiles * split // num_splits
    end = first_key_tile + num_key_tiles * (split + 1) // num_splits

    max_score = tl.full((BLOCK_QUERIES,), _MIN_SCORE, tl.float32)
    exp_sum = tl.zeros((BLOCK_QUERIES,), tl.float32)
    if sinks is not None:  # only the first split counts the sinks
        sink = tl.maximum(tl.load(sinks + heads) * _LOG2_E, max_score)
        max_score = tl.where(split == 0, sink, max_score)
        exp_sum = tl.where(split == 0, 1.0, exp_sum)
    state = max_score, exp_sum, tl.zeros((BLOCK_QUERIES, BLOCK_DIMS), tl.float32)
    block_table = find_block_table(block_tables + header_offset, cache_group)
    HAS_ALIBI: tl.constexpr = alibi_slopes is not None
    slopes = 0.0
    if HAS_ALIBI:  # the scores are scaled afterwards
        slopes = tl.load(alibi_slopes + heads)[:, None] / scale
    pdl_wait()
    q = tl.load(queries + offsets, mask, 0)
    operands = (
        q,
        cache + kv_head * BLOCK_SIZE * HEAD_DIM,
        block_table,
        scale,
        positions,
        visible_end,
        context_len,
        slopes,
    )
    # A prefill is compute-bound, and most of its keys need no mask.
    if partials is None and WINDOW is None:
        unmasked_end = tl.maximum(first_position + 1, visible_end) // BLOCK_KEYS
        state = _online_softmax(
            state,
            operands,
            begin,
            unmasked_end,
            NUM_KV_HEADS,
            HEAD_DIM,
            None,
            CAP,
            HAS_ALIBI,
            False,
            BLOCK_SIZE,
            BLOCK_KEYS,
        )
        begin = unmasked_end
    max_score, exp_sum, acc = _online_softmax(
        state,
        operands,
        begin,
        end,
        NUM_KV_HEADS,
        HEAD_DIM,
        WINDOW,
        CAP,
        HAS_ALIBI,
        True,
        BLOCK_SIZE,
        BLOCK_KEYS,
    )

    if partials is not None:  # noqa: SIM102 (resolved at compile time)
        if num_splits > 1:
            partial_rows = tile_index * NUM_KV_HEADS * GROUP_SIZE + heads
            partial = partials + partial_rows * (HEAD_DIM + SPLIT_STATS)
            tl.store(partial[:, None] + dims, acc, mask)
            tl.store(partial + HEAD_DIM, max_score, query_mask)
            tl.store(partial + HEAD_DIM + 1, exp_sum, query_mask)
            return
    divisor = tl.where(query_mask, exp_sum, 1)[:, None]
    tl.store(out + offsets, (acc / divisor).to(out.dtype.element_ty), mask)


@triton.jit
def _online_softmax(
    state,
    operands,
    begin,
    end,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    HAS_ALIBI: tl.constexpr,
    IS_MASKED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """Updates the running softmax with the key tiles from `begin` to `end`."""
    max_score, exp_sum, acc = state
    q, cache, block_table, scale, positions, visible_end, context_len, slopes = operands
    offsets = tl.arange(0, BLOCK_KEYS)
    dims = tl.arange(0, q.shape[1])[None, :]
    for key_tile in range(begin, end):
        first_key = key_tile * BLOCK_KEYS
        block = tl.load(block_table + first_key // BLOCK_SIZE).to(tl.int64)
        first_cache_row = block * 2 * NUM_KV_HEADS * BLOCK_SIZE + first_key % BLOCK_SIZE
        key_ptrs = cache + first_cache_row * HEAD_DIM + (offsets[:, None] * HEAD_DIM + dims)
        key_mask = dims < HEAD_DIM
        if IS_MASKED:  # beyond the context lies whatever an earlier request left there
            key_mask &= (first_key + offsets < context_len)[:, None]
        scores = tl.dot(q, tl.trans(tl.load(key_ptrs, key_mask, 0)), input_precision="ieee")
        factor = scale * _LOG2_E
        if CAP is not None:
            scores = 2 * tl.sigmoid(scores * (scale * 2 / CAP)) - 1
            factor = CAP * _LOG2_E
        key_positions = (first_key + offsets)[None, :]
        if HAS_ALIBI:
            scores += slopes * (key_positions - positions)
        if IS_MASKED:
            is_visible = key_positions <= tl.maximum(positions, visible_end - 1)
            if WINDOW is not None:
                is_visible &= key_positions > positions - WINDOW
            scores = tl.where(is_visible, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, axis=1) * factor)
        weights = tl.exp2(scores * factor - new_max[:, None])
        rescale = tl.exp2(max_score - new_max)
        v = tl.load(key_ptrs + NUM_KV_HEADS * BLOCK_SIZE * HEAD_DIM, key_mask, 0)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        max_score = new_max
        exp_sum = exp_sum * rescale + tl.sum(weights, axis=1)
    return max_score, exp_sum, acc


@triton.jit
def merge_splits(
    partials,
    out,
    merges,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
):
    """Merges the partial results of one decode's splits, for one head."""
    merge = merges + 4 * tl.program_id(0)
    head = tl.program_id(1)
    num_heads = tl.num_programs(1)
    row = tl.load(merge)
    num_splits = tl.load(merge + 1)
    first_tile = tl.load(merge + 2)
    if num_splits == 0:
        pdl_exit()
        return
    pdl_wait()
    dims = tl.arange(0, BLOCK_DIMS)
    max_score = tl.full((), _MIN_SCORE, tl.float32)
    exp_sum = tl.zeros((), tl.float32)
    acc = tl.zeros((BLOCK_DIMS,), tl.float32)
    for first_split in range(0, num_splits, BLOCK_SPLITS):
        splits = first_split + tl.arange(0, BLOCK_SPLITS)
        partial = partials + ((first_tile + splits) * num_heads + head) * (HEAD_DIM + SPLIT_STATS)
        split_mask = splits < num_splits
        split_maxes = tl.load(partial + HEAD_DIM, split_mask, _MIN_SCORE)
        split_exp_sums = tl.load(partial + HEAD_DIM + 1, split_mask, 0)
        split_accs = tl.load(
            partial[:, None] + dims[None, :], split_mask[:, None] & (dims < HEAD_DIM)[None, :], 0
        )
        new_max = tl.maximum(max_score, tl.max(split_maxes, axis=0))
        weights = tl.exp2(split_maxes - new_max)
        rescale = tl.exp2(max_score - new_max)
        max_score = new_max
        exp_sum = exp_sum * rescale + tl.sum(split_exp_sums * weights, axis=0)
        acc = acc * rescale + tl.sum(split_accs * weights[:, None], axis=0)
    offset = (row.to(tl.int64) * num_heads + head) * HEAD_DIM
    tl.store(out + offset + dims, (acc / exp_sum).to(out.dtype.element_ty), dims < HEAD_DIM)
