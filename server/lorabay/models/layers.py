"""Base weights, bound to the sites where adapters may change them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from lorabay.ops import Ops, Part
from lorabay.ops.panels import Panels

SiteKind = Literal["linear", "embedding", "norm"]


@dataclass(frozen=True)
class Site:
    """One of transformers' modules, as adapters see it."""

    index: int
    name: str
    kind: SiteKind
    shape: tuple[int, ...]  # [outputs, inputs], [tokens, width] or [width]
    weight: Callable[[], Tensor]  # unpacks a copy of that shape
    bias: Tensor | None = None
    transposed: bool = False  # in files, as GPT-2's are

    @property
    def outputs(self) -> int:
        return self.shape[1] if self.kind == "embedding" else self.shape[0]


@dataclass(frozen=True)
class Embedding:
    weight: Panels
    site: int
    by_position: bool

    def __call__(self, ops: Ops) -> Tensor:
        return ops.embed(self.weight, self.site, self.by_position)


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    site: int

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.epsilon, self.site)


@dataclass(frozen=True)
class Linear:
    weight: Panels
    bias: Tensor | None
    parts: list[Part]

    def __call__(self, ops: Ops, x: Tensor, width: int | None = None) -> Tensor:
        return ops.linear(x, self.weight, self.bias, self.parts, width or self.weight.outputs)
