"""The memory layouts of weights: panels for the CPU kernels, row-major for the GPU, or quantised.

The experts of an MoE layer are one matrix with a leading expert axis. `len` counts them, and
indexing selects one. Every layout has `dense(start, end)`, which returns those rows as a tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lorabay.ops.fixed_point import FixedPointMatrix
from lorabay.ops.panels import LANES, pack_panels, panel_shape, unpack_panels
from lorabay.ops.quantized import Weight, concatenate
from lorabay.ops.quantized_matrix import QuantizedMatrix, pack_quantized
from lorabay.utils.memory import CPU, TensorAllocator


class WeightFormat(NamedTuple):
    """How a backend expects base weights and adapters to be stored."""

    dtype: torch.dtype
    in_panels: bool = True
    device: torch.device = CPU

    @property
    def is_fixed_point(self) -> bool:
        """Whether dense weights, adapters and the KV cache hold int16 in place of `dtype`."""
        return self.in_panels and self.dtype != torch.float32

    @property
    def activation_dtype(self) -> torch.dtype:
        """The dtype of a matmul's input. The CPU kernels round that themselves."""
        return torch.float32 if self.in_panels else self.dtype


@dataclass(frozen=True)
class PanelMatrix:
    """A float32 matrix in panels."""

    data: Tensor
    outputs: int
    inputs: int

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, expert: int) -> "PanelMatrix":
        return replace(self, data=self.data[expert])

    def dense(self, start: int = 0, end: int | None = None) -> Tensor:
        end = self.outputs if end is None else end
        first_panel = start // LANES
        panels = self.data[first_panel : -(-end // LANES)]
        return unpack_panels(panels, end - first_panel * LANES, self.inputs)[start % LANES :]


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


MatrixPiece = PanelMatrix | FixedPointMatrix | RowMajorMatrix | QuantizedMatrix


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
        """Returns these rows in float32 on the host, where a quantised piece is unpacked."""
        end = self.outputs if end is None else end
        rows = []
        piece_start = 0
        for piece in self.pieces:
            first = max(start - piece_start, 0)
            last = min(end - piece_start, piece.outputs)
            if first < last:
                rows.append(piece.dense(first, last).to(CPU, torch.float32))
            piece_start += piece.outputs
        return torch.cat(rows)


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
    if format.is_fixed_point:
        return FixedPointMatrix.pack(weight, allocator)
    *expert_axis, outputs, inputs = weight.shape
    data = allocator.zeros(
        (*expert_axis, *panel_shape(outputs, inputs, format.dtype)), format.dtype
    )
    pack_panels(weight, data)
    return PanelMatrix(data, outputs, inputs)
