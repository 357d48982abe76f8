"""A model's config.json. transformers supplies its defaults, and reads its older spellings."""

import re
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.ops import Activation
from lorabay.utils.errors import StartupError
from lorabay.utils.files import CONFIG

_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "Model", "WithLMHead", "Decoder")
_POOLING = ("ForMaskedLM", "ForPreTraining", "ForSequenceClassification", "ForTokenClassification")
# Each group is one function under several names.
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"), "gelu_tanh"),
    **dict.fromkeys(("gelu_fast", "gelu_accurate"), "gelu_tanh"),
}


class HFConfig(SimpleNamespace):
    """Has the attributes of transformers' config."""

    @staticmethod
    def of(fields: ConfigDict) -> "HFConfig":
        config = HFConfig(**fields)
        if text := fields.get("text_config"):
            config.text_config = HFConfig(**text)
        return config


def check_config(fields: ConfigDict) -> None:
    """Refuses what no implementation serves."""
    if not isinstance(kind := fields.get("model_type"), str):
        raise unsupported("model_type", kind)
    for architecture in fields.get("architectures") or []:
        if not architecture.endswith(_GENERATING + _POOLING):
            raise StartupError(
                f"architecture {architecture!r} neither generates, embeds nor classifies"
            )
    for level in (fields, fields.get("text_config") or {}):
        if level.get("is_causal") is False:
            raise unsupported("is_causal", False)


def pooling_architecture(fields: ConfigDict) -> str | None:
    """The model's class, if that generates nothing."""
    return next(
        (name for name in fields.get("architectures") or [] if name.endswith(_POOLING)), None
    )


def has_language_head(fields: ConfigDict) -> bool:
    """Whether the model's class has a head that generates text, as one that is not named may."""
    names = fields.get("architectures") or []
    return not names or any(re.search("ForCausalLM|Generation|LMHead", name) for name in names)


def read_hf_config(
    fields: ConfigDict,
    model_types: Collection[str],
    with_defaults: Callable[[ConfigDict], ConfigDict],
) -> HFConfig:
    """For a native family."""
    if (kind := fields["model_type"]) not in model_types:
        raise StartupError(f"model_type {kind!r} is not native, only {', '.join(model_types)}")
    try:
        return HFConfig.of(with_defaults(fields))
    except ValueError as error:
        raise StartupError(f"transformers cannot read the model's {CONFIG}: {error}") from error


def require(config: HFConfig, key: str, *supported: Any) -> None:
    """Refuses a feature that is not implemented. An absent or null field asks for none."""
    if (value := getattr(config, key, None)) is not None and value not in supported:
        raise unsupported(key, value)


def read_activation(config: HFConfig, key: str) -> Activation:
    require(config, key, *_ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, key)]


def unsupported(key: str, value: Any) -> StartupError:
    return StartupError(f"{key} = {value!r} in the model's {CONFIG} is not supported")
