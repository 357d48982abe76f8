"""How weights lie in memory: in panels for the CPU kernels, and in plain rows for Triton."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorabay.memory import CPU, Region

LANES = 16


class Format(NamedTuple):
    """What a back end expects of base weights and adapters."""

    dtype: torch.dtype
    in_panels: bool = True
    device: torch.device = CPU


@dataclass(frozen=True)
class Panels:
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
    def pack(matrix: Tensor, out: Tensor) -> "Panels":
        """`out` has the shape that `shape` gives."""
        outputs, inputs = matrix.shape
        padding = (0, out.shape[1] // LANES - inputs, 0, len(out) * LANES - outputs)
        padded = (pad(matrix, padding) if any(padding) else matrix).to(out.dtype).contiguous()
        lanes = padded.flatten().view(torch.int32).view(len(out), LANES, -1)
        out.view(torch.int32).view(len(out), -1, LANES).copy_(lanes.transpose(1, 2))
        return Panels(out, outputs, inputs)

    def dense(self, start: int = 0, end: int | None = None) -> Tensor:
        """The rows of the matrix from `start` to `end`."""
        end = self.outputs if end is None else end
        panels = self.data[start // LANES : -(-end // LANES)]
        lanes = panels.view(torch.int32).view(len(panels), -1, LANES).transpose(1, 2)
        rows = lanes.flatten().view(self.data.dtype).view(len(panels) * LANES, -1)
        return rows[start % LANES :][: end - start, : self.inputs]


@dataclass(frozen=True)
class Rows:
    data: Tensor  # [outputs, inputs]

    @property
    def outputs(self) -> int:
        return self.data.shape[0]

    @property
    def inputs(self) -> int:
        return self.data.shape[1]

    def dense(self, start: int = 0, end: int | None = None) -> Tensor:
        return self.data[start:end]


Matrix = Panels | Rows


def lay_out(matrix: Tensor, format: Format, region: Region) -> Matrix:
    dtype, in_panels, device = format
    if not in_panels:
        return Rows(matrix.to(dtype).contiguous().to(device))
    shape = Panels.shape(matrix.shape[0], matrix.shape[1], dtype)
    return Panels.pack(matrix, region.zeros(shape, dtype))
