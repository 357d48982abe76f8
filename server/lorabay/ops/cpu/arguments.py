"""Converts an op's arguments to what the extension module reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor

from lorabay import _native
from lorabay.ops import (
    AttentionConfig,
    LayerCache,
)
from lorabay.ops.matrix import Matrix, matrix_pieces
from lorabay.ops.quantized_matrix import QuantizedLayout, QuantizedMatrix
from lorabay.utils.memory import as_array

ProgramFactory = Callable[[], _native.Program]


class Panels(NamedTuple):
    """One piece of a matrix, with the fields that server/native/src/weights.rs reads."""

    data: NDArray[Any]
    outputs: int
    layout: QuantizedLayout | None = None
    order: NDArray[Any] | None = None


def panels_of(matrix: Matrix) -> list[Panels]:
    pieces = []
    for piece in matrix_pieces(matrix):
        data = as_array(piece.data.flatten(0, -2))
        if isinstance(piece, QuantizedMatrix):
            pieces.append(Panels(data, piece.outputs, piece.layout, optional_array(piece.order)))
        else:
            pieces.append(Panels(data, piece.outputs))
    return pieces


def record_attention(
    program: _native.Program,
    qkv: NDArray[Any],
    config: AttentionConfig,
    cache: LayerCache,
    out: NDArray[Any] | None,
    stores: bool = True,
) -> None:
    """Without `out`, the op only stores keys and values. Without `stores`, it only attends."""
    sinks_and_rotary = (optional_array(config.sinks), optional_array(cache.rotary))
    blocks = (as_array(cache.blocks), cache.group)
    program.attention(qkv, config, sinks_and_rotary, blocks, stores, out)


def optional_array(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else as_array(tensor)
