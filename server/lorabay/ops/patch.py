"""What an adapter changes at one site, and how that lies in the arena and its table.

The table has one row per slot, and in it one entry of twelve 64-bit numbers per site:

    outputs, rank, scale (the bits of a float32), the number of replaced rows,
    the bytes from one expert's a to the next one's, the same for b,
    then the byte offsets of a, b, gain, bias, row_ids and rows.

No outputs means that the site is untouched, and an offset of 0 that the tensor is absent. A factor
that all experts share has a stride of 0. `b` lies in panels or, in a format without them,
transposed. Its outputs are padded to 16.
"""

import math
import struct
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lorabay.ops.matrix import LANES, PanelMatrix, WeightFormat
from lorabay.utils.memory import align_up

TABLE_FIELDS = 12
OFFSET_FIELDS = slice(6, None)
_TENSORS = ("a", "b", "gain", "bias", "row_ids", "rows")


def lora_bytes(outputs: int, inputs: int, rank: int, format: WeightFormat) -> int:
    a, b = torch.empty(rank, inputs, device="meta"), torch.empty(outputs, rank, device="meta")
    return Patch(outputs, a=a, b=b).size(format)


class ActiveModules(NamedTuple):
    """What some adapters change, so that a back end can skip the rest. By default, anything."""

    module_mask: int = -1  # a bit for each
    replaced_rows_mask: int = -1  # the same, where they replace rows
    max_rank: float = math.inf

    @staticmethod
    def of(sites: Tensor, entries: Tensor) -> "ActiveModules":
        def bits(some: Tensor) -> int:
            return sum(1 << site for site in some.tolist())

        _, ranks, _, replaced = entries.T[:4]
        return ActiveModules(bits(sites), bits(sites[replaced > 0]), max(ranks.tolist(), default=0))

    def __or__(self, other: "ActiveModules") -> "ActiveModules":
        rank = max(self.max_rank, other.max_rank)
        return ActiveModules(
            self.module_mask | other.module_mask,
            self.replaced_rows_mask | other.replaced_rows_mask,
            rank,
        )


