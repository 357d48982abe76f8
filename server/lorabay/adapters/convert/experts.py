"""Converts LoRA on experts, in any of the `expert_layouts`, for the base model's fused experts."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch

from lorabay.adapters.formats.config import AdapterConfig
from lorabay.adapters.formats.expert_layouts import is_reversed, one_expert
from lorabay.adapters.formats.peft_adapter import LoraWeights, PeftModule
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.utils.errors import AdapterError
from lorabay.utils.files import ADAPTER_CONFIG


def convert_experts(
    modules: Mapping[str, PeftModule], config: AdapterConfig, target_modules: TargetModules
) -> dict[str, PeftModule]:
    """Returns the modules, with one for each projection of a layer's experts.

    The factors of those are laid out as in a `Patch`."""
    targets = {target.name: target for target in target_modules if target.num_experts}
    converted: dict[str, PeftModule] = {}
    separate: dict[str, dict[int, PeftModule]] = defaultdict(dict)  # by projection and expert
    for name, module in modules.items():
        expert = one_expert(name)
        projection = target_modules.find(expert.module) if expert else ""
        if expert and projection in targets:
            if expert.number in separate[projection] or projection in modules:
                raise AdapterError(f"tensor {module.keys[0]} contradicts another for its expert")
            separate[projection][expert.number] = module
        else:
            converted[name] = module

    layouts = {name: module.layout for name, module in converted.items() if name in targets}
    loras = {name: _only_lora(name, converted[name]) for name in layouts}
    fused = [(targets[name], loras[name]) for name in layouts if layouts[name] == "fused"]
    if fused and _are_reversed(fused, config):
        for target, lora in fused:
            loras[target.name] = replace(lora, a=lora.b.mT, b=lora.a.mT)
    for name, experts in separate.items():
        loras[name] = _stack(targets[name], experts)

    for name, lora in loras.items():
        target = targets[name]
        _check_shapes(target, lora, leading_axes=[(target.num_experts,), (1,)])
        # Megatron puts the gate's outputs first in every model, and exports B as it is.
        is_interleaved = target.interleaved and layouts.get(name) != "stacked"
        converted[name] = PeftModule([], _gate_first(lora) if is_interleaved else lora)
    return converted


def _only_lora(name: str, module: PeftModule) -> LoraWeights:
    """Returns a module's LoRA, and refuses anything else that is saved for it."""
    if module.magnitude is not None:
        raise AdapterError(f"it has DoRA on {name}, and experts take only plain LoRA")
    if module.bias is not None or (module.lora and module.lora.bias is not None):
        raise AdapterError(f"it has a bias for {name}, and experts take only plain LoRA")
    saved = module.private_weight, module.shared_weight, module.trainable_tokens
    if not module.lora or module.is_embedding or any(part is not None for part in saved):
        raise AdapterError(f"it saves the weights of {name}, and experts take only plain LoRA")
    return module.lora


def _are_reversed(fused: list[tuple[TargetModule, LoraWeights]], config: AdapterConfig) -> bool:
    """Returns whether A has the outputs and B the inputs.

    One release of PEFT saved all the factors, so any matrix that is not square shows it."""
    for target, lora in fused:
        outputs, inputs = target.shape
        if outputs != inputs:
            return (lora.a.shape[-1], lora.b.shape[-2]) == (outputs, inputs)
    target = fused[0][0]
    if (by_version := is_reversed(config, target.transposed)) is None:
        raise AdapterError(
            f"{target.name} is square, so only peft_version in {ADAPTER_CONFIG} could tell whether "
            "its update is transposed; set that to the release of PEFT that trained it"
        )
    return by_version


def _stack(target: TargetModule, experts: dict[int, PeftModule]) -> LoraWeights:
    """Stacks the experts' factors. Zeros fill in for an expert with a smaller rank, or no LoRA."""
    if (last := max(experts)) >= target.num_experts:
        raise AdapterError(
            f"it has LoRA on expert {last} of {target.name}, which has {target.num_experts}"
        )
    loras = {number: _only_lora(target.name, module) for number, module in experts.items()}
    for lora in loras.values():
        _check_shapes(target, lora, leading_axes=[()])
    outputs, inputs = target.shape
    first = loras[min(loras)]
    rank = max(lora.rank for lora in loras.values())
    a = torch.zeros(target.num_experts, rank, inputs)
    b = torch.zeros(target.num_experts, outputs, rank)
    for number, lora in loras.items():
        # A patch has one scale. Any other is split between the factors, as a merge would do.
        ratio = lora.scale / first.scale
        root = math.sqrt(abs(ratio))
        a[number, : lora.rank] = lora.a.float() * math.copysign(root, ratio)
        b[number, :, : lora.rank] = lora.b.float() * root
    return LoraWeights(a, b, first.scale)


def _gate_first(lora: LoraWeights) -> LoraWeights:
    """Reorders outputs that alternate between gate and up."""
    return replace(lora, b=torch.cat([lora.b[:, ::2], lora.b[:, 1::2]], dim=1))


def _check_shapes(
    target: TargetModule, lora: LoraWeights, leading_axes: list[tuple[int, ...]]
) -> None:
    outputs, inputs = target.shape
    factors = ("A", lora.a, (lora.rank, inputs)), ("B", lora.b, (outputs, lora.rank))
    for factor, tensor, shape in factors:
        if tensor.shape not in [(*leading, *shape) for leading in leading_axes]:
            raise AdapterError(
                f"the LoRA {factor} of {target.name} has shape {list(tensor.shape)}, but this base "
                f"model needs {[*leading_axes[0], *shape]}; was it trained on another?"
            )
