"""An adapter as one run of bytes, the same in every tier."""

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
    """All that is known of a packed adapter besides its bytes."""

    module_indices: Tensor  # [patches]
    entries: Tensor  # [patches, FIELDS], with offsets that count the guard
    ends: Tensor  # [patches]: where each one's bytes end, not counting the guard
    size: int
    rank: int
    digest: str
    vocab_size: int
    lora_biases: dict[int, LoraBias]
    task: Task | None  # as in `ConvertedAdapter`

    @cached_property
    def active_modules(self) -> ActiveModules:
        return ActiveModules.of(self.module_indices, self.entries)


def pack_adapter(
    fitted: ConvertedAdapter, target_modules: TargetModules, format: WeightFormat, limit: int
) -> tuple[AdapterLayout, Tensor]:
    """The bytes begin with the guard."""
    indices = sorted(fitted.patches)
    patches = [fitted.patches[site] for site in indices]
    size = sum(patch.size(format) for patch in patches)
    if size > limit:
        raise AdapterTooLarge(size)
    memory = MappedBuffer(GUARD + size).bytes
    entries, ends, end = [], [], 0
    for site, patch in zip(indices, patches, strict=True):
        if not all(is_finite(vector) for vector in (patch.gain, patch.bias) if vector is not None):
            raise AdapterError(f"its arithmetic is non-finite at {target_modules[site].name}")
        entries.append(patch.write(memory, GUARD + end, format))
        ends.append(end := end + patch.size(format))

    digest = hashlib.sha256(repr((indices, entries, fitted.vocab_size)).encode())
    digest.update(memory.numpy().data)
    digest.update(fitted.task.identity() if fitted.task else b"")
    layout = AdapterLayout(
        torch.tensor(indices, dtype=torch.int64),
        torch.tensor(entries, dtype=torch.int64).view(-1, TABLE_FIELDS),
        torch.tensor(ends, dtype=torch.int64),
        size,
        max((patch.rank for patch in patches), default=0),
        digest.hexdigest(),
        fitted.vocab_size,
        fitted.lora_biases,
        fitted.task,
    )
    return layout, memory


def unpack_adapter(
    layout: AdapterLayout, memory: Tensor, target_modules: TargetModules, format: WeightFormat
) -> ConvertedAdapter:
    patches = {}
    for index, entry in zip(layout.module_indices.tolist(), layout.entries.tolist(), strict=True):
        site = target_modules[index]
        patch = Patch.read(entry, memory, format, site.patch_inputs, site.num_experts)
        if site.kind == "embedding" and patch.a is not None:
            rows = layout.vocab_size if site is target_modules.embed_tokens else site.shape[0]
            patch.a = patch.a[:rows]  # without the padding that follows it
        patches[index] = patch
    return ConvertedAdapter(patches, layout.vocab_size, layout.lora_biases, layout.task)
