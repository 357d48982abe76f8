"""How quantised weights lie in memory, for every back end.

A *panel* has 32 outputs, and each of its rows of numbers has one for each of them:

    any divisors, in float32; then for each group of inputs:
        the scales, in bfloat16 where that loses nothing, and otherwise in float32
        the zeros, in bfloat16, unless all are the middle code
        the codes, in 32-bit words

A word has four 8-bit codes, or eight 4-bit ones: the first four in the low halves of its bytes.

Groups are runs of one length, which is a multiple of 16. Where a format's are not, as with GPTQ's
act-order, the inputs are stored in another `order`, with padding.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorabay.ops.quantized import Encoding, QuantizedWeight, uniform_g_idx
from lorabay.utils.memory import TensorAllocator

PANEL = 32
_CHUNK = 1 << 22  # the codes that are packed at a time


class QuantizedLayout(NamedTuple):
    encoding: Encoding
    group_size: int
    scale_bytes: int
    has_zeros: bool
    has_divisors: bool

    @property
    def divisor_bytes(self) -> int:
        return 4 * PANEL * self.has_divisors

    @property
    def sections(self) -> list[int]:
        """The bytes of a group's scales, zeros and codes."""
        codes = self.group_size * self.encoding.bits // 8
        return [PANEL * size for size in (self.scale_bytes, 2 * self.has_zeros, codes)]

    def split(self, panels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Views of the divisors, scales, zeros and words. The last axis of each is the outputs'."""
        groups = panels[:, self.divisor_bytes :].unflatten(1, (-1, sum(self.sections)))
        scales, zeros, codes = groups.split(self.sections, dim=2)
        return (
            panels[:, : self.divisor_bytes].view(torch.float32),
            scales.view(torch.float32 if self.scale_bytes == 4 else torch.bfloat16),
            zeros.view(torch.bfloat16),
            codes.view(torch.int32).unflatten(2, (-1, PANEL)),
        )


@dataclass(frozen=True)
class QuantizedMatrix:
    """Every tensor may have an axis of experts in front."""

    data: Tensor  # uint8 [panels, bytes]
    outputs: int
    inputs: int
    layout: QuantizedLayout
    order: Tensor | None = None  # int32: the input at each stored position, or `inputs` for none
    positions: Tensor | None = None  # int32: where each input is stored

    @property
    def stored_inputs(self) -> int:
        groups = (self.data.shape[-1] - self.layout.divisor_bytes) // sum(self.layout.sections)
        return groups * self.layout.group_size

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, expert: int) -> "QuantizedMatrix":
        if self.order is None or self.positions is None:
            return replace(self, data=self.data[expert])
        own = {"order": self.order[expert], "positions": self.positions[expert]}
        return QuantizedMatrix(self.data[expert], self.outputs, self.inputs, self.layout, **own)

    def dense(self, start: int = 0, end: int | None = None) -> Tensor:
        """The rows of the matrix from `start` to `end`, in float32 and on the host."""
        end, first, layout = self.outputs if end is None else end, start // PANEL, self.layout
        parts = layout.split(self.data[first : -(-end // PANEL)].cpu())
        own = slice(start % PANEL, end - first * PANEL)
        divisors, scales, zeros, words = (part.movedim(-1, 1).flatten(0, 1)[own] for part in parts)
        codes = words.contiguous().flatten().view(torch.uint8).view(len(words), -1, 4)
        if layout.encoding.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], dim=2)
        stored = QuantizedWeight(
            encoding=layout.encoding,
            codes=codes.flatten(1),
            scales=scales.float(),
            g_idx=uniform_g_idx(self.stored_inputs, layout.group_size),
            zeros=zeros.byte() if layout.has_zeros else None,
            divisors=divisors[:, None] if layout.has_divisors else None,
        ).dense()
        return stored[:, slice(self.inputs) if self.positions is None else self.positions.cpu()]


def pack(weight: QuantizedWeight, region: TensorAllocator) -> QuantizedMatrix:
    *front, outputs, inputs = weight.shape
    experts = weight.map(lambda tensor: tensor.reshape(-1, *tensor.shape[-2:]))
    g_idx, encoding = weight.g_idx.reshape(-1, inputs), weight.encoding
    size, positions = _arrange(g_idx)
    groups = -(-(int(positions.max()) + 1) // size)
    order = torch.full((len(g_idx), groups * size), inputs)
    order.scatter_(1, positions, torch.arange(inputs).expand_as(positions))
    is_ordered = positions.equal(torch.arange(inputs).expand_as(positions))

    scale_bytes = 2 if weight.scales.bfloat16().float().equal(weight.scales) else 4
    has_zeros = weight.zeros is not None and bool((weight.zeros != encoding.middle).any())
    layout = QuantizedLayout(encoding, size, scale_bytes, has_zeros, weight.divisors is not None)
    shape = -(-outputs // PANEL), layout.divisor_bytes + groups * sum(layout.sections)
    data = region.zeros((len(g_idx), *shape), torch.uint8)
    panels = max(_CHUNK // (PANEL * inputs), 1)
    for expert, own in enumerate(order.clamp(max=inputs - 1)):
        for first in range(0, shape[0], panels):
            rows = expert, slice(first * PANEL, (first + panels) * PANEL)
            some = experts.map(lambda tensor: tensor[rows])  # noqa: B023
            codes = pad(some.codes, (0, len(own) - inputs)) if is_ordered else some.codes[:, own]
            out = data[expert, first : first + panels]
            _write(replace(some, codes=codes), g_idx[expert, own[::size]], layout, out)
    maps = (each.view(*front, -1).to(data.device, torch.int32) for each in (order, positions))
    return QuantizedMatrix(
        data.view(*front, *shape), outputs, inputs, layout, *(() if is_ordered else maps)
    )


def _arrange(g_idx: Tensor) -> tuple[int, Tensor]:
    """The length of a stored group, and the position of each input of each expert."""
    sorts = [each.sort(stable=True) for each in g_idx]
    counts = [groups.unique_consecutive(return_counts=True)[1] for groups, _ in sorts]
    # The integer kernels are faster with multiples of 32.
    unit = 16 if any((own[:-1] % 32).any() for own in counts) else 32
    positions, size = torch.empty_like(g_idx), 0
    for own, (_, inputs), out in zip(counts, sorts, positions, strict=True):
        padding = -own % unit
        shifts = (padding.cumsum(0) - padding).repeat_interleave(own)
        out[inputs] = torch.arange(len(inputs)) + shifts
        size = math.gcd(size, *(own + padding).tolist())
    return size, positions


def _write(
    weight: QuantizedWeight, groups: Tensor, layout: QuantizedLayout, panels: Tensor
) -> None:
    """Its codes are in the stored order, and `groups` are those that the stored groups are of."""

    def put(out: Tensor, rows: Tensor, filling: float = 0) -> None:
        padding = [0, 0] * (rows.dim() - 1) + [0, -len(rows) % PANEL]
        padded = pad(rows, padding, value=filling) if padding[-1] else rows
        out.copy_(padded.unflatten(0, (-1, PANEL)).movedim(1, -1))

    divisors, scales, zeros, words = layout.split(panels)
    if weight.divisors is not None:
        put(divisors, weight.divisors[:, 0], filling=1)
    put(scales, weight.scales[:, groups])
    if weight.zeros is not None and layout.has_zeros:
        put(zeros, weight.zeros[:, groups])
    quads = weight.codes.contiguous().view(torch.int32).unflatten(1, (len(groups), -1))
    put(words, quads if layout.encoding.bits == 8 else quads[..., ::2] | quads[..., 1::2] << 4)
