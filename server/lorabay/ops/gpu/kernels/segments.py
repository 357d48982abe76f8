"""Reads a batch's segments. A segment is a few adjacent rows with one adapter and one expert."""

from typing import NamedTuple

import triton
import triton.language as tl

from lorabay.ops.gpu import batch

SEGMENT_ROWS = tl.constexpr(batch.SEGMENT_ROWS)


class Segment(NamedTuple):
    first_row: tl.tensor
    num_rows: tl.tensor
    slot: tl.tensor
    expert: tl.tensor  # 0 in a dense layer


@triton.jit
def load_segment(segments, index):
    fields = segments + 4 * index
    return Segment(tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3))


@triton.jit
def segment_rows(segment):
    """Returns the indices of SEGMENT_ROWS rows, and which of them the segment has."""
    offsets = tl.arange(0, SEGMENT_ROWS)
    return segment.first_row.to(tl.int64) + offsets, offsets < segment.num_rows
