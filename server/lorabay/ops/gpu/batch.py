"""A step's rows, as the tables that the kernels read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, groupby
from operator import or_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorabay.ops import TokenChunk
from lorabay.ops.patch import ActiveModules

BLOCK_SIZE = 64
# Up to this many rows, adapters are applied in narrow segments.
FEW_ROWS = 256
NARROW_SEGMENT, WIDE_SEGMENT = 16, 64
PROMPT_TILE = 64
# The decodes' contexts are cut into about this many equal splits, unless those would be shorter
# than a block. So a few decodes fill the GPU, and a long one takes no longer than the others.
SPLITS = 64
MAX_GROUPS = 3  # of caches: all tokens, a window of them, and a recurrent state
NOTHING = ActiveModules(0, 0, 0)
_SHORT = 17  # so many tokens attend like decodes: a last one and its draft
_QUAD = 4  # int32s in 16 bytes. Triton would compile anew for a table that is less aligned
_TILE = 2 * _QUAD


class BatchShape(NamedTuple):
    """What a batch is padded to. Any two of one shape are the same views of the buffer."""

    rows: int
    spans: int  # where each token of a short one counts
    prompts: int  # those that are not short

    @staticmethod
    def of(spans: Sequence[TokenChunk]) -> "BatchShape":
        runs = [run for span in spans for run in _runs(span)]
        decodes = [len(run.starts) for run in runs if run.is_decoded]
        rows, prompts = sum(len(span.tokens) for span in spans), len(runs) - len(decodes)
        return BatchShape(rows, sum(decodes) + prompts, prompts)


class _Run(NamedTuple):
    """Tokens of a span that attend alike."""

    starts: range  # of its tiles
    seen: int  # all of them see up to this position, even if it lies ahead

    @property
    def is_decoded(self) -> bool:
        return self.starts.step == 1


@dataclass(frozen=True)
class Batch:
    """Views of one buffer. The padding of a table is at its end, and has a count of 0."""

    rows: int
    is_padded: bool
    reach: ActiveModules  # of all its adapters
    segment_rows: int
    tokens: Tensor
    positions: Tensor
    adapter_slots: Tensor
    rotary_rows: Tensor
    directories: Tensor  # where in `blocks` each row's directory is; -1 for padding
    segments: Tensor  # [first row, count, slot, expert]
    spans: Tensor  # [first row, count, first position, directory]
    # Attention's tiles: as a span, and then [the span's end, split, splits, `_Run.seen`].
    decodes: Tensor  # one for each split of each token of a short span
    prompts: Tensor  # the other spans, cut into runs of tokens
    joins: Tensor  # of the decodes with several splits: [row, count, first tile, 0]
    # Each span's directory, then its tables. For each cache group, a directory has how far from it
    # the group's table begins, and that table's last entry.
    blocks: Tensor


class Tables:
    def __init__(self, max_rows: int, longest: int, device: torch.device) -> None:
        per_row = 5 + 3 * _QUAD + 3 * _TILE + MAX_GROUPS * (2 + -(-longest // BLOCK_SIZE))
        size = max_rows * per_row + 5 * _QUAD + SPLITS * _TILE
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    @staticmethod
    def bytes_per_position(max_rows: int) -> int:
        return -(-max_rows * MAX_GROUPS * torch.int32.itemsize // BLOCK_SIZE)

    def fill(self, spans: Sequence[TokenChunk], shape: BatchShape | None = None) -> Batch:
        """One copy, queued behind the steps that read the last batch."""
        tokens, positions, adapter_slots, rotary_rows, directories = (list[int]() for _ in range(5))
        whole_spans, blocks = list[int](), list[int]()
        single, several = list[list[int]](), list[list[int]]()
        for span in spans:
            count, end = len(span.tokens), span.start + len(span.tokens)
            whole_spans += len(tokens), count, span.start, len(blocks)
            first_row, directory = len(tokens) - span.start, len(blocks)
            for run in _runs(span):
                # From the end, so that the tiles with the most to do start first.
                for start in reversed(run.starts):
                    own = min(run.starts.stop - start, run.starts.step)
                    tile = [first_row + start, own, start, directory, end, 0, 1, run.seen]
                    (single if run.is_decoded else several).append(tile)
            tokens += span.tokens
            positions += range(span.start, end)
            adapter_slots += [-1 if span.slot is None else span.slot] * count
            rotary_rows += range(span.start + span.rotary_shift, end + span.rotary_shift)
            directories += [len(blocks)] * count
            blocks += _directory_and_tables(span.blocks, -(-end // BLOCK_SIZE))

        rows = shape.rows if shape else len(tokens)
        segment_rows = WIDE_SEGMENT if rows > FEW_ROWS else NARROW_SEGMENT
        (decodes, joins), prompts = _splits(single), list(chain(*several))
        by_row = tokens, positions, adapter_slots, rotary_rows, directories
        by_entry = _segments(adapter_slots, segment_rows), whole_spans, decodes, prompts, joins
        widths = _QUAD, _QUAD, _TILE, _TILE, _QUAD
        if shape:
            for table, blank in zip(by_row, (0, 0, -1, 0, -1), strict=True):
                table += [blank] * (rows - len(table))
            for table, width, count in zip(
                by_entry, widths, _most(shape, segment_rows), strict=True
            ):
                assert len(table) <= count * width
                table += [0] * (count * width - len(table))

        numbers: list[int] = []
        views = []
        for table in (*by_row, *by_entry):
            views.append(self._buffer[len(numbers) : len(numbers) + len(table)])
            numbers += table + [0] * (-len(table) % _QUAD)
        views[len(by_row) :] = map(Tensor.view, views[len(by_row) :], [(-1, w) for w in widths])
        views.append(self._buffer[len(numbers) :])
        content = torch.from_numpy(np.array(numbers + blocks, np.int32))
        pinned = content.pin_memory() if self._buffer.is_cuda else content
        self._buffer[: len(content)].copy_(pinned, non_blocking=True)
        reach = reduce(
            or_, {span.active_modules for span in spans if span.slot is not None}, NOTHING
        )
        return Batch(rows, bool(shape), reach, segment_rows, *views)


def _most(shape: BatchShape, segment_rows: int) -> tuple[int, ...]:
    """Of segments, spans, tiles of decodes, tiles of prompts, and joins."""
    rows, spans, prompts = shape
    segments = min(spans + rows // segment_rows, rows)
    tiles = prompts and prompts + rows // PROMPT_TILE
    return segments, spans, spans + SPLITS, tiles, min(spans, SPLITS)


def _directory_and_tables(tables: Sequence[Sequence[int]], needed: int) -> list[int]:
    if len(tables) > MAX_GROUPS:
        raise ValueError(f"a GPU serves {MAX_GROUPS} kinds of cache, and not {len(tables)}")
    numbers = [0] * (2 * len(tables))
    for group, table in enumerate(tables):
        numbers[2 * group : 2 * group + 2] = len(numbers), table[-1]
        numbers += table[:needed]
    return numbers


def _segments(adapter_slots: list[int], limit: int) -> list[int]:
    segments: list[int] = []
    start = 0
    for slot, run in groupby(adapter_slots):
        end = start + len(list(run))
        for first in range(start, end, limit):
            segments += first, min(end - first, limit), slot, 0
        start = end
    return segments


def _runs(span: TokenChunk) -> Iterator[_Run]:
    start, end = span.start, span.start + len(span.tokens)
    for first, last in (*span.bidirectional, (end, end)):
        for stop, seen in ((min(first, end), 0), (min(last, end), min(last, end))):
            if stop > start:
                is_short = stop - start <= (_SHORT if start >= BLOCK_SIZE else 1)
                yield _Run(range(start, stop, 1 if is_short else PROMPT_TILE), seen)
                start = stop


def _splits(decodes: list[list[int]]) -> tuple[list[int], list[int]]:
    """Cuts tiles of one token into more, and gives their joins. The longest come first."""
    tiles, joins = list[int](), list[int]()
    length = max(sum(tile[2] + 1 for tile in decodes) / SPLITS, BLOCK_SIZE)
    for tile in sorted(decodes, key=lambda tile: -tile[2]):
        count = max(round((tile[2] + 1) / length), 1)
        if count > 1:
            joins += tile[0], count, len(tiles) // _TILE, 0
        for split in range(count):
            tiles += *tile[:5], split, count, tile[7]
    return tiles, joins
