"""Parses the names of an adapter's tensors.

`save_pretrained` writes one form. A trainer that saves a state dict itself leaves in the adapter's
name and its own wrappers, and may leave out PEFT's prefix."""

import re
from typing import NamedTuple

from lorabay.utils.module_names import LEGACY_BUFFERS, strip_wrappers

PREFIX = "base_model.model."
# The roles of a module's LoRA tensors, with which their keys end.
LORA_A = "lora_A.weight"
LORA_B = "lora_B.weight"
EMBEDDING_A = "lora_embedding_A"
EMBEDDING_B = "lora_embedding_B"
MAGNITUDE = "lora_magnitude_vector"
_PREFIXES = re.compile(rf"^(module\.|pretrained_model\.|{re.escape(PREFIX)})+")
_ADAPTER_NAME = re.compile(
    r"\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta"
    r"|modules_to_save)\.(?!weight$|bias$)([^.]+)"
)
_KEY = re.compile(
    r"(?P<module>(?:(?!lora_).)+?)"
    r"(?P<wrappers>(?:\.(?:base_layer|token_adapter|modules_to_save|original_module))*)"
    r"\.(?P<role>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector(?:\.weight)?|trainable_tokens_delta|weight|bias)"
)
_TINKER_HEAD = re.compile(r"(.*\.)?unembed_tokens")
_EXPERT_PARAMETER = re.compile(r"\.experts\.(.*\.)?(gate_up|up|down)_proj(_bias)?$")
_VALUE_HEAD = re.compile(r"(^|\.)(v_head|value_head)\.")
_TRAINING_STATE = re.compile(
    r"\.(lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original)(\.|$)"
    r"|\.original_module\.(?!weight$|bias$)"  # the parts of a module that a copy replaces
)


class Key(NamedTuple):
    module: str
    wrappers: str  # PEFT's, such as ".base_layer"
    role: str  # such as "lora_A.weight"
    adapter: str | None  # the adapter's name, which only a raw state dict has

    @property
    def standard_module(self) -> str:
        """The module's name, with Tinker's name for the head replaced by transformers'."""
        return "lm_head" if _TINKER_HEAD.fullmatch(self.module) else self.module

    def as_saved(self, module: str) -> str:
        """Returns the key that `save_pretrained` would write if the module had this name."""
        return f"{PREFIX}{module}{self.wrappers.replace('.modules_to_save', '')}.{self.role}"


def parse_key(raw_key: str) -> Key | None:
    """Splits a tensor's name into its parts, or returns None if it is not one of PEFT's."""
    raw_key = _PREFIXES.sub("", strip_wrappers(raw_key))
    adapter_name = _ADAPTER_NAME.search(raw_key)
    if not (match := _KEY.fullmatch(_ADAPTER_NAME.sub(r".\1", raw_key))):
        return None
    module = match["module"].replace(".modules_to_save.", ".")
    return Key(module, match["wrappers"], match["role"], adapter_name[2] if adapter_name else None)


def is_training_state(key: str) -> bool:
    return bool(_TRAINING_STATE.search(key))


def is_parameter_of_experts(key: str) -> bool:
    return bool(_EXPERT_PARAMETER.search(key))


def is_ignorable(key: str) -> bool:
    """Returns whether a tensor is saved along with adapters, but has no effect on their output."""
    return bool(_VALUE_HEAD.search(key) or LEGACY_BUFFERS.search(key))
