"""Merges saved adapters into a directory that PEFT loads."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file
from torch import Tensor

from lorabay.adapters import base_model
from lorabay.adapters.formats import registry, weights
from lorabay.adapters.formats.base_config import BaseModelConfig
from lorabay.adapters.formats.config import AdapterConfig
from lorabay.adapters.formats.expert_layouts import fuse, is_reversed, one_expert
from lorabay.adapters.formats.keys import PREFIX
from lorabay.adapters.formats.peft_adapter import (
    LoraWeights,
    PeftAdapter,
    PeftModule,
    build_peft_adapter,
    locate_tensors,
)
from lorabay.adapters.merge.arithmetic import Member, merge
from lorabay.adapters.merge.companions import common_companions
from lorabay.adapters.merge.recipe import Recipe
from lorabay.utils.errors import AdapterError
from lorabay.utils.module_names import canonical_name

if TYPE_CHECKING:
    from peft import LoraConfig

_INHERITED = (
    "base_model_name_or_path", "revision", "task_type", "fan_in_fan_out", "bias",
    "modules_to_save", "trainable_token_indices",
)  # fmt: skip


def merge_directories(
    directories: Sequence[tuple[str, Path]], recipe: Recipe, out: Path, model_id: str = ""
) -> int:
    """Writes the merge of some adapters to `out`, and returns its largest rank.

    `directories` has each adapter's name and directory. Without `model_id`, the base model is the
    one that the adapters' configs name."""
    # By canonical name, so that all members name a module as the first does.
    first_names: dict[str, str] = {}
    configs = [(name, _read_config(name, directory)) for name, directory in directories]
    model_id = _common_base_model(configs, model_id)
    base = BaseModelConfig.of_id(model_id)
    adapters = [
        (name, _read(name, directory, config, base, first_names))
        for (name, directory), (_, config) in zip(directories, configs, strict=True)
    ]
    companions = common_companions(adapters, model_id)
    tensors = _common_non_lora(adapters)
    first_modules = _first_modules(adapters)
    loras = merge([_as_member(name, adapter) for name, adapter in adapters], recipe)

    config = _merged_config(loras, first_modules, adapters[0][1].config)
    for module, lora in loras.items():
        peft_module = first_modules[module]
        owner = _peft_wrapper_name(module, loras) if peft_module.layout else module
        for role, tensor in _tensors_by_role(lora, peft_module, config.lora_bias).items():
            if not weights.is_finite(tensor):
                raise AdapterError("the weights of the merge are too large for float32")
            tensors[f"{PREFIX}{owner}.{role}"] = tensor

    config.save_pretrained(out, auto_mapping_dict=_custom_mapping(adapters))
    unshared = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(unshared, out / registry.SAFETENSORS.marker, {"format": "pt"})
    companions.write(out)
    return max(lora.rank for lora in loras.values())


def _as_member(name: str, adapter: PeftAdapter) -> Member:
    return Member(
        name, {key: module.lora for key, module in adapter.modules.items() if module.lora}
    )


def _merged_config(
    loras: dict[str, LoraWeights], first_modules: dict[str, PeftModule], first: AdapterConfig
) -> "LoraConfig":
    """Makes the config under which PEFT applies the merged factors at scale 1."""
    ranks = {}  # by the name that PEFT's patterns match
    parameters = []
    for name, lora in loras.items():
        module = first_modules[name]
        target = f"{name}.weight" if module.is_parameter else name
        ranks[target] = lora.rank
        if module.is_parameter or module.layout:
            parameters.append(target)

    has_bias = any(lora.bias is not None for lora in loras.values())
    if has_bias and (parameters or any(module.is_embedding for module in first_modules.values())):
        raise AdapterError("PEFT cannot load lora_bias with LoRA on an embedding or a parameter")
    [(default_rank, _)] = Counter(ranks.values()).most_common(1)
    rank_pattern = {
        f"^{re.escape(target)}": rank for target, rank in ranks.items() if rank != default_rank
    }
    from peft import LoraConfig  # takes seconds, which a refusal should not wait for

    return LoraConfig(
        r=default_rank,
        lora_alpha=default_rank,
        rank_pattern=rank_pattern,
        alpha_pattern=rank_pattern,
        target_modules=sorted(ranks.keys() - parameters),
        target_parameters=parameters or None,
        lora_bias=has_bias,
        inference_mode=True,
        **{key: first.fields[key] for key in _INHERITED if key in first.fields},
    )


def _read_config(name: str, directory: Path) -> AdapterConfig:
    try:
        return registry.read_config(directory)
    except AdapterError as error:
        raise AdapterError(f"cannot read {name!r}: {error}") from error


