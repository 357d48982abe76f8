"""Quantises floating-point weights as they load, for `--quantize`."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lorabay.model_loader.quantization.base import Quantization, Quantizer, WeightRole, ceil_div
from lorabay.model_loader.quantization.bitsandbytes import quantize_nf4
from lorabay.model_loader.quantization.floats import E4M3
from lorabay.ops.quantized import Encoding, QuantizedWeight, uniform_g_idx
from lorabay.utils.memory import as_array, as_native_floats, dtype_name

GROUP_SIZE = 32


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
    return _by_groups(weight, 8)


def quantize_vocabulary(weight: Tensor) -> QuantizedWeight:
    """Quantises the embedding or the head to int8, and has its input quantised in small blocks.

    Quantising the head's input costs more accuracy than quantising that of any other layer.
    """
    return replace(quantize_int8(weight), encoding=Encoding(8, small_blocks=True))


def quantize_int4(weight: Tensor) -> QuantizedWeight:
    """Gives each group the scale with the least squared error, out of a few candidates."""
    return _by_groups(weight, 4)


def quantize_fp8(weight: Tensor) -> QuantizedWeight:
    """Quantises to E4M3, with a scale for each output."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = (weight.abs().amax(dim=1, keepdim=True).float() / largest).clamp(min=1e-30)
    codes = (weight / scales).clamp_(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8)
    g_idx = torch.zeros(weight.shape[1], dtype=torch.int64)
    return QuantizedWeight(encoding=E4M3, codes=codes, scales=scales, g_idx=g_idx)


def _by_groups(weight: Tensor, bits: int) -> QuantizedWeight:
    """Quantises to integers in Rust, with a scale for each `GROUP_SIZE` inputs."""
    from lorabay import _native

    outputs, inputs = weight.shape
    num_groups = ceil_div(inputs, GROUP_SIZE)
    codes = torch.empty(outputs, num_groups * GROUP_SIZE, dtype=torch.uint8)
    scales = torch.empty(outputs, num_groups)
    source = as_native_floats(weight)
    threads = torch.get_num_threads()
    _native.quantize(
        as_array(source), dtype_name(source.dtype), bits, threads, as_array(codes), as_array(scales)
    )
    return QuantizedWeight(
        encoding=Encoding(bits),
        codes=codes[:, :inputs],
        scales=scales,
        g_idx=uniform_g_idx(inputs, GROUP_SIZE),
    )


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
