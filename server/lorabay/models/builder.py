"""Makes layers out of a checkpoint's tensors."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lorabay.memory import Region
from lorabay.models.checkpoint import Checkpoint
from lorabay.models.layers import Embedding, Linear, Norm, Site, SiteKind
from lorabay.ops import Part
from lorabay.ops.panels import Panels


class Builder:
    """Layers lie in memory in the order they are made, which should be the order they run in."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._checkpoint, self._dtype = checkpoint, dtype
        self._region = Region()
        self.sites: list[Site] = []

    def embedding(self, name: str, count: int, width: int, by_position: bool = False) -> Embedding:
        weight = self._pack(self._checkpoint.tensor(f"{name}.weight", count, width))
        site = self._site(name, "embedding", (count, width), weight.dense)
        return Embedding(weight, site, by_position)

    def norm(self, name: str, width: int, epsilon: float, bias: bool = False) -> Norm:
        weight = self._vector(f"{name}.weight", width)
        shift = self._vector(f"{name}.bias", width) if bias else None
        site = self._site(name, "norm", (width,), weight.clone, bias=shift)
        return Norm(weight, shift, epsilon, site)

    def linear(
        self, inputs: int, outputs: dict[str, int], bias: bool = False, transposed: bool = False
    ) -> Linear:
        """Fuses the projections named in `outputs`, which share their input."""
        read = self._checkpoint.tensor
        matrices = [
            read(f"{name}.weight", inputs, n).T if transposed else read(f"{name}.weight", n, inputs)
            for name, n in outputs.items()
        ]
        weight = self._pack(torch.cat(matrices))
        biases = {name: self._vector(f"{name}.bias", n) for name, n in outputs.items() if bias}
        parts, start = [], 0
        for name, count in outputs.items():
            rows = partial(weight.dense, start, start + count)
            site = self._site(
                name, "linear", (count, inputs), rows, bias=biases.get(name), transposed=transposed
            )
            parts.append(Part(site, start, start + count))
            start += count
        return Linear(weight, torch.cat(list(biases.values())) if bias else None, parts)

    def head(self, name: str, embedding: Embedding, tied: bool) -> Linear:
        weight = embedding.weight
        if not tied:
            return self.linear(weight.inputs, {name: weight.outputs})
        site = self._site(name, "linear", (weight.outputs, weight.inputs), weight.dense)
        return Linear(weight, None, [Part(site, 0, weight.outputs)])

    def _vector(self, name: str, length: int) -> Tensor:
        return self._checkpoint.tensor(name, length).float()

    def _pack(self, matrix: Tensor) -> Panels:
        shape = Panels.shape(matrix.shape[0], matrix.shape[1], self._dtype)
        return Panels.pack(matrix, self._region.zeros(shape, self._dtype))

    def _site(
        self,
        name: str,
        kind: SiteKind,
        shape: tuple[int, ...],
        weight: Callable[[], Tensor],
        bias: Tensor | None = None,
        transposed: bool = False,
    ) -> int:
        self.sites.append(Site(len(self.sites), name, kind, shape, weight, bias, transposed))
        return self.sites[-1].index
