"""The base products on a GPU: PyTorch's where it has one, and otherwise a kernel of ours."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv, next_power_of_2

from lorabay.ops.gpu.kernels import products
from lorabay.ops.gpu.kernels.overlap import launch
from lorabay.ops.gpu.kernels.packed import Layout, layout_of
from lorabay.ops.matrix import Matrix, MatrixPiece, matrix_pieces
from lorabay.ops.packed import QuantizedMatrix


class _Tiling(NamedTuple):
    rows: int
    columns: int
    input_bytes: int
    warps: int
    stages: int
    programs: int = 0  # the inputs are split until there are about this many


_VECTOR = _Tiling(1, 16, 4096, 8, 1)
_FEW, _SOME = _Tiling(16, 64, 256, 4, 3, 1024), _Tiling(64, 128, 256, 8, 3, 256)
_UNPACKING = _Tiling(0, 32, 512, 4, 1)
_PACKED_ROWS = 128  # with more, it is faster to unpack the weights for cuBLAS
_NARROW_EXPERTS, _WIDE_EXPERTS = _Tiling(16, 64, 256, 4, 4), _Tiling(64, 128, 128, 4, 3)
_EXPERT_ROWS = 128  # with more for each expert, PyTorch's product is faster
_MAX_SPLITS = 8


def product(x: Tensor, weight: Matrix, dtype: torch.dtype) -> Tensor:
    def of(piece: MatrixPiece) -> Tensor:
        if isinstance(piece, QuantizedMatrix):
            return _packed_product(x, piece, dtype)
        return _dense_product(x, piece.data, dtype)

    return _joined([*map(of, matrix_pieces(weight))])


def _dense_product(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    if x.is_cuda and dtype != x.dtype:  # only CUDA has this op
        return torch.mm(x, weight.T, out_dtype=dtype)
    return x.to(dtype) @ weight.to(dtype).T


def _packed_product(x: Tensor, weight: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    if weight.order is not None:
        x = pad(x, (0, 1)).index_select(1, weight.order)
    (rows, inputs), outputs, (data, values, layout) = x.shape, weight.outputs, arguments(weight)
    is_vector = rows == 1 and x.dtype != torch.float32
    tiling = _VECTOR if is_vector else _FEW if rows <= _FEW.rows else _SOME
    tiling = _UNPACKING if rows > _PACKED_ROWS else tiling
    step, blocks = tiling.input_bytes // x.itemsize, cdiv(outputs, tiling.columns)
    sizes, block = (layout, outputs, inputs), (tiling.columns, step)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    if tiling is _UNPACKING:
        grid, dense = (blocks, cdiv(inputs, step)), x.new_empty(outputs, inputs)
        launch(products.unpack, grid, data, values, dense, *sizes, *block, **options)
        return _dense_product(x, dense, dtype)
    out = x.new_empty(rows, outputs, dtype=dtype)
    if tiling is _VECTOR:
        kernel = products.packed_vector_product
        launch(kernel, (blocks,), x, data, values, out, *sizes, *block, **options)
        return out
    tiles = cdiv(rows, tiling.rows)
    splits = max(min(tiling.programs // (blocks * tiles), inputs // step, _MAX_SPLITS), 1)
    partials = out if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    launch(
        products.packed_product,
        (tiles, blocks, splits),
        *(x, data, values, partials, rows, *sizes, tiling.rows, *block),
        **options,
    )
    if splits > 1:
        grid = rows, cdiv(outputs, 512)
        launch(products.add_splits, grid, partials, out, splits, outputs, _MAX_SPLITS, 512)
    return out


def grouped_product(x: Tensor, experts: Matrix, ends: Tensor, is_wide: bool) -> Tensor:
    """The rows of `x` are sorted by expert, and `ends` says where each one's end."""

    def of(piece: MatrixPiece) -> Tensor:
        if is_wide and len(x) > _EXPERT_ROWS * len(piece) and _fits_grouped_mm(piece):
            return torch.nn.functional.grouped_mm(x, piece.data.mT, offs=ends)
        out, (data, values, layout) = x.new_empty(len(x), piece.outputs), arguments(piece)
        order = piece.order if isinstance(piece, QuantizedMatrix) else None
        tiling = _WIDE_EXPERTS if is_wide else _NARROW_EXPERTS
        tile_rows, block, step = tiling.rows, tiling.columns, tiling.input_bytes // x.itemsize
        # Each expert may end on a tile that is not full.
        tiles = min(len(x) // tile_rows + len(piece), len(x))
        launch(
            products.grouped_product,
            (tiles * cdiv(piece.outputs, block),),
            *(x, data, values, order, out, ends, layout, len(piece), piece.outputs, piece.inputs),
            *(max(next_power_of_2(len(piece)), 16), tile_rows, block, step),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return out

    return _joined([*map(of, matrix_pieces(experts))])


def arguments(piece: MatrixPiece) -> tuple[Tensor, Tensor | None, Layout | None]:
    """Its data, and if it is packed, its table of values and its `Layout`."""
    if not isinstance(piece, QuantizedMatrix):
        return piece.data, None, None
    table = piece.layout.encoding.table
    values = _on_device(table, piece.data.device) if table else None
    return piece.data.view(torch.int32), values, layout_of(piece)


@cache  # for good, since graphs keep its address
def _on_device(table: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(table, device=device)


def _fits_grouped_mm(piece: MatrixPiece) -> bool:
    """On other cards and dtypes PyTorch may read the offsets on the host, which a graph cannot."""
    data = piece.data
    is_hopper = data.is_cuda and torch.cuda.get_device_capability(data.device)[0] == 9
    is_aligned = piece.inputs % 8 == piece.outputs % 8 == 0
    return is_hopper and data.dtype == torch.bfloat16 and is_aligned and len(piece) < 1024


def _joined(outputs: list[Tensor]) -> Tensor:
    return torch.cat(outputs, dim=1) if outputs[1:] else outputs[0]
