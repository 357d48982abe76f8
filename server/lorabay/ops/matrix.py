"""The memory layouts of weights: panels for the CPU kernels, row-major for the GPU, or quantised.

The experts of an MoE layer are one matrix with a leading expert axis. `len` counts them, and
indexing selects one. Every layout has `dense(start, end)`, which returns those rows as a tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorabay.ops.quantized import Weight, concatenate
from lorabay.ops.quantized_matrix import QuantizedMatrix, pack_quantized
from lorabay.utils.memory import CPU, TensorAllocator

LANES = 16  # the 32-bit lanes in one vector of the CPU kernels


class WeightFormat(NamedTuple):
    """How a backend expects base weights and adapters to be stored."""

    dtype: torch.dtype
    in_panels: bool = True
    device: torch.device = CPU


@dataclass(frozen=True)
class PanelMatrix:
    """A matrix [outputs, inputs], stored in zero-padded panels of 16 outputs.

    A panel has one vector for each 32 bits of input (one float32, or two bfloat16), with a lane
    per output. That is the order in which the CPU matmul reads the weights.
    """

    data: Tensor
    outputs: int
    inputs: int

    @staticmethod
    def shape(outputs: int, inputs: int, dtype: torch.dtype) -> tuple[int, int]:
        """Returns the number of panels, and the number of elements in each."""
        per_lane = 4 // dtype.itemsize
        padded_inputs = -(-inputs // per_lane) * per_lane
        return -(-outputs // LANES), padded_inputs * LANES

    @staticmethod
    def pack(matrix: Tensor, out: Tensor) -> "PanelMatrix":
        """Writes `matrix` into `out`, which `shape` has sized. Both may have an expert axis."""
        outputs, inputs = matrix.shape[-2:]
        num_panels, panel_length = out.shape[-2:]
        padding = (0, panel_length // LANES - inputs, 0, num_panels * LANES - outputs)
        padded = pad(matrix, padding) if any(padding) else matrix
        padded = padded.to(out.dtype).contiguous()
        lanes = padded.flatten().view(torch.int32).view(*out.shape[:-1], LANES, -1)
        out.view(torch.int32).unflatten(-1, (-1, LANES)).copy_(lanes.mT)
        return PanelMatrix(out, outputs, inputs)

    @staticmethod
    def unpack(panels: Tensor, outputs: int, inputs: int) -> Tensor:
        """Reverses `pack`."""
        lanes: Tensor = panels.view(torch.int32).unflatten(-1, (-1, LANES)).mT
        elements = lanes.flatten().view(panels.dtype)
        padded = elements.view(*panels.shape[:-2], panels.shape[-2] * LANES, -1)
        return padded[..., :outputs, :inputs]

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, expert: int) -> "PanelMatrix":
        return replace(self, data=self.data[expert])

    def dense(self, start: int = 0, end: int | None = None) -> Tensor:
        end = self.outputs if end is None else end
        first_panel = start // LANES
        panels = self.data[first_panel : -(-end // LANES)]
        return self.unpack(panels, end - first_panel * LANES, self.inputs)[start % LANES :]


@dataclass(frozen=True)
class RowMajorMatrix:
    """A matrix as PyTorch stores it."""

    data: Tensor  # [outputs, inputs]

    @property
    def outputs(self) -> int:
        return self.data.shape[-2]

    @property
    def inputs(self) -> int:
        return self.data.shape[-1]

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, expert: int) -> "RowMajorMatrix":
        return RowMajorMatrix(self.data[expert])

    def dense(self, start: int = 0, end: int | None = None) -> Tensor:
        return self.data[start:end]


MatrixPiece = PanelMatrix | RowMajorMatrix | QuantizedMatrix


@dataclass(frozen=True)
class ConcatenatedMatrix:
    """Fused projections that are not all quantised the same way, with one piece for each way."""

    pieces: tuple[MatrixPiece, ...]

    @property
    def outputs(self) -> int:
        return sum(piece.outputs for piece in self.pieces)

    @property
    def inputs(self) -> int:
        return self.pieces[0].inputs

    def __len__(self) -> int:
        return len(self.pieces[0])

    def __getitem__(self, expert: int) -> "ConcatenatedMatrix":
        return ConcatenatedMatrix(tuple(piece[expert] for piece in self.pieces))

    def dense(self, start: int = 0, end: int | None = None) -> Tensor:
        return torch.cat([piece.dense().float() for piece in self.pieces])[start:end]


Matrix = MatrixPiece | ConcatenatedMatrix


def matrix_pieces(matrix: Matrix) -> tuple[MatrixPiece, ...]:
    return matrix.pieces if isinstance(matrix, ConcatenatedMatrix) else (matrix,)


def pack_matrix(
    weights: Sequence[Weight], format: WeightFormat, allocator: TensorAllocator
) -> Matrix:
    """Concatenates weights along their outputs, and stores them in the backend's layout.

    `allocator` must be on the format's device."""
    pieces = tuple(_pack_piece(weight, format, allocator) for weight in concatenate(weights))
    return ConcatenatedMatrix(pieces) if len(pieces) > 1 else pieces[0]


def _pack_piece(weight: Weight, format: WeightFormat, allocator: TensorAllocator) -> MatrixPiece:
    if not isinstance(weight, Tensor):
        return pack_quantized(weight, allocator)
    if not format.in_panels:
        return RowMajorMatrix(weight.to(format.dtype).contiguous().to(format.device))
    *expert_axis, outputs, inputs = weight.shape
    shape = (*expert_axis, *PanelMatrix.shape(outputs, inputs, format.dtype))
    data = allocator.zeros(shape, format.dtype)
    if not expert_axis:
        return PanelMatrix.pack(weight, data)
    # Packing copies its input, so it takes one expert at a time.
    for expert_weight, expert_data in zip(weight, data, strict=True):
        PanelMatrix.pack(expert_weight, expert_data)
    return PanelMatrix(data, outputs, inputs)
