"""Paged attention. A KV block is [keys and values, KEYS heads, BLOCK_SIZE tokens, SIZE]."""

import math

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.batch import block_table
from lorabay.ops.gpu.kernels.overlap import wait

# In place of minus infinity, which less itself is not a number.
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept as powers of two, which are cheaper
# What follows a split's sums: its highest score and its total weight, padded to 16 bytes.
STATISTICS = tl.constexpr(4)


@triton.jit(do_not_specialize=["cache_group"])
def rotate_and_store(
    qkv,  # [rows, QUERIES + 2 KEYS, SIZE]
    queries,  # [rows, QUERIES, SIZE]
    cache,
    rotary,  # [positions, ROTATED], or None
    positions,
    rotary_rows,
    directories,
    blocks,
    cache_group,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,  # 0 in a layer that reads another's
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    directory, position = tl.load(directories + row), tl.load(positions + row)
    if directory < 0:
        wait()
        return
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    is_valid = (heads < QUERIES + 2 * KEYS) & (dims < SIZE)
    block = tl.load(block_table(blocks + directory, cache_group) + position // BLOCK_SIZE)
    half: tl.constexpr = ROTATED // 2
    if rotary is not None:
        angles = rotary + tl.load(rotary_rows + row).to(tl.int64) * ROTATED + dims % half
        cos, sin = tl.load(angles), tl.load(angles + half)
    wait()
    source = qkv + (row * (QUERIES + 2 * KEYS) + heads) * SIZE
    y = tl.load(source + dims, is_valid, 0).to(tl.float32)
    if rotary is not None:
        is_rotated = (heads < QUERIES + KEYS) & (dims < ROTATED)
        partner = tl.load(source + (dims + half) % ROTATED, is_rotated, 0).to(tl.float32)
        y = tl.where(is_rotated, y * cos + partner * tl.where(dims < half, -sin, sin), y)
    narrowed = y.to(cache.dtype.element_ty)
    tl.store(
        queries + (row * QUERIES + heads) * SIZE + dims, narrowed, is_valid & (heads < QUERIES)
    )
    line = (block.to(tl.int64) * 2 * KEYS + heads - QUERIES) * BLOCK_SIZE + position % BLOCK_SIZE
    tl.store(cache + line * SIZE + dims, narrowed, is_valid & (heads >= QUERIES))


@triton.jit(do_not_specialize=["cache_group"])
def attend(
    queries,
    cache,
    out,  # [rows, KEYS * GROUP, SIZE]
    partials,  # for decodes: [tiles, KEYS * GROUP, SIZE + STATISTICS], or None
    tiles,
    blocks,
    cache_group,
    sinks,  # [KEYS * GROUP], or None
    scale,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,  # the query heads that share a key head
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PER_TILE: tl.constexpr,  # the programs that share a tile's queries
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
):
    """A tile is consecutive tokens of one request, and a query is one head of one of them."""
    index, key_head = tl.program_id(0) // (PER_TILE * KEYS), tl.program_id(0) // PER_TILE % KEYS
    tile, first_query = tiles + 8 * index, tl.program_id(0) % PER_TILE * BLOCK_QUERIES
    first_row, count, start = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    directory, seen = tl.load(tile + 3), tl.load(tile + (7 if IS_CAUSAL else 4))
    split, splits = tl.load(tile + 5), tl.load(tile + 6)
    if first_query >= count * GROUP:
        wait()
        return
    numbers, dims = first_query + tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIMS)[None, :]
    tokens, heads = numbers // GROUP, key_head * GROUP + numbers % GROUP
    is_query = tokens < count
    places = ((first_row.to(tl.int64) + tokens) * KEYS * GROUP + heads)[:, None] * SIZE + dims
    is_place = is_query[:, None] & (dims < SIZE)

    positions, first = (start + tokens)[:, None], start + first_query // GROUP
    context = tl.maximum(
        start + tl.minimum(count, tl.cdiv(first_query + BLOCK_QUERIES, GROUP)), seen
    )
    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(first + 1 - WINDOW, 0) // BLOCK_KEYS
    runs = tl.cdiv(context, BLOCK_KEYS) - oldest
    begin, end = oldest + runs * split // splits, oldest + runs * (split + 1) // splits

    highest = tl.full((BLOCK_QUERIES,), _LOWEST, tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    if sinks is not None:  # the first split has seen them already
        sink = tl.maximum(tl.load(sinks + heads) * _LOG2_E, highest)
        highest, total = tl.where(split == 0, sink, highest), tl.where(split == 0, 1.0, total)
    state = highest, total, tl.zeros((BLOCK_QUERIES, BLOCK_DIMS), tl.float32)
    own_blocks = block_table(blocks + directory, cache_group)
    wait()
    q = tl.load(queries + places, is_place, 0)
    given = q, cache + key_head * BLOCK_SIZE * SIZE, own_blocks, scale, positions, seen, context
    # A prompt's time goes into arithmetic, and most of its keys need no mask.
    if partials is None and WINDOW is None:
        unmasked = tl.maximum(first + 1, seen) // BLOCK_KEYS
        state = _visit(
            state, given, begin, unmasked, KEYS, SIZE, None, CAP, False, BLOCK_SIZE, BLOCK_KEYS
        )
        begin = unmasked
    highest, total, mixed = _visit(
        state, given, begin, end, KEYS, SIZE, WINDOW, CAP, True, BLOCK_SIZE, BLOCK_KEYS
    )

    if partials is not None:  # noqa: SIM102 (the compiler decides this one)
        if splits > 1:
            own = partials + (index * KEYS * GROUP + heads) * (SIZE + STATISTICS)
            tl.store(own[:, None] + dims, mixed, is_place)
            tl.store(own + SIZE, highest, is_query)
            tl.store(own + SIZE + 1, total, is_query)
            return
    divisor = tl.where(is_query, total, 1)[:, None]
    tl.store(out + places, (mixed / divisor).to(out.dtype.element_ty), is_place)


@triton.jit
def _visit(
    state,
    given,
    begin,
    end,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    IS_MASKED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """The online softmax over some runs of keys."""
    highest, total, mixed = state
    q, cache, own_blocks, scale, positions, seen, context = given
    offsets, dims = tl.arange(0, BLOCK_KEYS), tl.arange(0, q.shape[1])[None, :]
    for run in range(begin, end):
        first_key = run * BLOCK_KEYS
        block = tl.load(own_blocks + first_key // BLOCK_SIZE).to(tl.int64)
        first_line = block * 2 * KEYS * BLOCK_SIZE + first_key % BLOCK_SIZE
        keys, is_key = cache + first_line * SIZE + (offsets[:, None] * SIZE + dims), dims < SIZE
        if IS_MASKED:  # what lies beyond the context may be anything that an earlier request left
            is_key &= (first_key + offsets < context)[:, None]
        scores = tl.dot(q, tl.trans(tl.load(keys, is_key, 0)), input_precision="ieee")
        factor = scale * _LOG2_E
        if CAP is not None:
            scores, factor = 2 * tl.sigmoid(scores * (scale * 2 / CAP)) - 1, CAP * _LOG2_E
        if IS_MASKED:
            own = (first_key + offsets)[None, :]
            is_seen = own <= tl.maximum(positions, seen - 1)
            if WINDOW is not None:
                is_seen &= own > positions - WINDOW
            scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, axis=1) * factor)
        weights, decay = tl.exp2(scores * factor - higher[:, None]), tl.exp2(highest - higher)
        v = tl.load(keys + KEYS * BLOCK_SIZE * SIZE, is_key, 0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        highest, total = higher, total * decay + tl.sum(weights, axis=1)
    return highest, total, mixed


@triton.jit
def join_splits(
    partials,
    out,
    joins,
    SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
):
    join, head, heads = joins + 4 * tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, splits, first_tile = tl.load(join), tl.load(join + 1), tl.load(join + 2)
    wait()
    if splits == 0:
        return
    dims = tl.arange(0, BLOCK_DIMS)
    highest, total = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32)
    mixed = tl.zeros((BLOCK_DIMS,), tl.float32)
    for done in range(0, splits, BLOCK_SPLITS):
        numbers = done + tl.arange(0, BLOCK_SPLITS)
        own = partials + ((first_tile + numbers) * heads + head) * (SIZE + STATISTICS)
        is_split = numbers < splits
        scores, totals = (
            tl.load(own + SIZE, is_split, _LOWEST),
            tl.load(own + SIZE + 1, is_split, 0),
        )
        sums = tl.load(own[:, None] + dims[None, :], is_split[:, None] & (dims < SIZE)[None, :], 0)
        higher = tl.maximum(highest, tl.max(scores, axis=0))
        weights, decay = tl.exp2(scores - higher), tl.exp2(highest - higher)
        highest, total = higher, total * decay + tl.sum(totals * weights, axis=0)
        mixed = mixed * decay + tl.sum(sums * weights[:, None], axis=0)
    place = (row.to(tl.int64) * heads + head) * SIZE
    tl.store(out + place + dims, (mixed / total).to(out.dtype.element_ty), dims < SIZE)
