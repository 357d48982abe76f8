"""Reads the tensors of a base model's weight files, one at a time."""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from lorabay.utils.errors import StartupError
from lorabay.utils.memory import dtype_name
from lorabay.utils.module_names import LEGACY_BUFFERS, NameResolver

TensorSlice = tuple[slice, ...]
_FLOATS = ("F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16")


class LazyTensor(NamedTuple):
    """A stored tensor, and the function that reads a part of it."""

    shape: list[int]
    dtype: str
    read: Callable[[TensorSlice], Tensor]


class TensorHeader(NamedTuple):
    """Describes a tensor as a safetensors header does."""

    shape: list[int]
    dtype: str


class CheckpointTensors:
    """Finds tensors by any form of their names, and tracks which have not been read."""

    def __init__(
        self,
        paths: Iterable[Path],
        headers: Mapping[str, TensorHeader] | None = None,
        opened: Mapping[str, LazyTensor] | None = None,
    ) -> None:
        """`headers` stand for tensors that were not downloaded. Those read as zeros.

        `opened` are the tensors of a GGUF file, which is opened for its config."""
        self._stored = {
            key: LazyTensor(header.shape, header.dtype, partial(_zeros, header.shape))
            for key, header in (headers or {}).items()
        }
        self._stored |= opened or {}
        for path in paths:
            try:
                self._stored |= (
                    _open_pickle(path) if path.suffix == ".bin" else _open_safetensors(path)
                )
            except Exception as error:  # a damaged file raises nearly any type
                raise StartupError(f"cannot read the model's {path.name}: {error}") from error
        self._names = NameResolver(self._stored)
        self._unread = {key for key in self._stored if not LEGACY_BUFFERS.search(key)}
        self._recorded: set[str] | None = None

    def __contains__(self, name: str) -> bool:
        return self._names.find(name) in self._stored

    def __len__(self) -> int:
        return len(self._stored)

    def headers(self) -> dict[str, TensorHeader]:
        return {
            key: TensorHeader(stored.shape, stored.dtype) for key, stored in self._stored.items()
        }

    def shape(self, name: str) -> list[int]:
        return self._find(name).shape

    def is_integer(self, name: str) -> bool:
        return self._find(name).dtype.lower().startswith("i")

    def size(self, float_bytes: float) -> int:
        """Estimates the bytes in memory, if each floating-point number takes `float_bytes`."""
        total = 0.0
        for key, stored in self._stored.items():
            if not LEGACY_BUFFERS.search(key):
                total += math.prod(stored.shape) * _element_bytes(stored.dtype, float_bytes)
        return int(total)

    def refuse_quantized(self) -> None:
        """Refuses a checkpoint whose weights are not all floating-point."""
        for name, stored in self._stored.items():
            if name.endswith(("weight", "_proj")):
                _require_floats(name, stored)

    def read(self, name: str, shape: tuple[int, ...], part: TensorSlice = ()) -> Tensor:
        """Checks a floating-point tensor's full shape, and reads `part` of it."""
        self.expect(name, shape)
        return self._find(name).read(part)

    def expect(self, name: str, shape: tuple[int, ...]) -> None:
        """Checks a tensor as `read` does, and marks it as read."""
        stored = self._find(name)
        _require_floats(name, stored)
        _require_shape(name, stored, shape)

    def is_zero(self, name: str) -> bool:
        return name in self and not self._find(name).read(()).any()

    def read_raw(
        self, name: str, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Reads a whole tensor of any dtype. It checks `shape` and `dtype` if they are given."""
        stored = self._find(name)
        if shape is not None:
            _require_shape(name, stored, shape)
        tensor = stored.read(())
        if dtype and tensor.dtype != dtype:
            raise StartupError(f"{name} is stored as {tensor.dtype}, but its format has {dtype}")
        return tensor

    def tie(self, name: str, other: str) -> bool:
        """Ties two tensors as transformers does, and returns whether they are tied.

        If only one is stored, it serves as both. Two that are stored and differ stay separate.
        """
        first = self._take(name)
        second = self._take(other)
        if first and second:
            return first.read(()).equal(second.read(()))
        if second:
            self._stored[name] = second
        return True

    def mark_read(self, names: Iterable[str]) -> None:
        for name in names:
            self._take(name)

    def unread(self) -> list[str]:
        return list(self._unread)

    def fraction_read(self) -> float:
        """Returns the share of all tensors' elements that belongs to those marked as read."""
        sizes = {key: math.prod(stored.shape) for key, stored in self._stored.items()}
        return 1 - sum(sizes[key] for key in self._unread) / max(sum(sizes.values()), 1)

    @contextmanager
    def recording_reads(self) -> Iterator[set[str]]:
        """Collects the names of the tensors that are read meanwhile, for a later `mark_read`."""
        self._recorded = set()
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def _find(self, name: str) -> LazyTensor:
        if not (stored := self._take(name)):
            raise StartupError(f"the model's weights have no tensor {name}")
        return stored

    def _take(self, name: str) -> LazyTensor | None:
        """Returns a tensor if it is stored, and marks it as read."""
        key = self._names.find(name)
        self._unread.discard(key)
        if self._recorded is not None:
            self._recorded.add(name)
        return self._stored.get(key)


def _zeros(shape: list[int], part: TensorSlice) -> Tensor:
    return torch.zeros(()).expand(shape)[part]


def _element_bytes(dtype: str, float_bytes: float) -> float:
    if dtype in _FLOATS:
        return float_bytes
    return 4 if dtype in ("I32", "int32") else 1


def _require_floats(name: str, stored: LazyTensor) -> None:
    if stored.dtype not in _FLOATS:
        raise StartupError(
            f"{name} is stored as {stored.dtype}, and no quantization_config in config.json says "
            "how it is quantised"
        )


def _require_shape(name: str, stored: LazyTensor, shape: tuple[int, ...]) -> None:
    if stored.shape != list(shape):
        raise StartupError(
            f"{name} has shape {stored.shape}, but config.json implies {list(shape)}"
        )


def _open_safetensors(path: Path) -> dict[str, LazyTensor]:
    file: Any = safe_open(path, "pt", backend="pread")

    def read(key: str, part: TensorSlice) -> Tensor:
        tensor: Tensor = file.get_slice(key)[part] if part else file.get_tensor(key)
        return tensor

    tensors = {}
    for key in file.keys():  # noqa: SIM118
        header = file.get_slice(key)
        tensors[key] = LazyTensor(header.get_shape(), header.get_dtype(), partial(read, key))
    return tensors


def _open_pickle(path: Path) -> dict[str, LazyTensor]:
    """Opens a pickle without running its code. Only PyTorch's zip format can be memory-mapped."""
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))

    def read(tensor: Tensor, part: TensorSlice) -> Tensor:
        return tensor.detach()[part].clone()

    lazy_tensors = {}
    for key, tensor in tensors.items():
        dtype = dtype_name(tensor.dtype)
        lazy_tensors[key] = LazyTensor(list(tensor.shape), dtype, partial(read, tensor))
    return lazy_tensors
