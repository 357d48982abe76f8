"""Base weights, bound to the sites where adapters may change them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lorabay.ops import Ops, Part
from lorabay.ops.matrix import Matrix

SiteKind = Literal["linear", "embedding", "norm"]


@dataclass(frozen=True)
class Split:
    """How shards divide one axis of a matrix. Each takes an equal run of every section."""

    axis: int
    sections: tuple[int, ...]
    shards: int

    def runs(self, rank: int) -> list[slice]:
        runs, start = [], 0
        for section in self.sections:
            length = section // self.shards
            runs.append(slice(start + rank * length, start + (rank + 1) * length))
            start += section
        return runs

    def indices(self, rank: int) -> Tensor:
        return torch.cat([torch.arange(run.start, run.stop) for run in self.runs(rank)])


@dataclass(frozen=True)
class Site:
    """One of transformers' modules, as adapters see it: whole, and on the host."""

    index: int
    name: str
    kind: SiteKind
    shape: tuple[int, ...]  # [outputs, inputs], [tokens, width] or [width]
    weight: Callable[[], Tensor]  # a copy of that shape
    bias: Tensor | None = None
    split: Split | None = None  # None where every shard has all of it
    transposed: bool = False  # in files, as GPT-2's are
    offset: float = 0.0  # what a norm adds to its saved weight

    @property
    def outputs(self) -> int:
        return self.shape[1] if self.kind == "embedding" else self.shape[0]

    @property
    def own_inputs(self) -> int:
        """Those of a linear layer that one shard has."""
        return self.shape[1] // (self.split.shards if self.split and self.split.axis == 1 else 1)


@dataclass(frozen=True)
class Embedding:
    weight: Matrix
    site: int
    by_position: bool
    scale: float
    is_split: bool

    def __call__(self, ops: Ops) -> Tensor:
        x = ops.embed(self.weight, self.site, self.by_position, self.scale)
        return ops.concatenate_shards(x) if self.is_split else x


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None
    parts: list[Part]
    is_partial: bool = False  # each shard has some of the inputs, and so a term of the result

    def __call__(self, ops: Ops, x: Tensor, width: int | None = None) -> Tensor:
        y = ops.linear(x, self.weight, self.bias, self.parts, width)
        if self.is_partial:
            ops.sum_shards(y)
        return y
