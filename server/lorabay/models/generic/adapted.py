"""Makes the layers of transformers' module add an adapter's patches, which stay in the arena."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from lorabay.models.protocol import Runtime
from lorabay.models.sites import Site
from lorabay.ops.patch import Patch


def matrix(layer: Any) -> Tensor:
    """Its weight, in the shape of its site."""
    weight: Tensor = layer.weight
    return weight.T if isinstance(layer, Conv1D) else weight


def embedding_scale(layer: Any) -> Any:
    """By the name under which PEFT finds it."""
    return getattr(layer, "embed_scale", 1.0)


class Adapted:
    """For a pass in which every token has the same adapter."""

    def __init__(self, module: Any, sites: Sequence[Site], runtime: Runtime) -> None:
        self._layers = [(site, module.get_submodule(site.name)) for site in sites]
        self._runtime = runtime

    @contextmanager
    def by(self, slot: int | None) -> Iterator[None]:
        entries = [] if slot is None else self._runtime.table[slot].tolist()
        changed = [(s, layer) for s, layer in self._layers if entries and entries[s.index][0]]
        for site, layer in changed:
            patch = self._patch(site, entries[site.index])
            vars(layer)["forward"] = partial(_FORWARDS[site.kind], layer, patch)
        try:
            yield
        finally:
            for _, layer in changed:
                del vars(layer)["forward"]

    def _patch(self, site: Site, entry: list[int]) -> Patch:
        inputs = site.shape[1] if site.kind == "linear" else None
        return Patch.read(entry, self._runtime.arena, self._runtime.backend.format, inputs)


def _linear(layer: Any, patch: Patch, x: Tensor) -> Tensor:
    y = functional.linear(x, matrix(layer)).float()
    if y.shape[-1] != patch.outputs:  # a head with another vocabulary
        y = functional.pad(y, (0, patch.outputs - y.shape[-1]))
    if patch.row_ids is not None and patch.rows is not None:
        y[..., patch.row_ids] = functional.linear(x, patch.rows.to(x.dtype)).float()
    if patch.a is not None and patch.b is not None:
        shrunk = functional.linear(x, patch.a.to(x.dtype))
        y.add_(functional.linear(shrunk, patch.b.to(x.dtype)), alpha=patch.scale)
    if patch.gain is not None:
        y *= patch.gain
    if (bias := layer.bias if patch.bias is None else patch.bias) is not None:
        y += bias
    return y.to(x.dtype)


def _embedding(layer: Any, patch: Patch, ids: Tensor) -> Tensor:
    y: Tensor = layer.weight[ids.clamp(max=len(layer.weight) - 1)].float()  # the rest are replaced
    if patch.row_ids is not None and patch.rows is not None:
        found = torch.searchsorted(patch.row_ids, ids.int()).clamp(max=len(patch.rows) - 1)
        y = torch.where((patch.row_ids[found] == ids)[..., None], patch.rows[found], y)
    if patch.a is not None and patch.b is not None:
        y += patch.scale * patch.a[ids].float() @ patch.b.float().T
    if patch.gain is not None:
        y *= patch.gain
    y = y.to(layer.weight.dtype)
    return y.mul_(embedding_scale(layer))


def _norm(layer: Any, patch: Patch, *args: Any, **kwargs: Any) -> Any:
    """Whatever it computes, it does so with the adapter's parameters."""
    given = {"weight": patch.gain, "bias": patch.bias}
    own = {name: value.to(layer.weight.dtype) for name, value in given.items() if value is not None}
    patched = vars(layer).pop("forward")
    try:
        return functional_call(layer, own, args, kwargs)
    finally:
        vars(layer)["forward"] = patched


_FORWARDS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "embedding": _embedding,
    "norm": _norm,
}
