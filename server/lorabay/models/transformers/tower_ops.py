"""Runs a vision tower's linear layers, attention and activations on the CPU's fixed-point kernels.

PyTorch keeps the rest, in float32: the patch embedding, norms, rotary positions and residual sums.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from lorabay.layers.target_modules import TargetModule
from lorabay.models.base import TowerAdapter
from lorabay.models.transformers.backend_layers import (
    activation_of,
    hand_over_weight,
    run_attention,
    run_linear,
)
from lorabay.ops import Activation, AttentionConfig, Backend, LayerCache, TokenChunk, WeightOps
from lorabay.ops.fixed_point import FixedPointMatrix
from lorabay.ops.patch import TABLE_FIELDS
from lorabay.utils.errors import ImageError
from lorabay.utils.memory import ALIGNMENT, TensorAllocator

_ATTN_IMPLEMENTATION = "lorabay_vision"


def redirect_to_backend(
    module: Any, layers: Mapping[int, Any], targets: Sequence[TargetModule]
) -> tuple[list[TargetModule], dict[int, FixedPointMatrix]]:
    """Packs the weights of the linear layers. The module then runs only within `running_on`.

    `layers` has each target's layer by its index. Returns target modules that read the packed
    weights, and those weights by index.
    """
    allocator = TensorAllocator()
    weights: dict[int, FixedPointMatrix] = {}
    new_targets = []
    for target in targets:
        layer = layers[target.index]
        # `nn.MultiheadAttention` has a subclass, whose weight it reads itself.
        is_plain_linear = type(layer) is nn.Linear
        if is_plain_linear:
            weight = FixedPointMatrix.pack(layer.weight, allocator)
            weights[target.index] = weight
            layer.forward = partial(_linear, target, weight)
            new_targets.append(hand_over_weight(layer, target, weight))
        else:
            new_targets.append(target)
    for layer in module.modules():
        if activation := activation_of(layer):
            layer.forward = partial(_activate, activation)
    module.config._attn_implementation = _ATTN_IMPLEMENTATION
    return new_targets, weights


class _ImageOps:
    """Makes the ops for one image. The adapter's own bytes serve as a pool with one slot."""

    def __init__(self, backend: Backend, adapter: TowerAdapter | None) -> None:
        self._backend = backend
        if adapter:
            self._slot: int | None = 0
            self._pool_memory = adapter.memory
            self._adapter_table = adapter.entries[None]
        else:
            self._slot = None
            self._pool_memory = torch.zeros(ALIGNMENT, dtype=torch.uint8)
            self._adapter_table = torch.zeros(1, 1, TABLE_FIELDS, dtype=torch.int64)

    def for_rows(self, num_rows: int, blocks: Sequence[int] = ()) -> WeightOps[Tensor]:
        """Returns ops that take the rows as the tokens of one request."""
        chunk = TokenChunk([0] * num_rows, 0, self._slot, [blocks])
        make_ops = self._backend.eager_ops(
            num_rows, self._pool_memory, self._adapter_table, max_model_len=num_rows
        )
        return make_ops([chunk])

    def attend(self, qkv: Tensor, config: AttentionConfig) -> Tensor:
        """Attends over a KV cache that lasts only for this call."""
        block_size, block_elements = self._backend.kv_block_shape(config)
        num_blocks = -(-len(qkv) // block_size)
        blocks = torch.zeros(num_blocks, block_elements, dtype=self._backend.format.dtype)
        ops = self.for_rows(len(qkv), list(range(num_blocks)))
        return ops.attention(qkv, config, LayerCache(blocks))


_image_ops: ContextVar[_ImageOps] = ContextVar("image_ops")


@contextmanager
def running_on(backend: Backend, adapter: TowerAdapter | None) -> Iterator[None]:
    """Gives the redirected layers a backend and an adapter, until the context is left."""
    previous = _image_ops.set(_ImageOps(backend, adapter))
    try:
        yield
    finally:
        _image_ops.reset(previous)


def _linear(target: TargetModule, weight: FixedPointMatrix, x: Tensor) -> Tensor:
    ops = _image_ops.get().for_rows(x.numel() // weight.inputs)
    return run_linear(ops, target, weight, target.bias, x)


def _activate(activation: Activation, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    ops = _image_ops.get().for_rows(len(rows))
    return ops.activate(rows, activation, gated=False).view(x.shape)


def _attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface for one image, tile or window."""
    if attention_mask is not None:
        raise ImageError("its processor pads it, which needs --dtype float32")
    attend = _image_ops.get().attend
    return run_attention(attend, query, key, value, scaling, is_causal=False), None


AttentionInterface.register(_ATTN_IMPLEMENTATION, _attention)
# This gives no mask unless some patch is padding.
AttentionMaskInterface.register(_ATTN_IMPLEMENTATION, sdpa_mask)
