"""A base model's weights, which are read one at a time."""

import math
import zipfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from lorabay.utils.errors import StartupError
from lorabay.utils.module_names import LEGACY_BUFFERS, NameResolver

TensorSlice = tuple[slice, ...]
_FLOATS = ("F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16")


class _LazyTensor(NamedTuple):
    shape: list[int]
    dtype: str
    read: Callable[[TensorSlice], Tensor]


class TensorHeader(NamedTuple):
    """What a safetensors file says of a tensor."""

    shape: list[int]
    dtype: str


class CheckpointTensors:
    def __init__(
        self, paths: Iterable[Path], headers: Mapping[str, TensorHeader] | None = None
    ) -> None:
        """`headers` stand for tensors that were not downloaded. Those read as zeros."""
        self._stored = {
            key: _LazyTensor(header.shape, header.dtype, partial(_zeros, header.shape))
            for key, header in (headers or {}).items()
        }
        for path in paths:
            try:
                self._stored |= (_open_pickle if path.suffix == ".bin" else _open_safetensors)(path)
            except Exception as error:  # damage shows as nearly any kind of exception
                raise StartupError(f"cannot read the model's {path.name}: {error}") from error
        self._names = NameResolver(self._stored)
        self._unread = {key for key in self._stored if not LEGACY_BUFFERS.search(key)}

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
        """In memory, roughly, if each floating-point number takes that much."""
        weights = (stored for key, stored in self._stored.items() if not LEGACY_BUFFERS.search(key))
        return int(sum(math.prod(w.shape) * _width(w.dtype, float_bytes) for w in weights))

    def refuse_quantized(self) -> None:
        for name, stored in self._stored.items():
            if name.endswith(("weight", "_proj")):
                _require_floats(name, stored)

    def read(self, name: str, shape: tuple[int, ...], part: TensorSlice = ()) -> Tensor:
        """One in floating point. Checks the whole shape, and reads only `part`."""
        self.expect(name, shape)
        return self._find(name).read(part)

    def expect(self, name: str, shape: tuple[int, ...]) -> None:
        """Does all that `read` does, except to read."""
        _require_floats(name, stored := self._find(name))
        _shaped(name, stored, shape)

    def is_zero(self, name: str) -> bool:
        return name in self and not self._find(name).read(()).any()

    def read_raw(
        self, name: str, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Of any type, unless one is given."""
        stored = self._find(name)
        tensor = (stored if shape is None else _shaped(name, stored, shape)).read(())
        if dtype and tensor.dtype != dtype:
            raise StartupError(f"{name} is stored as {tensor.dtype}, but its format has {dtype}")
        return tensor

    def tie(self, name: str, other: str) -> bool:
        """As in transformers: either stands for both, and two that differ stay apart."""
        first, second = self._take(name), self._take(other)
        if first and second:
            return first.read(()).equal(second.read(()))
        if second:
            self._stored[name] = second
        return True

    def mark_read(self, names: Iterable[str]) -> None:
        self._unread.difference_update(map(self._names.find, names))

    def unread(self) -> list[str]:
        return list(self._unread)

    def _find(self, name: str) -> _LazyTensor:
        if not (stored := self._take(name)):
            raise StartupError(f"the model's weights have no tensor {name}")
        return stored

    def _take(self, name: str) -> _LazyTensor | None:
        self._unread.discard(key := self._names.find(name))
        return self._stored.get(key)


def _zeros(shape: list[int], part: TensorSlice) -> Tensor:
    return torch.zeros(()).expand(shape)[part]


def _width(dtype: str, float_bytes: float) -> float:
    return float_bytes if dtype in _FLOATS else 4 if dtype in ("I32", "int32") else 1


def _require_floats(name: str, stored: _LazyTensor) -> None:
    if stored.dtype not in _FLOATS:
        raise StartupError(
            f"{name} is stored as {stored.dtype}, and no quantization_config in config.json says "
            "how it is quantised"
        )


def _shaped(name: str, stored: _LazyTensor, shape: tuple[int, ...]) -> _LazyTensor:
    if stored.shape != list(shape):
        raise StartupError(
            f"{name} has shape {stored.shape}, but config.json implies {list(shape)}"
        )
    return stored


def _open_safetensors(path: Path) -> dict[str, _LazyTensor]:
    file: Any = safe_open(path, "pt", backend="pread")

    def read(key: str, part: TensorSlice) -> Tensor:
        tensor: Tensor = file.get_slice(key)[part] if part else file.get_tensor(key)
        return tensor

    slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    return {
        key: _LazyTensor(s.get_shape(), s.get_dtype(), partial(read, key))
        for key, s in slices.items()
    }


def _open_pickle(path: Path) -> dict[str, _LazyTensor]:
    """With `weights_only`, none of its code runs. Only PyTorch's newer format can be mapped."""
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))

    def read(tensor: Tensor, part: TensorSlice) -> Tensor:
        return tensor.detach()[part].clone()

    return {
        key: _LazyTensor(list(t.shape), str(t.dtype).removeprefix("torch."), partial(read, t))
        for key, t in tensors.items()
    }
