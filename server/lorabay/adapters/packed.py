"""An adapter as one run of bytes, the same in every tier."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lorabay.adapters.patches import Fitted, LoraBias
from lorabay.adapters.weights import is_finite
from lorabay.errors import AdapterError, AdapterTooLarge
from lorabay.memory import ALIGNMENT, Pages
from lorabay.models.sites import Sites
from lorabay.ops.matrix import Format
from lorabay.ops.patch import FIELDS, Patch, Reach
from lorabay.tasks import Task

# Unused bytes before the first tensor, because an offset of 0 marks an absent one.
GUARD = ALIGNMENT


@dataclass(frozen=True)
class Layout:
    """All that is known of a packed adapter besides its bytes."""

    sites: Tensor  # [patches]
    entries: Tensor  # [patches, FIELDS], with offsets that count the guard
    ends: Tensor  # [patches]: where each one's bytes end, not counting the guard
    size: int
    rank: int
    digest: str
    vocabulary_size: int
    lora_biases: dict[int, LoraBias]
    task: Task | None  # as in `Fitted`

    @cached_property
    def reach(self) -> Reach:
        return Reach.of(self.sites, self.entries)


def pack(fitted: Fitted, sites: Sites, format: Format, limit: int) -> tuple[Layout, Tensor]:
    """The bytes begin with the guard."""
    indices = sorted(fitted.patches)
    patches = [fitted.patches[site] for site in indices]
    size = sum(patch.size(format) for patch in patches)
    if size > limit:
        raise AdapterTooLarge(size)
    memory = Pages(GUARD + size).bytes
    entries, ends, end = [], [], 0
    for site, patch in zip(indices, patches, strict=True):
        if not all(is_finite(vector) for vector in (patch.gain, patch.bias) if vector is not None):
            raise AdapterError(f"its arithmetic is non-finite at {sites[site].name}")
        entries.append(patch.write(memory, GUARD + end, format))
        ends.append(end := end + patch.size(format))

    digest = hashlib.sha256(repr((indices, entries, fitted.vocabulary_size)).encode())
    digest.update(memory.numpy().data)
    digest.update(fitted.task.identity() if fitted.task else b"")
    layout = Layout(
        torch.tensor(indices, dtype=torch.int64),
        torch.tensor(entries, dtype=torch.int64).view(-1, FIELDS),
        torch.tensor(ends, dtype=torch.int64),
        size,
        max((patch.rank for patch in patches), default=0),
        digest.hexdigest(),
        fitted.vocabulary_size,
        fitted.lora_biases,
        fitted.task,
    )
    return layout, memory


def unpack(layout: Layout, memory: Tensor, sites: Sites, format: Format) -> Fitted:
    patches = {}
    for index, entry in zip(layout.sites.tolist(), layout.entries.tolist(), strict=True):
        site = sites[index]
        patch = Patch.read(entry, memory, format, site.patch_inputs, site.experts)
        if site.kind == "embedding" and patch.a is not None:
            rows = layout.vocabulary_size if site is sites.tokens else site.shape[0]
            patch.a = patch.a[:rows]  # without the padding that follows it
        patches[index] = patch
    return Fitted(patches, layout.vocabulary_size, layout.lora_biases, layout.task)
