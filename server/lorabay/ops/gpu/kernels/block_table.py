"""Reads a chunk's block tables. `Batch.block_tables` describes their layout."""

import triton
import triton.language as tl


@triton.jit
def find_block_table(header, cache_group):
    """Returns a pointer to the chunk's block table for a cache group."""
    return header + tl.load(header + 2 * cache_group)


@triton.jit
def last_block_id(header, cache_group):
    """Returns the last entry of that table, which is the block that holds a recurrent state."""
    return tl.load(header + 2 * cache_group + 1).to(tl.int64)
