"""Recognises the fused experts of transformers' module and their routers, and applies adapters."""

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
    """Looks for the attributes by which transformers lets another implementation run experts."""
    return all(hasattr(layer, mark) for mark in ("has_gate", "is_transposed", "down_proj"))


def is_router(layer: Any) -> bool:
    """Returns whether the layer has a matrix, and does more than multiply by it."""
    if isinstance(layer, nn.Linear):
        return type(layer).__name__.endswith("Router")
    weight = getattr(layer, "weight", None)
    is_matrix = isinstance(weight, Tensor) and weight.dim() == 2
    return is_matrix and not isinstance(layer, nn.Embedding | Conv1D)


def projections(layer: Any) -> dict[str, Tensor]:
    """Returns a view of each projection's weights, as [experts, outputs, inputs]."""
    first = "gate_up_proj" if layer.has_gate else "up_proj"
    weights = {name: getattr(layer, name) for name in (first, "down_proj")}
    weights = {name: w.mT if layer.is_transposed else w for name, w in weights.items()}
    if layer.has_gate:
        gate, up = _gate_and_up(layer, weights[first].mT).unbind(-2)
        weights |= {"gate_proj": gate.mT, "up_proj": up.mT}
    return weights


def run_experts(
    layer: Any, patches: Patches, x: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """Runs the experts with adapters. `topk_ids` and `topk_weights` are [rows, top_k]."""
    weights = projections(layer)
    experts, order = topk_ids.flatten().sort(stable=True)
    tokens = order // topk_ids.shape[1]

    def project(name: str, x: Tensor) -> Tensor:
        """Applies one projection. Each row of `x` is for one token at one of its experts."""
        groups = _group_by_expert(experts, torch.arange(len(x), device=x.device))
        y = torch.cat(
            [functional.linear(x[group], weights[name][e]) for e, group in groups]
        ).float()
        if layer.has_bias:
            y += getattr(layer, f"{name}_bias")[experts]
        parts = {name: y[:, None]}
        if name == "gate_up_proj":
            halves = _gate_and_up(layer, y)
            parts = {name: halves, "gate_proj": halves[:, :1], "up_proj": halves[:, 1:]}
        for part, out in parts.items():
            for rows, patch in patches(part):
                is_adapted = torch.zeros(len(topk_ids), dtype=torch.bool, device=x.device)
                is_adapted[rows] = True
                for expert, group in _group_by_expert(
                    experts, is_adapted[tokens].nonzero().flatten()
                ):
                    out[group] += (
                        patch.of_expert(expert).lora_term(x[group]).view(-1, *out.shape[1:])
                    )
        return y.to(x.dtype)

    y = project(next(iter(weights)), x[tokens])
    y = project("down_proj", layer._apply_gate(y) if layer.has_gate else layer.act_fn(y))
    if layer.has_post_expert_norm:
        y = layer._apply_post_expert_norm(y, experts)
    y = y[order.argsort()].view(*topk_ids.shape, -1)
    return (y.float() * topk_weights[..., None]).sum(dim=1).to(x.dtype)


class ReplacedLinear(TorchFunctionMode):
    """A router calls `functional.linear` amid its other work. Here that runs `linear` instead."""

    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self._linear if function is functional.linear else function)(*args, **kwargs or {})


def _gate_and_up(layer: Any, y: Tensor) -> Tensor:
    """Returns a view whose last two axes are gate or up, and the outputs of each."""
    if layer.is_concatenated:
        return torch.unflatten(y, -1, (2, -1))
    return torch.unflatten(y, -1, (-1, 2)).mT


def _group_by_expert(experts: Tensor, indices: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Splits `indices` by the expert that the sorted `experts` have there."""
    expert_ids, counts = experts[indices].unique_consecutive(return_counts=True)
    return zip(expert_ids.tolist(), indices.split(counts.tolist()), strict=True)
