"""Describes a step's tokens to the kernels, as int32 tables in one device buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, groupby
from operator import or_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorabay.ops import TokenChunk, count_tokens
from lorabay.ops.patch import ActiveModules

BLOCK_SIZE = 64
# In a batch of up to this many tokens, reading the weights takes longer than multiplying them.
SMALL_BATCH_TOKENS = 256
SEGMENT_ROWS = 16  # the most rows in a segment
PREFILL_TILE = 64
# The decodes' contexts are cut into about this many equal splits, unless those would be shorter
# than a block. So a few decodes fill the GPU, and a long one takes no longer than the others.
DECODE_SPLITS = 64
MAX_CACHE_GROUPS = 3  # full attention, a sliding window, and a recurrent state
NO_ACTIVE_MODULES = ActiveModules(0, 0, 0)
# Up to this many tokens attend one by one, like decodes: a sampled token and its draft tokens.
_MAX_DECODE_TOKENS = 17
# The int32s in 16 bytes. Triton would recompile a kernel for a table that is less aligned.
_ALIGNMENT = 4
_ENTRY_FIELDS = 4  # in a segment, a chunk or a merge
_TILE_FIELDS = 8


class BatchShape(NamedTuple):
    """The size that a batch is padded to. Batches of one shape are the same views of the buffer."""

    num_tokens: int
    num_chunks: int  # the prefills, plus the tokens that attend like decodes
    num_prefills: int

    @staticmethod
    def of(chunks: Sequence[TokenChunk]) -> "BatchShape":
        """Returns the smallest shape that holds these chunks."""
        num_decodes = 0
        num_prefills = 0
        for chunk in chunks:
            for run in _attention_runs(chunk):
                if run.is_decode:
                    num_decodes += len(run.tile_starts)
                else:
                    num_prefills += 1
        return BatchShape(count_tokens(chunks), num_decodes + num_prefills, num_prefills)

    def holds(self, needed: "BatchShape") -> bool:
        return (
            self.num_tokens >= needed.num_tokens
            and self.num_chunks >= needed.num_chunks
            and self.num_prefills >= needed.num_prefills
        )


class _AttentionRun(NamedTuple):
    """Consecutive tokens of a chunk that are all causal, or all in one bidirectional span."""

    tile_starts: range  # the position at which each of its tiles starts
    visible_end: int  # all of its tokens attend up to this position, even if it lies ahead

    @property
    def is_decode(self) -> bool:
        return self.tile_starts.step == 1


@dataclass(frozen=True)
class Batch:
    """A step's tables, as views of one buffer. Padding entries come last, and have a count of 0."""

    num_tokens: int  # with the padding
    is_padded: bool
    active_modules: ActiveModules  # the union over all of its adapters

    # These have an entry for each token.
    token_ids: Tensor
    positions: Tensor
    adapter_slots: Tensor  # -1 for the base model
    rotary_rows: Tensor
    header_offsets: Tensor  # where its chunk's header is in `block_tables`; -1 for padding

    segments: Tensor  # runs of one adapter: [first row, count, slot, expert]
    num_segments: Tensor  # one number, which leaves out the padding
    chunks: Tensor  # [first row, count, first position, header offset]
    # An attention tile is like a chunk, plus [the chunk's end, split, splits, visible end].
    decode_tiles: Tensor  # one for each split of each token that attends like a decode
    prefill_tiles: Tensor  # the other tokens, up to PREFILL_TILE at a time
    merges: Tensor  # one for each decode with several splits: [row, splits, first tile, 0]
    # For each chunk a header, and then its block tables. For each cache group, the header holds
    # the offset from the header to that group's table, and the table's last entry.
    block_tables: Tensor


