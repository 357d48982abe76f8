"""The order in which the CPU matmul reads dense weights.

A matrix [outputs, inputs] is stored in zero-padded *panels* of 16 outputs. A panel has one vector
for each 32 bits of input (one float32, or two int16), with a lane for each output.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

LANES = 16  # the 32-bit lanes in one vector of the CPU kernels


def panel_shape(outputs: int, inputs: int, dtype: torch.dtype) -> tuple[int, int]:
    """Returns the number of panels, and the number of elements in each."""
    per_lane = 4 // dtype.itemsize
    padded_inputs = -(-inputs // per_lane) * per_lane
    return -(-outputs // LANES), padded_inputs * LANES


def pack_panels(matrix: Tensor, out: Tensor) -> None:
    """Writes `matrix` into float32 panels. Both may have an expert axis."""
    num_missing = out.shape[-2] * LANES - matrix.shape[-2]
    padded = pad(matrix, (0, 0, 0, num_missing)) if num_missing else matrix
    out.unflatten(-1, (-1, LANES)).copy_(padded.unflatten(-2, (-1, LANES)).mT)


def unpack_panels(panels: Tensor, outputs: int, inputs: int) -> Tensor:
    """Returns the matrix that some panels hold, in their dtype."""
    lanes: Tensor = panels.view(torch.int32).unflatten(-1, (-1, LANES)).mT
    elements = lanes.flatten().view(panels.dtype)
    padded = elements.view(*panels.shape[:-2], panels.shape[-2] * LANES, -1)
    return padded[..., :outputs, :inputs]
