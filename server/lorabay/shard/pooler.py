"""Turns a row's hidden states into an embedding or a classifier's logits, chunk by chunk."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorabay.adapters.pool.adapter_pool import AdapterPool
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.models.base import ForwardOutput, RequestChunk
from lorabay.ops.patch import Patch
from lorabay.pooling.task import PoolingMode, Task
from lorabay.proto.shard_pb2 import PoolingParams


@dataclass
class PoolingState:
    tokens: PoolingParams
    task: Task
    parts: list[Tensor] = field(default_factory=list)  # one for each chunk so far

    @property
    def pair_start(self) -> int | None:
        return self.tokens.pair_start if self.tokens.HasField("pair_start") else None


class Pooler:
    """The layers that follow pooling see few rows, so PyTorch runs them, in float32."""

    def __init__(self, target_modules: TargetModules, arena: AdapterPool) -> None:
        self._target_modules, self._arena, device = target_modules, arena, arena.format.device
        self._weights = {
            site.index: (
                site.weight().to(device),
                None if site.bias is None else site.bias.to(device),
            )
            for site in (target_modules.pooler, target_modules.score)
            if site
        }

    def add(
        self, pooled: PoolingState, chunk: RequestChunk, output: ForwardOutput, first_row: int
    ) -> None:
        """`first_row` is the chunk's in the pass."""
        task, end = pooled.task, min(chunk.start + len(chunk.tokens), pooled.tokens.end)
        if (start := max(chunk.start, pooled.tokens.start)) >= end:
            return
        rows = slice(first_row + start - chunk.start, first_row + end - chunk.start)
        if task.yes_no_token_ids:
            logits = output.compute_logits([rows.start], [chunk.slot])[0]
            yes, *no = (logits[token] for token in task.yes_no_token_ids)
            pooled.parts.append((yes - sum(no)).view(1))
            return
        assert output.hidden_states is not None
        x = output.hidden_states[rows].float()
        if task.modes:
            pooled.parts.append(torch.stack([_reduce(mode, x, start) for mode in task.modes]))
        else:
            pooled.parts.append(self._linear(self._target_modules.score, chunk.slot, x))

    def finish(self, pooled: PoolingState, slot: int | None) -> Tensor:
        task, tokens = pooled.task, range(pooled.tokens.start, pooled.tokens.end)
        if not task.modes:
            return torch.cat(pooled.parts)
        by_mode = zip(task.modes, torch.stack(pooled.parts, dim=1), strict=True)
        x = torch.cat([_join(mode, parts, tokens) for mode, parts in by_mode])
        if task.uses_pooler:
            x = self._linear(self._target_modules.pooler, slot, x).tanh()
        if task.uses_score:
            x = self._linear(self._target_modules.score, slot, x)
        return x.tanh() if task.ends_with_tanh else x

    def _linear(self, site: TargetModule | None, slot: int | None, x: Tensor) -> Tensor:
        assert site
        patch = None if slot is None else self._arena.patch(slot, site)
        return (patch or Patch(site.outputs)).linear(x, *self._weights[site.index])


def _reduce(mode: PoolingMode, x: Tensor, first_position: int = 0) -> Tensor:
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


def _join(mode: PoolingMode, parts: Tensor, tokens: range) -> Tensor:
    match mode:
        case "mean":
            return parts.sum(dim=0) / len(tokens)
        case "mean_sqrt_len_tokens":
            return parts.sum(dim=0).div(len(tokens) ** 0.5)
        case "weightedmean":
            return parts.sum(dim=0) / (sum(tokens) + len(tokens))
    return _reduce(mode, parts)
