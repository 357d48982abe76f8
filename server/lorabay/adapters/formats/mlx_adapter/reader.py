"""Turns the tensors of an MLX-LM adapter into those that PEFT would save."""

import re
from collections.abc import Collection

from torch import Tensor

from lorabay.adapters.formats.base import TensorReader
from lorabay.adapters.formats.base_config import BaseModelConfig
from lorabay.adapters.formats.keys import EMBEDDING_A, EMBEDDING_B, LORA_A, LORA_B, MAGNITUDE
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import AdapterError, abridge
from lorabay.utils.files import ADAPTER_CONFIG
from lorabay.utils.module_names import canonical_name

# The text models whose linear layers MLX-LM loads with their values and order unchanged. In some
# others, such as Falcon-H1, it rescales them, and the same LoRA then means something else.
_MODEL_TYPES = frozenset({
    "apertus", "cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3_text",
    "gemma4_text", "gemma4_unified_text", "glm4", "gpt2", "gpt_oss", "granite", "granitemoehybrid",
    "helium", "lfm2", "llama", "ministral", "ministral3", "mistral", "mixtral", "olmo2", "olmo3",
    "olmoe", "phi", "phi3", "qwen2", "qwen2_5_vl_text", "qwen2_moe", "qwen2_vl_text", "qwen3",
    "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next", "qwen3_vl_text", "seed_oss",
    "smollm3", "stablelm", "starcoder2",
})  # fmt: skip
_MAX_NAME_LENGTH = 256
_LINEAR_ROLES = {"lora_a": LORA_A, "lora_b": LORA_B, "m": MAGNITUDE}
_EMBEDDING_ROLES = {"lora_a": EMBEDDING_A, "lora_b": EMBEDDING_B}
_TOKEN_EMBEDDINGS = ("embed_tokens", "wte")
_EMBEDDINGS = (*_TOKEN_EMBEDDINGS, "embed_tokens_per_layer", "wpe")
_EXPERTS = re.compile(r"\.(switch_mlp|experts\.switch_glu)\.")


class MLXAdapterReader(TensorReader):
    """Renames the tensors of a safetensors file, and transposes the factors of plain layers.

    The factors of experts already have the axes of the "stacked" layout."""

    def __init__(self, file: TensorReader, rank: int) -> None:
        self._file = file
        self._names = _names_by_key(file.shapes.keys())
        self.shapes = {}
        for key, name in self._names.items():
            shape = file.shapes[name]
            self.shapes[key] = shape[::-1] if len(shape) == 2 else shape
            # The trainer saves the config first, so the weights may still be an earlier run's.
            if name.endswith(".lora_b") and self.shapes[key][-1:] != [rank]:
                raise AdapterError(
                    f"{ADAPTER_CONFIG} has rank {rank}, but tensor {name} has shape {shape}"
                )

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        saved = self._file.read([self._names[key] for key in keys])
        tensors = {key: saved[self._names[key]] for key in keys}
        return {key: tensor.T if tensor.dim() == 2 else tensor for key, tensor in tensors.items()}

    def for_base_model(
        self, tensors: dict[str, Tensor], base: BaseModelConfig
    ) -> dict[str, Tensor]:
        if base.text.model_type not in _MODEL_TYPES:
            message = (
                f"MLX-LM's code for {base.text.model_type} is not known to arrange its weights as "
                "transformers' does"
            )
            refuse(Check.CUSTOM_CODE, AdapterError, message)
        if base.is_tied:
            tensors = _with_tied_head(tensors)
        return base.with_peft_keys(base.with_fused_mlps(tensors, may_add_ranks=True))


def _names_by_key(names: Collection[str]) -> dict[str, str]:
    """Gives each of the file's tensors its key, and refuses those that cannot be applied."""
    by_key: dict[str, str] = {}
    unknown = []
    for name in names:
        path, _, parameter = name.rpartition(".")
        if parameter not in _LINEAR_ROLES or len(name) > _MAX_NAME_LENGTH:
            unknown.append(name)
            continue
        module = _EXPERTS.sub(".experts.", canonical_name(path))
        roles = _EMBEDDING_ROLES if module in _EMBEDDINGS else _LINEAR_ROLES
        if parameter not in roles:
            raise AdapterError(
                f"it has DoRA on {path}, and MLX-LM's DoRA on an embedding is not supported: "
                "it normalises each token, where PEFT normalises each hidden dimension"
            )
        if (earlier := by_key.setdefault(f"{module}.{roles[parameter]}", name)) != name:
            raise AdapterError(f"tensors {earlier} and {name} are for the same module")
    if unknown:
        raise AdapterError(f"it has tensors that are not MLX-LM's LoRA or DoRA: {abridge(unknown)}")
    return by_key


def _with_tied_head(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds the embedding's LoRA to the head, since MLX-LM uses that one module as both."""
    if f"lm_head.{LORA_A}" in tensors:  # so its copy of the model had a head of its own
        return tensors
    for embedding in _TOKEN_EMBEDDINGS:
        a = tensors.get(f"{embedding}.{EMBEDDING_A}")
        b = tensors.get(f"{embedding}.{EMBEDDING_B}")
        if a is not None and b is not None:
            return tensors | {f"lm_head.{LORA_A}": b.t(), f"lm_head.{LORA_B}": a.t()}
    return tensors
