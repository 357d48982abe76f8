"""What `--quantize` makes of a floating-point weight."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorabay.model_loader.quantization.base import Quantization, Quantizer, WeightRole
from lorabay.model_loader.quantization.bitsandbytes import quantize_nf4
from lorabay.model_loader.quantization.floats import E4M3
from lorabay.ops.quantized import Encoding, QuantizedWeight, uniform_g_idx

GROUP_SIZE = 32
_CHUNK = 1 << 18  # the weights that stay in a cache while they are worked on
# The codes at which a group's largest weight is tried. Beyond -8 it is clipped, for the others.
_INT4_ENDS = (-7.0, -7.6, -8.2, -8.8)


class _Scheme(Quantization):
    def __init__(
        self,
        name: str,
        by_role: dict[WeightRole, tuple[Quantizer, float]],
        fuses_experts: bool = False,
    ) -> None:
        """Each quantiser comes with the bits of a weight."""
        self.name = name
        self.by_role = by_role
        self.fuses_experts = fuses_experts

    def quantizer(self, role: WeightRole) -> Quantizer | None:
        return self.by_role.get(role, (None,))[0]

    def bits(self, module: str, role: WeightRole) -> float | None:
        return self.by_role.get(role, (None,))[-1]


def quantize_int8(weight: Tensor) -> QuantizedWeight:
    def scales(groups: Tensor) -> Tensor:
        return _as_stored(_largest(groups) / -127.5)

    return _by_groups(weight, 8, scales)


def quantize_vocabulary(weight: Tensor) -> QuantizedWeight:
    """Rounding the head's input costs more accuracy than rounding that of any other layer."""
    return replace(quantize_int8(weight), encoding=Encoding(8, small_blocks=True))


def quantize_int4(weight: Tensor) -> QuantizedWeight:
    """Each group takes the scale that leaves the least squared error, of a few that are tried."""

    def scales(groups: Tensor) -> Tensor:
        largest = _largest(groups)
        best, most = largest / -8, torch.zeros_like(largest)
        for end in _INT4_ENDS:
            codes = _codes(groups, _as_stored(largest / end), 4)
            overlap = torch.linalg.vecdot(codes, groups)[..., None]
            fitted = overlap / torch.linalg.vecdot(codes, codes)[..., None]
            best, most = fitted.where(fitted * overlap > most, best), most.fmax(fitted * overlap)
        return _as_stored(best)

    return _by_groups(weight, 4, scales)


def quantize_fp8(weight: Tensor) -> QuantizedWeight:
    """With a scale for each output."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = (weight.abs().amax(dim=1, keepdim=True).float() / largest).clamp(min=1e-30)
    codes = (weight / scales).clamp_(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8)
    g_idx = torch.zeros(weight.shape[1], dtype=torch.int64)
    return QuantizedWeight(encoding=E4M3, codes=codes, scales=scales, g_idx=g_idx)


def _by_groups(weight: Tensor, bits: int, choose: Callable[[Tensor], Tensor]) -> QuantizedWeight:
    (outputs, inputs), encoding = weight.shape, Encoding(bits)
    codes = torch.empty(outputs, -(-inputs // GROUP_SIZE), GROUP_SIZE, dtype=torch.uint8)
    scales, rows = torch.empty(*codes.shape[:2], 1), max(_CHUNK // inputs, 1)
    for some, own_codes, own_scales in zip(
        weight.split(rows), codes.split(rows), scales.split(rows), strict=True
    ):
        groups = pad(some.float(), (0, -inputs % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE))
        own_scales.copy_(choose(groups))
        own_codes.copy_(_codes(groups, own_scales, bits).add_(encoding.middle))
    return QuantizedWeight(
        encoding=encoding,
        codes=codes.flatten(1)[:, :inputs],
        scales=scales[..., 0],
        g_idx=uniform_g_idx(inputs, GROUP_SIZE),
    )


def _largest(groups: Tensor) -> Tensor:
    """With its sign, since there is one more code below zero than above."""
    low, high = groups.amin(dim=-1, keepdim=True), groups.amax(dim=-1, keepdim=True)
    return high.where(high > -low, low)


def _as_stored(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales.abs() < 1e-30, 1e-30).bfloat16().float()


def _codes(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    middle = Encoding(bits).middle
    return (groups * scales.reciprocal()).round_().clamp_(-middle, middle - 1)


_VOCABULARY = quantize_vocabulary, 8.5
_INT8 = quantize_int8, 8.5
_INT4 = quantize_int4, 4.5
_NF4 = quantize_nf4, 4.5
_FP8 = quantize_fp8, 8.0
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
