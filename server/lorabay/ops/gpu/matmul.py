"""The base matmuls on a GPU: PyTorch's where it has one, and otherwise a Triton kernel.

PyTorch's own 4-bit matmul is not used. It takes only integer codes, in a layout that does not
support experts, lookup tables or act-order.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv, next_power_of_2

from lorabay.ops.gpu.kernels import matmul as kernels
from lorabay.ops.gpu.kernels.dependent_launch import launch
from lorabay.ops.gpu.kernels.quantized import KernelLayout, kernel_layout
from lorabay.ops.matrix import Matrix, MatrixPiece, matrix_pieces
from lorabay.ops.quantized_matrix import QuantizedMatrix


class _Tiling(NamedTuple):
    rows: int
    columns: int
    input_bytes: int  # how much of a row one iteration reads
    warps: int
    stages: int
    programs: int = 0  # split-K divides the inputs until there are about this many


_GEMV = _Tiling(rows=1, columns=16, input_bytes=4096, warps=8, stages=1)
_FEW_ROWS = _Tiling(rows=16, columns=64, input_bytes=256, warps=4, stages=3, programs=1024)
_MORE_ROWS = _Tiling(rows=64, columns=128, input_bytes=256, warps=8, stages=3, programs=256)
# Tables and high bits take more shared memory, of which many GPUs have only 99 KiB for a block.
_MORE_ROWS_IN_SHORT_STEPS = _MORE_ROWS._replace(input_bytes=128)
_DEQUANTIZE = _Tiling(rows=0, columns=32, input_bytes=512, warps=4, stages=1)
_NARROW_EXPERTS = _Tiling(rows=16, columns=64, input_bytes=256, warps=4, stages=4)
_WIDE_EXPERTS = _Tiling(rows=64, columns=128, input_bytes=128, warps=4, stages=3)
_MAX_QUANTIZED_ROWS = 128  # with more, it is faster to dequantise the weights for cuBLAS
_MAX_ROWS_PER_EXPERT = 128  # with more, PyTorch's grouped matmul is faster
_MAX_SPLITS = 8
_REDUCE_BLOCK = 512


class KernelWeight(NamedTuple):
    """A piece of a matrix, as the kernels take it."""

    data: Tensor
    code_values: Tensor | None = None  # the encoding's table, if it has one
    layout: KernelLayout | None = None  # None unless the piece is quantised


def kernel_weight(piece: MatrixPiece) -> KernelWeight:
    if not isinstance(piece, QuantizedMatrix):
        return KernelWeight(piece.data)
    table = piece.layout.encoding.table
    code_values = _table_on_device(table, piece.data.device) if table else None
    return KernelWeight(piece.data.view(torch.int32), code_values, kernel_layout(piece))


def matmul(x: Tensor, weight: Matrix, out_dtype: torch.dtype) -> Tensor:
    """Computes x Wᵀ."""
    outputs = []
    for piece in matrix_pieces(weight):
        if isinstance(piece, QuantizedMatrix):
            outputs.append(_quantized_matmul(x, piece, out_dtype))
        else:
            outputs.append(_dense_matmul(x, piece.data, out_dtype))
    return _concatenate(outputs)


def _dense_matmul(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> Tensor:
    if x.is_cuda and out_dtype != x.dtype:  # only CUDA has this op
        return torch.mm(x, weight.T, out_dtype=out_dtype)
    return x.to(out_dtype) @ weight.to(out_dtype).T


def _quantized_matmul(x: Tensor, weight: QuantizedMatrix, out_dtype: torch.dtype) -> Tensor:
    """Chooses a kernel by the number of rows."""
    if weight.order is not None:
        x = pad(x, (0, 1)).index_select(1, weight.order)
    num_rows = len(x)
    if num_rows > _MAX_QUANTIZED_ROWS:
        return _dense_matmul(x, dequantize(x, weight), out_dtype)
    out = x.new_empty(num_rows, weight.outputs, dtype=out_dtype)
    if num_rows == 1 and x.dtype != torch.float32:
        grid = (cdiv(weight.outputs, _GEMV.columns),)
        launch(kernels.quantized_gemv, grid, x=x, out=out, **_quantized_arguments(x, weight, _GEMV))
    elif num_rows <= _FEW_ROWS.rows:
        _split_k_matmul(x, weight, out, _FEW_ROWS)
    elif weight.layout.encoding.table or weight.layout.encoding.high_bits:
        _split_k_matmul(x, weight, out, _MORE_ROWS_IN_SHORT_STEPS)
    else:
        _split_k_matmul(x, weight, out, _MORE_ROWS)
    return out


def dequantize(x: Tensor, weight: QuantizedMatrix) -> Tensor:
    """Returns the weights in the stored order, with the dtype and the width of `x`."""
    inputs = x.shape[1]
    dense = x.new_empty(weight.outputs, inputs)
    arguments = _quantized_arguments(x, weight, _DEQUANTIZE)
    grid = (cdiv(weight.outputs, _DEQUANTIZE.columns), cdiv(inputs, arguments["BLOCK_INPUTS"]))
    launch(kernels.dequantize, grid, out=dense, **arguments)
    return dense


def _split_k_matmul(x: Tensor, weight: QuantizedMatrix, out: Tensor, tiling: _Tiling) -> None:
    num_rows, inputs = x.shape
    arguments = _quantized_arguments(x, weight, tiling)
    row_tiles = cdiv(num_rows, tiling.rows)
    column_tiles = cdiv(weight.outputs, tiling.columns)
    wanted_splits = tiling.programs // (column_tiles * row_tiles)
    num_splits = max(min(wanted_splits, inputs // arguments["BLOCK_INPUTS"], _MAX_SPLITS), 1)
    partials = out
    if num_splits > 1:
        partials = x.new_empty(num_splits, num_rows, weight.outputs, dtype=torch.float32)
    launch(
        kernels.quantized_matmul,
        (row_tiles, column_tiles, num_splits),
        x=x,
        out=partials,
        num_rows=num_rows,
        BLOCK_ROWS=tiling.rows,
        **arguments,
    )
    if num_splits > 1:
        launch(
            kernels.reduce_splits,
            (num_rows, cdiv(weight.outputs, _REDUCE_BLOCK)),
            partials=partials,
            out=out,
            num_splits=num_splits,
            OUTPUTS=weight.outputs,
            MAX_SPLITS=_MAX_SPLITS,
            BLOCK=_REDUCE_BLOCK,
        )


def _quantized_arguments(x: Tensor, weight: QuantizedMatrix, tiling: _Tiling) -> dict[str, Any]:
    """Returns the launch arguments that all kernels with one quantised matrix share."""
    data, code_values, layout = kernel_weight(weight)
    return {
        "weights": data,
        "code_values": code_values,
        "LAYOUT": layout,
        "OUTPUTS": weight.outputs,
        "INPUTS": x.shape[1],
        "BLOCK_COLUMNS": tiling.columns,
        "BLOCK_INPUTS": tiling.input_bytes // x.itemsize,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


def grouped_matmul(x: Tensor, experts: Matrix, expert_ends: Tensor, is_large_batch: bool) -> Tensor:
    """Multiplies each row by its expert's weights.

    The rows of `x` are sorted by expert, and `expert_ends` says where each expert's rows end."""
    outputs = []
    for piece in matrix_pieces(experts):
        has_many_rows = is_large_batch and len(x) > _MAX_ROWS_PER_EXPERT * len(piece)
        if has_many_rows and _supports_grouped_mm(piece):
            outputs.append(torch.nn.functional.grouped_mm(x, piece.data.mT, offs=expert_ends))
        else:
            tiling = _WIDE_EXPERTS if is_large_batch else _NARROW_EXPERTS
            outputs.append(_triton_grouped_matmul(x, piece, expert_ends, tiling))
    return _concatenate(outputs)


