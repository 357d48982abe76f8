"""Opens a GGUF model's files, of which `llama-gguf-split` may have made several."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from lorabay.model_loader.quantization.gguf import UNPACKERS
from lorabay.utils.errors import StartupError, abridge
from lorabay.utils.gguf_file import GGUFFile, GGUFTensor

FLOAT_DTYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)")


def part_names(name: str) -> list[str]:
    """Returns the names of all parts of a model, given that of any one."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number + 1:05}-of-{count}{suffix}" for number in range(max(int(count), 1))]


def open_parts(paths: Sequence[Path]) -> list[GGUFFile]:
    """Reads the headers of a model's parts, of which only the first has the model's metadata."""
    parts = [GGUFFile(path, StartupError) for path in paths]
    for index, part in enumerate(parts):
        position = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if position != (index, len(parts)):
            raise StartupError(
                f"{part.path.name} is not part {index + 1} of {len(parts)}, as its name implies; "
                "keep the names of a split model's files, such as NAME-00001-of-00003.gguf"
            )
    return parts


class StoredTensors(Mapping[str, GGUFTensor]):
    """The tensors of all parts, under GGUF's names."""

    def __init__(self, parts: Sequence[GGUFFile]) -> None:
        self._file_name = parts[0].path.name
        self._parts = {name: part for part in parts for name in part.tensors}
        if len(self._parts) != sum(len(part.tensors) for part in parts):
            raise StartupError(f"the parts of {self._file_name} have a tensor in common")

    def __getitem__(self, name: str) -> GGUFTensor:
        return self._parts[name].tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def check_types(self) -> None:
        supported = [*FLOAT_DTYPES, *UNPACKERS]
        if refused := [tensor for tensor in self.values() if tensor.type not in supported]:
            types = ", ".join(sorted({tensor.type.name for tensor in refused}))
            raise StartupError(
                f"{self._file_name} stores {abridge([tensor.name for tensor in refused])} as "
                f"{types}, which is not supported; only "
                f"{', '.join(block_type.name for block_type in supported)} are"
            )

    def read(self, name: str) -> Tensor:
        """Reads a floating-point tensor in its dtype, and a quantised one as rows of bytes."""
        octets = torch.from_numpy(self._parts[name].read_bytes(name))
        return octets.view(FLOAT_DTYPES.get(self[name].type, torch.uint8))

    def matrix_shape(self, name: str) -> tuple[int, ...]:
        return self._expect(name, num_axes=2).shape

    def take_vector(self, name: str) -> list[float]:
        """Reads a tensor that belongs in the config, and removes it from the weights."""
        self._expect(name, num_axes=1)
        return self._parts.pop(name).read_float32(name).tolist()  # type: ignore[no-any-return]

    def _expect(self, name: str, num_axes: int) -> GGUFTensor:
        if name not in self or len(self[name].shape) != num_axes:
            raise StartupError(f"{self._file_name} has no {num_axes}-dimensional tensor {name}")
        return self[name]
