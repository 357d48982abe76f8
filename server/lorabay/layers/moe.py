"""Mixture-of-experts layers."""

from dataclasses import dataclass

from torch import Tensor

from lorabay.layers.linear import Linear
from lorabay.layers.mlp import MLP
from lorabay.ops import FusedExperts, Ops, T
from lorabay.utils.distributed import TensorParallelGroup


@dataclass(frozen=True, kw_only=True)
class SparseMoE:
    router: Linear
    experts: FusedExperts
    # Its shards each have a part of every expert, and so sum their results.
    group: TensorParallelGroup

    @property
    def columns(self) -> int:
        gate_up = self.experts.gate_up_proj
        return self.experts.top_k * (gate_up.inputs + gate_up.outputs)

    def __call__(self, ops: Ops[T], hidden_states: T, routed_by: T | None = None) -> T:
        logits = self.router(ops, hidden_states if routed_by is None else routed_by)
        out = ops.experts(hidden_states, logits, self.experts)
        if self.group.size > 1:
            ops.eager(self.group.all_reduce, out)
        return out


@dataclass(frozen=True, kw_only=True)
class SharedExpertMoE:
    """Every token also takes one more expert, as far as a gate lets it."""

    moe: SparseMoE
    shared_expert: MLP
    shared_expert_gate: Linear
    broadcast: Tensor  # column 0, for each of the output's

    @property
    def columns(self) -> int:
        return self.moe.columns + self.shared_expert.columns

    def __call__(self, ops: Ops[T], hidden_states: T) -> T:
        out, shared = self.moe(ops, hidden_states), self.shared_expert(ops, hidden_states)
        gates = ops.select(self.shared_expert_gate(ops, hidden_states), self.broadcast)
        ops.gate(shared, gates, "sigmoid")
        ops.add(out, shared)
        return out
