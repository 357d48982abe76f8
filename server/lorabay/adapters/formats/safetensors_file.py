"""Reads adapter_model.safetensors, which PEFT saves by default."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from lorabay.adapters.formats.base import AdapterFormat, TensorReader

if TYPE_CHECKING:
    from torch import Tensor

_MAX_HEADER_BYTES = 16 << 20  # about 100,000 tensors
_MATRIX_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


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
            with safe_open(path, "pt", backend="pread") as validated:
                yield _SafetensorsReader(validated, file, file.read(header_bytes))


class _SafetensorsReader(TensorReader):
    """Reads a file whose header the safetensors library has validated.

    The library gives each tensor its own allocation, whose page faults take longer than the read.
    So matrices are read into one buffer of huge pages. Vectors are not, since an adapter may keep
    a bias after its load, and that would keep the whole buffer."""

    def __init__(self, validated: Any, file: BufferedReader, header: bytes) -> None:
        self._validated = validated
        self._file = file
        self._data_start = 8 + len(header)
        self._entries = json.loads(header)
        keys = validated.keys()
        self.shapes = {key: self._entries[key]["shape"] for key in keys}

    def read(self, keys: Collection[str]) -> dict[str, "Tensor"]:
        matrices = self._read_matrices(filter(self._is_matrix, keys))
        return {
            key: matrices[key] if key in matrices else self._validated.get_tensor(key)
            for key in keys
        }

    def _is_matrix(self, key: str) -> bool:
        shape = self.shapes[key]
        return len(shape) > 1 and 0 not in shape and self._entries[key]["dtype"] in _MATRIX_DTYPES

    def _read_matrices(self, keys: Iterable[str]) -> dict[str, "Tensor"]:
        import torch

        from lorabay.utils.memory import MappedBuffer, align_up

        ranges = {key: range(*self._entries[key]["data_offsets"]) for key in keys}
        total_bytes = sum(align_up(len(byte_range)) for byte_range in ranges.values())
        free = MappedBuffer(total_bytes).bytes.numpy().data
        matrices = {}
        for key in sorted(ranges, key=lambda key: ranges[key].start):
            content = free[: len(ranges[key])]
            free = free[align_up(len(content)) :]
            self._file.seek(self._data_start + ranges[key].start)
            if self._file.readinto(content) != len(content):
                raise ValueError("it was cut short while it was read")
            dtype = getattr(torch, _MATRIX_DTYPES[self._entries[key]["dtype"]])
            matrices[key] = torch.frombuffer(content, dtype=dtype).view(self.shapes[key])
        return matrices
