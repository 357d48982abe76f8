"""A family's `describe` checks its config, with no weights at hand, and says how to build it."""

from collections.abc import Callable

from lorabay.models.builder import Build
from lorabay.models.config import Config
from lorabay.models.families import gemma, gpt2, granite, llama, mistral, olmo3, phi3, qwen, smollm3

# By `model_type`.
FAMILIES: dict[str, Callable[[Config], Build]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "ministral": mistral.describe,
    "ministral3": mistral.describe_ministral_3,
    "mistral3": mistral.describe_3_without_vision,
    "qwen2": qwen.describe_2,
    "qwen3": qwen.describe_3,
    "gemma2": gemma.describe_2,
    "gemma3_text": gemma.describe_3,
    "gemma3": gemma.describe_3_without_vision,
    "phi3": phi3.describe,
    "smollm3": smollm3.describe,
    "olmo3": olmo3.describe,
    "granite": granite.describe,
    "gpt2": gpt2.describe,
}
