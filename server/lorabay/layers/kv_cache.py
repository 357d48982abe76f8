"""What a layer remembers of a request's earlier tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lorabay.layers.context import ExecutionContext
from lorabay.layers.rotary import RotaryEmbedding
from lorabay.ops import AttentionConfig, Backend, LayerCache
from lorabay.utils.memory import TensorAllocator

_SMALLEST_BLOCK = 64


@dataclass(frozen=True)
class AttentionSpec:
    """Keys and values in the blocks that the router hands out."""

    heads: AttentionConfig
    rotary: RotaryEmbedding | None = None


@dataclass(frozen=True)
class RecurrentStateSpec:
    """A recurrent state, which takes one block whatever the request's length."""

    elements: int  # of float32


@dataclass(frozen=True)
class PerRequestCacheSpec:
    """Memory that each request has to itself. The router's blocks only keep count of it."""

    token_bytes: int
    state_bytes: int  # whatever the request's length


@dataclass
class PerRequestCache:
    """The cache of one request, for a model that has `PerRequestCacheSpec`s."""

    token_ids: list[int] = field(default_factory=list)  # those that it holds
    state: Any = None  # transformers' cache object


KVCacheSpec = AttentionSpec | RecurrentStateSpec | PerRequestCacheSpec


class KVCacheGroupSpec(NamedTuple):
    """The layers that keep the same tokens, and so share one table of blocks."""

    sliding_window: int | None
    is_recurrent: bool
    layers: list[int]


def cache_groups(specs: Sequence[KVCacheSpec]) -> list[KVCacheGroupSpec]:
    layers: dict[tuple[int | None, bool], list[int]] = {}
    for index, spec in enumerate(specs):
        window = spec.heads.window if isinstance(spec, AttentionSpec) else None
        layers.setdefault((window, isinstance(spec, RecurrentStateSpec)), []).append(index)
    return [KVCacheGroupSpec(*kind, own) for kind, own in layers.items()]


def has_per_request_caches(specs: Sequence[KVCacheSpec]) -> bool:
    return any(isinstance(spec, PerRequestCacheSpec) for spec in specs)


def block_size(specs: Sequence[KVCacheSpec], backend: Backend, context: int) -> int:
    """In tokens."""
    if paged := next((spec for spec in specs if isinstance(spec, AttentionSpec)), None):
        return backend.kv_block_shape(paged.heads)[0]
    private = [spec for spec in specs if isinstance(spec, PerRequestCacheSpec)]
    token_bytes = sum(spec.token_bytes for spec in private)
    state_bytes = sum(spec.state_bytes for spec in private)
    # Every request holds a block, so each pays for one state. A block has enough tokens to outweigh
    # that, which wastes at most half.
    return max(min(state_bytes // max(token_bytes, 1), context), _SMALLEST_BLOCK)


def block_bytes(spec: KVCacheSpec, backend: Backend, block_size: int) -> int:
    match spec:
        case AttentionSpec():
            return backend.kv_block_shape(spec.heads)[1] * backend.format.dtype.itemsize
        case RecurrentStateSpec():
            return spec.elements * torch.float32.itemsize
        case PerRequestCacheSpec():
            return block_size * spec.token_bytes + spec.state_bytes


def allocate_caches(
    specs: Sequence[AttentionSpec | RecurrentStateSpec], runtime: ExecutionContext
) -> list[LayerCache]:
    backend, (dtype, _, device) = runtime.backend, runtime.backend.format
    groups = {layer: i for i, group in enumerate(cache_groups(specs)) for layer in group.layers}
    rotaries = {spec.rotary for spec in specs if isinstance(spec, AttentionSpec)}
    # Tokens whose angles depend on images have theirs written to spare rows, in each step.
    lengths = {
        r: runtime.max_model_len + (0 if r.axes is None else runtime.max_num_tokens)
        for r in rotaries
        if r
    }
    tables = {rotary: rotary.table(length).to(device) for rotary, length in lengths.items()}
    region, caches = TensorAllocator(device), []
    for layer, spec in enumerate(specs):
        count = runtime.num_blocks_by_group[group := groups[layer]]
        if isinstance(spec, RecurrentStateSpec):
            caches.append(LayerCache(region.zeros((count, spec.elements), torch.float32), group))
        else:
            blocks = region.zeros((count, backend.kv_block_shape(spec.heads)[1]), dtype)
            caches.append(LayerCache(blocks, group, tables[spec.rotary] if spec.rotary else None))
    return caches


def copy_block(caches: Sequence[LayerCache], group: int, source: int, target: int) -> None:
    for cache in caches:
        if cache.group == group:
            cache.blocks[target] = cache.blocks[source]
