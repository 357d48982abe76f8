"""Judges an adapter by its tensors' names and shapes, before any of them is read."""

import math
from collections import defaultdict

import torch

from lorabay.adapters.keys import is_training_state, parse_key
from lorabay.adapters.layouts import one_expert
from lorabay.adapters.patches import expect_shape, vocabulary_size, weight_shape
from lorabay.adapters.saved import Module
from lorabay.errors import AdapterError, abridge
from lorabay.models.sites import SCORE_NAMES, Sites
from lorabay.ops.matrix import Format
from lorabay.ops.patch import Patch
from lorabay.spellings import stem

Shapes = dict[str, list[int]]


def least_size(shapes: Shapes, sites: Sites, format: Format) -> int:
    """The bytes that the adapter takes at least. Refuses saved weights that cannot fit the model.

    Rows that the base model has are not counted, since they may turn out to be unchanged."""
    return _lora_size(shapes, sites, format) + _new_numbers(shapes, sites) * format.dtype.itemsize


def _lora_size(shapes: Shapes, sites: Sites, format: Format) -> int:
    experts = min((site.experts for site in sites if site.experts), default=0)
    sizes: dict[str, int] = defaultdict(int)
    for key, a in shapes.items():
        b = shapes.get(key.replace("lora_A", "lora_B").replace("embedding_A", "embedding_B"), [])
        if b is not a and len(a) == len(b) in (2, 3) and a[-2] == b[-1]:
            factors = torch.empty(a, device="meta"), torch.empty(b, device="meta")
            size = Patch(b[-2], 1.0, *factors).size(format)
            # Where experts are saved apart, each takes as much as the largest.
            if experts and (expert := one_expert(key.partition(".lora_")[0])):
                key, size = expert.site, experts * size
            sizes[key] = max(sizes[key], size)
    return sum(sizes.values())


def _new_numbers(shapes: Shapes, sites: Sites) -> int:
    """The numbers in the rows of added tokens, and in a classifier's head."""
    weights = _saved_weights(shapes, sites)
    modules = {name: Module([], private_weight=weight) for name, weight in weights.items()}
    if sites.is_tied:
        for own, other in ((sites.tokens, sites.head), (sites.head, sites.tokens)):
            modules.setdefault(own.name, modules.get(other.name, Module([])))
    size = vocabulary_size(modules, sites)
    count = 0
    for site in (site for site in sites if site.name in modules):
        if (weight := modules[site.name].own_weight) is None:
            continue
        if site is sites.score:
            count += weight.numel()
        elif site.kind in ("linear", "embedding", "norm"):
            shape = weight_shape(site, sites, size)
            expect_shape(site, "weight", weight, shape[::-1] if site.transposed else shape)
            count += max(0, weight.numel() - math.prod(site.shape))
    return count


def _saved_weights(shapes: Shapes, sites: Sites) -> dict[str, torch.Tensor]:
    """The largest weight that is saved whole for each target module, as a tensor without data."""
    known = {site.name for site in sites}
    weights: dict[str, torch.Tensor] = {}
    stray = []
    for text, shape in shapes.items():
        key = None if ".lora_" in text or is_training_state(text) else parse_key(text)
        if not key or key.role != "weight" or 0 in shape:
            continue
        name = sites.find(key.usual_module)
        if name in known:
            weight = torch.empty(shape, device="meta")
            weights[name] = max(weight, weights.get(name, weight), key=torch.numel)
        # Experts and heads are refused later, with the reason why they do not fit.
        elif not (sites.is_idle(name) or ".experts" in name or stem(name) in SCORE_NAMES):
            stray.append(text)
    if stray:
        raise AdapterError(f"the base model has no module for {abridge(stray)}")
    return weights