class BatchBuffer:
    """The device buffer that each step's `Batch` is written to."""

    def __init__(self, max_num_tokens: int, max_model_len: int, device: torch.device) -> None:
        max_blocks = -(-max_model_len // BLOCK_SIZE)
        per_token = 5 + 3 * _ENTRY_FIELDS + 3 * _TILE_FIELDS + MAX_CACHE_GROUPS * (2 + max_blocks)
        size = max_num_tokens * per_token + 6 * _ALIGNMENT + DECODE_SPLITS * _TILE_FIELDS
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    @staticmethod
    def bytes_per_position(max_num_tokens: int) -> int:
        """Returns how much the buffer grows for each token of `max_model_len`."""
        return -(-max_num_tokens * MAX_CACHE_GROUPS * torch.int32.itemsize // BLOCK_SIZE)

    def fill(self, chunks: Sequence[TokenChunk], shape: BatchShape | None = None) -> Batch:
        """Builds the tables for these chunks, padded to `shape` if one is given."""
        token_ids: list[int] = []
        positions: list[int] = []
        adapter_slots: list[int] = []
        rotary_rows: list[int] = []
        header_offsets: list[int] = []
        chunk_table: list[int] = []
        block_tables: list[int] = []
        decodes: list[list[int]] = []
        prefills: list[list[int]] = []
        for chunk in chunks:
            length = len(chunk.tokens)
            end = chunk.start + length
            header_offset = len(block_tables)
            position_to_row = len(token_ids) - chunk.start
            chunk_table += len(token_ids), length, chunk.start, header_offset
            for run in _attention_runs(chunk):
                tiles = decodes if run.is_decode else prefills
                # Later tiles have more to do, so they should start first.
                for start in reversed(run.tile_starts):
                    row = position_to_row + start
                    count = min(run.tile_starts.stop - start, run.tile_starts.step)
                    tiles.append([row, count, start, header_offset, end, 0, 1, run.visible_end])
            token_ids += chunk.tokens
            positions += range(chunk.start, end)
            adapter_slots += [-1 if chunk.slot is None else chunk.slot] * length
            rotary_rows += range(chunk.start + chunk.rotary_shift, end + chunk.rotary_shift)
            header_offsets += [header_offset] * length
            block_tables += _header_and_tables(chunk.blocks, -(-end // BLOCK_SIZE))

        num_tokens = shape.num_tokens if shape else len(token_ids)
        segments = _segments(adapter_slots)
        num_segments = len(segments) // _ENTRY_FIELDS
        decode_tiles, merges = _split_decodes(decodes)
        prefill_tiles = list(chain(*prefills))
        if shape:
            _pad(token_ids, num_tokens)
            _pad(positions, num_tokens)
            _pad(adapter_slots, num_tokens, -1)
            _pad(rotary_rows, num_tokens)
            _pad(header_offsets, num_tokens, -1)
            # Each of these tables gets the most entries that a batch of this shape can need.
            max_segments = min(shape.num_chunks + num_tokens // SEGMENT_ROWS, num_tokens)
            max_prefill_tiles = 0
            if shape.num_prefills:
                max_prefill_tiles = shape.num_prefills + num_tokens // PREFILL_TILE
            _pad(segments, max_segments * _ENTRY_FIELDS)
            _pad(chunk_table, shape.num_chunks * _ENTRY_FIELDS)
            _pad(decode_tiles, (shape.num_chunks + DECODE_SPLITS) * _TILE_FIELDS)
            _pad(prefill_tiles, max_prefill_tiles * _TILE_FIELDS)
            _pad(merges, min(shape.num_chunks, DECODE_SPLITS) * _ENTRY_FIELDS)

        content: list[int] = []

        def append(table: list[int]) -> Tensor:
            """Appends a table to the content, and returns the view that will hold it."""
            view = self._buffer[len(content) : len(content) + len(table)]
            content.extend(table + [0] * (-len(table) % _ALIGNMENT))
            return view

        module_sets = {chunk.active_modules for chunk in chunks if chunk.slot is not None}
        batch = Batch(
            num_tokens=num_tokens,
            is_padded=bool(shape),
            active_modules=reduce(or_, module_sets, NO_ACTIVE_MODULES),
            token_ids=append(token_ids),
            positions=append(positions),
            adapter_slots=append(adapter_slots),
            rotary_rows=append(rotary_rows),
            header_offsets=append(header_offsets),
            segments=append(segments).view(-1, _ENTRY_FIELDS),
            num_segments=append([num_segments]),
            chunks=append(chunk_table).view(-1, _ENTRY_FIELDS),
            decode_tiles=append(decode_tiles).view(-1, _TILE_FIELDS),
            prefill_tiles=append(prefill_tiles).view(-1, _TILE_FIELDS),
            merges=append(merges).view(-1, _ENTRY_FIELDS),
            block_tables=self._buffer[len(content) :],  # last, as only its length is not padded
        )
        self._upload(content + block_tables)
        return batch

    def _upload(self, content: list[int]) -> None:
        """Queues one copy to the device, behind the steps that still read the previous batch."""
        host = torch.from_numpy(np.array(content, np.int32))
        if self._buffer.is_cuda:
            host = host.pin_memory()
        self._buffer[: len(host)].copy_(host, non_blocking=True)


def _pad(table: list[int], length: int, value: int = 0) -> None:
    assert len(table) <= length
    table += [value] * (length - len(table))


def _header_and_tables(tables: Sequence[Sequence[int]], num_blocks: int) -> list[int]:
    """Returns one chunk's part of `Batch.block_tables`."""
    if len(tables) > MAX_CACHE_GROUPS:
        raise ValueError(f"a GPU serves {MAX_CACHE_GROUPS} kinds of cache, and not {len(tables)}")
    content = [0] * (2 * len(tables))
    for group, table in enumerate(tables):
        content[2 * group] = len(content)
        content[2 * group + 1] = table[-1]
        content += table[:num_blocks]
    return content


def _segments(adapter_slots: list[int]) -> list[int]:
    """Cuts each run of tokens with one adapter into segments of at most SEGMENT_ROWS."""
    segments: list[int] = []
    start = 0
    for slot, run in groupby(adapter_slots):
        end = start + len(list(run))
        for first_row in range(start, end, SEGMENT_ROWS):
            segments += first_row, min(end - first_row, SEGMENT_ROWS), slot, 0
        start = end
    return segments


def _attention_runs(chunk: TokenChunk) -> Iterator[_AttentionRun]:
    """Cuts a chunk at the edges of its bidirectional spans."""
    start = chunk.start
    end = chunk.start + len(chunk.tokens)
    # The empty span at the end yields the causal tokens after the last real one.
    for span_start, span_end in (*chunk.bidirectional, (end, end)):
        causal = (min(span_start, end), 0)
        bidirectional = (min(span_end, end), min(span_end, end))
        for stop, visible_end in (causal, bidirectional):
            if stop > start:
                is_decode = stop - start <= (_MAX_DECODE_TOKENS if start >= BLOCK_SIZE else 1)
                tile_tokens = 1 if is_decode else PREFILL_TILE
                yield _AttentionRun(range(start, stop, tile_tokens), visible_end)
                start = stop


def _split_decodes(decodes: list[list[int]]) -> tuple[list[int], list[int]]:
    """Splits one-token tiles by their context length, longest first. Returns tiles and merges."""
    tiles: list[int] = []
    merges: list[int] = []
    split_length = max(sum(tile[2] + 1 for tile in decodes) / DECODE_SPLITS, BLOCK_SIZE)
    for decode in sorted(decodes, key=lambda tile: -tile[2]):
        row, count, position, header_offset, end, _, _, visible_end = decode
        num_splits = max(round((position + 1) / split_length), 1)
        if num_splits > 1:
            merges += row, num_splits, len(tiles) // _TILE_FIELDS, 0
        for split in range(num_splits):
            tiles += row, count, position, header_offset, end, split, num_splits, visible_end
    return tiles, merges
