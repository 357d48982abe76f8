"""Quantises floating-point weights as they load, for `--quantize`."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorabay.model_loader.quantization.base import Quantization, Quantizer, WeightRole, ceil_div
from lorabay.model_loader.quantization.bitsandbytes import quantize_nf4
from lorabay.model_loader.quantization.floats import E4M3
from lorabay.ops.quantized import Encoding, QuantizedWeight, uniform_g_idx

GROUP_SIZE = 32
_CHUNK = 1 << 18  # this many weights are quantised at a time, so that they stay in the CPU's cache
# The candidate codes for a group's largest weight. Below -8 it is clipped, which gives the other
# weights finer steps.
_INT4_ENDS = (-7.0, -7.6, -8.2, -8.8)


class _Method(NamedTuple):
    quantizer: Quantizer
    bits_per_weight: float


class _Scheme(Quantization):
    """Implements one value of `--quantize`, with a method for each role that it quantises."""

    def __init__(
        self, name: str, by_role: dict[WeightRole, _Method], fuses_experts: bool = False
    ) -> None:
        self.name = name
        self.by_role = by_role
        self.fuses_experts = fuses_experts

    def quantizer(self, role: WeightRole) -> Quantizer | None:
        return self.by_role[role].quantizer if role in self.by_role else None

    def bits(self, module: str, role: WeightRole) -> float | None:
        return self.by_role[role].bits_per_weight if role in self.by_role else None


def quantize_int8(weight: Tensor) -> QuantizedWeight:
    def scales(groups: Tensor) -> Tensor:
        return _as_stored(_largest(groups) / -127.5)

    return _by_groups(weight, 8, scales)


def quantize_vocabulary(weight: Tensor) -> QuantizedWeight:
    """Quantises the embedding or the head to int8, and has its input quantised in small blocks.

    Quantising the head's input costs more accuracy than quantising that of any other layer.
    """
    return replace(quantize_int8(weight), encoding=Encoding(8, small_blocks=True))


def quantize_int4(weight: Tensor) -> QuantizedWeight:
    """Gives each group the scale with the least squared error, out of a few candidates."""

    def scales(groups: Tensor) -> Tensor:
        largest = _largest(groups)
        best_scales = largest / -8
        best_gain = torch.zeros_like(largest)
        for end in _INT4_ENDS:
            codes = _codes(groups, _as_stored(largest / end), 4)
            # The least-squares scale for these codes lowers the squared error by `gain`.
            overlap = torch.linalg.vecdot(codes, groups)[..., None]
            fitted_scales = overlap / torch.linalg.vecdot(codes, codes)[..., None]
            gain = fitted_scales * overlap
            best_scales = fitted_scales.where(gain > best_gain, best_scales)
            best_gain = best_gain.fmax(gain)
        return _as_stored(best_scales)

    return _by_groups(weight, 4, scales)


def quantize_fp8(weight: Tensor) -> QuantizedWeight:
    """Quantises to E4M3, with a scale for each output."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = (weight.abs().amax(dim=1, keepdim=True).float() / largest).clamp(min=1e-30)
    codes = (weight / scales).clamp_(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8)
    g_idx = torch.zeros(weight.shape[1], dtype=torch.int64)
    return QuantizedWeight(encoding=E4M3, codes=codes, scales=scales, g_idx=g_idx)


def _by_groups(
    weight: Tensor, bits: int, choose_scales: Callable[[Tensor], Tensor]
) -> QuantizedWeight:
    """Quantises to integers, with a scale for each `GROUP_SIZE` inputs."""
    outputs, inputs = weight.shape
    encoding = Encoding(bits)
    num_groups = ceil_div(inputs, GROUP_SIZE)
    codes = torch.empty(outputs, num_groups, GROUP_SIZE, dtype=torch.uint8)
    scales = torch.empty(outputs, num_groups, 1)
    rows_per_chunk = max(_CHUNK // inputs, 1)
    for start in range(0, outputs, rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        padded = pad(weight[rows].float(), (0, -inputs % GROUP_SIZE))
        groups = padded.unflatten(1, (num_groups, GROUP_SIZE))
        scales[rows] = choose_scales(groups)
        codes[rows] = _codes(groups, scales[rows], bits).add_(encoding.middle)
    return QuantizedWeight(
        encoding=encoding,
        codes=codes.flatten(1)[:, :inputs],
        scales=scales[..., 0],
        g_idx=uniform_g_idx(inputs, GROUP_SIZE),
    )


def _largest(groups: Tensor) -> Tensor:
    """Returns each group's largest weight with its sign, as codes reach further below zero."""
    low = groups.amin(dim=-1, keepdim=True)
    high = groups.amax(dim=-1, keepdim=True)
    return high.where(high > -low, low)


def _as_stored(scales: Tensor) -> Tensor:
    """Rounds scales to bfloat16, as they are stored, and keeps them from being zero."""
    return scales.masked_fill(scales.abs() < 1e-30, 1e-30).bfloat16().float()


def _codes(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    middle = Encoding(bits).middle
    return (groups * scales.reciprocal()).round_().clamp_(-middle, middle - 1)


_VOCABULARY = _Method(quantize_vocabulary, 8.5)
_INT8 = _Method(quantize_int8, 8.5)
_INT4 = _Method(quantize_int4, 4.5)
_NF4 = _Method(quantize_nf4, 4.5)
_FP8 = _Method(quantize_fp8, 8.0)
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        _Scheme("int8", {"projection": _INT8, "experts": _INT8, "vocabulary": _VOCABULARY}),
        _Scheme("int4", {"projection": _INT4, "experts": _INT4, "vocabulary": _VOCABULARY}),
        # transformers' `load_in_4bit` converts every `nn.Linear` but the head, and nothing else.
        _Scheme("nf4", {"projection": _NF4, "auxiliary": _NF4}),
        # Unsloth's skips routers, vision towers and classifiers, and adds the experts.
        _Scheme("nf4-unsloth", {"projection": _NF4, "experts": _NF4}, fuses_experts=True),
        _Scheme("fp8", {"projection": _FP8, "experts": _FP8}),
    )
}
