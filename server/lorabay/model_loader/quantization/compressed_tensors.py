"""compressed-tensors, as LLM Compressor writes it. A module's tensors show which scheme it has."""

import torch
from torch import Tensor

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.quantization import verdicts
from lorabay.model_loader.quantization.base import (
    E2M1,
    CheckpointQuantization,
    MatrixShape,
    as_matrix,
    read_g_idx,
    refuse,
    tiles,
    unpack,
)
from lorabay.model_loader.quantization.floats import read_e4m3
from lorabay.model_loader.quantization.verdicts import check_settings
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.ops.quantized import Encoding, QuantizedWeight, uniform_g_idx

_NVFP4, _NVFP4_GROUP = "nvfp4-pack-quantized", 16
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", _NVFP4)
_STRATEGIES = (None, "tensor", "channel", "group", "block", "tensor_group")


def read_compressed_tensors(config: ConfigDict) -> CheckpointQuantization | None:
    """Gives `None` if the config quantises only activations or the KV cache."""
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise refuse(f"compressed-tensors' sparse format {sparsity}")
    if (config.get("transform_config") or {}).get("config_groups"):
        raise refuse("compressed-tensors' transforms")
    groups = (config.get("config_groups") or {}).values()
    schemes = [_scheme(group, config) for group in groups if group.get("weights")]
    check_settings(verdicts.COMPRESSED_TENSORS, config)
    check_settings(verdicts.COMPRESSED_TENSORS_GROUP, *groups)
    check_settings(verdicts.COMPRESSED_TENSORS_WEIGHTS, *schemes)
    return CompressedTensors(config, schemes) if schemes else None


class CompressedTensors(CheckpointQuantization):
    name = "compressed-tensors"
    suffixes = "_packed", "_scale", "_global_scale", "_zero_point", "_g_idx"

    def __init__(self, config: ConfigDict, schemes: list[ConfigDict]) -> None:
        if (status := config.get("quantization_status")) in ("initialized", "calibration"):
            raise refuse(f"compressed-tensors' status {status}", "save the model compressed")
        self._bits = {scheme["num_bits"] for scheme in schemes if scheme.get("type") != "float"}
        self._sizes = {size for scheme in schemes for size in _sizes(scheme)}
        self.weight_bits = schemes[0]["num_bits"] + 16 / (schemes[0].get("group_size") or 1e9)
        self.skipped = list(config.get("ignore") or ())

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        name = f"{module}.weight"
        if f"{name}_scale" not in tensors:
            return None
        scales, (outputs, inputs) = tensors.read_raw(f"{name}_scale"), shape
        if f"{name}_global_scale" in tensors:
            return _nvfp4(tensors, name, shape)
        if f"{name}_packed" in tensors:
            found = tensors.shape(f"{name}_packed")[-1]
            bits = next((n for n in self._bits if -(-inputs * n // 32) == found), 4)
            words = outputs, -(-inputs * bits // 32)
            codes = unpack(tensors.read_raw(f"{name}_packed", words, torch.int32), bits)[:, :inputs]
        elif tensors.is_integer(name):
            bits, codes = 8, _unsigned(tensors.read_raw(name, shape, torch.int8), 8)
        else:
            return read_e4m3(tensors, name, shape, scales, self._sizes)
        scales = as_matrix(scales.float())
        rows, even = tiles(name, scales, shape, self._sizes)
        g_idx = read_g_idx(tensors, f"{name}_g_idx", inputs, scales.shape[1])
        zeros = _zeros(tensors, f"{name}_zero_point", scales.shape, bits)
        return QuantizedWeight(
            encoding=Encoding(bits),
            codes=codes,
            scales=scales[rows],
            zeros=None if zeros is None else zeros[rows],
            g_idx=even if g_idx is None else g_idx,
        )


def _scheme(group: ConfigDict, config: ConfigDict) -> ConfigDict:
    scheme: ConfigDict = group["weights"]
    kind, bits = scheme.get("type", "int"), scheme["num_bits"]
    if (format := group.get("format") or config.get("format")) not in _FORMATS:
        raise refuse(f"compressed-tensors' format {format}")
    if (kind, bits) not in [("float", 4)] * (format == _NVFP4) + [
        ("int", 4),
        ("int", 8),
        ("float", 8),
    ]:
        raise refuse(f"compressed-tensors' {bits}-bit {kind} weights")
    if scheme.get("strategy") not in _STRATEGIES:
        raise refuse(f"compressed-tensors' strategy {scheme['strategy']}")
    if kind == "float" and not scheme.get("symmetric", True):
        raise refuse("compressed-tensors' asymmetric float weights")
    return scheme


def _sizes(scheme: ConfigDict) -> list[int]:
    block = scheme.get("block_structure") or []
    return [
        *map(int, block.split("x") if isinstance(block, str) else block),
        scheme.get("group_size") or 0,
    ]


def _nvfp4(tensors: CheckpointTensors, name: str, shape: MatrixShape) -> QuantizedWeight:
    outputs, inputs = shape
    packed = tensors.read_raw(f"{name}_packed", (outputs, inputs // 2), torch.uint8)
    scales = tensors.read_raw(f"{name}_scale", (outputs, -(-inputs // _NVFP4_GROUP)))
    return QuantizedWeight(
        encoding=Encoding(4, E2M1, rounding=torch.bfloat16),
        codes=unpack(packed),
        scales=scales.float(),
        divisors=tensors.read_raw(f"{name}_global_scale").float().view(1, 1).expand(outputs, 1),
        g_idx=uniform_g_idx(inputs, _NVFP4_GROUP),
    )


def _zeros(tensors: CheckpointTensors, name: str, shape: torch.Size, bits: int) -> Tensor | None:
    """Words of them run along the outputs. Older releases did not pack them."""
    if name not in tensors:
        return None
    if (zeros := tensors.read_raw(name)).dtype == torch.int32:
        return unpack(zeros.T, bits).T[: shape[0]].reshape(shape)
    return _unsigned(zeros.char(), bits).reshape(shape)


def _unsigned(codes: Tensor, bits: int) -> Tensor:
    return codes.view(torch.uint8) + Encoding(bits).middle