class _TensorLayout(NamedTuple):
    """How a tensor lies in memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    experts: int = 1  # that each have one

    @property
    def size(self) -> int:
        return self.experts * align_up(math.prod(self.shape) * self.dtype.itemsize)

    @property
    def stride(self) -> int:
        return self.size // self.experts if self.experts > 1 else 0

    def view(self, memory: Tensor, offset: int) -> Tensor:
        """[experts, *shape]"""
        each = memory[offset : offset + self.size].view(self.dtype)
        each = each.view(self.experts, len(each) // self.experts)
        return each[:, : math.prod(self.shape)].view(self.experts, *self.shape)


@dataclass
class Patch:
    """y = gain · (W'x + scale · b a x) + bias, where W' is W with some rows replaced.

    At a site of experts there are only `a` and `b`. Each then has one more axis in front, whose
    size is the number of experts, or 1 for a factor that they share."""

    outputs: int
    scale: float = 1.0
    a: Tensor | None = None  # [rank, inputs]; for an embedding [tokens, rank]
    b: Tensor | None = None  # [outputs, rank], stored directly after `a`
    gain: Tensor | None = None  # float32; a norm's own weight
    bias: Tensor | None = None  # float32; replaces the base model's
    row_ids: Tensor | None = None  # int32, ascending
    rows: Tensor | None = None

    @property
    def rank(self) -> int:
        return 0 if self.b is None else self.b.shape[-1]

    def of_expert(self, expert: int) -> "Patch":
        assert self.a is not None and self.b is not None
        return replace(self, a=self.a[expert % len(self.a)], b=self.b[expert % len(self.b)])

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """For a layer that PyTorch runs."""
        y = functional.linear(x, weight).float()
        if y.shape[-1] != self.outputs:  # a head with other tokens or labels
            y = functional.pad(y, (0, self.outputs - y.shape[-1]))
        if self.row_ids is not None and self.rows is not None:
            y[..., self.row_ids] = functional.linear(x, self.rows.to(x.dtype)).float()
        if self.rank:
            y += self.lora_term(x)
        if self.gain is not None:
            y *= self.gain
        if (bias := bias if self.bias is None else self.bias) is not None:
            y += bias
        return y.to(x.dtype)

    def lora_term(self, x: Tensor) -> Tensor:
        assert self.a is not None and self.b is not None
        shrunk = functional.linear(x, self.a.to(x.dtype))
        return functional.linear(shrunk, self.b.to(x.dtype)).float() * self.scale

    def to(self, device: torch.device) -> "Patch":
        tensors = {name: t for name in _TENSORS if (t := getattr(self, name)) is not None}
        return replace(self, **{name: tensor.to(device) for name, tensor in tensors.items()})

    def size(self, format: WeightFormat) -> int:
        return sum(stored.size for stored in self._layout(format).values())

    def write(self, memory: Tensor, offset: int, format: WeightFormat) -> list[int]:
        """Stores the tensors in zeroed memory from `offset` on, and returns the table's entry."""
        offsets, layout = dict.fromkeys(_TENSORS, 0), self._layout(format)
        for name, stored in layout.items():
            tensor, out = getattr(self, name), stored.view(memory, offset)
            if name != "b":
                out.copy_(tensor)
            elif format.in_panels:
                PanelMatrix.pack(tensor, out)
            else:
                out[..., : self.outputs].copy_(tensor.mT)
            offsets[name] = offset
            offset += stored.size
        (scale_bits,) = struct.unpack("I", struct.pack("f", self.scale))
        replaced = 0 if self.rows is None else len(self.rows)
        strides = [layout[name].stride if name in layout else 0 for name in "ab"]
        return [self.outputs, self.rank, scale_bits, replaced, *strides, *offsets.values()]

    @staticmethod
    def read(
        entry: list[int], memory: Tensor, format: WeightFormat, inputs: int | None, experts: int = 0
    ) -> "Patch":
        """The inverse of `write`. An embedding has no `inputs`."""
        outputs, rank, scale_bits, replaced, a_stride, b_stride = entry[: OFFSET_FIELDS.start]
        a, b, gain, bias, row_ids, rows = entry[OFFSET_FIELDS]

        def tensor(offset: int, dtype: torch.dtype, *shape: int, stride: int = 0) -> Tensor | None:
            if not offset:
                return None
            each = _TensorLayout(shape, dtype, experts if stride else 1).view(memory, offset)
            return each if experts else each[0]

        dtype = format.dtype
        a_shape = (rank, inputs) if inputs else ((b - a) // max(rank * dtype.itemsize, 1), rank)
        up = tensor(b, dtype, *_b_shape(outputs, rank, format), stride=b_stride)
        if up is not None:
            up = PanelMatrix.unpack(up, outputs, rank) if format.in_panels else up[..., :outputs].mT
        return Patch(
            outputs,
            scale=struct.unpack("f", struct.pack("I", scale_bits))[0],
            a=tensor(a, dtype, *a_shape, stride=a_stride),
            b=up,
            gain=tensor(gain, torch.float32, outputs),
            bias=tensor(bias, torch.float32, outputs),
            row_ids=tensor(row_ids, torch.int32, replaced),
            rows=tensor(rows, dtype, replaced, inputs or outputs),
        )

    def _layout(self, format: WeightFormat) -> dict[str, _TensorLayout]:
        """Of each tensor that is present."""
        dtype = format.dtype
        dtypes = (dtype, dtype, torch.float32, torch.float32, torch.int32, dtype)
        layout = {}
        for name, stored_dtype in zip(_TENSORS, dtypes, strict=True):
            if (tensor := getattr(self, name)) is not None:
                shape = _b_shape(self.outputs, self.rank, format) if name == "b" else tensor.shape
                layout[name] = _TensorLayout(shape[-2:], stored_dtype, math.prod(tensor.shape[:-2]))
        return layout


def _b_shape(outputs: int, rank: int, format: WeightFormat) -> tuple[int, int]:
    if format.in_panels:
        return PanelMatrix.shape(outputs, rank, format.dtype)
    return rank, -(-outputs // LANES) * LANES
