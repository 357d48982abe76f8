"""Reads the FP8 of transformers and of GPTQModel, and gpt-oss's MXFP4."""

from collections.abc import Collection

import torch
from torch import Tensor

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.quantization.base import (
    E2M1,
    CheckpointQuantization,
    MatrixShape,
    WeightRole,
    as_matrix,
    block_indices,
    ceil_div,
    refuse,
    unpack,
)
from lorabay.model_loader.quantization.verdicts import FP8, MXFP4, check_settings
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.ops.quantized import Encoding, QuantizedWeight, uniform_g_idx
from lorabay.utils.errors import StartupError

E4M3 = Encoding(8, is_float=True)
_MX_GROUP = 32


class Fp8(CheckpointQuantization):
    name = "fp8"
    weight_bits = 8.25
    suffixes = "_scale_inv", "_scale"

    def __init__(self, config: ConfigDict) -> None:
        # GPTQModel's `dynamic` gives some modules settings of their own.
        overrides = (config.get("dynamic") or {}).values()
        check_settings(FP8, config, *overrides)
        all_settings = [config, *(config | override for override in overrides)]
        semantics = {_scale_semantics(settings) for settings in all_settings}
        if semantics not in ({"inverse"}, {"multiplier"}):
            raise refuse(f"FP8's weight_scale_semantics {' and '.join(sorted(semantics))}")
        self._divides_by_scales = semantics == {"inverse"}
        self._block_sizes: set[int] = set()
        for settings in all_settings:
            self._block_sizes.update(settings.get("weight_block_size") or [128])
        skipped = config.get("modules_to_not_convert") or config.get("ignored_layers")
        self.skipped = list(skipped or ())

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        return self._read(tensors, f"{module}.weight", shape)

    def read_experts(
        self, tensors: CheckpointTensors, name: str, num_experts: int, shape: MatrixShape
    ) -> QuantizedWeight | None:
        return self._read(tensors, name, (num_experts, *shape))

    def _read(
        self, tensors: CheckpointTensors, name: str, shape: tuple[int, ...]
    ) -> QuantizedWeight | None:
        key = next((key for key in self.tensor_names(name) if key in tensors), None)
        if not key:
            return None
        scales = tensors.read_raw(key)
        if len(shape) == 3 and (scales.dim() != 3 or len(scales) != shape[0]):
            raise StartupError(f"{key} has shape {[*scales.shape]}, and not blocks for each expert")
        if self._divides_by_scales:
            scales = _as_floats(scales).reciprocal()
        return read_e4m3(tensors, name, shape, scales, self._block_sizes)


def _scale_semantics(config: ConfigDict) -> str:
    """Returns how `weight_scale_inv` applies. Despite its name, only GPTQModel divides by it."""
    default = "inverse" if config.get("weight_scale_method") else "multiplier"
    return str(config.get("weight_scale_semantics") or default).lower()


class Mxfp4(CheckpointQuantization):
    name = "mxfp4"
    weight_bits = 4.5
    suffixes = "_blocks", "_scales"

    def __init__(self, config: ConfigDict) -> None:
        check_settings(MXFP4, config)

    def read_experts(
        self, tensors: CheckpointTensors, name: str, num_experts: int, shape: MatrixShape
    ) -> QuantizedWeight | None:
        if f"{name}_blocks" not in tensors:
            return None
        outputs, inputs = shape
        groups = (num_experts, outputs, ceil_div(inputs, _MX_GROUP))
        blocks = tensors.read_raw(f"{name}_blocks", (*groups, _MX_GROUP // 2), torch.uint8)
        return QuantizedWeight(
            encoding=Encoding(4, E2M1),
            codes=unpack(blocks).flatten(2)[..., :inputs],
            scales=_as_floats(tensors.read_raw(f"{name}_scales", groups, torch.uint8)),
            g_idx=uniform_g_idx(inputs, _MX_GROUP).expand(num_experts, -1),
        )

    def bits(self, module: str, role: WeightRole) -> float | None:
        return self.weight_bits if ".experts." in module else None


def read_e4m3(
    tensors: CheckpointTensors,
    name: str,
    shape: tuple[int, ...],
    scales: Tensor,
    block_sizes: Collection[int],
) -> QuantizedWeight:
    """Reads an FP8 weight, or a stack of experts, with the scales that belong to it."""
    codes = tensors.read_raw(name, shape, torch.float8_e4m3fn).view(torch.uint8)
    if (codes | 0x80).max() == 0xFF:  # NaN, of either sign
        raise StartupError(f"{name} has a weight that is not a number")
    scales = as_matrix(_as_floats(scales))
    rows, g_idx = block_indices(name, scales, (shape[-2], shape[-1]), block_sizes)
    g_idx = g_idx.expand(*shape[:-2], -1)
    return QuantizedWeight(encoding=E4M3, codes=codes, scales=scales[..., rows, :], g_idx=g_idx)


def _as_floats(scales: Tensor) -> Tensor:
    """Converts scales to float32. Those stored as bytes are E8M0 exponents."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
