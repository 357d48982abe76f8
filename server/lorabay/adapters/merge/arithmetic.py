"""Implements the strategies of PEFT's `add_weighted_adapter`. Every result has scale 1."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorabay.adapters.formats.peft_adapter import LoraWeights
from lorabay.adapters.formats.weights import is_finite
from lorabay.adapters.low_rank import leading_vectors, project
from lorabay.adapters.merge.recipe import Recipe
from lorabay.utils.errors import AdapterError

_COMBINED_ELEMENTS = 1 << 15  # of each member at a time, so that temporary tensors stay in cache
# Pruning may keep one extra element for this many, if they tie. Rounding changes as many anyway.
_ELEMENTS_PER_EXTRA = 250_000


@dataclass(frozen=True)
class Member:
    name: str
    loras: Mapping[str, LoraWeights]  # by module

    @property
    def rank(self) -> int:
        return max((lora.rank for lora in self.loras.values()), default=0)


class _Term(NamedTuple):
    """One member's LoRA for a module, with that member's weight in the merge."""

    weight: float
    lora: LoraWeights


def merge(members: Sequence[Member], recipe: Recipe) -> dict[str, LoraWeights]:
    """Returns the merged LoRA of each module that any member has."""
    if len(members) == 1:
        recipe = Recipe(recipe.weights, "cat")  # PEFT prunes nothing of a single adapter
    modules = sorted({module for member in members for module in member.loras})
    _check_shapes(members, modules, recipe)
    rank = max(member.rank for member in members)
    merged = {}
    for module in modules:
        terms = [
            _Term(weight, _in_float32(member.loras[module]))
            for weight, member in zip(recipe.weights, members, strict=True)
            if module in member.loras
        ]
        seed = hashlib.sha256(repr((recipe, module)).encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(seed[:7]))
        has_experts = terms[0].lora.a.dim() == 3
        merge_terms = _merge_each_expert if has_experts else _merge_factors
        a, b = merge_terms(terms, recipe, rank, generator)
        biases = [
            weight * lora.scale * lora.bias for weight, lora in terms if lora.bias is not None
        ]
        bias = torch.stack(biases).sum(dim=0) if biases else None
        merged[module] = LoraWeights(a, b, scale=1.0, bias=bias)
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
        experts = {factor.shape[:-2] for _, lora in loras for factor in (lora.a, lora.b)} - {(1,)}
        if len(shapes) > 1 or len(experts) > 1:
            raise AdapterError(f"the adapters differ in the shape of {module}")


def _in_float32(lora: LoraWeights) -> LoraWeights:
    bias = None if lora.bias is None else lora.bias.float()
    return LoraWeights(lora.a.float(), lora.b.float(), lora.scale, bias)


def _merge_each_expert(
    terms: list[_Term], recipe: Recipe, rank: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    num_experts = max(len(factor) for _, lora in terms for factor in (lora.a, lora.b))
    a_by_expert = []
    b_by_expert = []
    for expert in range(num_experts):
        expert_terms = [_Term(weight, _select_expert(lora, expert)) for weight, lora in terms]
        a, b = _merge_factors(expert_terms, recipe, rank, generator)
        a_by_expert.append(a)
        b_by_expert.append(b)
    return _stack_or_share(a_by_expert), _stack_or_share(b_by_expert)


def _select_expert(lora: LoraWeights, expert: int) -> LoraWeights:
    """Returns one expert's factors. A shared factor has only one entry."""
    return replace(lora, a=lora.a[expert % len(lora.a)], b=lora.b[expert % len(lora.b)])


def _stack_or_share(factors: list[Tensor]) -> Tensor:
    """Stacks the experts' factors, or keeps one if they are all equal."""
    first, *others = factors
    return first[None] if all(map(first.equal, others)) else torch.stack(factors)


