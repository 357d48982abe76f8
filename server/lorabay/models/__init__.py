"""Base models: each family is a description over the same layers."""

from lorabay.errors import StartError
from lorabay.models.builder import Builder
from lorabay.models.checkpoint import Checkpoint
from lorabay.models.decoder import Decoder
from lorabay.models.families import FAMILIES
from lorabay.ops.matrix import Format
from lorabay.parallel import ALONE, Group


def load(
    checkpoint: Checkpoint,
    format: Format,
    group: Group = ALONE,
    longest: int = 0,
) -> Decoder:
    """One shard's slice, for requests of up to `longest` tokens. With 0 it only fits adapters."""
    config = checkpoint.config
    if (family := config.get("model_type")) not in FAMILIES:
        raise StartError(f"model_type {family!r} is not supported, only {', '.join(FAMILIES)}")
    for architecture in config.get("architectures", []):
        if not architecture.endswith(("ForCausalLM", "ForConditionalGeneration", "Model")):
            raise StartError(f"architecture {architecture!r} does not generate text")
    for key in ("quantization_config", "quantization", "compression_config"):
        if quantisation := config.get(key):
            method = quantisation.get("quant_method", "an unnamed method")
            raise StartError(f"quantised models are not supported, and its {key} names {method}")
    return FAMILIES[family](config, Builder(checkpoint, format, group, longest))
