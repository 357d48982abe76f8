"""The one form that every quantised checkpoint format is read into, with a byte per code.

Weights are sliced and fused in this form, and then packed by `quantized_matrix.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Index = slice | Tensor
ALL = slice(None)


class Encoding(NamedTuple):
    """Maps a code to its value. By default that is the code minus its group's zero point."""

    bits: int  # 4, 5, 6 or 8
    table: tuple[float, ...] | None = None  # the values of 4-bit codes, as in NF4 and FP4
    is_float: bool = False  # whether a code is an FP8 e4m3 number
    rounding: torch.dtype = torch.float32  # the dtype that the format's library dequantises to
    small_blocks: bool = False  # whether the integer matmul scales activations by 16s, not by 32s

    @property
    def rounded_bits(self) -> int:
        """The number of low float32 mantissa bits that `rounding` drops."""
        return {torch.float16: 13, torch.bfloat16: 16}.get(self.rounding, 0)

    @property
    def high_bits(self) -> int:
        """The bits of a 5-bit or 6-bit code above its low nibble, which are packed apart."""
        return self.bits % 4

    @property
    def low_bits(self) -> int:
        return self.bits - self.high_bits

    @property
    def middle(self) -> int:
        """The zero point of symmetric quantisation."""
        return 1 << (self.bits - 1)


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight:
    """A matrix whose elements are: the code's value · the group's scale / the output's divisor.

    With `mins`, the zero point is 0, and the group's min is subtracted from that product. Every
    tensor may have a leading expert axis."""

    encoding: Encoding
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]
    g_idx: Tensor  # int64 [inputs]: each input's group
    zeros: Tensor | None = None  # uint8 [outputs, groups]
    divisors: Tensor | None = None  # float32 [outputs, 1]
    mins: Tensor | None = None  # float32 [outputs, groups]
    # In GGUF's K-quants, scales and mins are 8-bit integers, which these multiply. They are float32
    # [outputs, groups] too, but equal within each *super-block* of adjacent groups.
    super_scales: Tensor | None = None
    super_mins: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dense(self) -> Tensor:
        """Dequantises the matrix into float32."""
        encoding = self.encoding
        groups = self.g_idx[..., None, :].expand_as(self.codes)
        if encoding.table:
            values = torch.tensor(encoding.table, dtype=torch.float32)[self.codes.int()]
        elif encoding.is_float:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.mins is not None:
            values = self.codes.float()
        else:
            zeros = encoding.middle if self.zeros is None else self.zeros.gather(-1, groups)
            values = self.codes.float().sub_(zeros)
        scales = self.scales if self.divisors is None else self.scales / self.divisors
        if self.super_scales is not None:
            scales = scales * self.super_scales
        values.mul_(scales.gather(-1, groups))
        if self.mins is not None:
            mins = self.mins if self.super_mins is None else self.mins * self.super_mins
            values.sub_(mins.gather(-1, groups))
        return values.to(encoding.rounding).float()

    def expert(self, index: int) -> "QuantizedWeight":
        return replace(self.map(lambda tensor: tensor[index]), g_idx=self.g_idx[index])

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Applies `function` to each tensor that has a row per output."""
        mapped: dict[str, Any] = {}
        for name in _PER_OUTPUT_FIELDS:
            if (tensor := getattr(self, name)) is not None:
                mapped[name] = function(tensor)
        return replace(self, **mapped)


Weight = Tensor | QuantizedWeight
_PER_OUTPUT_FIELDS = ("codes", "scales", "zeros", "divisors", "mins", "super_scales", "super_mins")


def uniform_g_idx(inputs: int, group_size: int) -> Tensor:
    return torch.arange(inputs) // group_size


def dequantize(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dense()


def slice_weight(weight: Weight, outputs: Index = ALL, inputs: Index = ALL) -> Weight:
    if isinstance(weight, Tensor):
        return weight[..., outputs, :][..., inputs]
    weight = weight.map(lambda tensor: tensor[..., outputs, :])
    return replace(weight, codes=weight.codes[..., inputs], g_idx=weight.g_idx[..., inputs])


def stack_experts(experts: Sequence[Weight]) -> Weight:
    """Stacks weights along a new expert axis. Raises `ValueError` if their schemes differ."""
    if len({_scheme(weight) for weight in experts}) > 1:
        raise ValueError("they are not all quantised in the same way")
    return _combine(experts, join=torch.stack, join_g_idx=torch.stack)


def concatenate(weights: Sequence[Weight]) -> list[Weight]:
    """Concatenates weights along their outputs, into as few pieces as their schemes allow."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and _can_concatenate(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [_concatenate_run(run) for run in runs]


def _concatenate_run(weights: list[Weight]) -> Weight:
    if len(weights) == 1:
        return weights[0]
    return _combine(
        weights, join=lambda tensors: torch.cat(tensors, -2), join_g_idx=lambda tensors: tensors[0]
    )


def _scheme(weight: Weight) -> object:
    """Returns a key that is equal for weights that are quantised the same way."""
    if isinstance(weight, Tensor):
        return None
    absent = tuple(getattr(weight, name) is None for name in _PER_OUTPUT_FIELDS)
    return weight.encoding, weight.scales.shape[-1], absent


def _can_concatenate(a: Weight, b: Weight) -> bool:
    if isinstance(a, QuantizedWeight) and isinstance(b, QuantizedWeight):
        return a.g_idx.equal(b.g_idx) and _scheme(a) == _scheme(b)
    return _scheme(a) == _scheme(b)


def _combine(
    weights: Sequence[Weight],
    join: Callable[[list[Tensor]], Tensor],
    join_g_idx: Callable[[list[Tensor]], Tensor],
) -> Weight:
    """Joins weights of one scheme, field by field."""
    first = weights[0]
    if isinstance(first, Tensor):
        return join([dequantize(weight) for weight in weights])

    def collect(name: str) -> list[Tensor]:
        return [getattr(weight, name) for weight in weights]

    present = [name for name in _PER_OUTPUT_FIELDS if getattr(first, name) is not None]
    joined = {name: join(collect(name)) for name in present}
    return QuantizedWeight(encoding=first.encoding, g_idx=join_g_idx(collect("g_idx")), **joined)
