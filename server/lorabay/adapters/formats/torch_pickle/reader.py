"""Reads the tensors of a `torch.save` archive without `torch.load`.

With `weights_only`, `torch.load` runs no code, but a small file can still hang it. So the pickle is
parsed in a sandbox, and only the raw storages are read here."""

import zipfile
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from lorabay.adapters.formats.base import TensorReader
from lorabay.adapters.formats.torch_pickle.unpickler import TensorView, list_views
from lorabay.utils.errors import AdapterError
from lorabay.utils.sandbox import run_sandboxed

_DTYPES = {
    "FloatStorage": torch.float32,
    "BFloat16Storage": torch.bfloat16,
    "HalfStorage": torch.float16,
    "DoubleStorage": torch.float64,
}


class PickleReader(TensorReader):
    def __init__(self, path: Path) -> None:
        self._path = path
        listed = run_sandboxed(list_views, str(path))
        self._views = {key: TensorView(*fields) for key, fields in listed.items()}
        self.shapes = {key: view.shape for key, view in self._views.items()}

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        file_size = self._path.stat().st_size
        storages = self._read_storages({self._views[key].entry for key in keys}, file_size)
        tensors = {}
        for key in keys:
            view = self._views[key]
            dtype = _DTYPES.get(view.storage_type)
            if not dtype:
                raise AdapterError(f"tensor {key} has the unsupported type {view.storage_type}")
            data = storages[view.entry]
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            tensors[key] = flat.as_strided(view.shape, view.strides, view.offset)
        # A view can repeat one element without end. Allowing one element for each byte of the file
        # leaves room for tied weights.
        if sum(tensor.numel() for tensor in tensors.values()) > file_size:
            raise ValueError("its tensors are far larger than the file")
        return tensors

    def _read_storages(self, names: Collection[str], file_size: int) -> dict[str, bytearray]:
        with zipfile.ZipFile(self._path) as archive:
            entries = [archive.getinfo(name) for name in names]
            is_uncompressed = all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)
            if not is_uncompressed or sum(entry.file_size for entry in entries) > file_size:
                raise ValueError("it is compressed, which torch.save never does")
            return {entry.filename: bytearray(archive.read(entry)) for entry in entries}
