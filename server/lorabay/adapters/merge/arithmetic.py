"""The strategies of PEFT's `add_weighted_adapter`. Every result has scale 1."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorabay.adapters.formats.peft_adapter import LoraWeights
from lorabay.adapters.merge.recipe import Recipe
from lorabay.utils.errors import AdapterError


@dataclass(frozen=True)
class Member:
    name: str
    loras: Mapping[str, LoraWeights]  # by module

    @property
    def rank(self) -> int:
        return max((lora.rank for lora in self.loras.values()), default=0)


def merge(members: Sequence[Member], recipe: Recipe) -> dict[str, LoraWeights]:
    if len(members) == 1:
        recipe = Recipe(recipe.weights, "cat")  # PEFT prunes nothing of a single adapter
    modules = sorted({module for member in members for module in member.loras})
    _check_shapes(members, modules, recipe)
    rank = max(member.rank for member in members)
    merged = {}
    for module in modules:
        covering = [
            (weight, _in_float32(member.loras[module]))
            for weight, member in zip(recipe.weights, members, strict=True)
            if module in member.loras
        ]
        seed = hashlib.sha256(repr((recipe, module)).encode()).digest()
        random = torch.Generator().manual_seed(int.from_bytes(seed[:7]))
        factors = _expert_by_expert if covering[0][1].a.dim() == 3 else _factors
        a, b = factors(covering, recipe, rank, random)
        biases = [w * lora.scale * lora.bias for w, lora in covering if lora.bias is not None]
        merged[module] = LoraWeights(a, b, 1.0, torch.stack(biases).sum(dim=0) if biases else None)
    return merged


def _check_shapes(members: Sequence[Member], modules: Sequence[str], recipe: Recipe) -> None:
    def require_equal(ranks: list[tuple[str, int]], where: str = "") -> None:
        if recipe.needs_equal_ranks and len({rank for _, rank in ranks}) > 1:
            listed = ", ".join(f"{name!r} has rank {rank}" for name, rank in ranks)
            raise AdapterError(f"{recipe.strategy} needs equal ranks, but {where}{listed}")

    require_equal([(member.name, member.rank) for member in members])
    for module in modules:
        loras = [
            (member.name, member.loras[module]) for member in members if module in member.loras
        ]
        require_equal([(name, lora.rank) for name, lora in loras], f"at {module} ")
        shapes = {(lora.a.dim(), lora.b.shape[-2], lora.a.shape[-1]) for _, lora in loras}
        experts = {f.shape[:-2] for _, lora in loras for f in (lora.a, lora.b)} - {(1,)}
        if len(shapes) > 1 or len(experts) > 1:
            raise AdapterError(f"the adapters differ in the shape of {module}")


def _in_float32(lora: LoraWeights) -> LoraWeights:
    bias = None if lora.bias is None else lora.bias.float()
    return LoraWeights(lora.a.float(), lora.b.float(), lora.scale, bias)


def _expert_by_expert(
    covering: list[tuple[float, LoraWeights]], recipe: Recipe, rank: int, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    def of(expert: int, lora: LoraWeights) -> LoraWeights:
        return replace(lora, a=lora.a[expert % len(lora.a)], b=lora.b[expert % len(lora.b)])

    experts = range(max(len(factor) for _, lora in covering for factor in (lora.a, lora.b)))
    each = [
        _factors([(w, of(e, lora)) for w, lora in covering], recipe, rank, random) for e in experts
    ]
    # A factor that comes out the same for all is shared.
    a, b = (
        first[None] if all(map(first.equal, others)) else torch.stack([first, *others])
        for first, *others in zip(*each, strict=True)
    )
    return a, b


def _factors(
    covering: list[tuple[float, LoraWeights]], recipe: Recipe, rank: int, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    weights, loras = [weight for weight, _ in covering], [lora for _, lora in covering]
    scales = [weight * lora.scale for weight, lora in covering]
    if recipe.needs_equal_ranks:
        roots = [math.sqrt(abs(scale)) for scale in scales]
        signed = list(map(math.copysign, roots, scales))
        return (
            _combine([lora.a for lora in loras], signed, recipe, random),
            _combine([lora.b for lora in loras], roots, recipe, random),
        )
    if recipe.strategy.endswith("_svd"):
        deltas = [lora.b @ lora.a * lora.scale for lora in loras]
        return _truncate(_combine(deltas, weights, recipe, random), rank)

    a = torch.cat([scale * lora.a for scale, lora in zip(scales, loras, strict=True)])
    b = torch.cat([lora.b for lora in loras], dim=1)
    if recipe.strategy == "cat":
        return a, b
    # The sum has a low rank, so its SVD follows from that of a much smaller matrix.
    basis, small = torch.linalg.qr(b)
    a, b = _truncate(small @ a, rank)
    return a, basis @ b


def _combine(
    tensors: list[Tensor], weights: list[float], recipe: Recipe, random: torch.Generator
) -> Tensor:
    stacked = torch.stack([_prune(tensor, recipe, random) for tensor in tensors])
    weighted = stacked * torch.tensor(weights).view(-1, 1, 1)
    if "ties" not in recipe.strategy:
        return weighted.sum(dim=0)
    votes = stacked if recipe.majority_sign_method == "total" else stacked.sign()
    agrees = stacked.sign() == torch.where(votes.sum(dim=0) >= 0, 1, -1)
    return (weighted * agrees).sum(dim=0) / agrees.sum(dim=0).clamp(min=1)


def _prune(tensor: Tensor, recipe: Recipe, random: torch.Generator) -> Tensor:
    if recipe.density is None or recipe.density == 1:
        return tensor
    if recipe.strategy.startswith("dare"):
        kept = torch.rand(tensor.shape, generator=random) < recipe.density
        return torch.where(kept, tensor / recipe.density, 0)
    flat = tensor.flatten()
    largest = flat.abs().topk(int(recipe.density * len(flat)), sorted=False).indices
    return torch.zeros_like(flat).scatter_(0, largest, flat[largest]).view(tensor.shape)


def _truncate(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    if not matrix.isfinite().all():
        raise AdapterError("the weights of the merge are too large for float32")
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return right[:rank].clone(), left[:, :rank] * values[:rank]
