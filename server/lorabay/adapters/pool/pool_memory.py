"""The memory under the arena: in RAM, or on a GPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import Protocol

import torch
from torch import Tensor

from lorabay.utils.memory import MappedBuffer, copy_to_device, host_zeros

# What passes to a GPU at once, and what moves within it at once.
CHUNK_BYTES = 16 << 20
_COPIERS = 4  # one thread fills a pinned buffer far slower than a GPU reads it


class PoolMemory(Protocol):
    memory: Tensor  # bytes
    table: Tensor
    is_host: bool

    def write(self, start: int, content: Tensor) -> None: ...

    def slide(self, start: int, source: int, size: int) -> None:
        """Moves bytes down, after the steps launched so far and before any later one."""

    def publish(self, slot: int, entries: Tensor) -> None:
        """As `slide`, for a row of the table."""

    def settle(self) -> None:
        """Waits for what is queued."""

    def release(self, start: int, end: int) -> None: ...


class HostPoolMemory:
    is_host = True

    def __init__(self, size: int, table_shape: tuple[int, ...]) -> None:
        self._pages = MappedBuffer(size)
        self.memory, self.table = self._pages.bytes, host_zeros(table_shape, torch.int64)

    def write(self, start: int, content: Tensor) -> None:
        self.memory[start : start + len(content)] = content

    def slide(self, start: int, source: int, size: int) -> None:
        ctypes.memmove(self.memory.data_ptr() + start, self.memory.data_ptr() + source, size)

    def publish(self, slot: int, entries: Tensor) -> None:
        self.table[slot] = entries

    def settle(self) -> None:
        pass

    def release(self, start: int, end: int) -> None:
        self._pages.release(start, end)


class DevicePoolMemory:
    """Loads run on a stream of their own. All else is queued among the steps."""

    is_host = False

    def __init__(self, size: int, table_shape: tuple[int, ...], device: torch.device) -> None:
        self._api = api = torch.get_device_module(device)
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.table = torch.zeros(table_shape, dtype=torch.int64, device=device)
        self._bounce = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device=device)
        self._stream = api.Stream()
        # Pinning each adapter would take longer than copying it. One fills while the other is sent.
        pinned = torch.empty(2, CHUNK_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._stages = cycle([(stage, api.Event()) for stage in pinned])
        self._copiers = ThreadPoolExecutor(_COPIERS)

    def write(self, start: int, content: Tensor) -> None:
        with self._api.stream(self._stream):
            for offset in range(0, len(content), CHUNK_BYTES):
                chunk, (stage, sent) = content[offset:][:CHUNK_BYTES], next(self._stages)
                sent.synchronize()
                target = self.memory[start + offset :][: len(chunk)]
                stage = stage[: len(chunk)]
                list(self._copiers.map(Tensor.copy_, stage.chunk(_COPIERS), chunk.chunk(_COPIERS)))
                target.copy_(stage, non_blocking=True)
                sent.record()
            self.settle()

    def slide(self, start: int, source: int, size: int) -> None:
        # The two ranges may overlap, which a single copy does not allow.
        for offset in range(0, size, CHUNK_BYTES):
            bounce = self._bounce[: size - offset]
            bounce.copy_(self.memory[source + offset :][: len(bounce)])
            self.memory[start + offset :][: len(bounce)].copy_(bounce)

    def publish(self, slot: int, entries: Tensor) -> None:
        self.table[slot].copy_(copy_to_device(entries, self.table.device))

    def settle(self) -> None:
        (done := self._api.Event()).record()
        done.synchronize()

    def release(self, start: int, end: int) -> None:
        pass
