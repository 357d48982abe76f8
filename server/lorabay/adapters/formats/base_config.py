"""Describes the base model to the formats whose tensors depend on it.

llama.cpp and MLX-LM have their own implementations of each model. The config of the base model
tells how their modules correspond to transformers'."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lorabay.adapters.formats.keys import LORA_A, LORA_B, MAGNITUDE, PREFIX
from lorabay.model_loader.config_defaults import with_defaults
from lorabay.model_loader.hf_config import HFConfig
from lorabay.model_loader.model_config import ModelConfig
from lorabay.utils.errors import AdapterError, StartupError

_DECODER_PATHS = {
    "gpt2": "transformer",
    "idefics3": "model.text_model",
    "smolvlm": "model.text_model",
}


class BaseModelConfig:
    """The base model's config. It is read only once an adapter needs it."""

    def __init__(self, read_hf_config: Callable[[], Any]) -> None:
        self._read_hf_config = read_hf_config

    @staticmethod
    def of_id(model_id: str) -> "BaseModelConfig":
        """Describes a model that has not been opened, and fetches nothing but its config."""
        return BaseModelConfig(lambda: _fetch_hf_config(model_id))

    @cached_property
    def _hf_config(self) -> Any:
        return self._read_hf_config()

    @property
    def text(self) -> Any:
        """transformers' config of the text model."""
        return getattr(self._hf_config, "text_config", None) or self._hf_config

    @property
    def is_tied(self) -> bool:
        return bool(getattr(self._hf_config, "tie_word_embeddings", False))

    def with_peft_keys(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turns keys that start with canonical names into those that PEFT saves for this model."""
        default = "model" if self.text is self._hf_config else "model.language_model"
        decoder = _DECODER_PATHS.get(self._hf_config.model_type, default)
        return {
            PREFIX + (key if key.startswith("lm_head.") else f"{decoder}.{key}"): tensor
            for key, tensor in tensors.items()
        }

    def with_fused_mlps(self, tensors: dict[str, Tensor], may_add_ranks: bool) -> dict[str, Tensor]:
        """Restores Granite 4's `shared_mlp`, which llama.cpp and MLX-LM split into a Llama MLP.

        Gate and up become one module. Unless they share A, that has the sum of their ranks."""
        if self.text.model_type != "granitemoehybrid":
            return tensors
        fused = {
            key.replace(".mlp.down_proj.", ".shared_mlp.output_linear."): tensor
            for key, tensor in tensors.items()
        }
        for layer in range(self.text.num_hidden_layers):
            gate = _pop_lora(fused, f"layers.{layer}.mlp.gate_proj")
            up = _pop_lora(fused, f"layers.{layer}.mlp.up_proj")
            if gate or up:
                for role, tensor in _fuse_gate_and_up(gate, up, may_add_ranks).items():
                    fused[f"layers.{layer}.shared_mlp.input_linear.{role}"] = tensor
        if fused.keys() != tensors.keys() and any(".shared_mlp." in key for key in tensors):
            raise AdapterError("it has tensors for both mlp and shared_mlp")
        return fused


def _fetch_hf_config(model_id: str) -> HFConfig:
    advice = "its format needs the base model's config; name that model in --model-id"
    if not model_id:
        raise AdapterError(advice)
    try:
        model = ModelConfig(model_id, lambda config, _: HFConfig.of(with_defaults(config)))
    except (StartupError, ValueError) as error:
        raise AdapterError(f"{advice} ({error})") from error
    hf_config: HFConfig = model.hf_config
    return hf_config


def _pop_lora(tensors: dict[str, Tensor], module: str) -> dict[str, Tensor]:
    """Removes a module's tensors and returns them by role, if it has both factors."""
    keys = {role: f"{module}.{role}" for role in (LORA_A, LORA_B, MAGNITUDE)}
    if keys[LORA_A] not in tensors or keys[LORA_B] not in tensors:
        return {}
    return {role: tensors.pop(key).float() for role, key in keys.items() if key in tensors}


def _fuse_gate_and_up(
    gate: dict[str, Tensor], up: dict[str, Tensor], may_add_ranks: bool
) -> dict[str, Tensor]:
    trained = gate or up
    untrained = {LORA_A: trained[LORA_A], LORA_B: torch.zeros_like(trained[LORA_B])}
    gate = gate or untrained
    up = up or untrained
    if gate[LORA_A].equal(up[LORA_A]):
        a = gate[LORA_A]
        b = torch.cat([gate[LORA_B], up[LORA_B]])
    elif may_add_ranks:
        a = torch.cat([gate[LORA_A], up[LORA_A]])
        b = torch.block_diag(gate[LORA_B], up[LORA_B])
    else:
        raise AdapterError(
            "it has separate LoRAs for gate and up, which are one module in the base model; "
            "was it trained on another?"
        )
    fused = {LORA_A: a, LORA_B: b}
    if MAGNITUDE in gate or MAGNITUDE in up:
        if MAGNITUDE not in gate or MAGNITUDE not in up:
            raise AdapterError("it has DoRA on only one of gate and up, which the base model fuses")
        fused[MAGNITUDE] = torch.cat([gate[MAGNITUDE], up[MAGNITUDE]])
    return fused
