"""The memory that a model will take, from its config alone."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorabay.models.builder import Build, Builder
from lorabay.models.cache import PagedSpec, StateSpec
from lorabay.models.description import Description
from lorabay.models.quantization.base import Quantization, Role
from lorabay.models.sites import Sites
from lorabay.models.tensors import Part, Tensors
from lorabay.models.weights import Weights
from lorabay.ops.matrix import Format
from lorabay.parallel import ALONE


@dataclass(frozen=True)
class Estimate:
    parameters: int
    weight_bytes: int
    context_length: int
    token_bytes: int | None = None  # of the cache. None where only running the model would tell
    state_bytes: int = 0  # of each request
    passed_bytes: int = 0  # what lies behind windows at the context's end, and so is not kept


def estimate(description: Description, dtype: torch.dtype) -> Estimate:
    """Builds the model out of tensors that have only shapes."""
    if description.build:
        return _native(description.build, description.quantization, dtype, description.generates)
    return _through_transformers(description.config, dtype)


class _Shapes(Tensors):
    """Counts what is read. Only vectors have values, since a family may need them as numbers."""

    parameters = 0

    def read(self, name: str, shape: tuple[int, ...], part: Part = ()) -> Tensor:
        self.parameters += math.prod(shape)
        return (torch.ones(shape) if len(shape) == 1 else torch.empty(shape, device="meta"))[part]


def _native(
    build: Build, quantization: Quantization, dtype: torch.dtype, generates: bool
) -> Estimate:
    weights = Weights(shapes := _Shapes([]), Quantization(), dtype)
    model = build(Builder(weights, Format(dtype, False, torch.device("meta")), ALONE, generates))
    size = shapes.parameters * dtype.itemsize - _saving(model.sites, quantization, dtype)
    heads = [spec.heads for spec in model.cache_specs if isinstance(spec, PagedSpec)]
    context, token_bytes, passed_bytes = model.context_length, 0, 0
    for each in heads:
        token_bytes += (own := 2 * each.num_kv_heads * each.head_dim * dtype.itemsize)
        passed_bytes += own * max(context - (each.window or context), 0)
    states = sum(spec.elements for spec in model.cache_specs if isinstance(spec, StateSpec))
    state_bytes = states * torch.float32.itemsize
    return Estimate(shapes.parameters, size, context, token_bytes, state_bytes, passed_bytes)


def _saving(sites: Sites, quantization: Quantization, dtype: torch.dtype) -> int:
    """The bytes that quantising saves."""
    saved = 0.0
    for site in sites:
        is_half = site.experts and site.name.endswith((".gate_proj", ".up_proj"))
        if site.kind == "norm" or is_half or (site is sites.head and sites.is_tied):
            continue
        role: Role = "experts" if site.experts else "projection"
        if site.kind == "embedding" or site is sites.head:
            role = "vocabulary"
        if bits := quantization.bits(site.name, role):
            saved += math.prod(site.shape) * max(site.experts, 1) * (dtype.itemsize - bits / 8)
    return int(saved)


@torch.no_grad()
def _through_transformers(config: Any, dtype: torch.dtype) -> Estimate:
    from lorabay.models.generic.loading import context_length, empty_module
    from lorabay.models.generic.longrope import follow_requests
    from lorabay.models.generic.stepping import Stepping

    module = empty_module(config).to(dtype).eval()
    count, context = module.num_parameters(), context_length(config, follow_requests(module))
    sizes = count, count * dtype.itemsize, context
    # A pass that depends on values, as routing to experts may, cannot run.
    with suppress(Exception):
        specs = Stepping(module, "in chunks", is_told_positions=True).cache_specs()
        token_bytes = sum(spec.token_bytes for spec in specs)
        state_bytes = sum(spec.state_bytes for spec in specs)
        # As in batches. The last of the specs belong to no layer, so they outnumber the windows.
        layers = zip(specs, _windows(config), strict=False)
        passed = (spec.token_bytes * max(context - w, 0) for spec, w in layers if w)
        return Estimate(*sizes, token_bytes, state_bytes, sum(passed))
    return Estimate(*sizes)


def _windows(config: Any) -> list[int | None]:
    from transformers import DynamicCache

    return [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers]
