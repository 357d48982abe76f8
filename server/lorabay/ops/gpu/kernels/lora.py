"""Applies each segment's adapter to the base product of a fused linear layer.

A segment is some neighbouring rows of one adapter, and a tile is a few neighbouring segments of one
expert. A dense layer is expert 0. The parts of a layer, such as q, k and v, are consecutive sites.
Programs take turns with the tiles, along the grid's second axis, until they meet an empty one.
"""

import triton
import triton.language as tl

from lorabay.ops.gpu.kernels.overlap import idle, wait
from lorabay.ops.gpu.kernels.products import project
from lorabay.ops.gpu.kernels.rowwise import activated
from lorabay.ops.gpu.kernels.table import (
    BIAS,
    GAIN,
    RANK,
    REPLACED,
    ROWS,
    field,
    find_a,
    find_b,
    find_entry,
    find_replaced,
    load_b,
    lora_scale,
    tensor,
    vector_or,
)

POLICY = tl.constexpr("")
RANK_STEP = tl.constexpr(16)


@triton.jit(do_not_specialize=["tile_count", "first_site", "sites"])
def shrink(
    x,  # [rows, INPUTS]
    shrunk,  # [rows, PARTS, SPLITS, BUFFERED], float32
    tiles,  # [tile_count, SEGMENTS, 4]
    tile_count,
    arena,
    table,
    first_site,
    sites,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BUFFERED: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """scale · x Aᵀ. Programs share the inputs, and `expand` adds their sums in a fixed order."""
    program, index = tl.program_id(0), tl.program_id(1)
    part, split, own = program % PARTS, program // PARTS % SPLITS, program // (PARTS * SPLITS)
    steps: tl.constexpr = (INPUTS + SPLITS * BLOCK_INPUTS - 1) // (SPLITS * BLOCK_INPUTS)
    first, offsets = split * steps * BLOCK_INPUTS, tl.arange(0, BLOCK_ROWS)
    goes_on = True
    while goes_on:
        first_row, count, slot, expert = _segment(tiles + index * (4 * SEGMENTS), own)
        index, goes_on = _following(tiles, index, tile_count, SEGMENTS)
        entry = find_entry(table, slot, first_site + part, sites)
        rank, scale = field(entry, slot, RANK).to(tl.int32), lora_scale(entry, slot)
        a = find_a(arena, entry, slot, expert, x.dtype.element_ty)
        rows, is_row = first_row.to(tl.int64) + offsets, offsets < count
        out = shrunk + ((rows * PARTS + part) * SPLITS + split) * BUFFERED
        for done in tl.range(0, tl.minimum(rank, BUFFERED), RANK_STEP, num_stages=1):
            ranks = done + tl.arange(0, RANK_STEP)
            is_rank = ranks < rank
            if steps == 1:  # A then loads while the last kernel runs
                inputs = (first + tl.arange(0, BLOCK_INPUTS))[None, :]
                is_input = inputs < INPUTS
                right = tl.load(
                    a + ranks[:, None] * INPUTS + inputs, is_rank[:, None] & is_input, 0
                )
                wait()
                left = tl.load(x + rows[:, None] * INPUTS + inputs, is_row[:, None] & is_input, 0)
                sums = tl.dot(left, tl.trans(right), input_precision="ieee")
            else:
                wait()
                sums = project(
                    x, rows, is_row, a, ranks, is_rank, first, steps, INPUTS, BLOCK_INPUTS
                )
            tl.store(out[:, None] + ranks[None, :], sums * scale, is_row[:, None])
    idle()


@triton.jit(do_not_specialize=["tile_count", "first_site", "sites"])
def expand(
    x,
    shrunk,
    out,  # [rows, width]: the base product, without its bias
    result,  # [rows, half] with an ACTIVATION, or None
    bias,  # [experts, width]: the base model's, or None
    tiles,
    tile_count,
    arena,
    table,
    first_site,
    sites,
    second,  # where that part starts. One that is absent starts at `width`
    third,
    width,
    half,  # of it, with an ACTIVATION
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BUFFERED: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    IS_LEAN: tl.constexpr,  # no adapter has more here than a product of the ranks that are buffered
    ACTIVATION: tl.constexpr,  # gated, or None
):
    """Everything else in a patch: in place, or with the activation that follows."""
    block, index = tl.program_id(0), tl.program_id(1)
    # A strip is some columns of one part: the part, its start, and the columns counted from there.
    if ACTIVATION is None:
        second_block = tl.cdiv(second, BLOCK_COLUMNS)
        third_block = second_block + tl.cdiv(third - second, BLOCK_COLUMNS)
        part = (block >= second_block).to(tl.int32) + (block >= third_block).to(tl.int32)
        block -= _of(part, 0, second_block, third_block)
        columns = block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        is_column = columns < _of(part, second, third - second, width - third)
        strips = ((part, _of(part, 0, second, third), columns),)
    else:  # the second half is a part of its own, or the rest of the only one
        columns = block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        is_column = columns < half
        strips = ((0, 0, columns), (1, half, columns) if PARTS == 2 else (0, 0, half + columns))

    goes_on = True
    while goes_on:
        tile = tiles + index * (4 * SEGMENTS)
        index, goes_on = _following(tiles, index, tile_count, SEGMENTS)
        first_row, _, _, expert = _segment(tile, 0)
        segments, count = (), 0
        for number in tl.static_range(SEGMENTS):
            _, own_count, slot, _ = _segment(tile, number)
            segments += ((slot, count, count + own_count),)
            count += own_count
        factors, highest = (), 0
        for strip in tl.static_range(len(strips)):
            own = ()
            for number in tl.static_range(SEGMENTS):
                entry = find_entry(table, segments[number][0], first_site + strips[strip][0], sites)
                own += (find_b(arena, entry, segments[number][0], expert, x.dtype.element_ty),)
                highest = tl.maximum(highest, own[number][2])
            factors += (own,)
        is_plain: tl.constexpr = IS_LEAN and ACTIVATION is None and bias is None
        if (highest if is_plain else count) > 0:
            offsets = tl.arange(0, BLOCK_ROWS)
            rows = first_row.to(tl.int64) + offsets
            is_place = (offsets < count)[:, None] & is_column[None, :]
            wait()
            products, ys = (), ()
            for strip in tl.static_range(len(strips)):
                places = rows[:, None] * width + (strips[strip][1] + strips[strip][2])[None, :]
                products += (tl.load(out + places, is_place, 0),)
            buffered = shrunk + rows * (PARTS * SPLITS * BUFFERED)
            updates = _updates(buffered, strips, segments, factors, highest, SPLITS, BUFFERED)
            for strip in tl.static_range(len(strips)):
                own_part, start, own_columns = strips[strip]
                product, shift = products[strip].to(tl.float32), tl.zeros(columns.shape, tl.float32)
                y = product + updates[strip]
                if bias is not None:
                    shift = tl.load(bias + expert * width + start + own_columns, is_column, 0)
                    y += shift[None, :]
                if not IS_LEAN:
                    site, sums = (
                        (table, first_site + own_part, sites),
                        (product, updates[strip], shift),
                    )
                    for each in range(SEGMENTS):
                        y = _with_extras(
                            y,
                            x,
                            rows,
                            own_columns,
                            _segment(tile, each),
                            arena,
                            site,
                            sums,
                            INPUTS,
                            BUFFERED,
                        )
                ys += (y,)
            if ACTIVATION is None:
                target = out + rows[:, None] * width + (strips[0][1] + columns)[None, :]
                tl.store(target, ys[0].to(out.dtype.element_ty), is_place)
            else:
                target = result + rows[:, None] * half + columns[None, :]
                tl.store(
                    target, activated(ys[0], ys[1], ACTIVATION).to(x.dtype.element_ty), is_place
                )
    idle()


@triton.jit
def _updates(
    buffered, strips, segments, factors, highest, SPLITS: tl.constexpr, BUFFERED: tl.constexpr
):
    """B times what `shrink` has left, for each strip. All loads begin before any is waited for."""
    updates = ()
    for strip in tl.static_range(len(strips)):
        updates += (tl.zeros((buffered.shape[0], strips[strip][2].shape[0]), tl.float32),)
    for done in range(0, tl.minimum(highest, BUFFERED), RANK_STEP):
        loaded, added = (), ()
        for strip in tl.static_range(len(strips)):
            own = buffered + strips[strip][0] * (SPLITS * BUFFERED)
            loaded += (
                _load(own, factors[strip], segments, done, strips[strip][2], SPLITS, BUFFERED),
            )
        for strip in tl.static_range(len(strips)):
            added += (_multiply(updates[strip], loaded[strip], segments),)
        updates = added
    return updates


@triton.jit
def _load(buffered, factors, segments, done, columns, SPLITS: tl.constexpr, BUFFERED: tl.constexpr):
    """Some ranks of what `shrink` has left for each row, and of each segment's B."""
    offsets, ranks = tl.arange(0, buffered.shape[0]), done + tl.arange(0, RANK_STEP)
    own_ranks, bs = tl.zeros(offsets.shape, tl.int32), ()
    for index in tl.static_range(len(segments)):
        own_ranks = tl.where(_is_in(offsets, segments[index]), factors[index][2], own_ranks)
        bs += (load_b(factors[index], ranks, columns),)
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[None, :, None]
    places = buffered[:, None, None] + (splits * BUFFERED + ranks[None, None, :])
    is_stored = (own_ranks > done)[:, None, None] & (splits < SPLITS)
    sums = tl.sum(tl.load(places, is_stored, 0), axis=1)
    return sums.to(bs[0].dtype), bs


@triton.jit
def _multiply(update, loaded, segments):
    """A row takes only its own adapter's product, as another's may not be finite."""
    sums, bs = loaded
    offsets = tl.arange(0, sums.shape[0])[:, None]
    for index in tl.static_range(len(segments)):
        own = tl.dot(sums, bs[index], update, input_precision="ieee")
        update = tl.where(_is_in(offsets, segments[index]), own, update) if len(bs) > 1 else own
    return update


@triton.jit
def _with_extras(
    lean, x, rows, columns, segment, arena, site, sums, INPUTS: tl.constexpr, BUFFERED: tl.constexpr
):
    """Gives one segment's rows all that their patch has."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    steps: tl.constexpr = (INPUTS + 31) // 32
    first_row, count, slot, expert = segment
    y, update, shift = sums
    entry = find_entry(site[0], slot, site[1], site[2])
    is_row = (rows >= first_row) & (rows < first_row + count)
    if field(entry, slot, REPLACED) > 0:
        found, is_found = find_replaced(arena, entry, columns)
        if tl.max(is_found.to(tl.int32), axis=0) > 0:
            own = tensor(arena, tl.load(entry + ROWS), DTYPE)
            anew = project(x, rows, is_row, own, found, is_found, 0, steps, INPUTS, 32)
            y = tl.where(is_found[None, :], anew, y)
    y += update
    # No buffer fits every rank. Each program shrinks the rest for itself: slow, but right.
    rank = field(entry, slot, RANK).to(tl.int32)
    for done in range(BUFFERED, rank, RANK_STEP):
        a, ranks = find_a(arena, entry, slot, expert, DTYPE), done + tl.arange(0, RANK_STEP)
        more = project(x, rows, is_row, a, ranks, ranks < rank, 0, steps, INPUTS, 32)
        b = load_b(find_b(arena, entry, slot, expert, DTYPE), ranks, columns)
        y = tl.dot((more * lora_scale(entry, slot)).to(DTYPE), b, y, input_precision="ieee")
    y *= vector_or(1.0, arena, entry, slot, GAIN, columns)[None, :]
    y += vector_or(shift, arena, entry, slot, BIAS, columns)[None, :]
    return tl.where(is_row[:, None], y, lean)


@triton.jit
def _following(tiles, index, tile_count, SEGMENTS: tl.constexpr):
    """This program's next tile, and whether that has any rows."""
    index += tl.num_programs(1)
    return index, tl.load(tiles + index * (4 * SEGMENTS) + 1, index < tile_count, 0) > 0


@triton.jit
def _segment(segments, index):
    own = segments + 4 * index
    return (
        tl.load(own, eviction_policy=POLICY),
        tl.load(own + 1, eviction_policy=POLICY),
        tl.load(own + 2, eviction_policy=POLICY),
        tl.load(own + 3, eviction_policy=POLICY),
    )


@triton.jit
def _is_in(offsets, segment):
    return (offsets >= segment[1]) & (offsets < segment[2])


@triton.jit
def _of(part, first, second, third):
    return tl.where(part == 0, first, tl.where(part == 1, second, third))
