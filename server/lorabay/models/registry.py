"""Maps each `model_type` to its native family, and chooses between that and transformers."""

from collections.abc import Callable
from typing import Any, Protocol

from loguru import logger

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.hf_config import HFConfig, read_hf_config
from lorabay.model_loader.quantization.base import Quantization
from lorabay.models import (
    bert,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    granite4,
    llama,
    mistral,
    modernbert,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
    smolvlm,
)
from lorabay.models.builder import ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.utils.errors import StartupError


class ModelFamily(Protocol):
    """A native implementation. Its constructor checks a config, with no weights at hand."""

    def build(self, builder: ModelBuilder) -> Decoder:
        """Loads one shard's slice of the model."""


MODEL_REGISTRY: dict[str, Callable[[HFConfig], ModelFamily]] = {
    "llama": llama.LlamaFamily,
    "idefics3": smolvlm.SmolVLMFamily,
    "smolvlm": smolvlm.SmolVLMFamily,
    "mistral": mistral.MistralFamily,
    "ministral": mistral.MistralFamily,
    "ministral3": mistral.Ministral3Family,
    "mistral3": mistral.mistral3_family,
    "mixtral": mistral.MixtralFamily,
    "qwen2": qwen2.Qwen2Family,
    "qwen3": qwen3.Qwen3Family,
    "qwen3_moe": qwen3.Qwen3MoeFamily,
    "qwen2_vl": qwen2.Qwen2VLFamily,
    "qwen2_5_vl": qwen2.Qwen2VLFamily,
    "qwen3_vl": qwen3.Qwen3VLFamily,
    "qwen3_5_text": qwen3_5.Qwen35Family,
    "qwen3_5_moe_text": qwen3_5.Qwen35Family,
    "qwen3_5": qwen3_5.Qwen35MultimodalFamily,
    "qwen3_5_moe": qwen3_5.Qwen35MultimodalFamily,
    "gemma2": gemma.Gemma2Family,
    "gemma3_text": gemma.Gemma3Family,
    "gemma3": gemma.Gemma3MultimodalFamily,
    "gemma4_text": gemma4.Gemma4Family,
    "gemma4_unified_text": gemma4.Gemma4Family,
    "gemma4": gemma4.Gemma4MultimodalFamily,
    "gemma4_unified": gemma4.Gemma4MultimodalFamily,
    "gpt_oss": gpt_oss.GptOssFamily,
    "phi3": phi3.Phi3Family,
    "smollm3": smollm3.SmolLM3Family,
    "olmo3": olmo3.Olmo3Family,
    "granite": granite.GraniteFamily,
    "granitemoehybrid": granite4.Granite4Family,
    "gpt2": gpt2.GPT2Family,
    "bert": bert.BertFamily,
    "roberta": bert.RobertaFamily,
    "xlm-roberta": bert.RobertaFamily,
    "modernbert": modernbert.ModernBertFamily,
}


def family_of(config: HFConfig) -> ModelFamily:
    """Returns the native family for a config, or raises if the family cannot serve it."""
    return MODEL_REGISTRY[config.model_type](config)


def select_impl(config_dict: ConfigDict, quantization: Quantization, *, model_impl: str) -> Any:
    """Returns an `HFConfig` if a native family runs the model, or else transformers' config."""
    has_family = config_dict["model_type"] in MODEL_REGISTRY
    if model_impl == "native" or (model_impl == "auto" and has_family):
        try:
            config = read_hf_config(config_dict, MODEL_REGISTRY)
            family_of(config)  # refuses what the family does not implement
            return config
        except StartupError as error:
            if model_impl == "native":
                raise
            logger.warning("Trying transformers, since the native family cannot: {}", error)
    from lorabay.models.transformers import loading

    return loading.read_config(config_dict)
