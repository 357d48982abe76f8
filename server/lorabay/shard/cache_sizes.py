"""Divides the KV cache's memory between its cache groups.

The cache's size is counted in blocks of the *main* group, whose attention sees furthest. How many
blocks the other groups need beside those depends on the requests. Short requests need as many
blocks of a sliding group as of the main one, and many recurrent states. Long requests need little
but the main group's blocks.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lorabay.layers.kv_cache import KVCacheGroupSpec, block_bytes, block_size, cache_groups
from lorabay.models.base import Model
from lorabay.ops import Backend
from lorabay.proto import shard_pb2 as pb

_SHORT_REQUEST_TOKENS = 256
_STATES_PER_REQUEST = 4  # its own, and its snapshots


@dataclass(frozen=True, kw_only=True)
class _Group:
    spec: KVCacheGroupSpec
    block_bytes: int  # in all its layers
    max_blocks_per_request: int
    # Its blocks for each block of the main group, if requests are short and if they are long.
    short_ratio: float
    long_ratio: float

    def num_blocks(self, main_blocks: int, short_blocks: float) -> int:
        """Returns its size if short requests hold `short_blocks` of the main group's blocks."""
        if self.spec.is_recurrent:
            min_blocks = _STATES_PER_REQUEST
        else:
            min_blocks = min(self.max_blocks_per_request, main_blocks)
        extra_for_short = short_blocks * (self.short_ratio - self.long_ratio)
        return max(round(main_blocks * self.long_ratio + extra_for_short), min_blocks)


class CacheSizes:
    """Converts between bytes of KV cache and numbers of blocks, for one model."""

    def __init__(
        self, model: Model, backend: Backend, max_model_len: int, tokens_in_flight: int
    ) -> None:
        specs = model.cache_specs
        self.block_size = block_size(specs, backend, model.context_length)
        self._max_model_len = max_model_len
        self._tokens_in_flight = tokens_in_flight
        group_specs = cache_groups(specs)
        self.max_blocks_per_request = max(map(self._blocks_per_request, group_specs))
        layer_bytes = [block_bytes(spec, backend, self.block_size) for spec in specs]
        self._groups = [self._group(spec, layer_bytes) for spec in group_specs]
        attention = [group for group in self._groups if not group.spec.is_recurrent]
        self._widest_window = max(group.spec.sliding_window or math.inf for group in attention)
        self.attention_block_bytes = sum(group.block_bytes for group in attention)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def holds_any_length(self, main_blocks: int) -> bool:
        """Returns whether every layer's window fits, so that the cache limits no request."""
        # A window that ends within a block reaches into one more.
        return self._widest_window <= (main_blocks - 1) * self.block_size

    def max_blocks(self, budget: int, extra_block_bytes: int = 0) -> int:
        """Returns the most main blocks within `budget` bytes.

        Half of the budget is divided as short requests need it, and half as the longest do. Each
        block may cost `extra_block_bytes` outside the cache.
        """
        short_bytes = sum(group.block_bytes * group.short_ratio for group in self._groups)
        long_bytes = sum(group.block_bytes * group.long_ratio for group in self._groups)
        short_share = long_bytes / (short_bytes + long_bytes)

        def cost(main_blocks: int) -> int:
            cache_bytes = self._bytes(main_blocks, main_blocks * short_share)
            return cache_bytes + main_blocks * extra_block_bytes

        return _largest_within(budget, cost, limit=budget)

    def divide(self, main_blocks: int, budget: int) -> tuple[list[pb.CacheGroup], int]:
        """Sizes the groups for as many short requests as the budget allows. Also returns bytes."""
        short_blocks = _largest_within(budget, partial(self._bytes, main_blocks), limit=main_blocks)
        groups = []
        for group in self._groups:
            num_blocks = group.num_blocks(main_blocks, short_blocks)
            groups.append(
                pb.CacheGroup(
                    sliding_window=group.spec.sliding_window,
                    is_recurrent=group.spec.is_recurrent,
                    num_blocks=num_blocks,
                    max_blocks_per_request=min(group.max_blocks_per_request, num_blocks),
                )
            )
        return groups, self._bytes(main_blocks, short_blocks)

    def _blocks_per_request(self, spec: KVCacheGroupSpec) -> int:
        """Returns the most blocks of a group that the longest request holds at once."""
        if spec.is_recurrent:
            return 1
        all_blocks = self.blocks_for(self._max_model_len)
        if not spec.sliding_window:
            return all_blocks
        window_blocks = self.blocks_for(spec.sliding_window + self._tokens_in_flight - 1) + 1
        return min(all_blocks, window_blocks)

    def _group(self, spec: KVCacheGroupSpec, layer_bytes: list[int]) -> _Group:
        blocks_per_request = self._blocks_per_request(spec)
        if spec.is_recurrent:
            short_ratio = 1 / self.blocks_for(min(_SHORT_REQUEST_TOKENS, self._max_model_len))
            long_ratio = min(_STATES_PER_REQUEST / self.max_blocks_per_request, short_ratio)
        else:
            short_ratio = 1
            long_ratio = blocks_per_request / self.max_blocks_per_request
        return _Group(
            spec=spec,
            block_bytes=sum(layer_bytes[layer] for layer in spec.layers),
            max_blocks_per_request=blocks_per_request,
            short_ratio=short_ratio,
            long_ratio=long_ratio,
        )

    def _bytes(self, main_blocks: int, short_blocks: float) -> int:
        return sum(
            group.num_blocks(main_blocks, short_blocks) * group.block_bytes
            for group in self._groups
        )


def _largest_within(budget: int, cost: Callable[[int], int], limit: int) -> int:
    """Returns the largest number up to `limit` whose cost is within the budget, or else 0."""
    return bisect_right(range(1, limit + 1), budget, key=cost)
