"""Reads compressed-tensors, as LLM Compressor writes it. A module's tensors show its scheme."""

import torch
from torch import Tensor

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.quantization import verdicts
from lorabay.model_loader.quantization.base import (
    E2M1,
    CheckpointQuantization,
    MatrixShape,
    as_matrix,
    block_indices,
    ceil_div,
    packed_length,
    read_g_idx,
    refuse,
    unpack,
)
from lorabay.model_loader.quantization.floats import read_e4m3
from lorabay.model_loader.quantization.verdicts import check_settings
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.ops.quantized import Encoding, QuantizedWeight, uniform_g_idx

_NVFP4 = "nvfp4-pack-quantized"
_NVFP4_GROUP = 16
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", _NVFP4)
_STRATEGIES = (None, "tensor", "channel", "group", "block", "tensor_group")


def read_compressed_tensors(config: ConfigDict) -> CheckpointQuantization | None:
    """Checks the config. Returns `None` if it quantises only activations or the KV cache."""
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise refuse(f"compressed-tensors' sparse format {sparsity}")
    if (config.get("transform_config") or {}).get("config_groups"):
        raise refuse("compressed-tensors' transforms")
    groups = (config.get("config_groups") or {}).values()
    schemes = [_read_scheme(group, config) for group in groups if group.get("weights")]
    check_settings(verdicts.COMPRESSED_TENSORS, config)
    check_settings(verdicts.COMPRESSED_TENSORS_GROUP, *groups)
    check_settings(verdicts.COMPRESSED_TENSORS_WEIGHTS, *schemes)
    return CompressedTensors(config, schemes) if schemes else None


class CompressedTensors(CheckpointQuantization):
    name = "compressed-tensors"
    suffixes = "_packed", "_scale", "_global_scale", "_zero_point", "_g_idx"

    def __init__(self, config: ConfigDict, schemes: list[ConfigDict]) -> None:
        status = config.get("quantization_status")
        if status in ("initialized", "calibration"):
            raise refuse(f"compressed-tensors' status {status}", "save the model compressed")
        self._bits = {scheme["num_bits"] for scheme in schemes if scheme.get("type") != "float"}
        self._group_sizes = {size for scheme in schemes for size in _read_group_sizes(scheme)}
        self.weight_bits = schemes[0]["num_bits"] + 16 / (schemes[0].get("group_size") or 1e9)
        self.skipped = list(config.get("ignore") or ())

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        name = f"{module}.weight"
        if f"{name}_scale" not in tensors:
            return None
        outputs, inputs = shape
        scales = tensors.read_raw(f"{name}_scale")
        if f"{name}_global_scale" in tensors:
            return _read_nvfp4(tensors, name, shape)
        if f"{name}_packed" in tensors:
            num_words = tensors.shape(f"{name}_packed")[-1]
            fitting = (bits for bits in self._bits if packed_length(inputs, bits) == num_words)
            bits = next(fitting, 4)
            packed_shape = (outputs, packed_length(inputs, bits))
            packed = tensors.read_raw(f"{name}_packed", packed_shape, torch.int32)
            codes = unpack(packed, bits)[:, :inputs]
        elif tensors.is_integer(name):
            bits = 8
            codes = _unsigned(tensors.read_raw(name, shape, torch.int8), bits)
        else:
            return read_e4m3(tensors, name, shape, scales, self._group_sizes)
        scales = as_matrix(scales.float())
        rows, default_g_idx = block_indices(name, scales, shape, self._group_sizes)
        g_idx = read_g_idx(tensors, f"{name}_g_idx", inputs, scales.shape[1])
        zeros = _read_zeros(tensors, f"{name}_zero_point", scales.shape, bits)
        return QuantizedWeight(
            encoding=Encoding(bits),
            codes=codes,
            scales=scales[rows],
            zeros=None if zeros is None else zeros[rows],
            g_idx=default_g_idx if g_idx is None else g_idx,
        )


def _read_scheme(group: ConfigDict, config: ConfigDict) -> ConfigDict:
    """Checks and returns the weights' scheme of one of the `config_groups`."""
    scheme: ConfigDict = group["weights"]
    number_type = scheme.get("type", "int")
    bits = scheme["num_bits"]
    format = group.get("format") or config.get("format")
    if format not in _FORMATS:
        raise refuse(f"compressed-tensors' format {format}")
    supported = [("int", 4), ("int", 8), ("float", 8)]
    if format == _NVFP4:
        supported.append(("float", 4))
    if (number_type, bits) not in supported:
        raise refuse(f"compressed-tensors' {bits}-bit {number_type} weights")
    if scheme.get("strategy") not in _STRATEGIES:
        raise refuse(f"compressed-tensors' strategy {scheme['strategy']}")
    if number_type == "float" and not scheme.get("symmetric", True):
        raise refuse("compressed-tensors' asymmetric float weights")
    return scheme


def _read_group_sizes(scheme: ConfigDict) -> list[int]:
    """Returns the sides of a scheme's blocks, and its group size."""
    block = scheme.get("block_structure") or []
    sides = block.split("x") if isinstance(block, str) else block
    return [*map(int, sides), scheme.get("group_size") or 0]


def _read_nvfp4(tensors: CheckpointTensors, name: str, shape: MatrixShape) -> QuantizedWeight:
    outputs, inputs = shape
    packed = tensors.read_raw(f"{name}_packed", (outputs, inputs // 2), torch.uint8)
    scales = tensors.read_raw(f"{name}_scale", (outputs, ceil_div(inputs, _NVFP4_GROUP)))
    return QuantizedWeight(
        encoding=Encoding(4, E2M1, rounding=torch.bfloat16),
        codes=unpack(packed),
        scales=scales.float(),
        divisors=tensors.read_raw(f"{name}_global_scale").float().view(1, 1).expand(outputs, 1),
        g_idx=uniform_g_idx(inputs, _NVFP4_GROUP),
    )


def _read_zeros(
    tensors: CheckpointTensors, name: str, shape: torch.Size, bits: int
) -> Tensor | None:
    """Reads the zero points, which are packed along the outputs, or unpacked in older releases."""
    if name not in tensors:
        return None
    zeros = tensors.read_raw(name)
    if zeros.dtype == torch.int32:
        return unpack(zeros.T, bits).T[: shape[0]].reshape(shape)
    return _unsigned(zeros.char(), bits).reshape(shape)


def _unsigned(codes: Tensor, bits: int) -> Tensor:
    return codes.view(torch.uint8) + Encoding(bits).middle
