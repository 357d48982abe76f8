"""Counts memory as PyTorch's caching allocator reserves it, but without fragmentation."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakSet, finalize

import torch


@dataclass(eq=False)
class MemoryPool:
    """The memory of one stream, or of some graphs. No other can reuse what it has cached."""

    is_for_graphs: bool = False
    allocated: int = 0
    reserved: int = 0

    def wait_stream(self, other):
        """Lets it stand for its stream, whose work is done when it is launched."""


class Allocation:
    """The bytes of one storage, which stay allocated while a tensor refers to this."""


class CachingAllocator:
    def __init__(self, total_bytes):
        self._total_bytes = total_bytes
        self._limit = total_bytes
        self._pools = WeakSet()
        self._default_stream = self.new_stream()
        self._thread = threading.local()
        self.max_reserved = 0

    @property
    def reserved(self):
        return sum(pool.reserved for pool in self._pools)

    def new_stream(self):
        return self._add(MemoryPool())

    def new_graph_pool(self):
        return self._add(MemoryPool(is_for_graphs=True))

    def set_stream(self, stream):
        self._thread.pool = stream

    @contextmanager
    def allocating_from(self, pool):
        previous = self._current_pool
        self._thread.pool = pool
        try:
            yield
        finally:
            self._thread.pool = previous

    def allocate(self, size):
        pool = self._current_pool
        if self.reserved + pool.allocated + size - pool.reserved > self._limit:
            # PyTorch would now free the caches of all streams. That works only while they are idle,
            # and a server must not depend on it.
            raise torch.OutOfMemoryError(f"{size} bytes do not fit beside {self.reserved}")
        pool.allocated += size
        pool.reserved = max(pool.reserved, pool.allocated)
        self.max_reserved = max(self.max_reserved, self.reserved)
        allocation = Allocation()
        finalize(allocation, _free, pool, size)
        return allocation

    def empty_cache(self):
        for pool in self._pools:
            if not pool.is_for_graphs:
                pool.reserved = pool.allocated

    def reset_peak(self):
        self.max_reserved = self.reserved

    def set_fraction(self, fraction):
        self._limit = fraction * self._total_bytes

    @property
    def _current_pool(self):
        return getattr(self._thread, "pool", self._default_stream)

    def _add(self, pool):
        self._pools.add(pool)
        return pool


def _free(pool, size):
    pool.allocated -= size