def _triton_grouped_matmul(
    x: Tensor, piece: MatrixPiece, expert_ends: Tensor, tiling: _Tiling
) -> Tensor:
    num_experts = len(piece)
    out = x.new_empty(len(x), piece.outputs)
    data, code_values, layout = kernel_weight(piece)
    # Each expert may end with a partial tile.
    max_row_tiles = min(len(x) // tiling.rows + num_experts, len(x))
    launch(
        kernels.grouped_matmul,
        (max_row_tiles * cdiv(piece.outputs, tiling.columns),),
        x=x,
        weights=data,
        code_values=code_values,
        order=piece.order if isinstance(piece, QuantizedMatrix) else None,
        out=out,
        expert_ends=expert_ends,
        LAYOUT=layout,
        NUM_EXPERTS=num_experts,
        OUTPUTS=piece.outputs,
        INPUTS=piece.inputs,
        BLOCK_EXPERTS=max(next_power_of_2(num_experts), 16),
        BLOCK_ROWS=tiling.rows,
        BLOCK_COLUMNS=tiling.columns,
        BLOCK_INPUTS=tiling.input_bytes // x.itemsize,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


@cache  # never freed, because graphs keep its address
def _table_on_device(table: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(table, device=device)


def _supports_grouped_mm(piece: MatrixPiece) -> bool:
    """Returns whether PyTorch's grouped matmul can be captured in a graph.

    On other GPUs and with other dtypes, it may read the offsets on the host."""
    data = piece.data
    is_hopper = data.is_cuda and torch.cuda.get_device_capability(data.device)[0] == 9
    is_aligned = piece.inputs % 8 == piece.outputs % 8 == 0
    return is_hopper and data.dtype == torch.bfloat16 and is_aligned and len(piece) < 1024


def _concatenate(outputs: list[Tensor]) -> Tensor:
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
