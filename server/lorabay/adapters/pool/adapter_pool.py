"""The adapter pool: one extent per adapter, and the table through which kernels find them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from lorabay.adapters.pool.packed import GUARD, AdapterLayout
from lorabay.adapters.pool.pool_memory import DevicePoolMemory, HostPoolMemory, PoolMemory
from lorabay.layers.target_modules import TargetModule
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import OFFSET_FIELDS, TABLE_FIELDS, Patch
from lorabay.utils.memory import MappedBuffer

# Compaction moves about this much between two steps.
COMPACTION_BYTES = 32 << 20


@dataclass
class _Extent:
    layout: AdapterLayout
    start: int
    entries: Tensor  # its row of the table
    original: Tensor | None  # kept for a GPU, so that an eviction copies nothing

    @property
    def end(self) -> int:
        return self.start + self.layout.size


class AdapterPool:
    """One thread adds and removes, while another runs steps inside `exclusive`."""

    def __init__(self, size: int, slots: int, target_modules: int, format: WeightFormat) -> None:
        self._size, self.format, shape = size, format, (slots, target_modules, TABLE_FIELDS)
        self._space: PoolMemory = (
            HostPoolMemory(GUARD + size, shape)
            if format.in_panels
            else DevicePoolMemory(GUARD + size, shape, format.device)
        )
        self.memory, self.table = self._space.memory, self._space.table
        self._extents: dict[int, _Extent] = {}
        self._free_slots = list(reversed(range(slots)))
        self._lock, self._turnstile = threading.Lock(), threading.Lock()

    @contextmanager
    def locked(self) -> Iterator[None]:
        # The turnstile makes steps and compaction alternate, which a plain lock would not.
        with self._turnstile:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def add(self, layout: AdapterLayout, memory: Tensor) -> int:
        """Succeeds whenever enough bytes are free, however scattered. Returns the slot."""
        start, entries = self._make_room(layout.size), self._blank_entries()
        extent = _Extent(layout, start, entries, None if self._space.is_host else memory)
        self._space.write(GUARD + start, memory[GUARD:])
        slot = self._free_slots.pop()
        self._publish(slot, extent, slice(None), start)
        self._extents[slot] = extent
        return slot

    def patch(self, slot: int, site: TargetModule) -> Patch | None:
        """Its tensors are views, which hold only within `exclusive`."""
        entry = self._extents[slot].entries[site.index].tolist()
        return Patch.read(entry, self.memory, self.format, site.patch_inputs) if entry[0] else None

    def copy(self, slot: int) -> Tensor:
        extent = self._extents[slot]
        if extent.original is not None:
            return extent.original
        memory = MappedBuffer(GUARD + extent.layout.size).bytes
        memory[GUARD:] = self.memory[GUARD + extent.start : GUARD + extent.end]
        return memory

    def remove(self, slot: int) -> None:
        """No running step may use the slot."""
        extent = self._extents.pop(slot)
        self._space.publish(slot, self._blank_entries())
        self._free_slots.append(slot)
        self._space.release(GUARD + extent.start, GUARD + extent.end)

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
        ends, first, done = extent.layout.ends.tolist(), 0, 0
        for count, end in enumerate(ends, 1):
            if end - done >= COMPACTION_BYTES or count == len(ends):
                with self.locked():
                    self._space.slide(GUARD + start + done, GUARD + extent.start + done, end - done)
                    self._publish(slot, extent, slice(first, count), start)
                first, done = count, end
        self._space.settle()  # steps may read the old place until then
        old_end, extent.start = extent.end, start
        self._space.release(GUARD + extent.end, GUARD + old_end)

    def _publish(self, slot: int, extent: _Extent, patches: slice, start: int) -> None:
        entries = extent.layout.entries[patches].clone()
        entries[:, OFFSET_FIELDS] += (entries[:, OFFSET_FIELDS] != 0) * start
        extent.entries[extent.layout.module_indices[patches]] = entries
        self._space.publish(slot, extent.entries)

    def _blank_entries(self) -> Tensor:
        return torch.zeros(self.table.shape[1:], dtype=torch.int64)
