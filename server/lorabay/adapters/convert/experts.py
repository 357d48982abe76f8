"""Fits LoRA on experts, in any of its `layouts`, to the base model's sites of experts."""

import math
from collections import defaultdict
from dataclasses import replace

import torch

from lorabay.adapters.formats.config import AdapterConfig
from lorabay.adapters.formats.expert_layouts import is_reversed, one_expert
from lorabay.adapters.formats.peft_adapter import LoraWeights, PeftModule
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.utils.errors import AdapterError
from lorabay.utils.files import ADAPTER_CONFIG


def gather(
    modules: dict[str, PeftModule], config: AdapterConfig, target_modules: TargetModules
) -> dict[str, PeftModule]:
    """Leaves one module for each site of experts, whose factors lie as those of a `Patch` do."""
    by_name = {site.name: site for site in target_modules if site.num_experts}
    others: dict[str, PeftModule] = {}
    apart: dict[str, dict[int, PeftModule]] = defaultdict(dict)
    for name, module in modules.items():
        if (expert := one_expert(name)) and (site := by_name.get(target_modules.find(expert.site))):
            if expert.number in apart[site.name] or site.name in modules:
                raise AdapterError(f"tensor {module.keys[0]} contradicts another for its expert")
            apart[site.name][expert.number] = module
        else:
            others[name] = module
    together = {name: module for name, module in others.items() if name in by_name}
    loras = {name: _only_lora(name, module) for name, module in together.items()}
    fused = [(by_name[name], loras[name]) for name in together if together[name].layout == "fused"]
    if fused and _are_reversed(fused, config):
        loras |= {site.name: replace(lora, a=lora.b.mT, b=lora.a.mT) for site, lora in fused}
    loras |= {name: _stack(by_name[name], experts) for name, experts in apart.items()}
    for name, lora in loras.items():
        site = by_name[name]
        _expect(site, lora, [(site.num_experts,), (1,)])
        # Megatron puts the gate's outputs first in every model, and exports B as it is.
        is_stacked = name in together and together[name].layout == "stacked"
        is_interleaved = site.interleaved and not is_stacked
        others[name] = PeftModule([], _gate_first(lora) if is_interleaved else lora)
    return others


def _only_lora(name: str, module: PeftModule) -> LoraWeights:
    if module.magnitude is not None:
        raise AdapterError(f"it has DoRA on {name}, and experts take only plain LoRA")
    if module.bias is not None or (module.lora and module.lora.bias is not None):
        raise AdapterError(f"it has a bias for {name}, and experts take only plain LoRA")
    saved = module.private_weight, module.shared_weight, module.trainable_tokens
    if not module.lora or module.is_embedding or any(each is not None for each in saved):
        raise AdapterError(f"it saves the weights of {name}, and experts take only plain LoRA")
    return module.lora


def _are_reversed(fused: list[tuple[TargetModule, LoraWeights]], config: AdapterConfig) -> bool:
    """One release of PEFT saved them all, so any matrix that is not square tells."""
    for site, lora in fused:
        outputs, inputs = site.shape
        if outputs != inputs:
            return (lora.a.shape[-1], lora.b.shape[-2]) == (outputs, inputs)
    site = fused[0][0]
    if (verdict := is_reversed(config, site.transposed)) is None:
        raise AdapterError(
            f"{site.name} is square, so only peft_version in {ADAPTER_CONFIG} could tell whether "
            "its product is transposed; set that to the release of PEFT that trained it"
        )
    return verdict


def _stack(site: TargetModule, experts: dict[int, PeftModule]) -> LoraWeights:
    """Zeros fill in for an expert that has a smaller rank than the others, or no LoRA."""
    if (last := max(experts)) >= site.num_experts:
        raise AdapterError(
            f"it has LoRA on expert {last} of {site.name}, which has {site.num_experts}"
        )
    loras = {number: _only_lora(site.name, module) for number, module in experts.items()}
    for lora in loras.values():
        _expect(site, lora, [()])
    (outputs, inputs), first = site.shape, loras[min(loras)]
    rank = max(lora.rank for lora in loras.values())
    a, b = torch.zeros(site.num_experts, rank, inputs), torch.zeros(site.num_experts, outputs, rank)
    for number, lora in loras.items():
        # A site has one scale. Any other is shared between the factors, as a merge would do.
        root = math.sqrt(abs(ratio := lora.scale / first.scale))
        a[number, : lora.rank] = lora.a.float() * math.copysign(root, ratio)
        b[number, :, : lora.rank] = lora.b.float() * root
    return LoraWeights(a, b, first.scale)


def _gate_first(lora: LoraWeights) -> LoraWeights:
    """Reorders outputs that alternate between gate and up."""
    return replace(lora, b=torch.cat([lora.b[:, ::2], lora.b[:, 1::2]], dim=1))


def _expect(site: TargetModule, lora: LoraWeights, fronts: list[tuple[int, ...]]) -> None:
    outputs, inputs = site.shape
    factors = ("A", lora.a, (lora.rank, inputs)), ("B", lora.b, (outputs, lora.rank))
    for what, tensor, each in factors:
        if tensor.shape not in [(*front, *each) for front in fronts]:
            raise AdapterError(
                f"the LoRA {what} of {site.name} has shape {list(tensor.shape)}, but this base "
                f"model needs {[*fronts[0], *each]}; was it trained on another?"
            )
