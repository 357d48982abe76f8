"""Reads and checks a model's config.json."""

import re
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from lorabay.model_loader.config_defaults import ConfigDict, with_defaults
from lorabay.ops import Activation
from lorabay.utils.errors import StartupError
from lorabay.utils.files import CONFIG
from lorabay.utils.imports import import_config_validators

# The suffixes of the class names in `architectures`.
_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "Model", "WithLMHead", "Decoder")
_POOLING = ("ForMaskedLM", "ForPreTraining", "ForSequenceClassification", "ForTokenClassification")
# transformers has several names for each function.
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
}


class HFConfig(SimpleNamespace):
    """Holds the fields of transformers' config as plain attributes, for a native family."""

    @staticmethod
    def of(config_dict: ConfigDict) -> "HFConfig":
        config = HFConfig(**config_dict)
        if text_config := config_dict.get("text_config"):
            config.text_config = HFConfig(**text_config)
        return config

    def replace(self, **changes: Any) -> "HFConfig":
        """Returns a copy with some fields changed."""
        return HFConfig(**vars(self) | changes)


def check_config(config_dict: ConfigDict) -> None:
    """Refuses a config that neither a native family nor transformers can serve."""
    model_type = config_dict.get("model_type")
    if not isinstance(model_type, str):
        raise unsupported("model_type", model_type)
    for architecture in config_dict.get("architectures") or []:
        if not architecture.endswith(_GENERATING + _POOLING):
            raise StartupError(
                f"architecture {architecture!r} neither generates, embeds nor classifies"
            )
    for level in (config_dict, config_dict.get("text_config") or {}):
        # The field makes a decoder bidirectional. ModernBERT always is, and a config may say so.
        if level.get("is_causal") is False and model_type != "modernbert":
            raise unsupported("is_causal", False)


def pooling_architecture(config_dict: ConfigDict) -> str | None:
    """Returns the name of the model's class, if that class does not generate."""
    for architecture in config_dict.get("architectures") or []:
        if architecture.endswith(_POOLING):
            return str(architecture)
    return None


def has_language_head(config_dict: ConfigDict) -> bool:
    """Returns whether the model's class has an LM head, or the config names no class."""
    names = config_dict.get("architectures") or []
    return not names or any(re.search("ForCausalLM|Generation|LMHead", name) for name in names)


def read_hf_config(config_dict: ConfigDict, model_types: Collection[str]) -> HFConfig:
    """Completes a config for a native family, which must be among `model_types`."""
    model_type = config_dict["model_type"]
    if model_type not in model_types:
        raise StartupError(
            f"model_type {model_type!r} is not native, only {', '.join(model_types)}"
        )
    if model_type == "llama":
        import_config_validators()
    try:
        return HFConfig.of(with_defaults(config_dict))
    except ValueError as error:
        raise StartupError(f"transformers cannot read the model's {CONFIG}: {error}") from error


def read_text_config(config: HFConfig) -> HFConfig:
    """Returns a multimodal model's text config, with the tying of the outer model's head."""
    text_config: HFConfig = config.text_config
    text_config.tie_word_embeddings = config.tie_word_embeddings
    return text_config


def require(config: HFConfig, key: str, *supported: Any) -> None:
    """Refuses a field unless it is absent, null or one of the `supported` values."""
    value = getattr(config, key, None)
    if value is not None and value not in supported:
        raise unsupported(key, value)


def refuse(config: HFConfig, key: str) -> None:
    """Refuses a field unless it is absent or null."""
    require(config, key)


def read_activation(config: HFConfig, key: str) -> Activation:
    """Returns the activation function that a field names, or refuses it."""
    require(config, key, *_ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, key)]


def unsupported(key: str, value: Any) -> StartupError:
    """Returns the error that refuses a field's value."""
    return StartupError(f"{key} = {value!r} in the model's {CONFIG} is not supported")
