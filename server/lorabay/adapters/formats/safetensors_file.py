"""Reads adapter_model.safetensors, which PEFT saves by default."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from lorabay.adapters.formats.base import AdapterFormat, TensorReader

if TYPE_CHECKING:
    from torch import Tensor

_MAX_HEADER_BYTES = 16 << 20  # about 100,000 tensors


class SafetensorsFormat(AdapterFormat):
    marker = "adapter_model.safetensors"

    def is_complete(self, directory: Path) -> bool:
        try:
            with safe_open(directory / self.marker, "pt", backend="pread"):
                return True
        except SafetensorError:
            return False

    @contextmanager
    def open(self, directory: Path) -> Iterator[TensorReader]:
        path = directory / self.marker
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise ValueError(f"it is damaged, or its header exceeds {_MAX_HEADER_BYTES} bytes")
        # The file is not memory-mapped, as truncating a mapped file kills the process.
        with safe_open(path, "pt", backend="pread") as file:
            yield _SafetensorsReader(file)


class _SafetensorsReader:
    def __init__(self, file: Any) -> None:
        self._file = file
        keys = file.keys()
        self.shapes = {key: file.get_slice(key).get_shape() for key in keys}

    def read(self, keys: Collection[str]) -> dict[str, "Tensor"]:
        return {key: self._file.get_tensor(key) for key in keys}
