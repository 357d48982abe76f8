"""Caches on disk what takes long to derive from a base model's weights, such as quantised matrices.

The key covers all that those values depend on: the checkpoint's files, the scheme and the format,
the libraries, and lorabay's own code.
"""

import hashlib
import json
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import get_args

import torch
from loguru import logger
from torch import Tensor

from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.model_loader.file_stamps import stamp_files, wait_until_settled
from lorabay.ops.matrix import Matrix, WeightFormat, matrix_pieces
from lorabay.ops.quantized import Encoding
from lorabay.ops.quantized_matrix import QuantizedLayout, QuantizedMatrix
from lorabay.utils.disk_cache import DiskCache
from lorabay.utils.memory import TensorAllocator

# A smaller checkpoint loads in a moment anyway.
MIN_CHECKPOINT_BYTES = 32 << 20
_CLASSES = (*get_args(Matrix), QuantizedLayout, Encoding)
_LIBRARIES = ("bitsandbytes", "gguf", "numpy", "safetensors", "scipy", "torch", "transformers")
_PACKAGE = Path(__file__).parents[1]


class WeightCache:
    """The cached values of one checkpoint in one format. Any thread may call `tensor`."""

    def __init__(self, disk: DiskCache, checkpoint: Checkpoint) -> None:
        self._disk = disk
        self._checkpoint = checkpoint
        self._num_loaded = 0
        self._num_packed = 0

    @staticmethod
    def open(
        root: Path, max_bytes: int, checkpoint: Checkpoint, model_digest: str, format: WeightFormat
    ) -> "WeightCache | None":
        """Returns `None` if the checkpoint is too small to gain, or is being written."""
        stamps = checkpoint.weight_stamps
        if not stamps or sum(stamp.size for stamp in stamps) < MIN_CHECKPOINT_BYTES:
            return None
        wait_until_settled(stamps)
        if not _is_unchanged(checkpoint):
            return None
        key = {
            "files": stamps,
            "samples": model_digest,  # in case a file system keeps no true times
            "config": checkpoint.config_dict,
            "quantization": checkpoint.quantization.name,
            "implementation": checkpoint.model_impl,
            "format": [str(format.dtype), format.in_panels],
            "code": _code_digest(),
            "libraries": _library_versions(),
            # The libraries' kernels may round differently on another processor.
            "processor": torch.backends.cpu.get_cpu_capability(),
        }
        return WeightCache(DiskCache(root, max_bytes, json.dumps(key), _CLASSES), checkpoint)

    def matrix(self, name: str, pack: Callable[[], Matrix], allocator: TensorAllocator) -> Matrix:
        """Returns what `pack` would, and marks the same tensors of the checkpoint as read.

        Only a quantised matrix is stored, as any other is packed about as fast as it is read."""
        tensors = self._checkpoint.tensors
        cached: tuple[Matrix, list[str]] | None = self._disk.load(name, allocator.zeros)
        if cached:
            matrix, cached_sources = cached
            tensors.mark_read(cached_sources)
            self._num_loaded += 1
            return matrix
        with tensors.recording_reads() as sources:
            matrix = pack()
        if any(isinstance(piece, QuantizedMatrix) for piece in matrix_pieces(matrix)):
            self._store(name, (matrix, sorted(sources)))
            self._num_packed += 1
        return matrix

    def tensor(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """Returns what `compute` would, which may depend only on `name` and the base weights."""
        tensor: Tensor | None = self._disk.load(name, _empty)
        if tensor is None:
            tensor = compute()
            self._store(name, tensor)
        return tensor

    def log_hits(self) -> None:
        if self._num_loaded:
            total = self._num_loaded + self._num_packed
            message = "Read {} of {} quantised matrices from the weight cache in {}"
            logger.info(message, self._num_loaded, total, self._disk.root)

    def _store(self, name: str, value: object) -> None:
        if _is_unchanged(self._checkpoint):  # or else the value may not be that of the key's files
            self._disk.store(name, value)


def _is_unchanged(checkpoint: Checkpoint) -> bool:
    return stamp_files(checkpoint.weight_files) == checkpoint.weight_stamps


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def _code_digest() -> str:
    """Identifies this build of lorabay, which its version would not do between releases."""
    digest = hashlib.sha256()
    for source in sorted(_PACKAGE.rglob("*.py")):
        digest.update(source.read_bytes())
    for extension in sorted(_PACKAGE.glob("_native*.so")):  # it is too large to hash each time
        status = extension.stat()
        digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()


def _library_versions() -> dict[str, list[str]]:
    return {
        name: [installed.version for installed in metadata.distributions(name=name)]
        for name in _LIBRARIES
    }
