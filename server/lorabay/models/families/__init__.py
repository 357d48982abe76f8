"""A family's `describe` checks its config, with no weights at hand, and says how to build it."""

from collections.abc import Callable

from lorabay.models.builder import Build
from lorabay.models.config import Config
from lorabay.models.families import (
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

# By `model_type`.
FAMILIES: dict[str, Callable[[Config], Build]] = {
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
