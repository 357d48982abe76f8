"""Holds the resident adapters in one block of device memory, the adapter pool.

An adapter is one extent in it, at its true ranks. Kernels find it through a table, which maps each
slot and target module to offsets, rank and scale.

When no hole fits a new adapter, the pool is compacted: extents slide together, about
`COMPACTION_BYTES` between two steps. On a CPU that is rare, as the shard reserves an eighth more
addresses than the router may fill. On a GPU the two sizes are equal."""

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
    """The range of the pool's bytes that one adapter takes."""

    layout: AdapterLayout
    start: int
    entries: Tensor  # its row of the table
    host_copy: Tensor | None  # kept for a GPU, so that an eviction copies nothing

    @property
    def end(self) -> int:
        return self.start + self.layout.size


class AdapterPool:
    """Allocates extents and slots.

    One thread adds and removes adapters, while another runs steps within `locked`."""

    def __init__(self, size: int, num_slots: int, num_modules: int, format: WeightFormat) -> None:
        self._size = size
        self.format = format
        table_shape = (num_slots, num_modules, TABLE_FIELDS)
        self._pool_memory: PoolMemory = (
            HostPoolMemory(GUARD + size, table_shape)
            if format.in_panels
            else DevicePoolMemory(GUARD + size, table_shape, format.device)
        )
        self.memory = self._pool_memory.memory
        self.table = self._pool_memory.table
        self._extents: dict[int, _Extent] = {}  # by slot
        self._free_slots = list(reversed(range(num_slots)))
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps compaction from moving any adapter during the context."""
        self._acquire()
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        """Lets compaction go on while a step that is within `locked` waits."""
        self._lock.release()
        try:
            yield
        finally:
            self._acquire()

    def add(self, layout: AdapterLayout, memory: Tensor) -> int:
        """Copies an adapter into the pool, and returns its slot.

        It succeeds whenever enough bytes are free, however scattered they are."""
        start = self._make_room(layout.size)
        host_copy = None if self._pool_memory.is_host else memory
        extent = _Extent(layout, start, self._blank_entries(), host_copy)
        self._pool_memory.write(GUARD + start, memory[GUARD:])
        slot = self._free_slots.pop()
        self._publish(slot, extent, slice(None), start)
        self._extents[slot] = extent
        return slot

    def patch(self, slot: int, target: TargetModule) -> Patch | None:
        """Returns an adapter's patch for a module, as views that are valid only within `locked`."""
        entry = self._extents[slot].entries[target.index].tolist()
        if not entry[0]:  # the adapter leaves this module unchanged
            return None
        return Patch.read(entry, self.memory, self.format, target.patch_inputs)

    def copy(self, slot: int) -> Tensor:
        """Returns an adapter's packed bytes in host memory."""
        extent = self._extents[slot]
        if extent.host_copy is not None:
            return extent.host_copy
        memory = MappedBuffer(GUARD + extent.layout.size).bytes
        memory[GUARD:] = self.memory[GUARD + extent.start : GUARD + extent.end]
        return memory

    def remove(self, slot: int) -> None:
        """Frees a slot and its extent. No running step may use the slot."""
        extent = self._extents.pop(slot)
        self._pool_memory.publish(slot, self._blank_entries())
        self._free_slots.append(slot)
        self._pool_memory.release(GUARD + extent.start, GUARD + extent.end)

    def _acquire(self) -> None:
        # The turnstile makes steps and compaction alternate, which a plain lock would not.
        with self._turnstile:
            self._lock.acquire()

    def _make_room(self, size: int) -> int:
        """Returns the start of a hole of this size. It compacts only as far as it must."""
        occupied = [slot for slot, extent in self._extents.items() if extent.layout.size]
        occupied.sort(key=lambda slot: self._extents[slot].start)
        for compacting in (False, True):
            hole_start = 0
            for slot in occupied:
                extent = self._extents[slot]
                if extent.start - hole_start >= size:
                    return hole_start
                if compacting and extent.start > hole_start:
                    self._slide(slot, extent, hole_start)
                hole_start = extent.end
            if self._size - hole_start >= size:
                return hole_start
        raise MemoryError(f"the adapter pool has no {size} bytes free")

    def _slide(self, slot: int, extent: _Extent, start: int) -> None:
        """Moves an extent down a few patches at a time, with a consistent table between moves."""
        patch_ends = extent.layout.ends.tolist()
        moved_patches = 0
        moved_bytes = 0
        for num_patches, end in enumerate(patch_ends, 1):
            if end - moved_bytes < COMPACTION_BYTES and num_patches < len(patch_ends):
                continue
            offset = GUARD + moved_bytes
            with self.locked():
                self._pool_memory.slide(offset + start, offset + extent.start, end - moved_bytes)
                self._publish(slot, extent, slice(moved_patches, num_patches), start)
            moved_patches = num_patches
            moved_bytes = end
        self._pool_memory.synchronize()  # steps may read the old addresses until then
        old_end = extent.end
        extent.start = start
        self._pool_memory.release(GUARD + extent.end, GUARD + old_end)

    def _publish(self, slot: int, extent: _Extent, patches: slice, start: int) -> None:
        """Points the table's entries for these patches at an extent that begins at `start`."""
        entries = extent.layout.entries[patches].clone()
        entries[:, OFFSET_FIELDS] += (entries[:, OFFSET_FIELDS] != 0) * start
        extent.entries[extent.layout.module_indices[patches]] = entries
        self._pool_memory.publish(slot, extent.entries)

    def _blank_entries(self) -> Tensor:
        return torch.zeros(self.table.shape[1:], dtype=torch.int64)
