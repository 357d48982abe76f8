"""The embedding layer, whose columns shards divide."""

from dataclasses import dataclass

from torch import Tensor

from lorabay.ops import Ops, T
from lorabay.ops.matrix import Matrix
from lorabay.utils.distributed import TensorParallelGroup


@dataclass(frozen=True)
class Embedding:
    weight: Matrix
    site: int
    by_position: bool
    scale: float
    group: TensorParallelGroup  # whose shards divide its columns
    aliases: Tensor | None = None  # as in `Ops.embed`

    def __call__(self, ops: Ops[T]) -> T:
        x = ops.embed(self.weight, self.site, self.by_position, self.scale, self.aliases)
        if self.group.size == 1:
            return x
        whole = ops.empty(self.weight.inputs * self.group.size)
        ops.eager(self.group.all_gather, x, whole)
        return whole
