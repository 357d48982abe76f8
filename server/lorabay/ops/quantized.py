"""Quantised weights in the one form that every format is read into, a byte for each code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

Index = slice | Tensor
ALL = slice(None)


class Encoding(NamedTuple):
    """What a code stands for: by default itself, less its group's zero."""

    bits: int
    table: tuple[float, ...] | None = None  # of 4-bit codes
    is_float: bool = False  # FP8's e4m3
    rounding: torch.dtype = torch.float32  # in which the format's own library gives the weights
    small_blocks: bool = False  # whether an integer product scales each 16 activations, and not 32

    @property
    def rounded_bits(self) -> int:
        return {torch.float16: 13, torch.bfloat16: 16}.get(self.rounding, 0)

    @property
    def middle(self) -> int:
        """The zero of a group that has none of its own."""
        return 1 << self.bits - 1


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight:
    """A weight is its code's value, times its group's scale, over its output's divisor.

    Every tensor may have an axis of experts in front."""

    encoding: Encoding
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]
    g_idx: Tensor  # int64 [inputs]: the group of each
    zeros: Tensor | None = None  # uint8 [outputs, groups]
    divisors: Tensor | None = None  # float32 [outputs, 1]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dense(self) -> Tensor:
        """In float32."""
        encoding, groups = self.encoding, self.g_idx[..., None, :].expand_as(self.codes)
        if encoding.table:
            values = torch.tensor(encoding.table, dtype=torch.float32)[self.codes.int()]
        elif encoding.is_float:
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            zeros = encoding.middle if self.zeros is None else self.zeros.gather(-1, groups)
            values = self.codes.float().sub_(zeros)
        scales = self.scales if self.divisors is None else self.scales / self.divisors
        return values.mul_(scales.gather(-1, groups)).to(encoding.rounding).float()

    def expert(self, index: int) -> "QuantizedWeight":
        return replace(self.map(lambda tensor: tensor[index]), g_idx=self.g_idx[index])

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Applies it to each tensor that has a row for each output."""
        own = {name: tensor for name in _BY_OUTPUT if (tensor := getattr(self, name)) is not None}
        return replace(self, **{name: function(tensor) for name, tensor in own.items()})  # type: ignore[arg-type]


Weight = Tensor | QuantizedWeight
_BY_OUTPUT = ("codes", "scales", "zeros", "divisors")


def uniform_g_idx(inputs: int, size: int) -> Tensor:
    return torch.arange(inputs) // size


def dequantize(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dense()


def slice_weight(weight: Weight, outputs: Index = ALL, inputs: Index = ALL) -> Weight:
    if isinstance(weight, Tensor):
        return weight[..., outputs, :][..., inputs]
    weight = weight.map(lambda tensor: tensor[..., outputs, :])
    return replace(weight, codes=weight.codes[..., inputs], g_idx=weight.g_idx[..., inputs])


def stack_experts(experts: Sequence[Weight]) -> Weight:
    """Raises `ValueError` unless they are encoded alike."""
    if len({_kind(weight) for weight in experts}) > 1:
        raise ValueError("they are not all quantised in the same way")
    return _combined(experts, torch.stack, torch.stack)


def concatenate(weights: Sequence[Weight]) -> list[Weight]:
    """Along their outputs, into as few pieces as their encodings allow."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if not (runs and _are_alike(runs[-1][0], weight)):
            runs.append([])
        runs[-1].append(weight)
    return [
        _combined(run, lambda each: torch.cat(each, -2), lambda each: each[0])
        if run[1:]
        else run[0]
        for run in runs
    ]


def _kind(weight: Weight) -> object:
    if isinstance(weight, Tensor):
        return None
    return weight.encoding, weight.scales.shape[-1], weight.zeros is None, weight.divisors is None


def _are_alike(a: Weight, b: Weight) -> bool:
    if (
        isinstance(a, QuantizedWeight)
        and isinstance(b, QuantizedWeight)
        and not a.g_idx.equal(b.g_idx)
    ):
        return False
    return _kind(a) == _kind(b)


def _combined(
    weights: Sequence[Weight],
    join: Callable[[list[Tensor]], Tensor],
    join_groups: Callable[[list[Tensor]], Tensor],
) -> Weight:
    if isinstance(first := weights[0], Tensor):
        return join([dequantize(weight) for weight in weights])

    def each(name: str) -> list[Tensor]:
        return [getattr(weight, name) for weight in weights]

    joined = {name: join(each(name)) for name in _BY_OUTPUT if getattr(first, name) is not None}
    return QuantizedWeight(encoding=first.encoding, g_idx=join_groups(each("g_idx")), **joined)
