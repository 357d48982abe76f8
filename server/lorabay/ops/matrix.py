"""How weights lie in memory: in panels for the CPU kernels, in plain rows for Triton, or packed.

The weights of a layer's experts are one matrix, with an axis of experts in front."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorabay.ops.packed import QuantizedMatrix, pack
from lorabay.ops.quantized import Weight, concatenate
from lorabay.utils.memory import CPU, TensorAllocator

LANES = 16


class WeightFormat(NamedTuple):
    """What a back end expects of base weights and adapters."""

    dtype: torch.dtype
    in_panels: bool = True
    device: torch.device = CPU


@dataclass(frozen=True)
class PanelMatrix:
    """A matrix [outputs, inputs] in panels of 16 outputs, padded with zeros.

    A panel has one vector for each 32 bits of input (one float32, or two bfloat16), with a lane
    per output.
    """

    data: Tensor
    outputs: int
    inputs: int

    @staticmethod
    def shape(outputs: int, inputs: int, dtype: torch.dtype) -> tuple[int, int]:
        per_lane = 4 // dtype.itemsize
        return -(-outputs // LANES), -(-inputs // per_lane) * per_lane * LANES

    @staticmethod
    def pack(matrix: Tensor, out: Tensor) -> "PanelMatrix":
        """`out` has the shape that `shape` gives. Both may have an axis of experts in front."""
        (outputs, inputs), (count, length) = matrix.shape[-2:], out.shape[-2:]
        padding = (0, length // LANES - inputs, 0, count * LANES - outputs)
        padded = (pad(matrix, padding) if any(padding) else matrix).to(out.dtype).contiguous()
        lanes = padded.flatten().view(torch.int32).view(*out.shape[:-1], LANES, -1)
        out.view(torch.int32).unflatten(-1, (-1, LANES)).copy_(lanes.mT)
        return PanelMatrix(out, outputs, inputs)

    @staticmethod
    def unpack(panels: Tensor, outputs: int, inputs: int) -> Tensor:
        lanes: Tensor = panels.view(torch.int32).unflatten(-1, (-1, LANES)).mT
        rows = lanes.flatten().view(panels.dtype)
        return rows.view(*panels.shape[:-2], panels.shape[-2] * LANES, -1)[..., :outputs, :inputs]

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, expert: int) -> "PanelMatrix":
        return replace(self, data=self.data[expert])

    def dense(self, start: int = 0, end: int | None = None) -> Tensor:
        """The rows of the matrix from `start` to `end`."""
        end, first = self.outputs if end is None else end, start // LANES
        panels = self.data[first : -(-end // LANES)]
        return self.unpack(panels, end - first * LANES, self.inputs)[start % LANES :]


@dataclass(frozen=True)
class RowMajorMatrix:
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
    """Fused projections that are not all encoded alike."""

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


def pack_matrix(weights: Sequence[Weight], format: WeightFormat, region: TensorAllocator) -> Matrix:
    """One matrix with the outputs of them all. `region` is on the format's device."""
    each = tuple(_lay_out(weight, format, region) for weight in concatenate(weights))
    return ConcatenatedMatrix(each) if each[1:] else each[0]


def _lay_out(weight: Weight, format: WeightFormat, region: TensorAllocator) -> MatrixPiece:
    if not isinstance(weight, Tensor):
        return pack(weight, region)
    (*front, outputs, inputs), (dtype, in_panels, device) = weight.shape, format
    if not in_panels:
        return RowMajorMatrix(weight.to(dtype).contiguous().to(device))
    data = region.zeros((*front, *PanelMatrix.shape(outputs, inputs, dtype)), dtype)
    # One expert at a time, so that no copy is of them all.
    for matrix, out in zip(weight, data, strict=True) if front else [(weight, data)]:
        PanelMatrix.pack(matrix, out)
    return PanelMatrix(data, outputs, inputs)
