"""Reads a model's matrices, whether they are saved quantised, become so, or stay as they are."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from lorabay.errors import StartError
from lorabay.models.quantization.base import Quantization, Role, Shape
from lorabay.models.quantization.online import quantize_int8
from lorabay.models.tensors import Part, Tensors
from lorabay.ops.quantized import Quantized, Weight, stack, take

MATRIX_NAMES = ("weight", "qweight", "weight_packed")


@dataclass(frozen=True)
class Weights:
    """Each is given as [outputs, inputs]. `transposed` says how floating-point ones are saved."""

    tensors: Tensors
    quantization: Quantization
    dtype: torch.dtype
    in_integers: bool = False  # whether the back end multiplies quantised weights so

    def has(self, module: str) -> bool:
        return any(f"{module}.{end}" in self.tensors for end in MATRIX_NAMES)

    def read(
        self,
        module: str,
        shape: Shape,
        role: Role | None,
        transposed: bool = False,
        parts: Sequence[Part] = ((),),
    ) -> list[Weight]:
        """Some `parts` of it. Without a `role` it is as saved, and not quantised as it loads."""
        with _reading(module):
            whole = self.quantization.read(self.tensors, module, shape)

        def plain(part: Part) -> torch.Tensor:
            if transposed:
                return self.tensors.read(f"{module}.weight", shape[::-1], part[::-1]).T
            return self.tensors.read(f"{module}.weight", shape, part)

        # All of it, so that its values do not depend on the number of shards.
        if not whole and role and self.quantization.quantizer(role):
            whole = self._quantize(module, plain(()), role)
        if not whole:
            return [*map(plain, parts)]
        served = self._multipliable(whole)
        return [take(served, *part) for part in parts]

    def read_experts(self, name: str, count: int, shape: Shape, transposed: bool) -> Weight:
        """Where they are saved as one."""
        with _reading(name):
            if saved := self.quantization.read_experts(self.tensors, name, count, shape):
                return self._multipliable(saved)
        experts = self.tensors.read(name, (count, *(shape[::-1] if transposed else shape)))
        experts = experts.mT if transposed else experts
        if self.quantization.quantizer("projection"):
            each = (self._quantize(name, expert, "projection") for expert in experts)
            return stack([*map(self._multipliable, each)])
        return experts

    def _multipliable(self, weight: Quantized) -> Weight:
        """FP8 spans too many powers of two for an integer product. As `int8` it is several times
        faster, and gains a fifth of the error that it already has."""
        if not (self.in_integers and weight.encoding.is_float):
            return weight
        if len(weight.shape) == 2:
            return quantize_int8(weight.dense())
        return stack([self._multipliable(weight.expert(n)) for n in range(weight.shape[0])])

    def _quantize(self, name: str, weight: torch.Tensor, role: Role) -> Quantized:
        quantizer = self.quantization.quantizer(role)
        assert quantizer
        # As transformers would have loaded it, which decides how bitsandbytes rounds.
        quantized = quantizer(weight.to(self.dtype))
        if not quantized.scales.isfinite().all():
            raise StartError(f"{name} has a weight that is not finite, and cannot be quantised")
        return quantized


@contextmanager
def _reading(module: str) -> Iterator[None]:
    try:
        yield
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartError(
            f"the quantised tensors of {module} do not fit together: {error!r}"
        ) from error
