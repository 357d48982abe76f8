"""Memory straight from the operating system: committed when touched, returned when freed."""

import ctypes
import mmap
from contextlib import suppress

import torch
from torch import Tensor

ALIGNMENT = 64  # a cache line


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def trim_heap() -> None:
    """glibc would otherwise keep the memory of every tensor that a load has read and dropped."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Pages:
    """Zeroed bytes."""

    def __init__(self, size: int) -> None:
        self._map = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # Huge pages make streaming weights faster, where the kernel has them.
        with suppress(OSError, AttributeError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = torch.frombuffer(self._map, dtype=torch.uint8)[:size]

    def release(self, start: int, end: int) -> None:
        """Gives back the whole pages in a range."""
        first = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
        length = end // mmap.PAGESIZE * mmap.PAGESIZE - first
        if length > 0:
            self._map.madvise(mmap.MADV_DONTNEED, first, length)


class Region:
    """Places tensors one after another, so that prefetching runs from each into the next."""

    _CHUNK = 256 << 20

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self.used = 0

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if aligned(size) > len(self._free):
            self._free = Pages(max(aligned(size), self._CHUNK)).bytes
        tensor, self._free = self._free[:size], self._free[aligned(size) :]
        self.used += aligned(size)
        return tensor.view(dtype).view(shape)
