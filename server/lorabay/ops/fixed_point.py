"""Weights in 16-bit fixed point, which is how a CPU stores and multiplies all 16-bit dtypes.

server/kernels/src/matmul has the arithmetic. Weights are rounded from the checkpoint's own dtype.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from lorabay.ops.panels import LANES, panel_shape, unpack_panels
from lorabay.utils.memory import TensorAllocator, as_array, as_native_floats, dtype_name, host_zeros

BLOCK_INPUTS = 256  # the inputs of one output that share a scale
# Rounding changes no row by more than this fraction of its L2 norm. bfloat16 changes it by 2e-3.
MAX_ROUNDING_ERROR = 2.5e-4
_SCALE_ELEMENTS = 2 * LANES  # a vector of float32 scales, counted in int16
_UNPACKED_ROWS = 128  # at a time, so that temporary tensors stay in cache


@dataclass(frozen=True)
class FixedPointMatrix:
    """A base matrix in panels, with a vector of scales before each block of inputs."""

    data: Tensor  # int16 [panels, elements]
    outputs: int
    inputs: int

    @staticmethod
    def pack(matrix: Tensor, allocator: TensorAllocator) -> "FixedPointMatrix":
        """Rounds a matrix, which may have an expert axis."""
        from lorabay import _native

        *expert_axis, outputs, inputs = matrix.shape
        num_panels, length = panel_shape(outputs, inputs, torch.int16)
        length += -(-inputs // BLOCK_INPUTS) * _SCALE_ELEMENTS
        data = allocator.zeros((*expert_axis, num_panels, length), torch.int16)
        for expert, out in zip(_experts(matrix), _experts(data), strict=True):
            source = as_native_floats(expert)
            _native.pack_base_matrix(as_array(source), dtype_name(source.dtype), as_array(out))
        return FixedPointMatrix(data, outputs, inputs)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, expert: int) -> "FixedPointMatrix":
        return replace(self, data=self.data[expert])

    def dense(self, start: int = 0, end: int | None = None) -> Tensor:
        """Returns the rows from `start` to `end` in float32."""
        end = self.outputs if end is None else min(end, self.outputs)
        if end - start <= _UNPACKED_ROWS:
            return self._unpack(start, end)
        rows = host_zeros((end - start, self.inputs), torch.float32)
        for first in range(start, end, _UNPACKED_ROWS):
            last = min(first + _UNPACKED_ROWS, end)
            rows[first - start : last - start] = self._unpack(first, last)
        return rows

    def _unpack(self, start: int, end: int) -> Tensor:
        first_panel = start // LANES
        panels = self.data[first_panel : -(-end // LANES)]
        block_elements = _SCALE_ELEMENTS + BLOCK_INPUTS * LANES
        blocks = pad(panels, (0, -panels.shape[1] % block_elements))
        blocks = blocks.unflatten(1, (-1, block_elements))
        scales = blocks[..., :_SCALE_ELEMENTS].view(torch.float32).mT.flatten(0, 1)
        codes = blocks[..., _SCALE_ELEMENTS:].flatten(1).contiguous()
        codes = unpack_panels(codes, len(scales), scales.shape[1] * BLOCK_INPUTS)
        rows: Tensor = codes.unflatten(1, (-1, BLOCK_INPUTS)) * scales[..., None]
        return rows.flatten(1)[start % LANES : end - first_panel * LANES, : self.inputs]


def pack_adapter_matrix(matrix: Tensor, out: NDArray[np.int16], in_panels: bool) -> float:
    """Rounds an adapter's matrix into `out`, and returns what 1 stands for there.

    `out` has an expert axis. One scale serves all rows and experts, so that the matrix takes no
    more memory than in bfloat16."""
    from lorabay import _native

    source = as_native_floats(matrix)
    dtype = dtype_name(source.dtype)
    experts = as_array(source).reshape(len(out), *source.shape[-2:])
    all_rows = experts.reshape(len(experts) * experts.shape[1], experts.shape[2])
    scale = _native.adapter_matrix_scale(all_rows, dtype)
    for expert, expert_out in zip(experts, out, strict=True):
        _native.pack_adapter_matrix(expert, dtype, scale, in_panels, expert_out)
    return scale


def _experts(matrix: Tensor) -> Tensor:
    return matrix if matrix.dim() == 3 else matrix[None]
