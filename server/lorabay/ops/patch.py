"""What an adapter changes at one site, and how that lies in the arena and its table.

The table has one row per slot, and in it one entry of ten 64-bit numbers per site:

    outputs, rank, scale (the bits of a float32), the number of replaced rows,
    then the byte offsets of a, b, gain, bias, row_ids and rows.

No outputs means that the site is untouched, and an offset of 0 that the tensor is absent.
`b` lies in panels or, in a format without them, transposed. Its outputs are padded to 16.
"""

import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from lorabay.memory import aligned
from lorabay.ops.matrix import LANES, Format, Panels

FIELDS = 10
OFFSETS = slice(4, None)
_TENSORS = ("a", "b", "gain", "bias", "row_ids", "rows")


def lora_size(outputs: int, inputs: int, rank: int, format: Format) -> int:
    a, b = torch.empty(rank, inputs, device="meta"), torch.empty(outputs, rank, device="meta")
    return Patch(outputs, a=a, b=b).size(format)


@dataclass
class Patch:
    """y = gain · (W'x + scale · b a x) + bias, where W' is W with some rows replaced."""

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
        return 0 if self.b is None else self.b.shape[1]

    def size(self, format: Format) -> int:
        return sum(aligned(size) for size, _ in self._layout(format).values())

    def write(self, memory: Tensor, offset: int, format: Format) -> list[int]:
        """Stores the tensors in zeroed memory from `offset` on, and returns the table's entry."""
        offsets = dict.fromkeys(_TENSORS, 0)
        for name, (size, stored_dtype) in self._layout(format).items():
            tensor, out = getattr(self, name), memory[offset : offset + size].view(stored_dtype)
            if name != "b":
                out.view(tensor.shape).copy_(tensor)
            elif format.in_panels:
                Panels.pack(tensor, out.view(_b_shape(self.outputs, self.rank, format)))
            else:
                out.view(self.rank, -1)[:, : self.outputs].copy_(tensor.T)
            offsets[name] = offset
            offset += aligned(size)
        (scale_bits,) = struct.unpack("I", struct.pack("f", self.scale))
        replaced = 0 if self.rows is None else len(self.rows)
        return [self.outputs, self.rank, scale_bits, replaced, *offsets.values()]

    @staticmethod
    def read(entry: list[int], memory: Tensor, format: Format, inputs: int | None) -> "Patch":
        """The inverse of `write`. An embedding has no `inputs`."""
        outputs, rank, scale_bits, replaced, a, b, gain, bias, row_ids, rows = entry

        def tensor(offset: int, dtype: torch.dtype, *shape: int) -> Tensor | None:
            size = torch.Size(shape).numel() * dtype.itemsize
            return memory[offset : offset + size].view(dtype).view(shape) if offset else None

        dtype = format.dtype
        tokens = (b - a) // max(rank * dtype.itemsize, 1)
        if (up := tensor(b, dtype, *_b_shape(outputs, rank, format))) is not None:
            up = Panels(up, outputs, rank).dense() if format.in_panels else up[:, :outputs].T
        return Patch(
            outputs,
            scale=struct.unpack("f", struct.pack("I", scale_bits))[0],
            a=tensor(a, dtype, *((tokens, rank) if inputs is None else (rank, inputs))),
            b=up,
            gain=tensor(gain, torch.float32, outputs),
            bias=tensor(bias, torch.float32, outputs),
            row_ids=tensor(row_ids, torch.int32, replaced),
            rows=tensor(rows, dtype, replaced, outputs if inputs is None else inputs),
        )

    def _layout(self, format: Format) -> dict[str, tuple[int, torch.dtype]]:
        """The stored size and dtype of each tensor that is present."""
        dtype = format.dtype
        dtypes = (dtype, dtype, torch.float32, torch.float32, torch.int32, dtype)
        layout = {}
        for name, stored_dtype in zip(_TENSORS, dtypes, strict=True):
            if (tensor := getattr(self, name)) is not None:
                shape = _b_shape(self.outputs, self.rank, format) if name == "b" else tensor.shape
                layout[name] = (torch.Size(shape).numel() * stored_dtype.itemsize, stored_dtype)
        return layout


def _b_shape(outputs: int, rank: int, format: Format) -> tuple[int, int]:
    if format.in_panels:
        return Panels.shape(outputs, rank, format.dtype)
    return rank, -(-outputs // LANES) * LANES
