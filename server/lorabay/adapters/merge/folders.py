"""Merges saved adapters into a folder that PEFT loads."""

import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor

from lorabay.adapters import weights
from lorabay.adapters.keys import PREFIX
from lorabay.adapters.merge.arithmetic import Member, merge
from lorabay.adapters.merge.recipe import Recipe
from lorabay.adapters.saved import Lora, Saved, read_saved
from lorabay.errors import AdapterError
from lorabay.files import VOCABULARY_FILES
from lorabay.spellings import stem

_INHERITED = (
    "base_model_name_or_path", "revision", "task_type", "fan_in_fan_out", "bias",
    "modules_to_save", "trainable_token_indices",
)  # fmt: skip


def merge_folders(folders: Sequence[tuple[str, Path]], recipe: Recipe, out: Path) -> int:
    """`folders` has each adapter's name and files. Returns the largest rank of the result."""
    spellings: dict[str, str] = {}  # by stem, so that all spell a module as the first does
    adapters = [(name, _read(name, folder, spellings)) for name, folder in folders]
    tensors = _common_rest(adapters)
    members = [
        Member(name, {key: module.lora for key, module in saved.modules.items() if module.lora})
        for name, saved in adapters
    ]
    loras = merge(members, recipe)
    embeddings = {
        key for _, saved in adapters for key, m in saved.modules.items() if m.is_embedding
    }
    has_bias = any(lora.bias is not None for lora in loras.values())
    if has_bias and embeddings:
        raise AdapterError("PEFT cannot load lora_bias together with LoRA on an embedding")
    for module, lora in loras.items():
        for role, tensor in _roles(lora, module in embeddings, has_bias).items():
            if not weights.is_finite(tensor):
                raise AdapterError("the weights of the merge are too large for float32")
            tensors[f"{PREFIX}{module}.{role}"] = tensor

    [(rank, _)] = Counter(lora.rank for lora in loras.values()).most_common(1)
    others = {f"^{re.escape(key)}": lora.rank for key, lora in loras.items() if lora.rank != rank}
    first = adapters[0][1].config.fields
    LoraConfig(
        r=rank,
        lora_alpha=rank,
        rank_pattern=others,
        alpha_pattern=others,
        target_modules=list(loras),
        lora_bias=has_bias,
        inference_mode=True,
        **{key: first[key] for key in _INHERITED if key in first},
    ).save_pretrained(out)
    owned = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(owned, out / weights.FILES[0], {"format": "pt"})
    for file in VOCABULARY_FILES:
        if found := [folder / file for _, folder in folders if (folder / file).is_file()]:
            (out / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(found[0], out / file)
    return max(lora.rank for lora in loras.values())


def _read(name: str, folder: Path, spellings: dict[str, str]) -> Saved:
    try:
        saved = read_saved(folder, find_module=lambda own: spellings.setdefault(stem(own), own))
    except AdapterError as error:
        raise AdapterError(f"cannot read {name!r}: {error}") from error
    if saved.config.use_dora:
        raise AdapterError(f"{name!r} uses DoRA, which cannot be merged")
    if any(module.is_parameter for module in saved.modules.values()):
        # Only the base model shows which way round such factors lie.
        raise AdapterError(f"{name!r} uses target_parameters, which only a server can merge")
    if not any(module.lora for module in saved.modules.values()):
        raise AdapterError(f"{name!r} has no LoRA tensors")
    return saved


def _common_rest(adapters: Sequence[tuple[str, Saved]]) -> dict[str, Tensor]:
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


def _roles(lora: Lora, is_embedding: bool, has_bias: bool) -> dict[str, Tensor]:
    if is_embedding:
        return {"lora_embedding_A": lora.a, "lora_embedding_B": lora.b}
    bias = torch.zeros(len(lora.b)) if lora.bias is None else lora.bias
    roles = {"lora_A.weight": lora.a, "lora_B.weight": lora.b}
    return roles | ({"lora_B.bias": bias} if has_bias else {})
