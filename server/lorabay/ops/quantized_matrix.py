"""The packed memory layout of quantised weights, which all backends share.

A *panel* holds 32 outputs. Each of the following rows has one number per output:

    the divisors in float32, if there are any
    for each super-block, if there are any: the super-scales and any super-mins, in float32
    for each group of inputs:
        the scales, in int8 within a super-block, and otherwise in the narrowest lossless float type
        the mins in the same type, if there are any
        the zero points in bfloat16, unless all of them are the middle code
        the 8-bit codes, or the low nibbles of smaller ones, in rows of 32-bit words
        the remaining high bits of 5-bit and 6-bit codes, likewise

Each byte of a word serves one input of a *quad*, which is four consecutive inputs. It holds the
fields of as many successive quads as fit, from its lowest bits up.

All stored groups are contiguous and have one size, which is a multiple of 16, and fills whole
words. Where a checkpoint's groups are not like that, as with GPTQ's act-order, the inputs are
permuted by `order` and padded.
"""

import math
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorabay.ops.quantized import Encoding, QuantizedWeight, uniform_g_idx
from lorabay.utils.memory import TensorAllocator, dtype_name

PANEL = 32
_CODES_PER_PASS = 1 << 22  # bounds the temporary memory of packing
_MAX_SUPERBLOCK_GROUPS = 16


class PanelSections(NamedTuple):
    """Views of some panels, as [panels, ..., PANEL]. One that the layout lacks is empty."""

    divisors: Tensor
    super_scales: Tensor
    super_mins: Tensor
    scales: Tensor
    mins: Tensor
    zeros: Tensor
    low_words: Tensor
    high_words: Tensor


