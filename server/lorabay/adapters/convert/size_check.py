"""Estimates an adapter's size from its tensors' names and shapes, before any of them is read."""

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
from lorabay.ops.patch import factor_bytes
from lorabay.utils.errors import AdapterError, abridge
from lorabay.utils.module_names import canonical_name


def min_packed_bytes(shapes: Shapes, target_modules: TargetModules, format: WeightFormat) -> int:
    """Returns a lower bound on the packed size. Refuses saved weights that cannot fit the model.

    Rows that the base model has are not counted, since they may turn out to be unchanged."""
    return (
        _lora_bytes(shapes, target_modules, format)
        + _num_new_elements(shapes, target_modules) * format.dtype.itemsize
    )


def _lora_bytes(shapes: Shapes, target_modules: TargetModules, format: WeightFormat) -> int:
    num_experts = min(
        (target.num_experts for target in target_modules if target.num_experts), default=0
    )
    sizes: dict[str, int] = defaultdict(int)
    for key, a_shape in shapes.items():
        b_key = key.replace("lora_A", "lora_B").replace("embedding_A", "embedding_B")
        b_shape = shapes.get(b_key, [])
        if b_key != key and len(a_shape) == len(b_shape) in (2, 3) and a_shape[-2] == b_shape[-1]:
            size = factor_bytes(tuple(a_shape), tuple(b_shape), format)
            # Where experts are saved separately, each takes as much as the largest.
            if num_experts and (expert := one_expert(key.partition(".lora_")[0])):
                key = expert.module
                size *= num_experts
            sizes[key] = max(sizes[key], size)
    return sum(sizes.values())


def _num_new_elements(shapes: Shapes, target_modules: TargetModules) -> int:
    """Counts the elements in the rows of added tokens, and in a classifier's head."""
    weights = _saved_weights(shapes, target_modules)
    modules = {name: PeftModule([], private_weight=weight) for name, weight in weights.items()}
    if target_modules.is_tied:
        pair = (target_modules.embed_tokens.name, target_modules.lm_head.name)
        for name, tied_name in (pair, pair[::-1]):
            modules.setdefault(name, modules.get(tied_name, PeftModule([])))
    num_tokens = vocab_size(modules, target_modules)
    count = 0
    for target in target_modules:
        weight = modules[target.name].saved_weight if target.name in modules else None
        if weight is None:
            continue
        if target is target_modules.score:
            count += weight.numel()
        elif target.kind in ("linear", "embedding", "norm"):
            shape = weight_shape(target, target_modules, num_tokens)
            expect_shape(target, "weight", weight, shape[::-1] if target.transposed else shape)
            count += max(0, weight.numel() - math.prod(target.shape))
    return count


def _saved_weights(shapes: Shapes, target_modules: TargetModules) -> dict[str, torch.Tensor]:
    """Returns the largest weight that is saved whole for each target module, as a meta tensor."""
    target_names = {target.name for target in target_modules}
    weights: dict[str, torch.Tensor] = {}
    unknown = []
    for raw_key, shape in shapes.items():
        key = None if ".lora_" in raw_key or is_training_state(raw_key) else parse_key(raw_key)
        if not key or key.role != "weight" or 0 in shape:
            continue
        name = target_modules.find(key.standard_module)
        if name in target_names:
            weight = torch.empty(shape, device="meta")
            weights[name] = max(weight, weights.get(name, weight), key=torch.numel)
        # Experts and heads are refused later, with the reason why they do not fit.
        elif not (
            target_modules.is_unused(name)
            or ".experts" in name
            or canonical_name(name) in SCORE_NAMES
        ):
            unknown.append(raw_key)
    if unknown:
        raise AdapterError(f"the base model has no module for {abridge(unknown)}")
    return weights
