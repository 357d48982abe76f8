"""The model families, each a description over the same layers."""

import torch

from lorabay.errors import StartError
from lorabay.models import gpt2, llama
from lorabay.models.builder import Builder
from lorabay.models.checkpoint import Checkpoint
from lorabay.models.decoder import Decoder

_FAMILIES = {"llama": llama.build, "gpt2": gpt2.build}


def load(checkpoint: Checkpoint, dtype: torch.dtype) -> Decoder:
    family = checkpoint.config.get("model_type")
    if family not in _FAMILIES:
        raise StartError(f"model_type {family!r} is not supported, only {' and '.join(_FAMILIES)}")
    checkpoint.config.require("quantization_config", None)
    return _FAMILIES[family](checkpoint.config, Builder(checkpoint, dtype))
