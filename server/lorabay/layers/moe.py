"""The mixture-of-experts layer."""

from dataclasses import dataclass

from lorabay.layers.linear import Linear
from lorabay.ops import FusedExperts, Ops, T
from lorabay.utils.distributed import TensorParallelGroup


@dataclass(frozen=True, kw_only=True)
class SparseMoE:
    """Routes each token to its top-k experts, and sums their weighted outputs."""

    router: Linear
    experts: FusedExperts
    group: TensorParallelGroup  # each shard has a slice of every expert, so they all-reduce

    @property
    def columns(self) -> int:
        gate_up_proj = self.experts.gate_up_proj
        return self.experts.top_k * (gate_up_proj.inputs + gate_up_proj.outputs)

    def __call__(self, ops: Ops[T], hidden_states: T, router_input: T | None = None) -> T:
        router_logits = self.router(ops, hidden_states if router_input is None else router_input)
        output = ops.experts(hidden_states, router_logits, self.experts)
        if self.group.size > 1:
            ops.eager(self.group.all_reduce, output)
        return output