class QuantizedLayout(NamedTuple):
    """Describes the contents of a panel. server/native/src/weights.rs reads its fields."""

    encoding: Encoding
    group_size: int
    scale_dtype: torch.dtype
    superblock_groups: int  # a power of two, and 1 if there are no super-blocks
    has_zeros: bool
    has_mins: bool
    has_divisors: bool

    @property
    def scale_dtype_name(self) -> str:
        return dtype_name(self.scale_dtype)

    @property
    def has_superblocks(self) -> bool:
        return self.scale_dtype == torch.int8

    @property
    def divisor_bytes(self) -> int:
        return 4 * PANEL * self.has_divisors

    @property
    def superblock_section_bytes(self) -> list[int]:
        """The sizes of a super-block's super-scales and super-mins."""
        row_bytes = 4 * PANEL * self.has_superblocks
        return [row_bytes, row_bytes * self.has_mins]

    @property
    def group_section_bytes(self) -> list[int]:
        """The sizes of a group's scales, mins, zero points, low bits and high bits."""
        scale_bytes = PANEL * self.scale_dtype.itemsize
        plane_bytes = PANEL * self.group_size // 8  # one bit of each code
        return [
            scale_bytes,
            scale_bytes * self.has_mins,
            PANEL * 2 * self.has_zeros,
            plane_bytes * self.encoding.low_bits,
            plane_bytes * self.encoding.high_bits,
        ]

    @property
    def group_bytes(self) -> int:
        return sum(self.group_section_bytes)

    def header_bytes(self, num_groups: int) -> int:
        """Returns the size of all that precedes a panel's first group."""
        num_superblocks = num_groups // self.superblock_groups
        return self.divisor_bytes + num_superblocks * sum(self.superblock_section_bytes)

    def num_groups(self, panel_bytes: int) -> int:
        groups_bytes = self.superblock_groups * self.group_bytes
        superblock_bytes = sum(self.superblock_section_bytes) + groups_bytes
        return (panel_bytes - self.divisor_bytes) // superblock_bytes * self.superblock_groups

    def split(self, panels: Tensor) -> PanelSections:
        num_groups = self.num_groups(panels.shape[1])
        header_bytes = self.header_bytes(num_groups)
        superblocks = panels[:, self.divisor_bytes : header_bytes].unflatten(
            1, (num_groups // self.superblock_groups, sum(self.superblock_section_bytes))
        )
        super_scales, super_mins = superblocks.split(self.superblock_section_bytes, dim=2)
        groups = panels[:, header_bytes:].unflatten(1, (num_groups, self.group_bytes))
        scales, mins, zeros, low, high = groups.split(self.group_section_bytes, dim=2)

        def view(section: Tensor, dtype: torch.dtype) -> Tensor:
            return section.view(dtype) if section.numel() else section

        def words(section: Tensor) -> Tensor:
            rows = (section.shape[2] // (4 * PANEL), PANEL)
            return torch.unflatten(view(section, torch.int32), 2, rows)

        return PanelSections(
            divisors=view(panels[:, : self.divisor_bytes], torch.float32),
            super_scales=view(super_scales, torch.float32),
            super_mins=view(super_mins, torch.float32),
            scales=view(scales, self.scale_dtype),
            mins=view(mins, self.scale_dtype),
            zeros=view(zeros, torch.bfloat16),
            low_words=words(low),
            high_words=words(high),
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
        return self.layout.num_groups(self.data.shape[-1]) * self.layout.group_size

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
        stored = _read_panels(sections, layout).map(itemgetter(rows)).dense()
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

    group_size, positions = _arrange_inputs(g_idx, weight.encoding)
    num_groups = -(-(int(positions.max()) + 1) // group_size)
    identity = torch.arange(inputs).expand_as(positions)
    order = torch.full((num_experts, num_groups * group_size), inputs)
    order.scatter_(1, positions, identity)
    is_permuted = not positions.equal(identity)

    order_in_range = order.clamp(max=inputs - 1)
    source_groups = g_idx.gather(1, order_in_range[:, ::group_size])
    layout = _choose_layout(experts, group_size, source_groups)
    num_panels = -(-outputs // PANEL)
    panel_bytes = layout.header_bytes(num_groups) + num_groups * layout.group_bytes
    data = allocator.zeros((num_experts, num_panels, panel_bytes), torch.uint8)
    panels_per_pass = max(_CODES_PER_PASS // (PANEL * inputs), 1)
    for expert, expert_order in enumerate(order_in_range):
        for start in range(0, num_panels, panels_per_pass):
            end = start + panels_per_pass
            rows = experts.map(itemgetter((expert, slice(start * PANEL, end * PANEL))))
            if is_permuted:
                codes = rows.codes[:, expert_order]
            else:
                codes = pad(rows.codes, (0, len(expert_order) - inputs))
            panels = data[expert, start:end]
            _write_panels(replace(rows, codes=codes), source_groups[expert], layout, panels)

    data = data.view(*expert_axis, num_panels, panel_bytes)
    if not is_permuted:
        return QuantizedMatrix(data, outputs, inputs, layout)
    order = order.view(*expert_axis, -1).to(data.device, torch.int32)
    positions = positions.view(*expert_axis, -1).to(data.device, torch.int32)
    return QuantizedMatrix(data, outputs, inputs, layout, order, positions)


def _choose_layout(
    experts: QuantizedWeight, group_size: int, source_groups: Tensor
) -> QuantizedLayout:
    """`source_groups` gives, for each expert's stored groups, the group that each belongs to."""
    zeros = experts.zeros
    return QuantizedLayout(
        encoding=experts.encoding,
        group_size=group_size,
        scale_dtype=_narrowest_scale_dtype(experts),
        superblock_groups=_superblock_groups(experts, source_groups),
        has_zeros=zeros is not None and bool((zeros != experts.encoding.middle).any()),
        has_mins=experts.mins is not None,
        has_divisors=experts.divisors is not None,
    )


def _narrowest_scale_dtype(weight: QuantizedWeight) -> torch.dtype:
    if weight.super_scales is not None:
        return torch.int8
    stored = [tensor for tensor in (weight.scales, weight.mins) if tensor is not None]
    for dtype in (torch.bfloat16, torch.float16):
        if all(tensor.to(dtype).float().equal(tensor) for tensor in stored):
            return dtype
    return torch.float32


def _superblock_groups(experts: QuantizedWeight, source_groups: Tensor) -> int:
    """Returns how many adjacent stored groups share their super-scales and super-mins.

    That is fewer than in the checkpoint if a shard's inputs begin or end within a super-block."""
    if experts.super_scales is None:
        return 1
    size = math.gcd(source_groups.shape[1], _MAX_SUPERBLOCK_GROUPS)
    for factors in (experts.super_scales, experts.super_mins):
        if factors is not None:
            stored = factors.take_along_dim(source_groups[:, None], dim=2)
            while size > 1 and not stored[..., ::size].repeat_interleave(size, dim=2).equal(stored):
                size //= 2
    return size


def _arrange_inputs(g_idx: Tensor, encoding: Encoding) -> tuple[int, Tensor]:
    """Sorts each expert's inputs by group, and pads the groups.

    Returns the size of a stored group, and the stored position of each input."""
    sorted_g_idx = [expert_g_idx.sort(stable=True) for expert_g_idx in g_idx]
    group_sizes = [groups.unique_consecutive(return_counts=True)[1] for groups, _ in sorted_g_idx]
    # The integer kernels are faster with multiples of 32, and a word has 32 fifth bits.
    has_small_groups = any((sizes[:-1] % 32).any() for sizes in group_sizes)
    alignment = 16 if has_small_groups and encoding.bits != 5 else 32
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

    sections = layout.split(panels)
    first_groups = source_groups[:: layout.superblock_groups]
    if weight.divisors is not None:
        write(sections.divisors, weight.divisors[:, 0], fill_value=1)
    if weight.super_scales is not None:
        write(sections.super_scales, weight.super_scales[:, first_groups])
    if weight.super_mins is not None:
        write(sections.super_mins, weight.super_mins[:, first_groups])
    write(sections.scales, weight.scales[:, source_groups])
    if weight.mins is not None:
        write(sections.mins, weight.mins[:, source_groups])
    if weight.zeros is not None and layout.has_zeros:
        write(sections.zeros, weight.zeros[:, source_groups])

    quads = weight.codes.contiguous().view(torch.int32).unflatten(1, (len(source_groups), -1))
    if high_bits := layout.encoding.high_bits:
        write(sections.high_words, _join_fields(quads >> 4 & 0x0F0F0F0F, high_bits))
        quads = quads & 0x0F0F0F0F
    write(sections.low_words, _join_fields(quads, layout.encoding.low_bits))


def _read_panels(sections: PanelSections, layout: QuantizedLayout) -> QuantizedWeight:
    """Undoes `_write_panels`. The result has the padding of both axes."""

    def read(section: Tensor) -> Tensor:
        return section.movedim(-1, 1).flatten(0, 1)

    def read_if_stored(section: Tensor, repeats: int = 1) -> Tensor | None:
        return read(section).float().repeat_interleave(repeats, dim=1) if section.numel() else None

    encoding = layout.encoding
    codes = _split_fields(read(sections.low_words), encoding.low_bits)
    if encoding.high_bits:
        codes |= _split_fields(read(sections.high_words), encoding.high_bits) << 4
    return QuantizedWeight(
        encoding=encoding,
        codes=codes,
        scales=read(sections.scales).float(),
        g_idx=uniform_g_idx(codes.shape[1], layout.group_size),
        zeros=read(sections.zeros).byte() if layout.has_zeros else None,
        divisors=read_if_stored(sections.divisors[:, None]),
        mins=read_if_stored(sections.mins),
        super_scales=read_if_stored(sections.super_scales, layout.superblock_groups),
        super_mins=read_if_stored(sections.super_mins, layout.superblock_groups),
    )


def _join_fields(quads: Tensor, bits: int) -> Tensor:
    """Packs int32 quads, whose bytes each have a field of so many bits, into words."""
    per_word = 8 // bits
    words = quads[..., ::per_word]
    for index in range(1, per_word):
        words = words | quads[..., index::per_word] << index * bits
    return words


def _split_fields(words: Tensor, bits: int) -> Tensor:
    """Unpacks each output's words into a byte for each input."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1, 4)
    fields = [octets >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.cat(fields, dim=2).flatten(1)
