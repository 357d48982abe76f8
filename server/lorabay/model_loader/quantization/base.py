"""The interface of a quantisation method, and the helpers that the formats share."""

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
#   projection  a linear layer of a decoder layer
#   experts     a projection of the experts, which transformers holds as a bare parameter
#   vocabulary  the embedding or the head
#   auxiliary   any other `nn.Linear` in transformers: of a vision tower, a pooler or a router
#   sensitive   a small matrix that is never converted
WeightRole = Literal["projection", "experts", "vocabulary", "auxiliary", "sensitive"]
Quantizer = Callable[[Tensor], QuantizedWeight]
# The values of the 16 FP4 codes.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class Quantization:
    """Says how weights are read and quantised. This base class leaves them unquantised."""

    name = ""
    # Whether all of a layer's experts are converted as one tensor, with gate and up fused.
    fuses_experts = False

    def tensor_names(self, weight: str) -> list[str]:
        """Names the tensors that this format may store for a weight, besides `weight` itself."""
        return []

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        """Reads a module's [outputs, inputs] weight, or returns `None` if it is floating-point."""
        return None

    def read_experts(
        self, tensors: CheckpointTensors, name: str, num_experts: int, shape: MatrixShape
    ) -> QuantizedWeight | None:
        """Works as `read` does, for a projection of all experts that is saved as one tensor."""
        return None

    def quantizer(self, role: WeightRole) -> Quantizer | None:
        """Returns the function that quantises a floating-point weight as it loads, if any."""
        return None

    def bits(self, module: str, role: WeightRole) -> float | None:
        """Estimates a module's bits per weight from the config. `None` means unquantised."""
        return None


class CheckpointQuantization(Quantization):
    """Reads the format in which a checkpoint is already quantised."""

    weight_bits: float
    skipped: Iterable[str] = ()  # the config's names or patterns of the unquantised modules
    suffixes: tuple[str, ...] = ()  # what `tensor_names` appends to a weight's name

    def tensor_names(self, weight: str) -> list[str]:
        return [weight + suffix for suffix in self.suffixes]

    def bits(self, module: str, role: WeightRole) -> float | None:
        if role not in ("projection", "experts"):
            return None
        if any(_roughly_matches(str(pattern), module) for pattern in self.skipped):
            return None
        return self.weight_bits


def _roughly_matches(pattern: str, module: str) -> bool:
    """Returns whether a module's name has every literal part of a name, a glob or a regex."""
    pattern = canonical_name(pattern.removeprefix("re:").replace("\\", ""))
    literals = re.split(r"\.?\*|\$|\^", pattern)
    return all(literal in f"{module}." for literal in literals)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def packed_length(num_codes: int, bits: int) -> int:
    """Returns the number of int32 words that hold so many codes."""
    return ceil_div(num_codes * bits, 32)


def refuse(what: str, reason: str = "") -> StartupError:
    message = f"quantisation with {what} is not supported"
    return StartupError(f"{message}; {reason}" if reason else message)


def unpack(packed: Tensor, bits: int = 4) -> Tensor:
    """Unpacks 4-bit or 8-bit codes along the last axis, from the lowest bits up."""
    octets = packed.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def scale_indices(name: str, length: int, num_scales: int, group_sizes: Collection[int]) -> Tensor:
    """Returns the index of the scale for each position on an axis.

    Exactly one of the config's `group_sizes` must fit, unless there is one scale for the whole axis
    or one for each position.
    """
    fitting = {size for size in group_sizes if size > 0 and ceil_div(length, size) == num_scales}
    if num_scales in (1, length):
        fitting = {length // num_scales}
    if len(fitting) != 1:
        raise StartupError(
            f"{name} has {num_scales} scales for {length} values, which config.json does not imply"
        )
    return torch.arange(length) // fitting.pop()


def block_indices(
    name: str, scales: Tensor, shape: MatrixShape, group_sizes: Collection[int]
) -> tuple[Tensor, Tensor]:
    """Returns each output's row of `scales`, and each input's column, which is `g_idx`.

    This covers scales per tensor, per channel, per group and per block.
    """
    outputs, inputs = shape
    num_rows, num_columns = scales.shape[-2:]
    rows = scale_indices(name, outputs, num_rows, group_sizes)
    g_idx = scale_indices(name, inputs, num_columns, group_sizes)
    return rows, g_idx


def as_matrix(scales: Tensor) -> Tensor:
    """Makes a column of per-tensor or per-channel scales."""
    return scales if scales.dim() > 1 else scales.reshape(-1, 1)


def read_g_idx(tensors: CheckpointTensors, name: str, inputs: int, groups: int) -> Tensor | None:
    """Reads the group of each input, if the checkpoint stores it."""
    if name not in tensors:
        return None
    g_idx = tensors.read_raw(name, (inputs,)).long()
    if not 0 <= g_idx.min() <= g_idx.max() < groups:
        raise StartupError(f"{name} names a group that is not among its {groups}")
    return g_idx
