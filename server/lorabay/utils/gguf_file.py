"""Reads a GGUF file, llama.cpp's format for models and adapters, through the `gguf` package."""

import os
import reprlib
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import numpy as np
from gguf import (
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    ReaderField,
    ReaderTensor,
    dequantize,
)
from numpy.typing import DTypeLike, NDArray

from lorabay.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

Rows = TypeVar("Rows", NDArray[Any], "Tensor")

# transformers' RoPE pairs row i of a head with row i + head_dim / 2. For these architectures,
# llama.cpp's converter reorders the rows of q_proj and k_proj so that each pair is adjacent.
PERMUTED_QK_ARCHITECTURES = frozenset(
    {"arcee", "granite", "granitehybrid", "granitemoe", "llama", "mistral3", "olmo", "smollm3"}
)

_PREAMBLE = struct.Struct("<4sIQQ")  # magic, version, number of tensors, number of metadata keys
_VERSIONS = (2, 3)
_TYPE_KEY = "general.type"
_MAX_HEADER_BYTES = 64 << 20  # the largest tokenizers take about 16 MiB
_MAX_ENTRIES = 1 << 14  # tensors and metadata keys together
_MAX_ARRAY_LENGTH = 1 << 21
_MAX_DIMENSIONS = 4


class CutShort(ValueError):
    """The cause of an error if the file ends too early, as it does while it is being written."""


