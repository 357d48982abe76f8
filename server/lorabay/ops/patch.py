"""What an adapter changes in one target module, and how the adapter pool stores that.

The tensors are in the pool's memory. The *adapter table* locates them. It has one row per slot,
and in that row one entry of fifteen 64-bit numbers per target module:

    outputs, rank, scale (the bits of a float32), the number of replaced rows,
    the byte stride from one expert's a to the next one's, the same for b,
    then the byte offsets of a, b, gain, bias, row_ids and rows,
    and what 1 stands for in a, b and rows (the bits of a float32), which is 1 but in fixed point.

Zero outputs mean that the adapter leaves the module unchanged, and an offset of 0 means that the
tensor is absent. A matrix that all experts share has a stride of 0. `b` is stored in panels, or
transposed in a format without panels. Its outputs are padded to a multiple of 16.
"""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from lorabay.ops.fixed_point import pack_adapter_matrix
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.panels import LANES, pack_panels, panel_shape, unpack_panels
from lorabay.utils.memory import ALIGNMENT, align_up

TABLE_FIELDS = 15
OFFSET_FIELDS = slice(6, 12)
_TENSOR_NAMES = ("a", "b", "gain", "bias", "row_ids", "rows")
_MATRIX_NAMES = ("a", "b", "rows")
_VECTOR_DTYPES = {"gain": torch.float32, "bias": torch.float32, "row_ids": torch.int32}


def lora_bytes(outputs: int, inputs: int, rank: int, format: WeightFormat) -> int:
    """Returns the pool memory that a plain LoRA of this shape takes."""
    return factor_bytes((rank, inputs), (outputs, rank), format)


def factor_bytes(a_shape: tuple[int, ...], b_shape: tuple[int, ...], format: WeightFormat) -> int:
    """Returns the pool memory that an A and a B take. They may have an expert axis."""
    outputs = b_shape[-2]
    a = _stored_layout("a", a_shape, outputs, format)
    b = _stored_layout("b", b_shape, outputs, format)
    return a.nbytes + b.nbytes


class ActiveModules(NamedTuple):
    """The target modules that some adapters change, so that a backend can skip the others.

    The default assumes that they change everything. `|` gives the union."""

    module_mask: int = -1  # a bit for each module index
    replaced_rows_mask: int = -1  # the same, for the modules in which they replace rows
    max_rank: float = math.inf

    @staticmethod
    def of(module_indices: Tensor, entries: Tensor) -> "ActiveModules":
        """Summarises an adapter, given the modules that it changes and their table entries."""

        def bitmask(indices: Tensor) -> int:
            return sum(1 << index for index in indices.tolist())

        _, ranks, _, num_replaced_rows = entries.T[:4]
        return ActiveModules(
            module_mask=bitmask(module_indices),
            replaced_rows_mask=bitmask(module_indices[num_replaced_rows > 0]),
            max_rank=max(ranks.tolist(), default=0),
        )

    def __or__(self, other: "ActiveModules") -> "ActiveModules":
        return ActiveModules(
            self.module_mask | other.module_mask,
            self.replaced_rows_mask | other.replaced_rows_mask,
            max(self.max_rank, other.max_rank),
        )