def _read(
    name: str,
    directory: Path,
    config: AdapterConfig,
    base: BaseModelConfig,
    first_names: dict[str, str],
) -> PeftAdapter:
    """Reads a member, and refuses the forms that cannot be merged without the base model."""
    try:
        located = locate_tensors(weights.read_weights(directory, base), config)
        module_names = {}
        for saved in located:
            canonical = canonical_name(saved.module)
            module_names[saved.module] = first_names.setdefault(canonical, saved.module)
        adapter = build_peft_adapter(directory, config, located, module_names)
    except AdapterError as error:
        raise AdapterError(f"cannot read {name!r}: {error}") from error
    if adapter.config.use_dora:
        raise AdapterError(f"{name!r} uses DoRA, which cannot be merged")
    if adapter.config.residual_init or adapter.config.invocation_tokens:
        raise AdapterError(
            f"{name!r} is an aLoRA, or uses PiSSA or OLoRA, which only a server can merge"
        )
    has_current_layout = all(
        is_reversed(adapter.config, transposed) is False for transposed in (False, True)
    )
    for key, module in adapter.modules.items():
        # Only the base model shows how the other layouts map to the one that PEFT loads.
        is_current = module.layout == "fused" and has_current_layout
        if one_expert(key) or (module.layout and not is_current):
            raise AdapterError(
                f"{name!r} has LoRA on experts that PEFT 0.19.1 or later did not save, which only "
                "a server can merge"
            )
    if not any(module.lora for module in adapter.modules.values()):
        raise AdapterError(f"{name!r} has no LoRA tensors")
    return adapter


def _common_base_model(configs: Sequence[tuple[str, AdapterConfig]], model_id: str) -> str:
    """Returns the base model's id. Refuses members that no one server would accept together."""
    named = [config.base_model for _, config in configs]
    for name, config in configs:
        for other in [model_id] if model_id else named:
            try:
                base_model.check(config.base_model, other)
            except AdapterError as error:
                raise AdapterError(f"cannot merge {name!r}: {error}") from error
    return model_id or next(filter(None, named), "")


def _custom_mapping(adapters: Sequence[tuple[str, PeftAdapter]]) -> dict[str, str] | None:
    """Returns the merge's `auto_mapping`, which keeps a member's custom model class."""
    for _, adapter in adapters:
        if adapter.config.custom_class:
            library, _, name = adapter.config.custom_class.rpartition(".")
            return {"base_model_class": name, "parent_library": library}
    mapping = adapters[0][1].config.fields.get("auto_mapping")
    if isinstance(mapping, dict) and "Classification" in str(mapping.get("base_model_class")):
        # Without a task_type, only this says what a saved head is for.
        return {key: mapping.get(key, "") for key in ("base_model_class", "parent_library")}
    return None


def _first_modules(adapters: Sequence[tuple[str, PeftAdapter]]) -> dict[str, PeftModule]:
    """Returns, for each module with LoRA, that of the first adapter which has it."""
    first_modules: dict[str, PeftModule] = {}
    for _, adapter in adapters:
        for key, module in adapter.modules.items():
            if not module.lora:
                continue
            first = first_modules.setdefault(key, module)
            # Only the base model shows whether a parameter's factors are transposed.
            if first.is_parameter != module.is_parameter:
                raise AdapterError(
                    f"only some of the adapters have {key} in target_parameters, so only a server "
                    "can merge them"
                )
    return first_modules


def _peft_wrapper_name(name: str, loras: dict[str, LoraWeights]) -> str:
    """Returns the name of PEFT's wrapper for a projection of experts.

    The wrapper of down_proj encloses the other."""
    experts, _, projection = name.rpartition(".")
    is_inner = projection != "down_proj" and f"{experts}.down_proj" in loras
    return f"{experts}.base_layer" if is_inner else experts


def _common_non_lora(adapters: Sequence[tuple[str, PeftAdapter]]) -> dict[str, Tensor]:
    """Returns the tensors besides LoRA's. They have no weighted sum, so they must agree."""
    tensors: dict[str, Tensor] = {}
    for _, adapter in adapters:
        tensors |= {key: tensor for key, tensor in adapter.tensors.items() if ".lora_" not in key}
    for name, adapter in adapters:
        for key, tensor in tensors.items():
            # PEFT saves the base's matrix only where an adapter targets it.
            default = tensor if key.endswith(".base_layer.weight") else None
            saved = adapter.tensors.get(key, default)
            if saved is None or not saved.float().equal(tensor.float()):
                raise AdapterError(
                    f"{name!r} differs from the others in {key}; only LoRA factors can be merged"
                )
    return tensors


def _tensors_by_role(
    lora: LoraWeights, peft_module: PeftModule, has_bias: bool
) -> dict[str, Tensor]:
    if peft_module.layout and peft_module.lora:
        num_experts = len(peft_module.lora.a)
        a, b = fuse(lora.a.expand(num_experts, -1, -1), lora.b.expand(num_experts, -1, -1))
        return {"lora_A.weight": a, "lora_B.weight": b}
    if peft_module.is_embedding:
        return {"lora_embedding_A": lora.a, "lora_embedding_B": lora.b}
    bias = torch.zeros(len(lora.b)) if lora.bias is None else lora.bias
    roles = {"lora_A.weight": lora.a, "lora_B.weight": lora.b}
    return roles | ({"lora_B.bias": bias} if has_bias else {})
