"""Recognises the fused experts and the routers of a transformers model, and applies adapters."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from lorabay.ops.patch import Patch

Rows = Tensor | slice
# Takes the name of a projection, and returns its patches, each with the rows that it applies to.
PatchReader = Callable[[str], Iterable[tuple[Rows, Patch]]]


def is_experts(layer: Any) -> bool:
    """Returns whether the layer has the attributes of transformers' interface for experts."""
    return all(
        hasattr(layer, attribute) for attribute in ("has_gate", "is_transposed", "down_proj")
    )


def is_router(layer: Any) -> bool:
    """Returns whether the layer may be an MoE router: it has a matrix, but is not a plain layer."""
    if isinstance(layer, nn.Linear):
        return type(layer).__name__.endswith("Router")
    weight = getattr(layer, "weight", None)
    is_matrix = isinstance(weight, Tensor) and weight.dim() == 2
    return is_matrix and not isinstance(layer, nn.Embedding | Conv1D)


def projections(layer: Any) -> dict[str, Tensor]:
    """Returns a view of each projection's weights, as [experts, outputs, inputs]."""
    first = "gate_up_proj" if layer.has_gate else "up_proj"
    weights = {}
    for name in (first, "down_proj"):
        weight = getattr(layer, name)
        weights[name] = weight.mT if layer.is_transposed else weight
    if layer.has_gate:
        gate, up = _gate_and_up(layer, weights[first].mT).unbind(-2)
        weights |= {"gate_proj": gate.mT, "up_proj": up.mT}
    return weights


def run_experts(
    layer: Any, patches: PatchReader, x: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """Runs the experts with adapters. `topk_ids` and `topk_weights` are [rows, top_k]."""
    weights = projections(layer)
    experts, order = topk_ids.flatten().sort(stable=True)
    tokens = order // topk_ids.shape[1]

    def project(name: str, x: Tensor) -> Tensor:
        """Applies one projection. Each row of `x` is for one token at one of its experts."""
        groups = _group_by_expert(experts, torch.arange(len(x), device=x.device))
        by_expert = [functional.linear(x[group], weights[name][expert]) for expert, group in groups]
        y = torch.cat(by_expert).float()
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
                adapted_rows = is_adapted[tokens].nonzero().flatten()
                for expert, group in _group_by_expert(experts, adapted_rows):
                    lora_output = patch.of_expert(expert).lora_term(x[group])
                    out[group] += lora_output.view(-1, *out.shape[1:])
        return y.to(x.dtype)

    y = project("gate_up_proj" if layer.has_gate else "up_proj", x[tokens])
    y = project("down_proj", layer._apply_gate(y) if layer.has_gate else layer.act_fn(y))
    if layer.has_post_expert_norm:
        y = layer._apply_post_expert_norm(y, experts)
    y = y[order.argsort()].view(*topk_ids.shape, -1)
    return (y.float() * topk_weights[..., None]).sum(dim=1).to(x.dtype)


class ReplacedLinear(TorchFunctionMode):
    """Redirects calls of `functional.linear` to `linear`, to adapt the matmul within a router."""

    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear:
            function = self._linear
        return function(*args, **kwargs or {})


def _gate_and_up(layer: Any, y: Tensor) -> Tensor:
    """Views the last axis as [2, intermediate_size], with the gate's outputs first."""
    if layer.is_concatenated:
        return torch.unflatten(y, -1, (2, -1))
    return torch.unflatten(y, -1, (-1, 2)).mT


def _group_by_expert(experts: Tensor, indices: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields each expert with its rows among `indices`. `experts` has each row's, and is sorted."""
    expert_ids, counts = experts[indices].unique_consecutive(return_counts=True)
    return zip(expert_ids.tolist(), indices.split(counts.tolist()), strict=True)