def _merge_factors(
    terms: list[_Term], recipe: Recipe, rank: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Returns the merged A and B of one matrix."""
    weights = [term.weight for term in terms]
    loras = [term.lora for term in terms]
    scales = [weight * lora.scale for weight, lora in terms]
    if recipe.needs_equal_ranks:
        roots = [math.sqrt(abs(scale)) for scale in scales]
        signed = list(map(math.copysign, roots, scales))
        return (
            _combine([lora.a for lora in loras], signed, recipe, generator),
            _combine([lora.b for lora in loras], roots, recipe, generator),
        )
    if recipe.strategy.endswith("_svd"):
        deltas = [(lora.b @ lora.a).mul_(lora.scale) for lora in loras]
        return _truncate(_combine(deltas, weights, recipe, generator), rank)

    a = torch.cat([scale * lora.a for scale, lora in zip(scales, loras, strict=True)])
    b = torch.cat([lora.b for lora in loras], dim=1)
    if recipe.strategy == "cat":
        return a, b
    # The sum has a low rank, so its SVD follows from that of a much smaller matrix.
    basis, small = torch.linalg.qr(b)
    a, b = _truncate(small @ a, rank)
    return a, basis @ b


def _combine(
    tensors: list[Tensor], weights: list[float], recipe: Recipe, generator: torch.Generator
) -> Tensor:
    """Prunes tensors and takes their weighted sum, or for TIES their mean where the signs agree."""
    pruned = [_prune(tensor, recipe, generator) for tensor in tensors]
    factors = torch.tensor(weights).view(-1, 1, 1)
    combined = torch.empty(pruned[0].shape)
    num_rows = max(_COMBINED_ELEMENTS // combined.shape[1], 1)
    for start in range(0, len(combined), num_rows):
        rows = slice(start, start + num_rows)
        stacked = torch.stack([tensor[rows] for tensor in pruned])
        weighted = stacked * factors
        if "ties" in recipe.strategy:
            agrees = _agrees_with_majority(stacked, recipe)
            combined[rows] = (weighted * agrees).sum(dim=0) / agrees.sum(dim=0).clamp(min=1)
        else:
            combined[rows] = weighted.sum(dim=0)
    return combined


def _agrees_with_majority(stacked: Tensor, recipe: Recipe) -> Tensor:
    """Returns 1 where a member has the majority's sign, and otherwise 0. A draw is positive."""
    signs = stacked.sign()
    votes = stacked if recipe.majority_sign_method == "total" else signs
    majority = (votes.sum(dim=0).sign() + 0.5).sign()
    return (signs * majority).clamp(min=0)


def _prune(tensor: Tensor, recipe: Recipe, generator: torch.Generator) -> Tensor:
    """Keeps a fraction `density` of the elements: random ones for DARE, or else the largest."""
    if recipe.density is None or recipe.density == 1:
        return tensor
    if recipe.strategy.startswith("dare"):
        kept = torch.rand(tensor.shape, generator=generator) < recipe.density
        return torch.where(kept, tensor / recipe.density, 0)
    return _keep_largest(tensor, int(recipe.density * tensor.numel()))


def _keep_largest(tensor: Tensor, count: int) -> Tensor:
    """Zeroes all but the `count` elements of the largest magnitude."""
    if count >= _ELEMENTS_PER_EXTRA:
        # A threshold is far quicker than `topk`, but also keeps all elements that equal it.
        values = tensor.numpy()
        magnitudes = np.abs(values).ravel()
        num_dropped = len(magnitudes) - count
        magnitudes.partition(num_dropped)
        threshold = magnitudes[num_dropped]
        num_extra = np.count_nonzero(magnitudes[:num_dropped] == threshold)
        if num_extra <= count // _ELEMENTS_PER_EXTRA:
            return torch.from_numpy(values * ((values >= threshold) | (values <= -threshold)))
    flat = tensor.flatten()
    largest = flat.abs().topk(count, sorted=False).indices  # which breaks ties as PEFT does
    return torch.zeros_like(flat).scatter_(0, largest, flat[largest]).view(tensor.shape)


def _truncate(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Returns A and B of the matrix's best approximation at this rank.

    As in PEFT, A has the right singular vectors, and B has the singular values."""
    _refuse_overflow(matrix)
    b, a = project(matrix, leading_vectors(matrix, rank))
    basis, small = torch.linalg.qr(b)
    core = small @ a
    _refuse_overflow(core)
    left, values, right = torch.linalg.svd(core, full_matrices=False)
    return right, basis @ (left * values)


def _refuse_overflow(matrix: Tensor) -> None:
    if not is_finite(matrix):
        raise AdapterError("the weights of the merge are too large for float32")
