"""The embedding layer."""

from dataclasses import dataclass

from torch import Tensor

from lorabay.ops import Ops, T
from lorabay.ops.matrix import Matrix
from lorabay.utils.distributed import TensorParallelGroup


@dataclass(frozen=True)
class Embedding:
    """Looks up the step's tokens, or their positions. Each shard holds some of the columns."""

    weight: Matrix
    module_index: int  # of its target module
    by_position: bool
    scale: float
    group: TensorParallelGroup
    aliases: Tensor | None = None  # pairs of a token and the token that is looked up in its place

    def __call__(self, ops: Ops[T]) -> T:
        embeddings = ops.embed(
            self.weight, self.module_index, self.by_position, self.scale, self.aliases
        )
        if self.group.size == 1:
            return embeddings
        gathered = ops.empty(self.weight.inputs * self.group.size)
        ops.eager(self.group.all_gather, embeddings, gathered)
        return gathered
