"""A step's rows, as the tables that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from operator import or_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorabay.ops import Span
from lorabay.ops.patch import Reach

BLOCK_SIZE = 64
FEW_ROWS = 256  # a batch with more is wide
PROMPT_TILE = 64
# The decodes' contexts are cut into about this many equal splits, unless those would be shorter
# than a block. So a few decodes fill the GPU, and a long one takes no longer than the others.
SPLITS = 64
MAX_GROUPS = 3  # of caches: all tokens, a window of them, and a recurrent state
NOTHING = Reach(0, 0, 0)
_QUAD = 4  # int32s in 16 bytes. Triton would compile anew for a table that is less aligned
_TILE = 2 * _QUAD
_NO_SEGMENT = [0, 0, -1, 0]


class TileSize(NamedTuple):
    """The most that a tile holds, in which adapters are applied."""

    segments: int
    rows: int


NARROW_TILE, WIDE_TILE = TileSize(4, 16), TileSize(2, 32)


class Shape(NamedTuple):
    """What a batch is padded to. Any two of one shape are the same views of the buffer."""

    rows: int
    spans: int
    prompts: int  # the spans of more than one token


@dataclass(frozen=True)
class Batch:
    """Views of one buffer. The padding of a table is at its end, and has a count of 0."""

    rows: int
    is_wide: bool
    reach: Reach  # of all its adapters
    tile_size: TileSize
    tokens: Tensor
    positions: Tensor
    adapter_slots: Tensor
    rotary_rows: Tensor
    directories: Tensor  # where in `blocks` each row's directory is; -1 for padding
    tiles: Tensor  # of a few segments each: [first row, count, slot, expert]
    spans: Tensor  # [first row, count, first position, directory]
    # Attention's tiles: as a span, and then [the span's end, split, splits, 0].
    decodes: Tensor  # one for each split of a span of one token
    prompts: Tensor  # the other spans, cut into runs of tokens
    joins: Tensor  # of the decodes with several splits: [row, count, first tile, 0]
    # Each span's directory, then its tables. For each cache group, a directory has how far from it
    # the group's table begins, and that table's last entry.
    blocks: Tensor


class Tables:
    def __init__(self, max_rows: int, longest: int, device: torch.device) -> None:
        per_row = (
            5
            + (2 + NARROW_TILE.segments) * _QUAD
            + 3 * _TILE
            + MAX_GROUPS * (2 + -(-longest // BLOCK_SIZE))
        )
        size = max_rows * per_row + 5 * _QUAD + SPLITS * _TILE
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    @staticmethod
    def position_bytes(max_rows: int) -> int:
        return -(-max_rows * MAX_GROUPS * torch.int32.itemsize // BLOCK_SIZE)

    def fill(self, spans: Sequence[Span], shape: Shape | None = None) -> Batch:
        """One copy, queued behind the steps that read the last batch."""
        tokens, positions, adapter_slots, rotary_rows, directories = (list[int]() for _ in range(5))
        whole_spans, prompts, blocks = (list[int]() for _ in range(3))
        single = []
        for span in spans:
            count, end = len(span.tokens), span.start + len(span.tokens)
            whole_spans += len(tokens), count, span.start, len(blocks)
            if count == 1:
                single.append((len(tokens), end, len(blocks)))
            else:
                # From the end, so that the tiles with the most to do start first.
                for done in reversed(range(0, count, PROMPT_TILE)):
                    tile = len(tokens) + done, min(count - done, PROMPT_TILE), span.start + done
                    prompts += *tile, len(blocks), end, 0, 1, 0
            tokens += span.tokens
            positions += range(span.start, end)
            adapter_slots += [-1 if span.slot is None else span.slot] * count
            rotary_rows += range(span.start + span.rotary_shift, end + span.rotary_shift)
            directories += [len(blocks)] * count
            blocks += _directory_and_tables(span.blocks, -(-end // BLOCK_SIZE))

        rows = shape.rows if shape else len(tokens)
        segments, _ = size = WIDE_TILE if rows > FEW_ROWS else NARROW_TILE
        decodes, joins = _splits(single)
        by_row = tokens, positions, adapter_slots, rotary_rows, directories
        by_entry = _tiles(adapter_slots, *size), whole_spans, decodes, prompts, joins
        blanks = [_NO_SEGMENT * segments, *([0] * n for n in (_QUAD, _TILE, _TILE, _QUAD))]
        if shape:
            for table, blank in zip(by_row, (0, 0, -1, 0, -1), strict=True):
                table += [blank] * (rows - len(table))
            for table, entry, count in zip(by_entry, blanks, _most(shape, *size), strict=True):
                assert len(table) <= count * len(entry)
                table += entry * (count - len(table) // len(entry))

        numbers: list[int] = []
        views = []
        for table in (*by_row, *by_entry):
            views.append(self._buffer[len(numbers) : len(numbers) + len(table)])
            numbers += table + [0] * (-len(table) % _QUAD)
        shapes = [(-1, segments, _QUAD), *((-1, len(entry)) for entry in blanks[1:])]
        views[len(by_row) :] = map(Tensor.view, views[len(by_row) :], shapes)
        views.append(self._buffer[len(numbers) :])
        content = torch.from_numpy(np.array(numbers + blocks, np.int32))
        pinned = content.pin_memory() if self._buffer.is_cuda else content
        self._buffer[: len(content)].copy_(pinned, non_blocking=True)
        reach = reduce(or_, {span.reach for span in spans if span.slot is not None}, NOTHING)
        return Batch(rows, rows > FEW_ROWS, reach, size, *views)


def _most(shape: Shape, segments: int, tile_rows: int) -> tuple[int, ...]:
    """Of tiles, spans, decodes, prompts and joins."""
    rows, spans, prompts = shape
    # A tile ends because its rows are full, or because it holds the ends of that many spans.
    tiles = min(-(-rows // tile_rows) + spans // segments, -(-rows // segments))
    return (
        tiles,
        spans,
        spans + SPLITS,
        prompts and prompts + rows // PROMPT_TILE,
        min(spans, SPLITS),
    )


def _directory_and_tables(tables: Sequence[Sequence[int]], needed: int) -> list[int]:
    if len(tables) > MAX_GROUPS:
        raise ValueError(f"a GPU serves {MAX_GROUPS} kinds of cache, and not {len(tables)}")
    numbers = [0] * (2 * len(tables))
    for group, table in enumerate(tables):
        numbers[2 * group : 2 * group + 2] = len(numbers), table[-1]
        numbers += table[:needed]
    return numbers


def _tiles(adapter_slots: list[int], segments: int, tile_rows: int) -> list[int]:
    tiles, row, room, size = list[int](), 0, tile_rows, segments * _QUAD
    for slot, run in groupby(adapter_slots):
        end = row + len(list(run))
        while row < end:
            count = min(end - row, room)
            tiles += row, count, slot, 0
            row, room = row + count, room - count
            if not room or not len(tiles) % size or row == len(adapter_slots):
                tiles += _NO_SEGMENT * (-len(tiles) % size // _QUAD)
                room = tile_rows
    return tiles


def _splits(decodes: list[tuple[int, int, int]]) -> tuple[list[int], list[int]]:
    """The tiles and the joins, for each decode's row, end and directory."""
    tiles, joins = list[int](), list[int]()
    length = max(sum(end for _, end, _ in decodes) / SPLITS, BLOCK_SIZE)
    counts = [max(round(end / length), 1) for _, end, _ in decodes]
    longest_first = sorted(zip(decodes, counts, strict=True), key=lambda x: -x[0][1] / x[1])
    for (row, end, directory), count in longest_first:
        if count > 1:
            joins += row, count, len(tiles) // _TILE, 0
        for split in range(count):
            tiles += row, 1, end - 1, directory, end, split, count, 0
    return tiles, joins
