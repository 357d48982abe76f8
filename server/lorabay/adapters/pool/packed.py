"""Packs an adapter into one contiguous run of bytes, which is the same in every tier."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lorabay.adapters.convert.patches import ConvertedAdapter, LoraBias
from lorabay.adapters.formats.weights import is_finite
from lorabay.layers.target_modules import TargetModules
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import TABLE_FIELDS, ActiveModules, Patch
from lorabay.pooling.task import Task
from lorabay.utils.errors import AdapterError, AdapterTooLarge
from lorabay.utils.memory import ALIGNMENT, MappedBuffer

# Unused bytes before the first tensor, because an offset of 0 marks an absent one.
GUARD = ALIGNMENT


@dataclass(frozen=True)
class AdapterLayout:
    """Describes a packed adapter: everything but its bytes."""

    module_indices: Tensor  # [patches]
    entries: Tensor  # [patches, TABLE_FIELDS], with offsets that count the guard
    ends: Tensor  # [patches]: where each one's bytes end, not counting the guard
    size: int  # in bytes, not counting the guard
    rank: int  # the largest of any patch
    digest: str
    vocab_size: int
    lora_biases: dict[int, LoraBias]
    task: Task | None  # as in `ConvertedAdapter`

    @cached_property
    def active_modules(self) -> ActiveModules:
        return ActiveModules.of(self.module_indices, self.entries)


def pack_adapter(
    adapter: ConvertedAdapter, target_modules: TargetModules, format: WeightFormat, limit: int
) -> tuple[AdapterLayout, Tensor]:
    """Writes the patches one after another, and returns their layout and bytes.

    The bytes begin with the guard. An adapter of more than `limit` bytes is refused."""
    indices = sorted(adapter.patches)
    patches = [adapter.patches[index] for index in indices]
    sizes = [patch.size(format) for patch in patches]
    size = sum(sizes)
    if size > limit:
        raise AdapterTooLarge(size)
    memory = MappedBuffer(GUARD + size).bytes
    entries = []
    ends = []
    end = 0
    for index, patch, patch_size in zip(indices, patches, sizes, strict=True):
        if not all(is_finite(vector) for vector in (patch.gain, patch.bias) if vector is not None):
            raise AdapterError(f"its arithmetic is non-finite at {target_modules[index].name}")
        entries.append(patch.write(memory, GUARD + end, format))
        end += patch_size
        ends.append(end)

    digest = hashlib.sha256(repr((indices, entries, adapter.vocab_size)).encode())
    digest.update(_hash_of_bytes(memory, format))
    digest.update(adapter.task.identity() if adapter.task else b"")
    layout = AdapterLayout(
        module_indices=torch.tensor(indices, dtype=torch.int64),
        entries=torch.tensor(entries, dtype=torch.int64).view(-1, TABLE_FIELDS),
        ends=torch.tensor(ends, dtype=torch.int64),
        size=size,
        rank=max((patch.rank for patch in patches), default=0),
        digest=digest.hexdigest(),
        vocab_size=adapter.vocab_size,
        lora_biases=adapter.lora_biases,
        task=adapter.task,
    )
    return layout, memory


def _hash_of_bytes(memory: Tensor, format: WeightFormat) -> bytes:
    """Uses BLAKE3, which is faster, where packing has needed the extension module anyway."""
    if not format.is_fixed_point:
        return hashlib.sha256(memory.numpy().data).digest()
    from lorabay import _native

    return _native.blake3_digest(memory.numpy())


def unpack_adapter(
    layout: AdapterLayout, memory: Tensor, target_modules: TargetModules, format: WeightFormat
) -> ConvertedAdapter:
    """Reads the patches back from a packed adapter."""
    patches = {}
    for index, entry in zip(layout.module_indices.tolist(), layout.entries.tolist(), strict=True):
        target = target_modules[index]
        patch = Patch.read(entry, memory, format, target.patch_inputs, target.num_experts)
        if target.kind == "embedding" and patch.a is not None:
            rows = layout.vocab_size if target is target_modules.embed_tokens else target.shape[0]
            patch.a = patch.a[:rows]  # without the padding that follows it
        patches[index] = patch
    return ConvertedAdapter(patches, layout.vocab_size, layout.lora_biases, layout.task)
