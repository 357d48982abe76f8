"""Provides the memory of the adapter pool, in RAM or on a GPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import Protocol

import torch
from torch import Tensor

from lorabay.utils.memory import MappedBuffer, copy_to_device, host_zeros

# The size of one copy to a GPU, and of one copy within it.
CHUNK_BYTES = 16 << 20
_NUM_COPY_THREADS = 4  # one thread fills a pinned buffer far slower than a GPU reads it


class PoolMemory(Protocol):
    memory: Tensor  # bytes
    table: Tensor
    is_host: bool

    def write(self, start: int, content: Tensor) -> None:
        """Copies bytes from the host to a range that no step reads."""

    def slide(self, start: int, source: int, size: int) -> None:
        """Moves bytes down, after the steps launched so far and before any later one."""

    def publish(self, slot: int, entries: Tensor) -> None:
        """Writes a row of the table, in the same order with the steps as `slide`."""

    def synchronize(self) -> None:
        """Waits for all queued work."""

    def release(self, start: int, end: int) -> None:
        """Returns a range that is no longer used to the operating system, if it can."""


class HostPoolMemory:
    """The pool of a CPU shard.

    Pages are committed when touched and returned on eviction, except that a huge page may reach up
    to 2 MiB into a hole."""

    is_host = True

    def __init__(self, size: int, table_shape: tuple[int, ...]) -> None:
        self._buffer = MappedBuffer(size)
        self.memory = self._buffer.bytes
        self.table = host_zeros(table_shape, torch.int64)

    def write(self, start: int, content: Tensor) -> None:
        self.memory[start : start + len(content)] = content

    def slide(self, start: int, source: int, size: int) -> None:
        ctypes.memmove(self.memory.data_ptr() + start, self.memory.data_ptr() + source, size)

    def publish(self, slot: int, entries: Tensor) -> None:
        self.table[slot] = entries

    def synchronize(self) -> None:
        pass

    def release(self, start: int, end: int) -> None:
        self._buffer.release(start, end)


class DevicePoolMemory:
    """The pool of a GPU shard.

    A load passes through two pinned buffers, on a stream of its own, since pinning each adapter
    would take longer than copying it. Compaction and changes to the table are queued among the
    steps."""

    is_host = False

    def __init__(self, size: int, table_shape: tuple[int, ...], device: torch.device) -> None:
        self._device_module = torch.get_device_module(device)
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.table = torch.zeros(table_shape, dtype=torch.int64, device=device)
        self._bounce = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device=device)
        self._stream = self._device_module.Stream()
        # Pinning each adapter would take longer than copying it. One fills while the other is sent.
        pinned = torch.empty(2, CHUNK_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._staging_buffers = cycle(
            [(staging, self._device_module.Event()) for staging in pinned]
        )
        self._copy_threads = ThreadPoolExecutor(_NUM_COPY_THREADS)

    def write(self, start: int, content: Tensor) -> None:
        with self._device_module.stream(self._stream):
            for offset in range(0, len(content), CHUNK_BYTES):
                chunk = content[offset:][:CHUNK_BYTES]
                staging, sent = next(self._staging_buffers)
                sent.synchronize()
                target = self.memory[start + offset :][: len(chunk)]
                staging = staging[: len(chunk)]
                destinations = staging.chunk(_NUM_COPY_THREADS)
                sources = chunk.chunk(_NUM_COPY_THREADS)
                list(self._copy_threads.map(Tensor.copy_, destinations, sources))
                target.copy_(staging, non_blocking=True)
                sent.record()
            self.synchronize()

    def slide(self, start: int, source: int, size: int) -> None:
        # The two ranges may overlap, which a single copy does not allow.
        for offset in range(0, size, CHUNK_BYTES):
            bounce = self._bounce[: size - offset]
            bounce.copy_(self.memory[source + offset :][: len(bounce)])
            self.memory[start + offset :][: len(bounce)].copy_(bounce)

    def publish(self, slot: int, entries: Tensor) -> None:
        self.table[slot].copy_(copy_to_device(entries, self.table.device))

    def synchronize(self) -> None:
        done = self._device_module.Event()
        done.record()
        done.synchronize()

    def release(self, start: int, end: int) -> None:
        pass
