"""Allocates memory by `mmap`, so that it is committed when touched and returned when freed."""

import ctypes
import mmap
from contextlib import suppress
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 64  # a cache line
CPU = torch.device("cpu")


def align_up(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def trim_heap() -> None:
    """Returns freed memory to the operating system.

    glibc would otherwise keep that of every tensor that a load has read and dropped."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class MappedBuffer:
    """Zeroed bytes in an anonymous memory mapping."""

    def __init__(self, size: int) -> None:
        self._map = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # Huge pages make streaming weights faster, where the kernel has them.
        with suppress(OSError, AttributeError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = torch.frombuffer(self._map, dtype=torch.uint8)[:size]

    def release(self, start: int, end: int) -> None:
        """Returns the whole pages within a range to the operating system."""
        first = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
        length = end // mmap.PAGESIZE * mmap.PAGESIZE - first
        if length > 0:
            self._map.madvise(mmap.MADV_DONTNEED, first, length)


def as_native_floats(matrix: Tensor) -> Tensor:
    """Returns the matrix in a dtype and a layout that the extension module reads."""
    is_readable = matrix.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return (matrix if is_readable else matrix.float()).detach().contiguous()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_array(tensor: Tensor) -> NDArray[Any]:
    """Views a tensor as an array. NumPy has no bfloat16, so that is passed as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def host_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return MappedBuffer(torch.Size(shape).numel() * dtype.itemsize).bytes.view(dtype).view(shape)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies through pinned memory, so that the copy does not wait for the device's queue."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class TensorAllocator:
    """Allocates tensors. On a CPU they are contiguous, so prefetching runs from one to the next."""

    _CHUNK_BYTES = 256 << 20

    def __init__(self, device: torch.device = CPU) -> None:
        self._device = device
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._device != CPU:
            return torch.zeros(shape, dtype=dtype, device=self._device)
        size = torch.Size(shape).numel() * dtype.itemsize
        if align_up(size) > len(self._free):
            self._free = MappedBuffer(max(align_up(size), self._CHUNK_BYTES)).bytes
        tensor = self._free[:size]
        self._free = self._free[align_up(size) :]
        return tensor.view(dtype).view(shape)
