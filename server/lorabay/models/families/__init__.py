"""A family's `describe` checks its config, with no weights at hand, and says how to build it."""

from collections.abc import Callable

from lorabay.models.builder import Build
from lorabay.models.config import Config
from lorabay.models.families import gemma, gpt2, llama, mistral, phi3, qwen

# By `model_type`.
FAMILIES: dict[str, Callable[[Config], Build]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "ministral": mistral.describe,
    "qwen2": qwen.describe_2,
    "qwen3": qwen.describe_3,
    "gemma2": gemma.describe_2,
    "gemma3_text": gemma.describe_3,
    "gemma3": gemma.describe_3_without_vision,
    "phi3": phi3.describe,
    "gpt2": gpt2.describe,
}
