"""What some families do to queries and keys, in place, between their projection and attention."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lorabay.ops import AttentionConfig, Norm, Ops, T
from lorabay.utils.distributed import TensorParallelGroup


class QkTransform(Protocol):
    def __call__(self, ops: Ops[T], qkv: T, heads: AttentionConfig) -> None: ...


@dataclass(frozen=True)
class QkNorms:
    """Of each head, or of all that the shard has: as many columns as a norm is wide."""

    q_norm: Norm
    k_norm: Norm

    def __call__(self, ops: Ops[T], qkv: T, heads: AttentionConfig) -> None:
        q_size, kv_size = heads.num_heads * heads.head_dim, heads.num_kv_heads * heads.head_dim
        ops.norm_groups(qkv, 0, q_size, self.q_norm)
        ops.norm_groups(qkv, q_size, q_size + kv_size, self.k_norm)


@dataclass(frozen=True)
class SplitQkNorms:
    """Of all heads, which shards divide. Each normalises its own, then corrects for the others'."""

    own: QkNorms
    group: TensorParallelGroup

    def __call__(self, ops: Ops[T], qkv: T, heads: AttentionConfig) -> None:
        ops.eager(self._measure, qkv, factors := ops.empty(2))
        self.own(ops, qkv, heads)
        ops.eager(self._correct, qkv, factors)

    def _measure(self, qkv: Tensor, factors: Tensor) -> None:
        squares = [part.float().square().mean(dim=1) for part in self._parts(qkv)]
        own = torch.stack(squares, dim=1) + self.own.q_norm.epsilon
        self.group.all_reduce(factors.copy_(own))
        factors.div_(own * self.group.size).rsqrt_()

    def _correct(self, qkv: Tensor, factors: Tensor) -> None:
        for part, factor in zip(self._parts(qkv), factors.split(1, dim=1), strict=True):
            part.mul_(factor)

    def _parts(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        q_size, kv_size = len(self.own.q_norm.weight), len(self.own.k_norm.weight)
        return qkv[:, :q_size], qkv[:, q_size : q_size + kv_size]


@dataclass(frozen=True)
class QueryScale:
    """Sharpens attention a little with each `period` of positions, as Llama 4 does."""

    beta: float
    period: int

    def __call__(self, ops: Ops[T], qkv: T, heads: AttentionConfig) -> None:
        def scale(qkv: Tensor, positions: Tensor) -> None:
            factors = 1 + self.beta * (positions / self.period).floor().log1p()
            qkv[:, : heads.num_heads * heads.head_dim].mul_(factors)

        ops.eager(scale, qkv, ops.positions())
