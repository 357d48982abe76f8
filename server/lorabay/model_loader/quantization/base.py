"""What a model's builder asks of a quantisation, and what the formats share."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Literal

import torch
from torch import Tensor

from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.ops.quantized import QuantizedWeight
from lorabay.utils.errors import StartupError
from lorabay.utils.module_names import canonical_name

MatrixShape = tuple[int, int]
# What a matrix is for, which decides whether `--quantize` converts it:
#   projection  a linear layer of a block
#   experts     a projection of the experts, which transformers holds as a bare parameter
#   vocabulary  the embedding or the head
#   auxiliary   any other `nn.Linear` in transformers: of a vision tower, a pooler or a router
#   sensitive   a small matrix that is never converted
WeightRole = Literal["projection", "experts", "vocabulary", "auxiliary", "sensitive"]
Quantizer = Callable[[Tensor], QuantizedWeight]
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class Quantization:
    """By itself, none."""

    name = ""
    # Whether all of a layer's experts are converted as one tensor, with gate and up fused.
    fuses_experts = False

    def tensor_names(self, weight: str) -> list[str]:
        """The tensors that this format may store for a quantised weight, besides `weight`."""
        return []

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        """[outputs, inputs], unless the checkpoint has this module's weight in floating point."""
        return None

    def read_experts(
        self, tensors: CheckpointTensors, name: str, count: int, shape: MatrixShape
    ) -> QuantizedWeight | None:
        """The same for one projection of all experts, where they are saved as one."""
        return None

    def quantizer(self, role: WeightRole) -> Quantizer | None:
        """What converts a floating-point weight as it loads."""
        return None

    def bits(self, module: str, role: WeightRole) -> float | None:
        """Of a weight in memory, as far as the config tells. `None` if it is not quantised."""
        return None


class CheckpointQuantization(Quantization):
    """A checkpoint's format."""

    weight_bits: float
    skipped: Iterable[str] = ()  # as its config names the modules that are not quantised
    suffixes: tuple[str, ...] = ()  # of `tensor_names`

    def tensor_names(self, weight: str) -> list[str]:
        return [weight + suffix for suffix in self.suffixes]

    def bits(self, module: str, role: WeightRole) -> float | None:
        def matches(pattern: str) -> bool:
            parts = re.split(
                r"\.?\*|\$|\^", canonical_name(pattern.removeprefix("re:").replace("\\", ""))
            )
            return all(part in f"{module}." for part in parts)

        if role not in ("projection", "experts") or any(map(matches, map(str, self.skipped))):
            return None
        return self.weight_bits


def refuse(what: str, reason: str = "") -> StartupError:
    return StartupError(f"quantisation with {what} is not supported{reason and '; '}{reason}")


def unpack(packed: Tensor, bits: int = 4) -> Tensor:
    """The codes along the last axis, from the lowest bits up."""
    octets = packed.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def runs(name: str, length: int, count: int, sizes: Collection[int]) -> Tensor:
    """For each place on an axis, which of `count` scales it has. `sizes` are the config's."""
    fitting = {size for size in sizes if size > 0 and -(-length // size) == count}
    if count in (1, length):
        fitting = {length // count}
    if len(fitting) != 1:
        raise StartupError(f"{name} has {count} scales for {length} values, unlike config.json")
    return torch.arange(length) // fitting.pop()


def tiles(
    name: str, scales: Tensor, shape: MatrixShape, sizes: Collection[int]
) -> tuple[Tensor, Tensor]:
    """For scales of a tensor, its outputs, groups or blocks: each output's row, and `g_idx`."""
    rows, columns = scales.shape[-2:]
    return runs(name, shape[0], rows, sizes), runs(name, shape[1], columns, sizes)


def as_matrix(scales: Tensor) -> Tensor:
    return scales if scales.dim() > 1 else scales.reshape(-1, 1)


def read_g_idx(tensors: CheckpointTensors, name: str, inputs: int, groups: int) -> Tensor | None:
    if name not in tensors:
        return None
    g_idx = tensors.read_raw(name, (inputs,)).long()
    if not 0 <= g_idx.min() <= g_idx.max() < groups:
        raise StartupError(f"{name} names a group that is not among its {groups}")
    return g_idx
