"""Judges an adapter by its tensors' names and shapes, before any of them is read."""

import math
from collections import defaultdict

import torch

from lorabay.adapters.convert.patches import expect_shape, vocab_size, weight_shape
from lorabay.adapters.formats.base import Shapes
from lorabay.adapters.formats.expert_layouts import one_expert
from lorabay.adapters.formats.keys import is_training_state, parse_key
from lorabay.adapters.formats.peft_adapter import PeftModule
from lorabay.layers.target_modules import SCORE_NAMES, TargetModules
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import Patch
from lorabay.utils.errors import AdapterError, abridge
from lorabay.utils.module_names import canonical_name


def min_packed_bytes(shapes: Shapes, target_modules: TargetModules, format: WeightFormat) -> int:
    """The bytes that the adapter takes at least. Refuses saved weights that cannot fit the model.

    Rows that the base model has are not counted, since they may turn out to be unchanged."""
    return (
        _lora_size(shapes, target_modules, format)
        + _new_numbers(shapes, target_modules) * format.dtype.itemsize
    )


def _lora_size(shapes: Shapes, target_modules: TargetModules, format: WeightFormat) -> int:
    experts = min((site.num_experts for site in target_modules if site.num_experts), default=0)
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


def _new_numbers(shapes: Shapes, target_modules: TargetModules) -> int:
    """The numbers in the rows of added tokens, and in a classifier's head."""
    weights = _saved_weights(shapes, target_modules)
    modules = {name: PeftModule([], private_weight=weight) for name, weight in weights.items()}
    if target_modules.is_tied:
        for own, other in (
            (target_modules.embed_tokens, target_modules.lm_head),
            (target_modules.lm_head, target_modules.embed_tokens),
        ):
            modules.setdefault(own.name, modules.get(other.name, PeftModule([])))
    size = vocab_size(modules, target_modules)
    count = 0
    for site in (site for site in target_modules if site.name in modules):
        if (weight := modules[site.name].saved_weight) is None:
            continue
        if site is target_modules.score:
            count += weight.numel()
        elif site.kind in ("linear", "embedding", "norm"):
            shape = weight_shape(site, target_modules, size)
            expect_shape(site, "weight", weight, shape[::-1] if site.transposed else shape)
            count += max(0, weight.numel() - math.prod(site.shape))
    return count


def _saved_weights(shapes: Shapes, target_modules: TargetModules) -> dict[str, torch.Tensor]:
    """The largest weight that is saved whole for each target module, as a tensor without data."""
    known = {site.name for site in target_modules}
    weights: dict[str, torch.Tensor] = {}
    stray = []
    for text, shape in shapes.items():
        key = None if ".lora_" in text or is_training_state(text) else parse_key(text)
        if not key or key.role != "weight" or 0 in shape:
            continue
        name = target_modules.find(key.usual_module)
        if name in known:
            weight = torch.empty(shape, device="meta")
            weights[name] = max(weight, weights.get(name, weight), key=torch.numel)
        # Experts and heads are refused later, with the reason why they do not fit.
        elif not (
            target_modules.is_unused(name)
            or ".experts" in name
            or canonical_name(name) in SCORE_NAMES
        ):
            stray.append(text)
    if stray:
        raise AdapterError(f"the base model has no module for {abridge(stray)}")
    return weights
