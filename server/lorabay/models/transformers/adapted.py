"""Makes the layers of transformers' module add an adapter's patches, which stay in the arena."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from lorabay.layers.context import ExecutionContext
from lorabay.layers.target_modules import TargetModule
from lorabay.models.base import RequestChunk
from lorabay.models.transformers.experts import (
    ReplacedLinear,
    Rows,
    is_experts,
    is_router,
    run_experts,
)
from lorabay.ops.patch import Patch


def matrix(layer: Any) -> Tensor:
    """Its weight, in the shape of its site."""
    weight: Tensor = layer.weight
    return weight.T if isinstance(layer, Conv1D) else weight


def embedding_scale(layer: Any) -> Any:
    """By the name under which PEFT finds it."""
    return getattr(layer, "embed_scale", 1.0)


def layer_of(module: Any, site: TargetModule) -> Any:
    return module.get_submodule(site.name.rpartition(".")[0] if site.num_experts else site.name)


def takes_any_rows(layer: Any) -> bool:
    """Whether `Adapted` can give each of its rows another adapter."""
    return is_experts(layer) or is_router(layer)


def patched(layer: Any, site: TargetModule, patch: Patch) -> Callable[..., Any]:
    """The layer's `forward`, for all its rows."""
    return partial(_FORWARDS[site.kind], layer, patch)


@contextmanager
def replaced(forwards: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


class _Change(NamedTuple):
    site: TargetModule
    rows: Rows
    entry: list[int]


class Adapted:
    """A pass may mix adapters only if, of these layers, they change none but `takes_any_rows`."""

    def __init__(
        self, module: Any, target_modules: Sequence[TargetModule], runtime: ExecutionContext
    ) -> None:
        self._layers = [(site, layer_of(module, site)) for site in target_modules]
        self._indices = torch.tensor([site.index for site in target_modules], dtype=torch.int64)
        self._runtime = runtime

    def by(self, chunks: Sequence[RequestChunk]) -> AbstractContextManager[None]:
        changed = self._changes(chunks).items()
        return replaced({layer: self._forward(layer, changes) for layer, changes in changed})

    def _changes(self, chunks: Sequence[RequestChunk]) -> dict[Any, list[_Change]]:
        rows: dict[int, list[int]] = defaultdict(list)
        for row, slot in enumerate(chunk.slot for chunk in chunks for _ in chunk.tokens):
            if slot is not None:
                rows[slot].append(row)
        table, is_mixed = self._runtime.adapter_table, len({chunk.slot for chunk in chunks}) > 1
        is_changed = table[list(rows), :, 0].cpu()[:, self._indices]
        changes: dict[Any, list[_Change]] = defaultdict(list)
        for (slot, own), verdicts in zip(rows.items(), is_changed, strict=True):
            if found := verdicts.nonzero().flatten().tolist():
                entries = table[slot].tolist()
                where: Rows = torch.tensor(own, device=table.device) if is_mixed else slice(None)
                for site, layer in map(self._layers.__getitem__, found):
                    changes[layer].append(_Change(site, where, entries[site.index]))
        return changes

    def _forward(self, layer: Any, changes: list[_Change]) -> Callable[..., Any]:
        def patches(name: str = "") -> Iterator[tuple[Rows, Patch]]:
            """One at a time, as each is a copy where the arena has it in panels."""
            arena, format = self._runtime.pool_memory, self._runtime.backend.format
            for site, rows, entry in changes:
                if not name or site.name.endswith(f".{name}"):
                    yield (
                        rows,
                        Patch.read(entry, arena, format, site.patch_inputs, site.num_experts),
                    )

        if is_experts(layer):
            return partial(run_experts, layer, patches)
        if is_router(layer):
            return partial(_router, layer, list(patches()))
        [(_, patch)] = patches()
        return patched(layer, changes[0].site, patch)


def _router(layer: Any, patches: list[tuple[Rows, Patch]], *args: Any, **kwargs: Any) -> Any:
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        y = functional.linear(flat, weight, bias)
        for rows, patch in patches:
            y[rows] = patch.linear(flat[rows], weight, bias)
        return y.view(*x.shape[:-1], -1)

    with ReplacedLinear(linear):
        return type(layer).forward(layer, *args, **kwargs)


def _linear(layer: Any, patch: Patch, x: Tensor) -> Tensor:
    return patch.linear(x, matrix(layer), layer.bias)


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
    forward = vars(layer).pop("forward")
    try:
        return functional_call(layer, own, args, kwargs)
    finally:
        vars(layer)["forward"] = forward


_FORWARDS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "embedding": _embedding,
    "norm": _norm,
}
