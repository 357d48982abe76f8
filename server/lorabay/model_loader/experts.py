"""Reads a layer's experts, which a checkpoint has fused in two tensors, or one by one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lorabay.model_loader.quantization.base import MatrixShape
from lorabay.model_loader.weights import WeightLoader
from lorabay.ops.quantized import ALL, Weight, dequantize, slice_weight, stack_experts
from lorabay.utils.errors import StartupError

# Of gate, up and down, where each expert is a module.
_MODULES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


@dataclass(frozen=True, kw_only=True)
class ExpertsLoader:
    name: str
    count: int
    hidden_size: int
    intermediate_size: int
    has_bias: bool = False
    transposed: bool = False  # as [experts, inputs, outputs]
    interleaved: bool = False  # the outputs of gate and up alternate

    def gate_and_up(self, weights: WeightLoader, own: slice = ALL) -> list[Weight]:
        """Each as [experts, outputs, inputs], with `own` of its outputs."""
        shape = self.intermediate_size, self.hidden_size
        if modules := self._modules(weights):
            apart = [self._stack(weights, f"{{}}.{module}", shape) for module in modules[:2]]
            if not weights.quantization.quantizer("experts"):
                return [slice_weight(each, own) for each in apart]
            both: Weight = torch.cat([dequantize(each) for each in apart], dim=1)
        else:
            both = self._fused(weights, "gate_up_proj", (2 * shape[0], shape[1]))
        both = self._quantize(weights, both)
        return [slice_weight(slice_weight(both, half), own) for half in self._halves]

    def down(self, weights: WeightLoader, own: slice = ALL) -> Weight:
        shape = self.hidden_size, self.intermediate_size
        if modules := self._modules(weights):
            down = self._stack(weights, f"{{}}.{modules[2]}", shape)
        else:
            down = self._fused(weights, "down_proj", shape)
        return slice_weight(self._quantize(weights, down), ALL, own)

    def biases(self, weights: WeightLoader, own: slice) -> tuple[Tensor, Tensor]:
        both = self._bias(weights, "gate_up_proj", 2 * self.intermediate_size)
        down = self._bias(weights, "down_proj", self.hidden_size)
        return torch.cat([both[:, half][:, own] for half in self._halves], 1).float(), down.float()

    @property
    def _halves(self) -> tuple[slice, slice]:
        if self.interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(self.intermediate_size), slice(self.intermediate_size, None)

    def _modules(self, weights: WeightLoader) -> tuple[str, ...] | None:
        return next((m for m in _MODULES if weights.has(f"{self.name}.0.{m[0]}")), None)

    def _is_listed(self, weights: WeightLoader) -> bool:
        """Whether each fused projection is a list of linear layers, as in Unsloth's gpt-oss."""
        return weights.has(f"{self.name}.gate_up_projs.0")

    def _stack(self, weights: WeightLoader, pattern: str, shape: MatrixShape) -> Weight:
        """Reads one linear layer of each expert. `pattern` has `{}` for the expert's number."""
        names = (f"{self.name}.{pattern.format(expert)}" for expert in range(self.count))
        experts = [weights.read(name, shape, None)[0] for name in names]
        try:
            return stack_experts(experts)
        except ValueError as error:
            name = f"{self.name}.{pattern.format('*')}"
            raise StartupError(f"{name} is not supported: {error}") from error

    def _fused(self, weights: WeightLoader, name: str, shape: MatrixShape) -> Weight:
        if self._is_listed(weights):
            return self._stack(weights, f"{name}s.{{}}", shape)
        return weights.read_experts(f"{self.name}.{name}", self.count, shape, self.transposed)

    def _bias(self, weights: WeightLoader, name: str, size: int) -> Tensor:
        if self._is_listed(weights):
            names = (f"{self.name}.{name}s.{expert}.bias" for expert in range(self.count))
            return torch.stack([weights.tensors.read(each, (size,)) for each in names])
        return weights.tensors.read(f"{self.name}.{name}_bias", (self.count, size))

    def _quantize(self, weights: WeightLoader, experts: Weight) -> Weight:
        # Unsloth makes linear layers of gpt-oss's transposed experts, and so rounds each by itself.
        return weights.quantize_experts(self.name, experts, may_fuse=not self.transposed)
