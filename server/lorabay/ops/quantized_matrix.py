"""The packed memory layout of quantised weights, which all backends share.

A *panel* holds 32 outputs. Each of the following rows has one number per output:

    the divisors in float32, if there are any; then for each group of inputs:
        the scales, in bfloat16 where that is lossless, and otherwise in float32
        the zero points in bfloat16, unless all of them are the middle code
        the codes, in rows of 32-bit words

A word holds four 8-bit codes, or eight 4-bit codes with the first four in its low nibbles.

All stored groups are contiguous and have one size, which is a multiple of 16. Where a checkpoint's
groups are not like that, as with GPTQ's act-order, the inputs are permuted by `order` and padded.
"""

import math
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorabay.ops.quantized import Encoding, QuantizedWeight, uniform_g_idx
from lorabay.utils.memory import TensorAllocator

PANEL = 32
_CODES_PER_PASS = 1 << 22  # bounds the temporary memory of packing


class QuantizedLayout(NamedTuple):
    """Describes the contents of a panel. server/native/src/weights.rs reads its fields."""

    encoding: Encoding
    group_size: int
    scale_bytes: int
    has_zeros: bool
    has_divisors: bool

    @property
    def divisor_bytes(self) -> int:
        return 4 * PANEL * self.has_divisors

    @property
    def section_bytes(self) -> list[int]:
        """The sizes of a group's scales, zero points and codes."""
        code_bytes = self.group_size * self.encoding.bits // 8
        return [PANEL * self.scale_bytes, PANEL * 2 * self.has_zeros, PANEL * code_bytes]

    @property
    def group_bytes(self) -> int:
        return sum(self.section_bytes)

    def split(self, panels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns views of the divisors, scales, zero points and words, with the outputs last."""
        groups = panels[:, self.divisor_bytes :].unflatten(1, (-1, self.group_bytes))
        scales, zeros, codes = groups.split(self.section_bytes, dim=2)
        return (
            panels[:, : self.divisor_bytes].view(torch.float32),
            scales.view(torch.float32 if self.scale_bytes == 4 else torch.bfloat16),
            zeros.view(torch.bfloat16),
            codes.view(torch.int32).unflatten(2, (-1, PANEL)),
        )


@dataclass(frozen=True)
class QuantizedMatrix:
    """A quantised matrix in the packed layout. Every tensor may have a leading expert axis."""

    data: Tensor  # uint8 [panels, bytes]
    outputs: int
    inputs: int
    layout: QuantizedLayout
    order: Tensor | None = None  # int32: the input at each stored position; `inputs` for padding
    positions: Tensor | None = None  # int32: the stored position of each input

    @property
    def stored_inputs(self) -> int:
        """The number of inputs, with the padding."""
        num_groups = (self.data.shape[-1] - self.layout.divisor_bytes) // self.layout.group_bytes
        return num_groups * self.layout.group_size

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, expert: int) -> "QuantizedMatrix":
        if self.order is None or self.positions is None:
            return replace(self, data=self.data[expert])
        return replace(
            self, data=self.data[expert], order=self.order[expert], positions=self.positions[expert]
        )

    def dense(self, start: int = 0, end: int | None = None) -> Tensor:
        """Dequantises the rows from `start` to `end`, into float32 on the host."""
        layout = self.layout
        end = self.outputs if end is None else end
        first_panel = start // PANEL
        sections = layout.split(self.data[first_panel : -(-end // PANEL)].cpu())
        rows = slice(start % PANEL, end - first_panel * PANEL)
        divisors, scales, zeros, words = (
            section.movedim(-1, 1).flatten(0, 1)[rows] for section in sections
        )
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
        if self.positions is None:
            return stored[:, : self.inputs]
        return stored[:, self.positions.cpu()]


def pack_quantized(weight: QuantizedWeight, allocator: TensorAllocator) -> QuantizedMatrix:
    """Stores a weight in the packed layout, without loss."""
    *expert_axis, outputs, inputs = weight.shape
    # A dense layer is packed as one expert.
    experts = weight.map(lambda tensor: tensor.reshape(-1, *tensor.shape[-2:]))
    g_idx = weight.g_idx.reshape(-1, inputs)
    num_experts = len(g_idx)

    group_size, positions = _arrange_inputs(g_idx)
    num_groups = -(-(int(positions.max()) + 1) // group_size)
    identity = torch.arange(inputs).expand_as(positions)
    order = torch.full((num_experts, num_groups * group_size), inputs)
    order.scatter_(1, positions, identity)
    is_permuted = not positions.equal(identity)

    layout = _choose_layout(weight, group_size)
    num_panels = -(-outputs // PANEL)
    panel_bytes = layout.divisor_bytes + num_groups * layout.group_bytes
    data = allocator.zeros((num_experts, num_panels, panel_bytes), torch.uint8)
    panels_per_pass = max(_CODES_PER_PASS // (PANEL * inputs), 1)
    for expert, expert_order in enumerate(order.clamp(max=inputs - 1)):
        source_groups = g_idx[expert, expert_order[::group_size]]
        for start in range(0, num_panels, panels_per_pass):
            end = start + panels_per_pass
            rows = experts.map(itemgetter((expert, slice(start * PANEL, end * PANEL))))
            if is_permuted:
                codes = rows.codes[:, expert_order]
            else:
                codes = pad(rows.codes, (0, len(expert_order) - inputs))
            panels = data[expert, start:end]
            _write_panels(replace(rows, codes=codes), source_groups, layout, panels)

    data = data.view(*expert_axis, num_panels, panel_bytes)
    if not is_permuted:
        return QuantizedMatrix(data, outputs, inputs, layout)
    order = order.view(*expert_axis, -1).to(data.device, torch.int32)
    positions = positions.view(*expert_axis, -1).to(data.device, torch.int32)
    return QuantizedMatrix(data, outputs, inputs, layout, order, positions)


def _choose_layout(weight: QuantizedWeight, group_size: int) -> QuantizedLayout:
    scales_fit_bfloat16 = weight.scales.bfloat16().float().equal(weight.scales)
    return QuantizedLayout(
        encoding=weight.encoding,
        group_size=group_size,
        scale_bytes=2 if scales_fit_bfloat16 else 4,
        has_zeros=weight.zeros is not None and bool((weight.zeros != weight.encoding.middle).any()),
        has_divisors=weight.divisors is not None,
    )


def _arrange_inputs(g_idx: Tensor) -> tuple[int, Tensor]:
    """Sorts each expert's inputs by group, and pads the groups.

    Returns the size of a stored group, and the stored position of each input."""
    sorted_g_idx = [expert_g_idx.sort(stable=True) for expert_g_idx in g_idx]
    group_sizes = [groups.unique_consecutive(return_counts=True)[1] for groups, _ in sorted_g_idx]
    # The integer kernels are faster with multiples of 32.
    alignment = 16 if any((sizes[:-1] % 32).any() for sizes in group_sizes) else 32
    positions = torch.empty_like(g_idx)
    stored_group_size = 0
    for expert, sizes in enumerate(group_sizes):
        inputs = sorted_g_idx[expert].indices
        padding = -sizes % alignment
        padding_before = (padding.cumsum(0) - padding).repeat_interleave(sizes)
        positions[expert, inputs] = torch.arange(len(inputs)) + padding_before
        stored_group_size = math.gcd(stored_group_size, *(sizes + padding).tolist())
    return stored_group_size, positions


def _write_panels(
    weight: QuantizedWeight, source_groups: Tensor, layout: QuantizedLayout, panels: Tensor
) -> None:
    """Writes a weight whose codes are already in the stored order.

    `source_groups` gives, for each stored group, the weight's group that it belongs to."""

    def write(section: Tensor, rows: Tensor, fill_value: float = 0) -> None:
        padding = [0, 0] * (rows.dim() - 1) + [0, -len(rows) % PANEL]
        padded = pad(rows, padding, value=fill_value) if padding[-1] else rows
        section.copy_(padded.unflatten(0, (-1, PANEL)).movedim(1, -1))

    divisors, scales, zeros, words = layout.split(panels)
    if weight.divisors is not None:
        write(divisors, weight.divisors[:, 0], fill_value=1)
    write(scales, weight.scales[:, source_groups])
    if weight.zeros is not None and layout.has_zeros:
        write(zeros, weight.zeros[:, source_groups])
    quads = weight.codes.contiguous().view(torch.int32).unflatten(1, (len(source_groups), -1))
    write(words, quads if layout.encoding.bits == 8 else quads[..., ::2] | quads[..., 1::2] << 4)
