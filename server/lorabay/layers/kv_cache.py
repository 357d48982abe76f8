"""Describes and allocates the caches in which layers keep a request's earlier tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lorabay.layers.context import ExecutionContext
from lorabay.layers.rotary import RotaryEmbedding
from lorabay.ops import AttentionConfig, Backend, LayerCache
from lorabay.utils.memory import TensorAllocator

_MIN_BLOCK_SIZE = 64


@dataclass(frozen=True)
class AttentionSpec:
    """A paged KV cache, whose blocks the router allocates."""

    heads: AttentionConfig
    rotary: RotaryEmbedding | None = None

    @property
    def sliding_window(self) -> int | None:
        """The window behind which blocks are freed. An encoder needs all of them in one step."""
        return self.heads.window if self.heads.is_causal else None


@dataclass(frozen=True)
class RecurrentStateSpec:
    """A recurrent state, which takes one block whatever the request's length."""

    elements: int  # of float32


@dataclass(frozen=True)
class PerRequestCacheSpec:
    """Memory that each request has to itself. The router's blocks only account for it."""

    token_bytes: int
    state_bytes: int  # whatever the request's length


@dataclass
class PerRequestCache:
    """The cache of one request, for a model that has `PerRequestCacheSpec`s."""

    token_ids: list[int] = field(default_factory=list)  # those that it holds
    state: Any = None  # transformers' cache object


KVCacheSpec = AttentionSpec | RecurrentStateSpec | PerRequestCacheSpec


class KVCacheGroupSpec(NamedTuple):
    """The layers that cache the same tokens, and so share one block table."""

    sliding_window: int | None
    is_recurrent: bool
    layers: list[int]


def cache_groups(specs: Sequence[KVCacheSpec]) -> list[KVCacheGroupSpec]:
    """Groups the layers by their sliding window, with the recurrent ones apart."""
    groups: dict[tuple[int | None, bool], KVCacheGroupSpec] = {}
    for layer, spec in enumerate(specs):
        window = spec.sliding_window if isinstance(spec, AttentionSpec) else None
        is_recurrent = isinstance(spec, RecurrentStateSpec)
        if (window, is_recurrent) not in groups:
            groups[window, is_recurrent] = KVCacheGroupSpec(window, is_recurrent, layers=[])
        groups[window, is_recurrent].layers.append(layer)
    return list(groups.values())


def has_per_request_caches(specs: Sequence[KVCacheSpec]) -> bool:
    return any(isinstance(spec, PerRequestCacheSpec) for spec in specs)


def block_size(specs: Sequence[KVCacheSpec], backend: Backend, context_length: int) -> int:
    """Returns the number of tokens in a block."""
    for spec in specs:
        if isinstance(spec, AttentionSpec):
            return backend.kv_block_shape(spec.heads)[0]
    per_request = [spec for spec in specs if isinstance(spec, PerRequestCacheSpec)]
    token_bytes = sum(spec.token_bytes for spec in per_request)
    state_bytes = sum(spec.state_bytes for spec in per_request)
    # Each block is charged for one recurrent state, as a request may hold only one block. With as
    # many bytes of tokens as of state in a block, that wastes at most half of the memory.
    return max(min(state_bytes // max(token_bytes, 1), context_length), _MIN_BLOCK_SIZE)


def block_bytes(spec: KVCacheSpec, backend: Backend, block_size: int) -> int:
    """Returns the memory of one block in one layer."""
    match spec:
        case AttentionSpec():
            return backend.kv_block_shape(spec.heads)[1] * backend.format.dtype.itemsize
        case RecurrentStateSpec():
            return spec.elements * torch.float32.itemsize
        case PerRequestCacheSpec():
            return block_size * spec.token_bytes + spec.state_bytes


def allocate_caches(
    specs: Sequence[AttentionSpec | RecurrentStateSpec], context: ExecutionContext
) -> list[LayerCache]:
    """Allocates each layer's blocks, and the rotary tables that layers share."""
    format = context.backend.format
    group_of_layer: dict[int, int] = {}
    for index, group_spec in enumerate(cache_groups(specs)):
        group_of_layer |= dict.fromkeys(group_spec.layers, index)
    rotaries = {spec.rotary for spec in specs if isinstance(spec, AttentionSpec) and spec.rotary}
    rotary_tables = {rotary: _rotary_table(rotary, context) for rotary in rotaries}

    allocator = TensorAllocator(format.device)
    caches = []
    for layer, spec in enumerate(specs):
        group = group_of_layer[layer]
        num_blocks = context.num_blocks_by_group[group]
        if isinstance(spec, RecurrentStateSpec):
            states = allocator.zeros((num_blocks, spec.elements), torch.float32)
            caches.append(LayerCache(states, group))
        else:
            _, block_elements = context.backend.kv_block_shape(spec.heads)
            blocks = allocator.zeros((num_blocks, block_elements), format.dtype)
            rotary_table = rotary_tables[spec.rotary] if spec.rotary else None
            caches.append(LayerCache(blocks, group, rotary_table, is_last=layer == len(specs) - 1))
    return caches


def _rotary_table(rotary: RotaryEmbedding, context: ExecutionContext) -> torch.Tensor:
    # With M-RoPE, each step writes the angles of tokens that follow images into spare rows.
    spare_rows = 0 if rotary.axes is None else context.max_num_tokens
    return rotary.table(context.max_model_len + spare_rows).to(context.backend.format.device)


def copy_block(caches: Sequence[LayerCache], group: int, source: int, target: int) -> None:
    for cache in caches:
        if cache.group == group:
            cache.blocks[target] = cache.blocks[source]
