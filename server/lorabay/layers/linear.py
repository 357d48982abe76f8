"""The linear layer: one shard's base weights, and the target modules that they belong to."""

from dataclasses import dataclass

from torch import Tensor

from lorabay.ops import Ops, OutputSlice, T
from lorabay.ops.matrix import Matrix
from lorabay.utils.distributed import SINGLE_SHARD, TensorParallelGroup


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None
    parts: list[OutputSlice]
    group: TensorParallelGroup = (
        SINGLE_SHARD  # whose shards divide its inputs, and so sum their results
    )

    def __call__(self, ops: Ops[T], x: T, width: int | None = None) -> T:
        y = ops.linear(x, self.weight, self.bias, self.parts, width)
        if self.group.size > 1:
            ops.eager(self.group.all_reduce, y)
        return y
