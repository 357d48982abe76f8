"""Merges saved adapters into a directory that PEFT loads."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor

from lorabay.adapters import base_model
from lorabay.adapters.formats import registry, weights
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

_INHERITED = (
    "base_model_name_or_path", "revision", "task_type", "fan_in_fan_out", "bias",
    "modules_to_save", "trainable_token_indices",
)  # fmt: skip


def merge_directories(
    folders: Sequence[tuple[str, Path]], recipe: Recipe, out: Path, model_id: str = ""
) -> int:
    """`folders` has each adapter's name and files. Returns the largest rank of the result.

    Without `model_id`, the base model is the one that the adapters' configs name."""
    spellings: dict[str, str] = {}  # by stem, so that all spell a module as the first does
    adapters = [(name, _read(name, folder, spellings)) for name, folder in folders]
    companions = common_companions(adapters, _common_base_model(adapters, model_id))
    tensors = _common_rest(adapters)
    members = [
        Member(name, {key: module.lora for key, module in saved.modules.items() if module.lora})
        for name, saved in adapters
    ]
    forms = _common_forms(adapters)
    loras = merge(members, recipe)
    # As PEFT's patterns name them.
    targets = {key: f"{key}.weight" if forms[key].is_parameter else key for key in loras}
    parameters = [targets[key] for key in loras if forms[key].is_parameter or forms[key].layout]
    has_bias = any(lora.bias is not None for lora in loras.values())
    if has_bias and (parameters or any(form.is_embedding for form in forms.values())):
        raise AdapterError("PEFT cannot load lora_bias with LoRA on an embedding or a parameter")
    for module, lora in loras.items():
        owner = _wrapper(module, loras) if forms[module].layout else module
        for role, tensor in _roles(lora, forms[module], has_bias).items():
            if not weights.is_finite(tensor):
                raise AdapterError("the weights of the merge are too large for float32")
            tensors[f"{PREFIX}{owner}.{role}"] = tensor

    [(rank, _)] = Counter(lora.rank for lora in loras.values()).most_common(1)
    ranks = {targets[key]: lora.rank for key, lora in loras.items()}
    others = {f"^{re.escape(target)}": own for target, own in ranks.items() if own != rank}
    first = adapters[0][1].config.fields
    LoraConfig(
        r=rank,
        lora_alpha=rank,
        rank_pattern=others,
        alpha_pattern=others,
        target_modules=sorted(ranks.keys() - parameters),
        target_parameters=parameters or None,
        lora_bias=has_bias,
        inference_mode=True,
        **{key: first[key] for key in _INHERITED if key in first},
    ).save_pretrained(out, auto_mapping_dict=_custom_mapping(adapters))
    owned = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(owned, out / registry.SAFETENSORS.marker, {"format": "pt"})
    companions.write(out)
    return max(lora.rank for lora in loras.values())


def _read(name: str, folder: Path, spellings: dict[str, str]) -> PeftAdapter:
    try:
        config = registry.read_config(folder)
        located = locate_tensors(weights.read_weights(folder), config)
        module_names = {}
        for module in (tensor.module for tensor in located):
            module_names[module] = spellings.setdefault(canonical_name(module), module)
        saved = build_peft_adapter(folder, config, located, module_names)
    except AdapterError as error:
        raise AdapterError(f"cannot read {name!r}: {error}") from error
    if saved.config.use_dora:
        raise AdapterError(f"{name!r} uses DoRA, which cannot be merged")
    if saved.config.residual_init or saved.config.invocation_tokens:
        raise AdapterError(
            f"{name!r} is an aLoRA, or uses PiSSA or OLoRA, which only a server can merge"
        )
    is_current = all(is_reversed(saved.config, either) is False for either in (False, True))
    for key, module in saved.modules.items():
        # Only the base model shows how the other layouts map to the one that PEFT loads.
        if one_expert(key) or (module.layout and not (module.layout == "fused" and is_current)):
            raise AdapterError(
                f"{name!r} has LoRA on experts that PEFT 0.19.1 or later did not save, which only "
                "a server can merge"
            )
    if not any(module.lora for module in saved.modules.values()):
        raise AdapterError(f"{name!r} has no LoRA tensors")
    return saved


def _common_base_model(adapters: Sequence[tuple[str, PeftAdapter]], model_id: str) -> str:
    """Refuses members that no one server would accept together."""
    named = [saved.config.base_model for _, saved in adapters]
    for name, saved in adapters:
        for other in [model_id] if model_id else named:
            try:
                base_model.check(saved.config.base_model, other)
            except AdapterError as error:
                raise AdapterError(f"cannot merge {name!r}: {error}") from error
    return model_id or next(filter(None, named), "")


def _custom_mapping(adapters: Sequence[tuple[str, PeftAdapter]]) -> dict[str, str] | None:
    """A merge needs the custom class of model that one of its members was trained with."""
    for _, saved in adapters:
        if saved.config.custom_class:
            library, _, name = saved.config.custom_class.rpartition(".")
            return {"base_model_class": name, "parent_library": library}
    mapping = adapters[0][1].config.fields.get("auto_mapping")
    if isinstance(mapping, dict) and "Classification" in str(mapping.get("base_model_class")):
        # Without a task_type, only this says what a saved head is for.
        return {key: mapping.get(key, "") for key in ("base_model_class", "parent_library")}
    return None


def _common_forms(adapters: Sequence[tuple[str, PeftAdapter]]) -> dict[str, PeftModule]:
    """For each module with LoRA, the first adapter's."""
    forms: dict[str, PeftModule] = {}
    for _, saved in adapters:
        for key, module in saved.modules.items():
            # Only the base model shows which way round a parameter's factors lie.
            if module.lora and forms.setdefault(key, module).is_parameter != module.is_parameter:
                raise AdapterError(
                    f"only some of the adapters have {key} in target_parameters, so only a server "
                    "can merge them"
                )
    return forms


def _wrapper(name: str, loras: dict[str, LoraWeights]) -> str:
    """Of a projection of experts. That of down_proj lies around the other."""
    experts, _, projection = name.rpartition(".")
    is_inner = projection != "down_proj" and f"{experts}.down_proj" in loras
    return f"{experts}.base_layer" if is_inner else experts


def _common_rest(adapters: Sequence[tuple[str, PeftAdapter]]) -> dict[str, Tensor]:
    """The tensors besides LoRA's. They have no weighted sum, so must agree."""
    rest = {
        key: t for _, saved in adapters for key, t in saved.tensors.items() if ".lora_" not in key
    }
    for name, saved in adapters:
        for key, tensor in rest.items():
            # PEFT saves the base's matrix only where an adapter targets it.
            own = saved.tensors.get(key, tensor if key.endswith(".base_layer.weight") else None)
            if own is None or not own.float().equal(tensor.float()):
                raise AdapterError(
                    f"{name!r} differs from the others in {key}; only LoRA factors can be merged"
                )
    return rest


def _roles(lora: LoraWeights, form: PeftModule, has_bias: bool) -> dict[str, Tensor]:
    if form.layout and form.lora:
        a, b = fuse(*(f.expand(len(form.lora.a), -1, -1) for f in (lora.a, lora.b)))
        return {"lora_A.weight": a, "lora_B.weight": b}
    if form.is_embedding:
        return {"lora_embedding_A": lora.a, "lora_embedding_B": lora.b}
    bias = torch.zeros(len(lora.b)) if lora.bias is None else lora.bias
    roles = {"lora_A.weight": lora.a, "lora_B.weight": lora.b}
    return roles | ({"lora_B.bias": bias} if has_bias else {})
