"""A family's `build` reads its config, and makes its layers. Defaults are transformers'."""

from collections.abc import Callable

from lorabay.models.builder import Builder
from lorabay.models.config import Config
from lorabay.models.decoder import Decoder
from lorabay.models.families import gemma, gpt2, llama, mistral, phi3, qwen

# By `model_type`.
FAMILIES: dict[str, Callable[[Config, Builder], Decoder]] = {
    "llama": llama.build,
    "mistral": mistral.build,
    "qwen2": qwen.build_2,
    "qwen3": qwen.build_3,
    "gemma2": gemma.build_2,
    "gemma3_text": gemma.build_3,
    "gemma3": gemma.build_3_without_vision,
    "phi3": phi3.build,
    "gpt2": gpt2.build,
}
