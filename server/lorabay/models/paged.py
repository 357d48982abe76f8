"""The blocks of every layer's cache, on the device."""

from collections.abc import Sequence

import torch

from lorabay.memory import Region
from lorabay.models.cache import PagedSpec, StateSpec, cache_groups
from lorabay.models.protocol import Runtime
from lorabay.ops import Cache


def allocate_caches(specs: Sequence[PagedSpec | StateSpec], runtime: Runtime) -> list[Cache]:
    backend, (dtype, _, device) = runtime.backend, runtime.backend.format
    groups = {layer: i for i, group in enumerate(cache_groups(specs)) for layer in group.layers}
    rotaries = {spec.rotary for spec in specs if isinstance(spec, PagedSpec)}
    # Tokens whose angles depend on images have theirs written to spare rows, in each step.
    lengths = {
        r: runtime.longest + (0 if r.axes is None else runtime.max_rows) for r in rotaries if r
    }
    tables = {rotary: rotary.table(length).to(device) for rotary, length in lengths.items()}
    region, caches = Region(device), []
    for layer, spec in enumerate(specs):
        count = runtime.block_counts[group := groups[layer]]
        if isinstance(spec, StateSpec):
            caches.append(Cache(region.zeros((count, spec.elements), torch.float32), group))
        else:
            blocks = region.zeros((count, backend.kv_block_shape(spec.heads)[1]), dtype)
            caches.append(Cache(blocks, group, tables[spec.rotary] if spec.rotary else None))
    return caches


def copy_block(caches: Sequence[Cache], group: int, source: int, target: int) -> None:
    for cache in caches:
        if cache.group == group:
            cache.blocks[target] = cache.blocks[source]
