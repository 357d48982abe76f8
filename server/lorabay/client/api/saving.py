"""Writes a live PEFT model's adapter as PEFT itself would."""

import math
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils.constants import EMBEDDING_LAYER_NAMES
from transformers.modeling_utils import unwrap_model

from lorabay.utils.errors import UserError, abridge


def save_adapter(model: Any, tokenizer: Any, directory: Path, vocab_size: int) -> Path:
    """Saves the active adapter, and returns its directory. `vocab_size` is the served model's."""
    model = unwrap_model(getattr(model, "_orig_mod", model))
    model = getattr(model, "_orig_mod", model)  # torch.compile may lie outside DDP or within it
    if not isinstance(model, PeftModel):
        raise TypeError(f"expected a PeftModel or a directory, not a {type(model).__name__}")
    _check_model(model)
    # PEFT would ask the Hub each time whether the vocabulary has been resized. New tokens may also
    # lie in the rows that pad a vocabulary.
    has_new_tokens = model.config.get_text_config().vocab_size != vocab_size
    has_new_tokens |= tokenizer is not None
    targeted = {name.rpartition(".")[2] for name in model.targeted_module_names}
    [name] = model.active_adapters
    model.save_pretrained(
        str(directory),
        selected_adapters=[name],
        save_embedding_layers=has_new_tokens or not targeted.isdisjoint(EMBEDDING_LAYER_NAMES),
    )
    directory = directory if name == "default" else directory / name
    if model.peft_config[name].task_type in ("SEQ_CLS", "TOKEN_CLS"):
        model.config.save_pretrained(directory)  # for its labels
    if tokenizer is not None:
        tokenizer.save_pretrained(directory)
    return directory


def _check_model(model: Any) -> None:
    """Refuses a model whose outputs the saved adapter would not reproduce."""
    if len(names := model.active_adapters) != 1:
        raise UserError(f"the model has {len(names)} active adapters; choose one by `set_adapter`")
    if (config := model.peft_config[names[0]]).peft_type != "LORA":
        raise UserError(f"its peft_type is {config.peft_type.value}, and only LORA is supported")
    saved = {*model.peft_config, *(["bias"] if config.bias != "none" else [])}
    trained = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    if unsaved := [name for name in trained if saved.isdisjoint(name.split("."))]:
        raise UserError(
            f"{abridge(unsaved)} can be trained but is no part of the adapter; "
            "put it in `modules_to_save`"
        )
    for module_name, module in model.named_modules():
        if isinstance(module, LoraLayer):
            _check_layer(module_name, module, names[0])


def _check_layer(module_name: str, layer: Any, adapter: str) -> None:
    """Refuses a state of the live model that changes its outputs, but that PEFT does not save."""
    if merged := [name for name in layer.merged_adapters if name != adapter]:
        raise UserError(
            f"the adapter {merged[0]!r} is merged into {module_name}; call `unmerge_adapter` first"
        )
    if adapter not in layer.scaling:
        return
    rank = layer.r[adapter]
    divisor = math.sqrt(rank) if layer.use_rslora.get(adapter) else rank
    saved_scale = layer.lora_alpha[adapter] / divisor
    if not math.isclose(layer.scaling[adapter], saved_scale):
        raise UserError(
            f"the scale of {module_name} is {layer.scaling[adapter]:g}, but its config gives "
            f"{saved_scale:g}; undo the change, and scale the adapter with `MergedAdapters`"
        )
