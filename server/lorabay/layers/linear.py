"""The linear layer."""

from dataclasses import dataclass

from torch import Tensor

from lorabay.ops import Activation, Ops, OutputSlice, T
from lorabay.ops.matrix import Matrix
from lorabay.utils.distributed import SINGLE_SHARD, TensorParallelGroup


@dataclass(frozen=True)
class Linear:
    """Multiplies by one shard's base weights, and applies each token's adapter."""

    weight: Matrix
    bias: Tensor | None
    output_slices: list[OutputSlice]  # the columns of each target module that it fuses
    # The shards that divide a row-parallel layer's inputs, and so all-reduce its output.
    group: TensorParallelGroup = SINGLE_SHARD

    def __call__(self, ops: Ops[T], x: T, width: int | None = None) -> T:
        """Runs the layer. For logits, `width` makes room for an adapter's larger vocabulary."""
        output = ops.linear(x, self.weight, self.bias, self.output_slices, width)
        if self.group.size > 1:
            ops.eager(self.group.all_reduce, output)
        return output

    def with_activation(self, ops: Ops[T], x: T, activation: Activation, gated: bool) -> T:
        """Runs a column-parallel layer and its activation as one op.

        If `gated`, it activates the first half of the outputs, and multiplies by the second half.
        """
        return ops.linear_with_activation(
            x, self.weight, self.bias, self.output_slices, activation, gated
        )
