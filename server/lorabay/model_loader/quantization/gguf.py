"""Unpacks the blocks of GGUF's quantised types into codes and scales, without rounding.

The layouts are those of ggml-common.h in llama.cpp. Each function takes [blocks, bytes].
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from torch import Tensor

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.quantization.base import CheckpointQuantization, MatrixShape, WeightRole
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.ops.quantized import Encoding, QuantizedWeight, slice_weight, uniform_g_idx
from lorabay.utils.errors import StartupError

# The suffix of the tensor that gives the stored column of each input, where they are reordered.
COLUMNS_SUFFIX = ".columns"
_BYTES_PER_RUN = 1 << 20  # bounds the temporary memory of unpacking
_IQ4 = Encoding(4, tuple(map(float, quants.IQ4_NL.kvalues)))


class _Blocks(NamedTuple):
    """Unpacked blocks. Each tensor has a row per block, and the meaning of `QuantizedWeight`'s."""

    encoding: Encoding
    codes: Tensor
    scales: Tensor
    mins: Tensor | None = None
    super_scales: Tensor | None = None
    super_mins: Tensor | None = None


def _q4_0(blocks: Tensor) -> _Blocks:
    scale, codes = blocks.split([2, 16], dim=1)
    return _Blocks(Encoding(4), _fields(codes, 4, run=16), _half(scale))


def _q4_1(blocks: Tensor) -> _Blocks:
    scale, offset, codes = blocks.split([2, 2, 16], dim=1)
    return _Blocks(Encoding(4), _fields(codes, 4, run=16), _half(scale), mins=-_half(offset))


def _q5_0(blocks: Tensor) -> _Blocks:
    scale, high, low = blocks.split([2, 4, 16], dim=1)
    codes = _fields(low, 4, run=16) | _fields(high, 1, run=1) << 4
    return _Blocks(Encoding(5), codes, _half(scale))


def _q5_1(blocks: Tensor) -> _Blocks:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], dim=1)
    codes = _fields(low, 4, run=16) | _fields(high, 1, run=1) << 4
    return _Blocks(Encoding(5), codes, _half(scale), mins=-_half(offset))


def _q8_0(blocks: Tensor) -> _Blocks:
    scale, signed_codes = blocks.split([2, 32], dim=1)
    return _Blocks(Encoding(8), signed_codes ^ 128, _half(scale))


def _q4_k(blocks: Tensor) -> _Blocks:
    header, codes = blocks.split([16, 128], dim=1)
    return _with_k_header(Encoding(4), _fields(codes, 4, run=32), header)


def _q5_k(blocks: Tensor) -> _Blocks:
    header, high, low = blocks.split([16, 32, 128], dim=1)
    codes = _fields(low, 4, run=32) | _fields(high, 1, run=32) << 4
    return _with_k_header(Encoding(5), codes, header)


def _with_k_header(encoding: Encoding, codes: Tensor, header: Tensor) -> _Blocks:
    super_scale, super_min, packed = header.split([2, 2, 12], dim=1)
    scales, mins = map(torch.from_numpy, quants.Q4_K.get_scale_min(packed.contiguous().numpy()))
    return _Blocks(encoding, codes, scales, mins, _half(super_scale), _half(super_min))


def _q6_k(blocks: Tensor) -> _Blocks:
    low, high, scales, super_scale = blocks.split([128, 64, 16, 2], dim=1)
    codes = _fields(low, 4, run=64) | _fields(high, 2, run=32) << 4
    return _Blocks(Encoding(6), codes, scales.view(torch.int8), super_scales=_half(super_scale))


def _iq4_nl(blocks: Tensor) -> _Blocks:
    return _q4_0(blocks)._replace(encoding=_IQ4)


def _iq4_xs(blocks: Tensor) -> _Blocks:
    super_scale, high, low, codes = blocks.split([2, 2, 4, 128], dim=1)
    scales = (_fields(low, 4, run=1) | _fields(high, 2, run=1) << 4).float() - 32
    return _Blocks(_IQ4, _fields(codes, 4, run=16), scales, super_scales=_half(super_scale))


