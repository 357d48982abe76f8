"""Turns a request's hidden states into an embedding or a classifier's logits.

To the scheduler, a pooling request is one that ends with its prompt. The shard reports each
adapter's `Tasks` with its cost, and from those the router makes tokens and says which of them are
pooled. The shard reduces their hidden states chunk by chunk, and applies the head after the last.
A head is a target module like any other, so an adapter's own head lies in the adapter pool. The
router applies the activation and normalises, since a request may choose how.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lorabay.adapters.pool.adapter_pool import AdapterPool
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.models.base import BoundModel, ForwardOutput, RequestChunk
from lorabay.ops.patch import Patch
from lorabay.pooling.task import PoolingMode, Task
from lorabay.proto.shard_pb2 import PoolingParams


@dataclass
class PoolingState:
    """What a pooling request keeps between the chunks of its prompt."""

    params: PoolingParams
    task: Task
    parts: list[Tensor] = field(default_factory=list)  # the `PooledChunk.part`s so far

    @property
    def pair_start(self) -> int | None:
        return self.params.pair_start if self.params.HasField("pair_start") else None


class PooledChunk(NamedTuple):
    part: Tensor | None  # the chunk's hidden states, reduced. None if it has no pooled token
    output: Tensor | None  # the embedding or the logits, after the request's last chunk


class Pooler:
    """Pools hidden states. The heads see few rows, so PyTorch runs them, in float32."""

    def __init__(
        self, model: BoundModel, target_modules: TargetModules, adapter_pool: AdapterPool
    ) -> None:
        self._model = model
        self._target_modules = target_modules
        self._adapter_pool = adapter_pool
        self._head_weights: dict[int, tuple[Tensor, Tensor | None]] = {}
        device = adapter_pool.format.device
        for head in (target_modules.score, *(target_modules.pooler or ())):
            if head:
                bias = None if head.bias is None else head.bias.to(device)
                self._head_weights[head.index] = head.weight().to(device), bias

    def pool(
        self,
        state: PoolingState,
        chunk: RequestChunk,
        output: ForwardOutput,
        first_row: int,
        is_last: bool,
    ) -> PooledChunk:
        """Pools the chunk that begins at `first_row` of the forward pass."""
        part = self._reduce_chunk(state, chunk, output, first_row)
        if not is_last:
            return PooledChunk(part, None)
        parts = state.parts if part is None else [*state.parts, part]
        return PooledChunk(part, self._finish(state, parts, chunk.slot))

    def _reduce_chunk(
        self, state: PoolingState, chunk: RequestChunk, output: ForwardOutput, first_row: int
    ) -> Tensor | None:
        start = max(chunk.start, state.params.start)
        end = min(chunk.start + len(chunk.tokens), state.params.end)
        if start >= end:
            return None
        task = state.task
        row = first_row + start - chunk.start
        if task.yes_no_token_ids:
            logits = self._model.compute_logits(output, [row], [chunk])[0]
            yes, *no = (logits[token_id] for token_id in task.yes_no_token_ids)
            return (yes - sum(no)).view(1)
        assert output.hidden_states is not None
        hidden_states = output.hidden_states[row : row + end - start].float()
        if task.modes:
            return torch.stack([_reduce(mode, hidden_states, start) for mode in task.modes])
        return self._apply_heads(task, chunk.slot, hidden_states)

    def _finish(self, state: PoolingState, parts: list[Tensor], slot: int | None) -> Tensor:
        task = state.task
        if not task.modes:
            return torch.cat(parts)
        positions = range(state.params.start, state.params.end)
        by_mode = zip(task.modes, torch.stack(parts, dim=1), strict=True)
        x = torch.cat([_combine(mode, mode_parts, positions) for mode, mode_parts in by_mode])
        return self._apply_heads(task, slot, x)

    def _apply_heads(self, task: Task, slot: int | None, x: Tensor) -> Tensor:
        pooler = self._target_modules.pooler
        if pooler and task.uses_pooler:
            x = pooler.spec.activation(self._apply_linear(pooler.dense, slot, x))
            if pooler.norm and pooler.spec.norm:
                x = self._apply_norm(pooler.norm, pooler.spec.norm.epsilon, slot, x)
        if task.uses_score:
            assert self._target_modules.score
            x = self._apply_linear(self._target_modules.score, slot, x)
        return x.tanh() if task.ends_with_tanh else x

    def _apply_linear(self, head: TargetModule, slot: int | None, x: Tensor) -> Tensor:
        weight, bias = self._head_weights[head.index]
        return self._patch(head, slot).linear(x, weight, bias)

    def _apply_norm(
        self, norm: TargetModule, epsilon: float, slot: int | None, x: Tensor
    ) -> Tensor:
        patch = self._patch(norm, slot)
        base_weight, base_bias = self._head_weights[norm.index]
        weight = base_weight if patch.gain is None else patch.gain
        bias = base_bias if patch.bias is None else patch.bias
        return functional.layer_norm(x, norm.shape, weight, bias, epsilon)

    def _patch(self, module: TargetModule, slot: int | None) -> Patch:
        patch = None if slot is None else self._adapter_pool.patch(slot, module)
        return patch or Patch(module.outputs)


def _reduce(mode: PoolingMode, x: Tensor, first_position: int = 0) -> Tensor:
    """Reduces rows to one. A mean stays a sum until `_combine` divides it."""
    match mode:
        case "cls":
            return x[0]
        case "lasttoken":
            return x[-1]
        case "max":
            return x.amax(dim=0)
        case "weightedmean":
            return (torch.arange(len(x), device=x.device) + first_position + 1.0) @ x
    return x.sum(dim=0)


def _combine(mode: PoolingMode, parts: Tensor, positions: Sequence[int]) -> Tensor:
    """Combines what `_reduce` made of each chunk. `positions` are those of all pooled tokens."""
    match mode:
        case "mean":
            return parts.sum(dim=0) / len(positions)
        case "mean_sqrt_len_tokens":
            return parts.sum(dim=0).div(len(positions) ** 0.5)
        case "weightedmean":
            return parts.sum(dim=0) / (sum(positions) + len(positions))
    return _reduce(mode, parts)
