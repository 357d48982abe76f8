"""The adapter pool: one extent per adapter, and the table through which kernels find them."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from lorabay.adapters.packed import GUARD, Layout
from lorabay.memory import Pages
from lorabay.ops.patch import FIELDS, OFFSETS

# Compaction moves about this much between two steps.
COMPACTION_BYTES = 32 << 20


@dataclass
class _Extent:
    layout: Layout
    start: int

    @property
    def end(self) -> int:
        return self.start + self.layout.size


class Arena:
    """One thread adds and removes, while another runs steps inside `exclusive`."""

    def __init__(self, size: int, slots: int, sites: int) -> None:
        self._size = size
        self._pages = Pages(GUARD + size)
        self.memory = self._pages.bytes
        table_bytes = slots * sites * FIELDS * torch.int64.itemsize
        self.table = Pages(table_bytes).bytes.view(torch.int64).view(slots, sites, FIELDS)
        self._extents: dict[int, _Extent] = {}
        self._free_slots = list(reversed(range(slots)))
        self._lock, self._turnstile = threading.Lock(), threading.Lock()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        # The turnstile makes steps and compaction alternate, which a plain lock would not.
        with self._turnstile:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def add(self, layout: Layout, memory: Tensor) -> int:
        """Succeeds whenever enough bytes are free, however scattered. Returns the slot."""
        extent = _Extent(layout, self._make_room(layout.size))
        self.memory[GUARD + extent.start : GUARD + extent.end] = memory[GUARD:]
        slot = self._free_slots.pop()
        self._publish(slot, layout, slice(None), extent.start)
        self._extents[slot] = extent
        return slot

    def copy(self, slot: int) -> Tensor:
        extent = self._extents[slot]
        memory = Pages(GUARD + extent.layout.size).bytes
        memory[GUARD:] = self.memory[GUARD + extent.start : GUARD + extent.end]
        return memory

    def remove(self, slot: int) -> None:
        """No running step may use the slot."""
        extent = self._extents.pop(slot)
        self.table[slot] = 0
        self._free_slots.append(slot)
        self._pages.release(GUARD + extent.start, GUARD + extent.end)

    def _make_room(self, size: int) -> int:
        occupied = [item for item in self._extents.items() if item[1].layout.size]
        occupied.sort(key=lambda item: item[1].start)
        for compacting in (False, True):
            hole = 0
            for slot, extent in occupied:
                if extent.start - hole >= size:
                    return hole
                if compacting and extent.start > hole:
                    self._slide(slot, extent, hole)
                hole = extent.end
            if self._size - hole >= size:
                return hole
        raise MemoryError(f"the adapter pool has no {size} bytes free")

    def _slide(self, slot: int, extent: _Extent, start: int) -> None:
        """Moves an extent down, a few sites at a time. Steps in between see a consistent table."""
        origin, ends = self.memory.data_ptr() + GUARD, extent.layout.ends.tolist()
        first, done = 0, 0
        for count, end in enumerate(ends, 1):
            if end - done >= COMPACTION_BYTES or count == len(ends):
                with self.exclusive():
                    ctypes.memmove(origin + start + done, origin + extent.start + done, end - done)
                    self._publish(slot, extent.layout, slice(first, count), start)
                first, done = count, end
        old_end, extent.start = extent.end, start
        self._pages.release(GUARD + extent.end, GUARD + old_end)

    def _publish(self, slot: int, layout: Layout, patches: slice, start: int) -> None:
        entries = layout.entries[patches].clone()
        entries[:, OFFSETS] += (entries[:, OFFSETS] != 0) * start
        self.table[slot, layout.sites[patches]] = entries
