"""Holds each adapter in exactly one tier: the pool, host memory or disk. The router decides which.

On a CPU, all tiers but the disk are RAM, so no adapter is in memory twice. On a GPU, the pool keeps
the host's bytes of a resident adapter, so that an eviction copies nothing."""

import threading
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from lorabay.adapters.pool.adapter_pool import AdapterPool
from lorabay.adapters.pool.packed import GUARD, AdapterLayout
from lorabay.proto.shard_pb2 import MoveRequest
from lorabay.utils.memory import MappedBuffer
from lorabay.utils.scratch import ScratchDir

# An adapter's bytes in host memory, its file in the disk cache, or its slot in the pool.
Location = Tensor | Path | int


@dataclass
class PackedAdapter:
    layout: AdapterLayout
    location: Location


class AdapterStore:
    """Finds adapters by the router's handles, and moves them between tiers."""

    def __init__(self, pool: AdapterPool, scratch: ScratchDir) -> None:
        self._pool = pool
        self._scratch = scratch
        self._adapters: dict[int, PackedAdapter] = {}
        self._lock = threading.Lock()

    def add(self, handle: int, adapter: PackedAdapter) -> None:
        self._adapters[handle] = adapter

    def resident(self, handle: int) -> tuple[int, AdapterLayout]:
        """Returns the slot and the layout of an adapter in the pool."""
        adapter = self._adapters[handle]
        assert isinstance(adapter.location, int)
        return adapter.location, adapter.layout

    def layout(self, handle: int) -> AdapterLayout:
        with self._lock:
            return self._adapters[handle].layout

    def read(self, handle: int) -> tuple[AdapterLayout, Tensor]:
        """Returns an adapter's layout and its bytes in host memory, from any tier."""
        with self._lock:
            adapter = self._adapters[handle]
            return adapter.layout, self._read_bytes(adapter)

    def move(self, handle: int, to: MoveRequest.Tier) -> None:
        """Moves an adapter to another tier. If that fails, the adapter is dropped."""
        with self._lock:
            adapter = self._adapters.pop(handle)
            old_location = adapter.location
            try:
                if to != MoveRequest.NOWHERE:
                    adapter.location = self._put(handle, adapter, to)
                    self._adapters[handle] = adapter
            finally:
                self._free(old_location)

    def _put(self, handle: int, adapter: PackedAdapter, to: MoveRequest.Tier) -> Location:
        memory = self._read_bytes(adapter)
        if to == MoveRequest.DEVICE:
            return self._pool.add(adapter.layout, memory)
        if to == MoveRequest.HOST:
            return memory
        path = self._scratch.directory() / f"{handle}.packed"
        try:
            path.write_bytes(memory[GUARD:].numpy().data)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        return path

    def _read_bytes(self, adapter: PackedAdapter) -> Tensor:
        if isinstance(adapter.location, Tensor):
            return adapter.location
        if isinstance(adapter.location, int):
            return self._pool.copy(adapter.location)
        memory = MappedBuffer(GUARD + adapter.layout.size).bytes
        with adapter.location.open("rb") as file:
            if file.readinto(memory[GUARD:].numpy().data) != adapter.layout.size:
                raise OSError("its file in the disk cache was cut short")
        return memory

    def _free(self, location: Location) -> None:
        if isinstance(location, int):
            self._pool.remove(location)
        elif isinstance(location, Path):
            location.unlink(missing_ok=True)