@dataclass(frozen=True)
class GGUFTensor:
    """The header's entry for one tensor."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of GGUF's
    offset: int  # from the start of the file
    num_bytes: int


class GGUFFile:
    """A GGUF file whose header has been read. Every failure is raised as `error_type`.

    If `file_type` is given, `general.type` must be that. Data is read and never memory-mapped,
    as truncating a mapped file kills the process."""

    def __init__(
        self,
        path: Path,
        error_type: type[UserError],
        max_header_bytes: int = _MAX_HEADER_BYTES,
        file_type: str | None = None,
    ) -> None:
        self.path = path
        self._error_type = error_type
        with self._open() as file:
            _check_preamble(file.read(_PREAMBLE.size))
            reader = _HeaderReader(file, max_header_bytes, file_type)
            # Values are Python's numbers, strings and lists.
            self.metadata = reader.metadata()
            self.tensors = {tensor.name: _describe(tensor) for tensor in reader.tensors}
            reader.check_layout(self.tensors.values())
            self.architecture: str = self.metadata.get("general.architecture", "")
            is_later_part = bool(self.metadata.get("split.no"))  # of a model in several files
            if not (self.architecture or is_later_part) or not isinstance(self.architecture, str):
                raise ValueError("its metadata has no general.architecture")
            _check_type(self.metadata.get(_TYPE_KEY, "model"), file_type)

    def read_bytes(self, name: str) -> NDArray[np.uint8]:
        """Reads a tensor as it is stored. The last dimension holds the bytes of one row."""
        tensor = self.tensors[name]
        content = np.empty(tensor.num_bytes, np.uint8)
        with self._open() as file:
            file.seek(tensor.offset)
            if file.readinto(content.data) != tensor.num_bytes:  # type: ignore[attr-defined]
                raise ValueError("it was cut short while it was read")
        return content.reshape(*tensor.shape[:-1], -1)

    def read_float32(self, name: str) -> NDArray[np.float32]:
        """Reads a tensor and dequantizes it."""
        return dequantize(self.read_bytes(name), self.tensors[name].type)

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as cause:
            raise self._error_type(f"cannot read {self.path.name}: {cause.strerror}") from cause
        except (ValueError, LookupError, ArithmeticError) as cause:
            raise self._error_type(f"cannot read {self.path.name}: {cause}") from cause


def unpermute_rows(rows: Rows, num_heads: int) -> Rows:
    """Puts the rows of a query or key projection, or of its bias, back in transformers' order.

    It moves whole rows, so it also works on quantized bytes and on a LoRA's B matrix."""
    pairs = rows.reshape(num_heads, rows.shape[0] // num_heads // 2, 2, *rows.shape[1:])
    return pairs.swapaxes(1, 2).reshape(rows.shape)


class _HeaderReader(GGUFReader):
    """The package's reader, with bounds on what it reads.

    The original trusts every length in the header, and makes a NumPy array of each element of an
    array. So a tokenizer takes it many seconds, and a damaged length takes all memory."""

    def __init__(self, file: BinaryIO, max_header_bytes: int, file_type: str | None) -> None:
        self._file_type = file_type
        self._file = file
        self._file_bytes = os.fstat(file.fileno()).st_size
        self._max_header_bytes = max_header_bytes
        super().__init__(file.name)

    def metadata(self) -> dict[str, Any]:
        return {
            key: field.parts[-1].tolist()
            if field.types[0] == GGUFValueType.ARRAY
            else field.contents()
            for key, field in self.fields.items()
            if not key.startswith("GGUF.")  # the package lists the preamble as metadata
        }

    def check_layout(self, tensors: Collection[GGUFTensor]) -> None:
        """Requires the tensors to fill the rest of the file, with only padding between them.

        GGUF has no checksum, so nothing else shows a damaged type, offset or number of tensors.
        And with tensors that share bytes, a small file could take any amount of memory."""
        self._check_in_file(
            max((tensor.offset + tensor.num_bytes for tensor in tensors), default=0)
        )
        alignment = int(self.alignment)
        expected_offset = int(self.data_offset)
        for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
            if tensor.offset < expected_offset:
                raise ValueError(f"it is damaged: tensor {tensor.name} overlaps other data")
            if tensor.offset > expected_offset:
                raise ValueError(f"it is damaged: it has unused bytes before tensor {tensor.name}")
            expected_offset += tensor.num_bytes + -tensor.num_bytes % alignment
        if self._file_bytes > expected_offset:
            raise ValueError("it is damaged: it has unused bytes after its last tensor")

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        num_bytes = np.dtype(dtype).itemsize * int(count)
        if hasattr(self, "data_offset"):  # the header has ended, and this is a tensor's data
            return np.broadcast_to(np.zeros((), dtype), count)  # a placeholder without memory
        return np.frombuffer(self._read_header(offset, num_bytes), dtype)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        """Reads a metadata value. All elements of an array become one part."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        raw_element_type, length = struct.unpack("<IQ", self._read_header(orig_offs, 12))
        element_type = GGUFValueType(raw_element_type)
        if element_type == GGUFValueType.ARRAY or length > _MAX_ARRAY_LENGTH:
            raise ValueError(f"its metadata has a nested array, or one of over {_MAX_ARRAY_LENGTH}")
        if element_type == GGUFValueType.STRING:
            elements = np.array([self._next_string() for _ in range(length)], dtype=object)
        else:
            elements = self._get(orig_offs + 12, self.gguf_scalar_to_np[element_type], length)
        return self._file.tell() - orig_offs, [elements], [0], [GGUFValueType.ARRAY, element_type]

    def _push_field(self, field: ReaderField, skip_sum: bool = False) -> int:
        # Checked early, or a model's tokenizer would first exceed an adapter's limit on its header.
        if field.name == _TYPE_KEY and field.types == [GGUFValueType.STRING]:
            _check_type(field.contents(), self._file_type)
        return super()._push_field(field, skip_sum)

    def _next_string(self) -> str:
        offset = self._file.tell()
        length = int.from_bytes(self._read_header(offset, 8), "little")
        return self._read_header(offset + 8, length).decode()

    def _read_header(self, offset: int, num_bytes: int) -> bytes:
        self._check_in_file(offset + num_bytes)
        if offset + num_bytes > self._max_header_bytes:
            raise ValueError(f"it is damaged, or its header exceeds {self._max_header_bytes} bytes")
        self._file.seek(offset)
        return self._file.read(num_bytes)

    def _check_in_file(self, end: int) -> None:
        if end > self._file_bytes:
            raise CutShort(
                f"it is cut short or damaged: it has {self._file_bytes} bytes, "
                f"and its header implies at least {end}"
            )


def _check_preamble(preamble: bytes) -> None:
    if preamble.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    if len(preamble) < _PREAMBLE.size:
        raise CutShort(f"it is cut short: it has only {len(preamble)} bytes")
    magic, version, num_tensors, num_keys = _PREAMBLE.unpack(preamble)
    if magic != b"GGUF":
        raise ValueError("it is not a GGUF file")
    if version not in _VERSIONS:
        raise ValueError("it is big-endian, or its GGUF version is neither 2 nor 3")
    if num_tensors + num_keys > _MAX_ENTRIES:
        raise ValueError(f"it is damaged, or has over {_MAX_ENTRIES} tensors and metadata keys")


def _check_type(file_type: Any, expected: str | None) -> None:
    if expected and file_type != expected:
        raise ValueError(f"its {_TYPE_KEY} is {reprlib.repr(file_type)}, not {expected!r}")


def _describe(tensor: ReaderTensor) -> GGUFTensor:
    shape = tuple(reversed(tensor.shape.tolist()))
    if not 1 <= len(shape) <= _MAX_DIMENSIONS or 0 in shape:
        raise ValueError(f"it is damaged: tensor {tensor.name} has the shape {list(shape)}")
    return GGUFTensor(
        name=tensor.name,
        type=tensor.tensor_type,
        shape=shape,
        offset=int(tensor.data_offset),
        num_bytes=int(tensor.n_bytes),
    )
