"""QK norm: normalises queries and keys in place, between their projection and attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lorabay.ops import AttentionConfig, Norm, Ops, T
from lorabay.utils.distributed import TensorParallelGroup


@dataclass(frozen=True)
class QKNorm:
    """Normalises groups of columns as wide as the norm: one head, or all of this shard's heads."""

    q_norm: Norm
    k_norm: Norm

    def __call__(self, ops: Ops[T], qkv: T, heads: AttentionConfig) -> None:
        q_size = heads.num_heads * heads.head_dim
        kv_size = heads.num_kv_heads * heads.head_dim
        ops.norm_groups(qkv, 0, q_size, self.q_norm)
        ops.norm_groups(qkv, q_size, q_size + kv_size, self.k_norm)


@dataclass(frozen=True)
class TensorParallelQKNorm:
    """Normalises over the heads of all shards.

    Each shard normalises by its local variance, and then rescales to the global variance.
    """

    local_norm: QKNorm
    group: TensorParallelGroup

    def __call__(self, ops: Ops[T], qkv: T, heads: AttentionConfig) -> None:
        factors = ops.empty(2)  # one column for the queries, and one for the keys
        ops.eager(self._compute_factors, qkv, factors)
        self.local_norm(ops, qkv, heads)
        ops.eager(self._rescale, qkv, factors)

    def _compute_factors(self, qkv: Tensor, factors: Tensor) -> None:
        mean_squares = [part.float().square().mean(dim=1) for part in self._queries_and_keys(qkv)]
        local_variance = torch.stack(mean_squares, dim=1) + self.local_norm.q_norm.epsilon
        factors.copy_(local_variance)
        self.group.all_reduce(factors)
        factors.div_(local_variance * self.group.size).rsqrt_()

    def _rescale(self, qkv: Tensor, factors: Tensor) -> None:
        for part, factor in zip(self._queries_and_keys(qkv), factors.split(1, dim=1), strict=True):
            part.mul_(factor)

    def _queries_and_keys(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        q_size = len(self.local_norm.q_norm.weight)
        kv_size = len(self.local_norm.k_norm.weight)
        return qkv[:, :q_size], qkv[:, q_size : q_size + kv_size]
