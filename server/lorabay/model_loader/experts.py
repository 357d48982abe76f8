"""Reads a layer's experts, which a checkpoint stores fused in two tensors, or one by one."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lorabay.model_loader.quantization.base import MatrixShape
from lorabay.model_loader.weights import WeightLoader
from lorabay.ops.quantized import ALL, Weight, dequantize, slice_weight, stack_experts
from lorabay.utils.errors import StartupError


class _ProjectionNames(NamedTuple):
    gate: str
    up: str
    down: str


# The names that checkpoints use if each expert is a module.
_PER_EXPERT_NAMES = (
    _ProjectionNames(gate="gate_proj", up="up_proj", down="down_proj"),
    _ProjectionNames(gate="w1", up="w3", down="w2"),
)


@dataclass(frozen=True, kw_only=True)
class ExpertsLoader:
    """Reads each projection of all experts as one [experts, outputs, inputs] weight.

    The methods' `shard_slice` selects one shard's part of the intermediate size.
    """

    name: str
    num_experts: int
    hidden_size: int
    intermediate_size: int
    has_bias: bool = False
    transposed: bool = False  # whether the checkpoint has [experts, inputs, outputs]
    interleaved: bool = False  # whether the outputs of gate and up alternate in the checkpoint

    def gate_and_up(self, weights: WeightLoader, shard_slice: slice = ALL) -> list[Weight]:
        shape = (self.intermediate_size, self.hidden_size)
        if names := self._per_expert_names(weights):
            gate = self._stack(weights, f"{{}}.{names.gate}", shape)
            up = self._stack(weights, f"{{}}.{names.up}", shape)
            if not weights.quantization.quantizer("experts"):
                return [slice_weight(gate, shard_slice), slice_weight(up, shard_slice)]
            gate_up: Weight = torch.cat([dequantize(gate), dequantize(up)], dim=1)
        else:
            fused_shape = (2 * self.intermediate_size, self.hidden_size)
            gate_up = self._read_fused(weights, "gate_up_proj", fused_shape)
        gate_up = self._quantize(weights, gate_up)
        return [slice_weight(slice_weight(gate_up, half), shard_slice) for half in self._halves]

    def down(self, weights: WeightLoader, shard_slice: slice = ALL) -> Weight:
        shape = (self.hidden_size, self.intermediate_size)
        if names := self._per_expert_names(weights):
            down = self._stack(weights, f"{{}}.{names.down}", shape)
        else:
            down = self._read_fused(weights, "down_proj", shape)
        return slice_weight(self._quantize(weights, down), ALL, shard_slice)

    def biases(self, weights: WeightLoader, shard_slice: slice) -> tuple[Tensor, Tensor]:
        """Returns the biases of `gate_up_proj` and `down_proj`, in float32."""
        gate_up = self._read_bias(weights, "gate_up_proj", 2 * self.intermediate_size)
        down = self._read_bias(weights, "down_proj", self.hidden_size)
        halves = [gate_up[:, half][:, shard_slice] for half in self._halves]
        return torch.cat(halves, dim=1).float(), down.float()

    @property
    def _halves(self) -> tuple[slice, slice]:
        """Returns the outputs of gate and of up within the fused projection."""
        if self.interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(self.intermediate_size), slice(self.intermediate_size, None)

    def _per_expert_names(self, weights: WeightLoader) -> _ProjectionNames | None:
        for names in _PER_EXPERT_NAMES:
            if weights.has(f"{self.name}.0.{names.gate}"):
                return names
        return None

    def _has_module_lists(self, weights: WeightLoader) -> bool:
        """Returns whether each projection is a list of linear layers, as in Unsloth's gpt-oss."""
        return weights.has(f"{self.name}.gate_up_projs.0")

    def _stack(self, weights: WeightLoader, pattern: str, shape: MatrixShape) -> Weight:
        """Reads one linear layer of each expert. `pattern` has `{}` for the expert's number."""
        experts = []
        for expert in range(self.num_experts):
            experts += weights.read(f"{self.name}.{pattern.format(expert)}", shape, None)
        try:
            return stack_experts(experts)
        except ValueError as error:
            name = f"{self.name}.{pattern.format('*')}"
            raise StartupError(f"{name} is not supported: {error}") from error

    def _read_fused(self, weights: WeightLoader, name: str, shape: MatrixShape) -> Weight:
        if self._has_module_lists(weights):
            return self._stack(weights, f"{name}s.{{}}", shape)
        return weights.read_experts(f"{self.name}.{name}", self.num_experts, shape, self.transposed)

    def _read_bias(self, weights: WeightLoader, name: str, size: int) -> Tensor:
        if not self._has_module_lists(weights):
            return weights.tensors.read(f"{self.name}.{name}_bias", (self.num_experts, size))
        biases = [
            weights.tensors.read(f"{self.name}.{name}s.{expert}.bias", (size,))
            for expert in range(self.num_experts)
        ]
        return torch.stack(biases)

    def _quantize(self, weights: WeightLoader, experts: Weight) -> Weight:
        # Unsloth makes linear layers of gpt-oss's transposed experts, and so rounds each by itself.
        return weights.quantize_experts(self.name, experts, may_fuse=not self.transposed)
