"""Converts an op's arguments to what the extension module reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor

from lorabay import _native
from lorabay.ops import (
    AttentionConfig,
    FusedExperts,
    LayerCache,
    LinearAttentionConfig,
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


def record_linear_attention(
    program: _native.Program,
    qkv: NDArray[Any],
    gates: NDArray[Any],
    config: LinearAttentionConfig,
    cache: LayerCache,
    out: NDArray[Any],
) -> None:
    arrays = (
        qkv,
        gates,
        as_array(config.convolution),
        as_array(config.decay_rates),
        as_array(config.dt_bias),
        as_array(cache.blocks),
        out,
    )
    optional_arrays = (optional_array(config.convolution_bias), optional_array(config.skip))
    program.linear_attention(config, cache.group, arrays, optional_arrays)


def expert_widths(experts: FusedExperts) -> list[int]:
    """Returns the columns of each projection's input and output."""
    gate_up_proj = experts.gate_up_proj
    down_proj = experts.down_proj
    return [gate_up_proj.inputs, gate_up_proj.outputs, down_proj.inputs, down_proj.outputs]


def record_experts(
    program: _native.Program,
    inputs: tuple[NDArray[Any], NDArray[Any]],
    experts: FusedExperts,
    intermediates: list[NDArray[Any]],
    out: NDArray[Any],
) -> None:
    """`inputs` are the hidden states and the router's logits.

    `intermediates` have the `expert_widths`, and `top_k` rows for each token."""
    weights = [panels_of(experts.gate_up_proj), panels_of(experts.down_proj)]
    vectors = (experts.gate_up_bias, experts.down_bias, experts.scales)
    vector_arrays = [optional_array(vector) for vector in vectors]
    program.experts(inputs, experts, weights, vector_arrays, intermediates, out)


def optional_array(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else as_array(tensor)
