"""Multiplies FP8 weights on FP8 tensor cores, with a scale for each output and each token."""

from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, scaled_mm
from torch.utils.weak import WeakTensorKeyDictionary
from triton import next_power_of_2

from benchmarks.gpu.candidates.fp8_kernel import quantize_rows
from lorabay.ops.gpu.kernels.dependent_launch import launch
from lorabay.ops.gpu.matmul import dequantize
from lorabay.ops.gpu.ops import GpuOps
from lorabay.ops.matrix import Matrix
from lorabay.ops.quantized_matrix import QuantizedMatrix

_ALIGNMENT = 16  # of both sides of a matrix, for `scaled_mm`


class _Fp8Rows(NamedTuple):
    codes: Tensor
    scales: Tensor  # a column


# The row-major copy of each packed matrix. If this wins, the loader should store only that.
_ROW_MAJOR = WeakTensorKeyDictionary()


class ScaledMmOps(GpuOps):
    """The LM head and the experts keep the server's kernels."""

    def _matmul(self, x: Tensor, weight: Matrix, out_dtype: torch.dtype) -> Tensor:
        if out_dtype == x.dtype and is_fp8(weight):
            return scaled_matmul(x, weight)
        return super()._matmul(x, weight, out_dtype)


def is_fp8(weight: Matrix) -> TypeGuard[QuantizedMatrix]:
    """Returns whether the weights are FP8 with one scale for each output."""
    if not isinstance(weight, QuantizedMatrix) or weight.order is not None:
        return False
    layout = weight.layout
    is_aligned = weight.inputs % _ALIGNMENT == weight.outputs % _ALIGNMENT == 0
    return layout.encoding.is_float and layout.group_size >= weight.inputs and is_aligned


def scaled_matmul(x: Tensor, weight: QuantizedMatrix) -> Tensor:
    if weight.data not in _ROW_MAJOR:  # in the run that precedes a capture
        _ROW_MAJOR[weight.data] = quantize(dequantize(x, weight))
    weights = _ROW_MAJOR[weight.data]
    inputs = quantize(x)
    return scaled_mm(
        inputs.codes,
        weights.codes.T,
        scale_a=inputs.scales,
        scale_recipe_a=ScalingType.RowWise,
        scale_b=weights.scales.view(1, -1),
        scale_recipe_b=ScalingType.RowWise,
        output_dtype=x.dtype,
    )


def quantize(matrix: Tensor) -> _Fp8Rows:
    num_rows, width = matrix.shape
    codes = matrix.new_empty(num_rows, width, dtype=torch.float8_e4m3fn)
    scales = matrix.new_empty(num_rows, 1, dtype=torch.float32)
    block = next_power_of_2(width)
    launch(
        quantize_rows,
        (num_rows,),
        x=matrix,
        codes=codes,
        scales=scales,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 1024, 1), 16),
    )
    return _Fp8Rows(codes, scales)