UNPACKERS: dict[GGMLQuantizationType, Callable[[Tensor], _Blocks]] = {
    GGMLQuantizationType.Q8_0: _q8_0,
    GGMLQuantizationType.Q4_0: _q4_0,
    GGMLQuantizationType.Q4_1: _q4_1,
    GGMLQuantizationType.Q5_0: _q5_0,
    GGMLQuantizationType.Q5_1: _q5_1,
    GGMLQuantizationType.Q4_K: _q4_k,
    GGMLQuantizationType.Q5_K: _q5_k,
    GGMLQuantizationType.Q6_K: _q6_k,
    GGMLQuantizationType.IQ4_NL: _iq4_nl,
    GGMLQuantizationType.IQ4_XS: _iq4_xs,
}


class GGUFQuantization(CheckpointQuantization):
    """Reads a weight from the bytes that `model_loader/gguf` offers as, say, `weight.Q4_K`."""

    name = "gguf"
    suffixes = (*(f".{block_type.name}" for block_type in UNPACKERS), COLUMNS_SUFFIX)

    def __init__(self, config: ConfigDict) -> None:
        self.weight_bits = float(config["bits"])

    def bits(self, module: str, role: WeightRole) -> float | None:
        return self.weight_bits  # the mean of all matrices, since the vocabulary is quantised too

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        name = f"{module}.weight"
        block_type = next((kind for kind in UNPACKERS if f"{name}.{kind.name}" in tensors), None)
        if block_type is None:
            return None
        weight = unpack_rows(tensors.read_raw(f"{name}.{block_type.name}"), block_type)
        if weight.shape != shape:
            raise StartupError(
                f"{name} has shape {[*weight.shape]}, but the file's metadata implies {[*shape]}"
            )
        factors = weight.scales, weight.mins, weight.super_scales, weight.super_mins
        if not all(tensor.isfinite().all() for tensor in factors if tensor is not None):
            raise StartupError(f"the file is damaged: {name} has a scale that is not finite")
        if name + COLUMNS_SUFFIX in tensors:
            reordered = slice_weight(weight, inputs=tensors.read_raw(name + COLUMNS_SUFFIX))
            assert isinstance(reordered, QuantizedWeight)
            return reordered
        return weight


def unpack_rows(rows: Tensor, block_type: GGMLQuantizationType) -> QuantizedWeight:
    """Unpacks a matrix from uint8 [outputs, the bytes of a row's blocks]."""
    first_row = _unpack_run(rows[:1], block_type)
    weight = first_row.map(lambda tensor: tensor.new_empty(len(rows), tensor.shape[1]))
    rows_per_run = max(_BYTES_PER_RUN // rows.shape[1], 1)
    for start in range(0, len(rows), rows_per_run):
        run = slice(start, start + rows_per_run)
        unpacked = _unpack_run(rows[run], block_type)
        for field in _Blocks._fields[1:]:
            if (tensor := getattr(unpacked, field)) is not None:
                getattr(weight, field)[run] = tensor
    return weight


def _unpack_run(rows: Tensor, block_type: GGMLQuantizationType) -> QuantizedWeight:
    _, block_bytes = GGML_QUANT_SIZES[block_type]
    blocks = UNPACKERS[block_type](rows.reshape(-1, block_bytes))

    def per_group(values: Tensor) -> Tensor:
        return values.float().expand(blocks.scales.shape).reshape(len(rows), -1)

    def if_stored(values: Tensor | None) -> Tensor | None:
        return None if values is None else per_group(values)

    codes = blocks.codes.reshape(len(rows), -1)
    return QuantizedWeight(
        encoding=blocks.encoding,
        codes=codes,
        scales=per_group(blocks.scales),
        g_idx=uniform_g_idx(codes.shape[1], blocks.codes.shape[1] // blocks.scales.shape[1]),
        mins=if_stored(blocks.mins),
        super_scales=if_stored(blocks.super_scales),
        super_mins=if_stored(blocks.super_mins),
    )


def _fields(octets: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks fields of so many bits. Each `run` of bytes holds `run` successive values in its
    lowest fields, the next as many in the fields above those, and so on."""
    runs = octets.contiguous().unflatten(1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=2).flatten(1)


def _half(octets: Tensor) -> Tensor:
    return octets.contiguous().view(torch.float16).float()
