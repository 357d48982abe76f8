"""What a layer remembers of a request's earlier tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lorabay.models.rotary import Rotary
from lorabay.ops import Backend, Heads


@dataclass(frozen=True)
class PagedSpec:
    """Keys and values in the blocks that the router hands out."""

    heads: Heads
    rotary: Rotary | None = None


class PagedCache(NamedTuple):
    heads: Heads  # with a rotary table that reaches the longest request
    blocks: Tensor


CacheSpec = PagedSpec


def block_shape(specs: Sequence[CacheSpec], backend: Backend) -> tuple[int, int]:
    """The tokens in a block, and its bytes in all layers together."""
    shapes = [backend.kv_block_shape(spec.heads) for spec in specs]
    return shapes[0][0], sum(elements for _, elements in shapes) * backend.format.dtype.itemsize
