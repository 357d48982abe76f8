"""A family's `describe` checks its config, with no weights at hand, and says how to build it."""

from collections.abc import Callable
from typing import Any

from loguru import logger

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.hf_config import HFConfig, pooling_architecture, read_hf_config
from lorabay.model_loader.quantization.base import Quantization
from lorabay.models import (
    bert,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral,
    olmo3,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from lorabay.models.builder import BuildModel
from lorabay.utils.errors import StartupError

# By `model_type`.
MODEL_REGISTRY: dict[str, Callable[[HFConfig], BuildModel]] = {
    "llama": llama.describe,
    "idefics3": llama.describe_smolvlm,
    "smolvlm": llama.describe_smolvlm,
    "mistral": mistral.describe,
    "ministral": mistral.describe,
    "ministral3": mistral.describe_ministral_3,
    "mistral3": mistral.describe_3_without_vision,
    "mixtral": mistral.describe_mixtral,
    "qwen2": qwen.describe_2,
    "qwen3": qwen.describe_3,
    "qwen3_moe": qwen.describe_3_moe,
    "qwen2_vl": qwen.describe_2_vl,
    "qwen2_5_vl": qwen.describe_2_vl,
    "qwen3_vl": qwen.describe_3_vl,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe,
    "qwen3_5": qwen3_5.describe_wrapped,
    "qwen3_5_moe": qwen3_5.describe_wrapped,
    "gemma2": gemma.describe_2,
    "gemma3_text": gemma.describe_3,
    "gemma3": gemma.describe_3_wrapped,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "gemma4": gemma4.describe_without_vision,
    "gemma4_unified": gemma4.describe_without_vision,
    "gpt_oss": gpt_oss.describe,
    "phi3": phi3.describe,
    "smollm3": smollm3.describe,
    "olmo3": olmo3.describe,
    "granite": granite.describe,
    "gpt2": gpt2.describe,
    "bert": bert.describe,
    "roberta": bert.describe_roberta,
    "xlm-roberta": bert.describe_roberta,
}


def describe_model(config: HFConfig) -> BuildModel:
    """Has the config's family check it, and returns the function that builds the model."""
    return MODEL_REGISTRY[config.model_type](config)


def select_impl(
    config_dict: ConfigDict,
    quantization: Quantization,
    *,
    model_impl: str,
    with_defaults: Callable[[ConfigDict], ConfigDict],
) -> Any:
    """Returns an `HFConfig` if a native family runs the model, or else transformers' config."""
    has_family = config_dict["model_type"] in MODEL_REGISTRY
    if model_impl == "native" or (model_impl == "auto" and has_family):
        try:
            config = read_hf_config(config_dict, MODEL_REGISTRY, with_defaults)
            describe_model(config)  # refuses what the family does not implement
            return config
        except StartupError as error:
            if model_impl == "native":
                raise
            logger.warning("Trying transformers, since the native family cannot: {}", error)
    if quantization.name:
        raise StartupError(
            f"{quantization.name} weights need a native family, and transformers runs this model"
        )
    if architecture := pooling_architecture(config_dict):
        raise StartupError(
            f"architecture {architecture!r} needs a native family, as it does not generate text"
        )
    from lorabay.models.transformers import loading

    return loading.read_config(config_dict)
