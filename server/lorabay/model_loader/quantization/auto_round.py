"""Reads AutoRound's `quant_method`, whose tensors are packed as GPTQ's or AWQ's."""

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.quantization.base import CheckpointQuantization, refuse
from lorabay.model_loader.quantization.gptq import Awq, Gptq

NAME = "auto-round"
# For each `packing_format`, the class that reads it and the `format` that the class expects.
_PACKINGS: dict[str, tuple[type[Gptq | Awq], str]] = {
    **dict.fromkeys(("auto", "auto_round:gptq", "auto_round:auto_gptq"), (Gptq, "gptq")),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), (Gptq, "gptq_v2")),
    **dict.fromkeys(("auto_round:awq", "auto_round:auto_awq"), (Awq, "gemm")),
}


def read_auto_round(config: ConfigDict) -> CheckpointQuantization:
    """Restates the config as that of the format in which the tensors are packed."""
    # Before `packing_format`, `backend` named the packing.
    packing = config.get("packing_format") or config.get("backend") or "auto"
    if packing not in _PACKINGS:
        raise refuse(f"AutoRound's packing_format {packing}", "only GPTQ's and AWQ's are")
    bits = config.get("act_bits") or 16
    if bits < 16:  # layers that quantise their activations store other tensors
        raise refuse(f"AutoRound's {bits}-bit activations")
    format_class, format = _PACKINGS[packing]
    quantization = format_class(config | {"format": format, "checkpoint_format": None})
    quantization.name = NAME
    return quantization
