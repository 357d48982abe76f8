"""Holds each adapter in exactly one tier. The router decides which."""

import threading
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from lorabay.adapters.pool.adapter_pool import AdapterPool
from lorabay.adapters.pool.packed import GUARD, AdapterLayout
from lorabay.proto.shard_pb2 import MoveRequest
from lorabay.utils.memory import MappedBuffer
from lorabay.utils.scratch import ScratchDir


@dataclass
class PackedAdapter:
    layout: AdapterLayout
    place: Tensor | Path | int  # its bytes on the host, its file, or its slot in the arena


class AdapterStore:
    def __init__(self, arena: AdapterPool, scratch: ScratchDir) -> None:
        self._arena, self._scratch = arena, scratch
        self._adapters: dict[int, PackedAdapter] = {}
        self._moving = threading.Lock()

    def add(self, handle: int, adapter: PackedAdapter) -> None:
        self._adapters[handle] = adapter

    def resident(self, handle: int) -> tuple[int, AdapterLayout]:
        """The slot and the layout of an adapter on the device."""
        adapter = self._adapters[handle]
        assert isinstance(adapter.place, int)
        return adapter.place, adapter.layout

    def layout(self, handle: int) -> AdapterLayout:
        with self._moving:
            return self._adapters[handle].layout

    def read(self, handle: int) -> tuple[AdapterLayout, Tensor]:
        with self._moving:
            return self._adapters[handle].layout, self._bytes(self._adapters[handle])

    def move(self, handle: int, to: MoveRequest.Tier) -> None:
        """An adapter that fails to move is dropped."""
        with self._moving:
            adapter = self._adapters.pop(handle)
            old = adapter.place
            try:
                if to != MoveRequest.NOWHERE:
                    adapter.place = self._put(handle, adapter, to)
                    self._adapters[handle] = adapter
            finally:
                self._vacate(old)

    def _put(
        self, handle: int, adapter: PackedAdapter, to: MoveRequest.Tier
    ) -> Tensor | Path | int:
        memory = self._bytes(adapter)
        if to == MoveRequest.DEVICE:
            return self._arena.add(adapter.layout, memory)
        if to == MoveRequest.HOST:
            return memory
        path = self._scratch.directory() / f"{handle}.packed"
        try:
            path.write_bytes(memory[GUARD:].numpy().data)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        return path

    def _bytes(self, adapter: PackedAdapter) -> Tensor:
        if isinstance(adapter.place, Tensor):
            return adapter.place
        if isinstance(adapter.place, int):
            return self._arena.copy(adapter.place)
        memory = MappedBuffer(GUARD + adapter.layout.size).bytes
        with adapter.place.open("rb") as file:
            if file.readinto(memory[GUARD:].numpy().data) != adapter.layout.size:
                raise OSError("its file in the disk cache was cut short")
        return memory

    def _vacate(self, place: Tensor | Path | int) -> None:
        if isinstance(place, int):
            self._arena.remove(place)
        elif isinstance(place, Path):
            place.unlink(missing_ok=True)
