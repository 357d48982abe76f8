"""The fused experts of transformers' module, and their routers, with adapters' patches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from lorabay.ops.patch import Patch

Rows = Tensor | slice
# For the name of a projection, each patch that it has, with the rows that it is for.
Patches = Callable[[str], Iterable[tuple[Rows, Patch]]]


def is_experts(layer: Any) -> bool:
    """transformers marks so those whose arithmetic another implementation may take over."""
    return all(hasattr(layer, mark) for mark in ("has_gate", "is_transposed", "down_proj"))


def is_router(layer: Any) -> bool:
    """It has a matrix, and does more than multiply by it."""
    if isinstance(layer, nn.Linear):
        return type(layer).__name__.endswith("Router")
    weight = getattr(layer, "weight", None)
    is_matrix = isinstance(weight, Tensor) and weight.dim() == 2
    return is_matrix and not isinstance(layer, nn.Embedding | Conv1D)


def projections(layer: Any) -> dict[str, Tensor]:
    """Views of its weights by the names of its sites, as [experts, outputs, inputs]."""
    first = "gate_up_proj" if layer.has_gate else "up_proj"
    weights = {name: getattr(layer, name) for name in (first, "down_proj")}
    weights = {name: w.mT if layer.is_transposed else w for name, w in weights.items()}
    if layer.has_gate:
        gate, up = _halves(layer, weights[first].mT).unbind(-2)
        weights |= {"gate_proj": gate.mT, "up_proj": up.mT}
    return weights


def run_experts(layer: Any, patches: Patches, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`chosen` and `shares` are [rows, top_k]."""
    weights = projections(layer)
    experts, order = chosen.flatten().sort(stable=True)
    tokens = order // chosen.shape[1]

    def project(name: str, x: Tensor) -> Tensor:
        """Each row of `x` is for one token at one of its experts."""
        groups = _groups(experts, torch.arange(len(x), device=x.device))
        y = torch.cat([functional.linear(x[own], weights[name][e]) for e, own in groups]).float()
        if layer.has_bias:
            y += getattr(layer, f"{name}_bias")[experts]
        parts = {name: y[:, None]}
        if name == "gate_up_proj":
            halves = _halves(layer, y)
            parts = {name: halves, "gate_proj": halves[:, :1], "up_proj": halves[:, 1:]}
        for part, out in parts.items():
            for rows, patch in patches(part):
                is_own = torch.zeros(len(chosen), dtype=torch.bool, device=x.device)
                is_own[rows] = True
                for expert, own in _groups(experts, is_own[tokens].nonzero().flatten()):
                    out[own] += patch.of_expert(expert).lora_term(x[own]).view(-1, *out.shape[1:])
        return y.to(x.dtype)

    y = project(next(iter(weights)), x[tokens])
    y = project("down_proj", layer._apply_gate(y) if layer.has_gate else layer.act_fn(y))
    if layer.has_post_expert_norm:
        y = layer._apply_post_expert_norm(y, experts)
    y = y[order.argsort()].view(*chosen.shape, -1)
    return (y.float() * shares[..., None]).sum(dim=1).to(x.dtype)


class ReplacedLinear(TorchFunctionMode):
    """A router calls `functional.linear` amid its other work. Here that runs `linear` instead."""

    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self._linear if function is functional.linear else function)(*args, **kwargs or {})


def _halves(layer: Any, y: Tensor) -> Tensor:
    """A view in which the last axis is two: of gate and up, and of their outputs."""
    if layer.is_concatenated:
        return torch.unflatten(y, -1, (2, -1))
    return torch.unflatten(y, -1, (-1, 2)).mT


def _groups(experts: Tensor, indices: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each expert, with those of the `indices` at which the sorted `experts` have it."""
    numbers, counts = experts[indices].unique_consecutive(return_counts=True)
    return zip(numbers.tolist(), indices.split(counts.tolist()), strict=True)
