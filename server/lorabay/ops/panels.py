"""The layout of weights that the CPU kernels stream."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

LANES = 16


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