class _TensorLayout(NamedTuple):
    """How one of a patch's tensors is stored: once per expert, with each copy aligned."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    num_experts: int
    expert_bytes: int

    @staticmethod
    def of(shape: tuple[int, ...], dtype: torch.dtype, num_experts: int) -> "_TensorLayout":
        return _TensorLayout(shape, dtype, num_experts, align_up(math.prod(shape) * dtype.itemsize))

    @property
    def nbytes(self) -> int:
        return self.num_experts * self.expert_bytes

    @property
    def expert_stride(self) -> int:
        return self.expert_bytes if self.num_experts > 1 else 0

    def view(self, memory: Tensor, offset: int) -> Tensor:
        """Views the memory at `offset` as [num_experts, *shape]."""
        elements = memory[offset : offset + self.nbytes].view(self.dtype)
        by_expert = elements.view(self.num_experts, len(elements) // self.num_experts)
        return by_expert[:, : math.prod(self.shape)].view(self.num_experts, *self.shape)

    def fixed_point_array(self, memory: Tensor, offset: int) -> NDArray[np.int16]:
        """Does the same for the Rust packer, in a fraction of the time."""
        strides = (self.expert_bytes, self.shape[1] * self.dtype.itemsize, self.dtype.itemsize)
        shape = (self.num_experts, *self.shape)
        return np.ndarray(shape, np.int16, memory.numpy(), offset, strides)


@dataclass
class Patch:
    """One adapter's change to one module. Every PEFT form is converted to this:

        y = gain · (W'x + scale · b a x) + bias, where W' is W with some rows replaced.

    A patch for experts has only `a` and `b`. Each then has a leading axis, whose size is the
    number of experts, or 1 if the experts share that matrix."""

    outputs: int
    scale: float = 1.0
    a: Tensor | None = None  # [rank, inputs]; for an embedding [tokens, rank]
    b: Tensor | None = None  # [outputs, rank], stored directly after `a`
    gain: Tensor | None = None  # float32; for a norm it replaces the weight
    bias: Tensor | None = None  # float32; replaces the base model's bias
    row_ids: Tensor | None = None  # int32, ascending: the rows of W that are replaced
    rows: Tensor | None = None  # their replacements

    @property
    def rank(self) -> int:
        return 0 if self.b is None else self.b.shape[-1]

    def of_expert(self, expert: int) -> "Patch":
        assert self.a is not None and self.b is not None
        return replace(self, a=self.a[expert % len(self.a)], b=self.b[expert % len(self.b)])

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Runs a patched linear layer in PyTorch, for layers that do not go through the ops."""
        y = functional.linear(x, weight).float()
        if y.shape[-1] != self.outputs:  # a head with another vocabulary or other labels
            y = functional.pad(y, (0, self.outputs - y.shape[-1]))
        if self.row_ids is not None and self.rows is not None:
            y[..., self.row_ids] = functional.linear(x, self.rows.to(x.dtype)).float()
        if self.rank:
            y += self.lora_term(x)
        if self.gain is not None:
            y *= self.gain
        if self.bias is not None:
            y += self.bias
        elif bias is not None:
            y += bias
        return y.to(x.dtype)

    def lora_term(self, x: Tensor) -> Tensor:
        """Computes scale · b a x, in float32."""
        assert self.a is not None and self.b is not None
        shrunk = functional.linear(x, self.a.to(x.dtype))
        return functional.linear(shrunk, self.b.to(x.dtype)).float() * self.scale

    def to(self, device: torch.device) -> "Patch":
        moved = {}
        for name in _TENSOR_NAMES:
            if (tensor := getattr(self, name)) is not None:
                moved[name] = tensor.to(device)
        return replace(self, **moved)

    def size(self, format: WeightFormat) -> int:
        """Returns the bytes that `write` uses."""
        return sum(layout.nbytes for layout in self._layouts(format).values())

    def write(self, memory: Tensor, offset: int, format: WeightFormat) -> list[int]:
        """Stores the tensors in zeroed memory from `offset` on, and returns the table entry."""
        layouts = self._layouts(format)
        offsets = dict.fromkeys(_TENSOR_NAMES, 0)
        matrix_scales = dict.fromkeys(_MATRIX_NAMES, 1.0)
        for name, layout in layouts.items():
            tensor = getattr(self, name)
            if format.is_fixed_point and name in _MATRIX_NAMES:
                out = layout.fixed_point_array(memory, offset)
                matrix_scales[name] = pack_adapter_matrix(tensor, out, in_panels=name == "b")
            elif name != "b":
                layout.view(memory, offset).copy_(tensor)
            elif format.in_panels:
                pack_panels(tensor, layout.view(memory, offset))
            else:
                layout.view(memory, offset)[..., : self.outputs].copy_(tensor.mT)
            offsets[name] = offset
            offset += layout.nbytes
        return [
            self.outputs,
            self.rank,
            _float_bits(self.scale),
            0 if self.rows is None else len(self.rows),
            *(layouts[name].expert_stride if name in layouts else 0 for name in ("a", "b")),
            *offsets.values(),
            *map(_float_bits, matrix_scales.values()),
        ]

    @staticmethod
    def read(
        entry: list[int],
        memory: Tensor,
        format: WeightFormat,
        inputs: int | None,
        num_experts: int = 0,
    ) -> "Patch":
        """Reverses `write`. `inputs` is None for an embedding or a norm.

        Matrices in fixed point are converted to float32. All others are views."""
        outputs, rank, scale_bits, num_replaced, a_stride, b_stride = entry[: OFFSET_FIELDS.start]
        a_offset, b_offset, gain_offset, bias_offset, ids_offset, rows_offset = entry[OFFSET_FIELDS]

        def view(offset: int, dtype: torch.dtype, *shape: int, stride: int = 0) -> Tensor | None:
            if not offset:
                return None
            layout = _TensorLayout.of(shape, dtype, num_experts if stride else 1)
            by_expert = layout.view(memory, offset)
            return by_expert if num_experts else by_expert[0]

        def rescale(matrix: Tensor | None, scale_bits: int) -> Tensor | None:
            if matrix is None or not format.is_fixed_point:
                return matrix
            return matrix * _float_of(scale_bits)

        a_scale, b_scale, rows_scale = entry[OFFSET_FIELDS.stop :]
        dtype = _matrix_dtype(format)
        if inputs:
            a_shape = (rank, inputs)
        else:  # `a` has a row for each of the adapter's tokens, and ends where `b` starts
            a_shape = ((b_offset - a_offset) // max(rank * dtype.itemsize, 1), rank)
        b = view(b_offset, dtype, *_b_shape(outputs, rank, format), stride=b_stride)
        if b is not None:
            b = unpack_panels(b, outputs, rank) if format.in_panels else b[..., :outputs].mT
        return Patch(
            outputs,
            scale=_float_of(scale_bits),
            a=rescale(view(a_offset, dtype, *a_shape, stride=a_stride), a_scale),
            b=rescale(b, b_scale),
            gain=view(gain_offset, torch.float32, outputs),
            bias=view(bias_offset, torch.float32, outputs),
            row_ids=view(ids_offset, torch.int32, num_replaced),
            rows=rescale(view(rows_offset, dtype, num_replaced, inputs or outputs), rows_scale),
        )

    def _layouts(self, format: WeightFormat) -> dict[str, _TensorLayout]:
        """Returns the layout of each tensor that is present, in the stored order."""
        layouts = {}
        for name in _TENSOR_NAMES:
            if (tensor := getattr(self, name)) is not None:
                layouts[name] = _stored_layout(name, tensor.shape, self.outputs, format)
        return layouts


def write_pool(
    patches: Mapping[tuple[int, int], Patch], num_slots: int, num_modules: int, format: WeightFormat
) -> tuple[Tensor, Tensor]:
    """Returns the memory and the adapter table of a pool that holds these patches, on the host.

    They are keyed by slot and module index. This is for passes that run without real adapters."""
    total_size = sum(patch.size(format) for patch in patches.values())
    memory = torch.zeros(ALIGNMENT + total_size, dtype=torch.uint8)
    table = torch.zeros(num_slots, num_modules, TABLE_FIELDS, dtype=torch.int64)
    offset = ALIGNMENT  # offset 0 would mean that a tensor is absent
    for (slot, module_index), patch in patches.items():
        table[slot, module_index] = torch.tensor(patch.write(memory, offset, format))
        offset += patch.size(format)
    return memory, table


@lru_cache(maxsize=1024)  # all layers have the same few shapes
def _stored_layout(
    name: str, shape: tuple[int, ...], outputs: int, format: WeightFormat
) -> _TensorLayout:
    """Returns how a patch with this many outputs stores its tensor of this name and shape."""
    stored_shape = _b_shape(outputs, shape[-1], format) if name == "b" else shape[-2:]
    dtype = _VECTOR_DTYPES.get(name, _matrix_dtype(format))
    return _TensorLayout.of(stored_shape, dtype, num_experts=math.prod(shape[:-2]))


def _matrix_dtype(format: WeightFormat) -> torch.dtype:
    return torch.int16 if format.is_fixed_point else format.dtype


def _float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def _float_of(bits: int) -> float:
    value: float = struct.unpack("<f", bits.to_bytes(4, "little"))[0]
    return value


def _b_shape(outputs: int, rank: int, format: WeightFormat) -> tuple[int, int]:
    if format.in_panels:
        return panel_shape(outputs, rank, format.dtype)
    return rank, -(-outputs // LANES) * LANES
