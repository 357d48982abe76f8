"""Divides the KV cache's memory between its groups.

Short requests need as many blocks of a sliding group as of a full one, and many states. Long ones
need little but the blocks of the attention that sees furthest. The cache's size is told in those.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from lorabay.layers.kv_cache import KVCacheGroupSpec, block_bytes, block_size, cache_groups
from lorabay.models.base import Model
from lorabay.ops import Backend
from lorabay.proto import shard_pb2 as pb

_SHORT_REQUEST = 256
_STATES_OF_A_REQUEST = 4  # its own, and its snapshots


@dataclass(frozen=True)
class _Group:
    kind: KVCacheGroupSpec
    block_bytes: int
    max_blocks_per_request: int  # of the longest request
    # Its blocks for each of the furthest attention's, if requests are short and if they are long.
    short_rate: float
    long_rate: float

    def count(self, blocks: int, short: float) -> int:
        fewest = (
            _STATES_OF_A_REQUEST
            if self.kind.is_recurrent
            else min(self.max_blocks_per_request, blocks)
        )
        more = short * (self.short_rate - self.long_rate)
        return max(round(blocks * self.long_rate + more), fewest)


class CacheSizes:
    def __init__(self, model: Model, backend: Backend, longest: int, tokens_in_flight: int) -> None:
        specs = model.cache_specs
        self.block_size = size = block_size(specs, backend, model.context_length)

        def held(kind: KVCacheGroupSpec) -> int:
            sliding = (
                kind.sliding_window and self.blocks(kind.sliding_window + tokens_in_flight - 1) + 1
            )
            return 1 if kind.is_recurrent else min(self.blocks(longest), sliding or longest)

        def group(kind: KVCacheGroupSpec) -> _Group:
            cost = sum(block_bytes(specs[layer], backend, size) for layer in kind.layers)
            if not kind.is_recurrent:
                return _Group(kind, cost, held(kind), 1, held(kind) / self.max_blocks_per_request)
            short_rate = 1 / self.blocks(min(_SHORT_REQUEST, longest))
            long_rate = min(_STATES_OF_A_REQUEST / self.max_blocks_per_request, short_rate)
            return _Group(kind, cost, 1, short_rate, long_rate)

        kinds = cache_groups(specs)
        self.max_blocks_per_request = max(map(held, kinds))
        self._groups = [group(kind) for kind in kinds]
        self._widest = max(
            kind.sliding_window or math.inf for kind in kinds if not kind.is_recurrent
        )
        self.attention_bytes = sum(g.block_bytes for g in self._groups if not g.kind.is_recurrent)

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def holds_any_length(self, blocks: int) -> bool:
        """A window that ends within a block reaches into one more."""
        return self._widest <= (blocks - 1) * self.block_size

    def most_blocks(self, room: int, other_bytes: int = 0) -> int:
        """Half of the room goes as short requests need it, and half as the longest do.

        Each block may cost `other_bytes` outside the cache."""
        short = sum(group.block_bytes * group.short_rate for group in self._groups)
        long = sum(group.block_bytes * group.long_rate for group in self._groups)
        share = long / (short + long)
        return _largest(room, lambda n: self._bytes(n, n * share) + n * other_bytes, room)

    def divide(self, blocks: int, room: int) -> tuple[list[pb.CacheGroup], int]:
        """The groups, for as many short requests as the room allows, and their bytes."""
        short = _largest(blocks, lambda short: self._bytes(blocks, short), room)
        groups = [
            pb.CacheGroup(
                sliding_window=group.kind.sliding_window,
                is_recurrent=group.kind.is_recurrent,
                num_blocks=(count := group.count(blocks, short)),
                max_blocks_per_request=min(group.max_blocks_per_request, count),
            )
            for group in self._groups
        ]
        return groups, self._bytes(blocks, short)

    def _bytes(self, blocks: int, short: float) -> int:
        return sum(group.count(blocks, short) * group.block_bytes for group in self._groups)


def _largest(limit: int, cost: Callable[[int], int], room: int) -> int:
    """The number up to `limit` that costs the most within the room, or else 0."""
    return bisect_right(range(1, limit + 1), room, key=cost)
