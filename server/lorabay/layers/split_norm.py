"""RMSNorms over columns that tensor-parallel shards divide."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lorabay.ops import Norm, Ops, T
from lorabay.utils.distributed import TensorParallelGroup


@dataclass(frozen=True)
class SplitNorm:
    """Normalises an activation's first columns in place, each run together with the other shards'.

    Each shard normalises by its local variance, and then rescales to the global variance.
    """

    norms: tuple[Norm, ...]  # one for each run of columns, with this shard's part of the weight
    group: TensorParallelGroup

    def __call__(self, ops: Ops[T], x: T) -> None:
        if self.group.size == 1:
            self._normalize_locally(ops, x)
            return
        factors = ops.empty(len(self.norms))
        ops.eager(self._compute_factors, x, factors)
        self._normalize_locally(ops, x)
        ops.eager(self._rescale, x, factors)

    def _normalize_locally(self, ops: Ops[T], x: T) -> None:
        for norm, columns in self._runs():
            ops.norm_groups(x, columns.start, columns.stop, norm)

    def _compute_factors(self, x: Tensor, factors: Tensor) -> None:
        variances = [
            x[:, columns].float().square().mean(dim=1) + norm.epsilon
            for norm, columns in self._runs()
        ]
        local_variance = torch.stack(variances, dim=1)
        factors.copy_(local_variance)
        self.group.all_reduce(factors)
        factors.div_(local_variance * self.group.size).rsqrt_()

    def _rescale(self, x: Tensor, factors: Tensor) -> None:
        for (_, columns), factor in zip(self._runs(), factors.split(1, dim=1), strict=True):
            x[:, columns].mul_(factor)

    def _runs(self) -> Iterator[tuple[Norm, slice]]:
        start = 0
        for norm in self.norms:
            yield norm, slice(start, start + len(norm.weight))
            start += len(norm.weight)
