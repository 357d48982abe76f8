"""Recognises the fused experts and the routers of a transformers model, and runs experts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from lorabay.ops import Activation, FusedExperts, SwigluOai, WeightOps
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import Patch
from lorabay.ops.reference import ReferenceBackend

Rows = Tensor | slice
# Takes the name of a projection, and returns its patches, each with the rows that it applies to.
PatchReader = Callable[[str], Iterable[tuple[Rows, Patch]]]
# Takes the name of a projection, an expert and its rows, and multiplies them by the base weight.
ExpertMatmul = Callable[[str, int, Tensor], Tensor]
_NEGLIGIBLE_WEIGHT = 1e-30  # stands for 0, which has no logarithm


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
    """Returns a view of each projection's weights, as [experts, outputs, inputs].

    They come in the order in which `FusedExperts` indexes them.
    """

    def view(name: str) -> Tensor:
        weight: Tensor = getattr(layer, name)
        return weight.mT if layer.is_transposed else weight

    if not layer.has_gate:
        return {"up_proj": view("up_proj"), "down_proj": view("down_proj")}
    gate, up = gate_and_up(layer, view("gate_up_proj").mT).unbind(-2)
    return {
        "gate_up_proj": view("gate_up_proj"),
        "gate_proj": gate.mT,
        "up_proj": up.mT,
        "down_proj": view("down_proj"),
    }


def fused_activation(layer: Any) -> Activation | None:
    """Returns the activation with which `Ops.experts` computes this layer, if there is one."""
    if not layer.has_gate or layer.has_post_expert_norm:
        return None
    candidates: list[Activation] = ["silu", "gelu", "gelu_tanh"]
    if hasattr(layer, "alpha") and hasattr(layer, "limit"):
        candidates.append(SwigluOai(float(layer.alpha), float(layer.limit)))
    # The samples span many magnitudes, so that they reach any clamp.
    width = projections(layer)["gate_up_proj"].shape[1]
    samples = torch.randn(64, width, generator=torch.Generator().manual_seed(0))
    samples *= torch.logspace(-1, 4, len(samples))[:, None]
    expected = layer._apply_gate(samples.to(layer.down_proj.device)).cpu()
    gate_first = gate_and_up(layer, samples).flatten(1)
    no_adapters = torch.empty(0)
    ops = ReferenceBackend(WeightFormat(torch.float32)).eager_ops(0, no_adapters, no_adapters)([])
    for activation in candidates:
        errors = (ops.activate(gate_first, activation, gated=True) - expected).norm(dim=1)
        if (errors <= 1e-5 * expected.norm(dim=1)).all():
            return activation
    return None


def run_fused_experts(
    ops: WeightOps[Tensor], experts: FusedExperts, x: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """Runs `Ops.experts` with a routing that the model's own router has chosen.

    The op takes a softmax over its top logits. With the logarithms of the routing weights as logits
    it chooses the same experts, and its result lacks only the sum of the weights as a factor.
    """
    topk_weights = topk_weights.float()
    if topk_weights.min() < 0:
        raise ValueError("the router gave an expert a negative weight")
    weights = topk_weights.new_full((len(x), len(experts.down_proj)), _NEGLIGIBLE_WEIGHT)
    logits = weights.scatter_add_(1, topk_ids.long(), topk_weights).log_()
    y = ops.experts(x, logits, replace(experts, top_k=topk_ids.shape[1]))
    return y * topk_weights.sum(dim=1, keepdim=True)


def run_experts(
    layer: Any,
    matmul: ExpertMatmul,
    patches: PatchReader,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
) -> Tensor:
    """Runs the experts one by one, with adapters and with the layer's own activation.

    `topk_ids` and `topk_weights` are [rows, top_k].
    """
    experts, order = topk_ids.flatten().sort(stable=True)
    tokens = order // topk_ids.shape[1]

    def project(name: str, x: Tensor) -> Tensor:
        """Applies one projection. Each row of `x` is for one token at one of its experts."""
        groups = _group_by_expert(experts, torch.arange(len(x), device=x.device))
        y = torch.cat([matmul(name, expert, x[group]) for expert, group in groups]).float()
        if layer.has_bias:
            y += getattr(layer, f"{name}_bias")[experts]
        parts = {name: y[:, None]}
        if name == "gate_up_proj":
            halves = gate_and_up(layer, y)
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


def gate_and_up(layer: Any, y: Tensor) -> Tensor:
    """Views the last axis as [2, intermediate_size], with the gate's outputs first."""
    if layer.is_concatenated:
        return torch.unflatten(y, -1, (2, -1))
    return torch.unflatten(y, -1, (-1, 2)).mT


def _group_by_expert(experts: Tensor, indices: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields each expert with its rows among `indices`. `experts` has each row's, and is sorted."""
    expert_ids, counts = experts[indices].unique_consecutive(return_counts=True)
    return zip(expert_ids.tolist(), indices.split(counts.tolist()), strict=True)
