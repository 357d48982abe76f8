"""Reads bitsandbytes' NF4 and FP4, and quantises to NF4."""

import json
import math
from collections.abc import Callable

import torch
from torch import Tensor

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.quantization.base import CheckpointQuantization, MatrixShape, refuse
from lorabay.model_loader.quantization.verdicts import BITSANDBYTES, check_settings
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.ops.quantized import Encoding, QuantizedWeight, uniform_g_idx
from lorabay.utils.errors import StartupError

_STATE = "quant_state.bitsandbytes__"
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


class BitsAndBytes(CheckpointQuantization):
    name = "bitsandbytes"
    weight_bits = 4.5
    suffixes = (
        ".absmax",
        ".quant_map",
        ".nested_absmax",
        ".nested_quant_map",
        f".{_STATE}nf4",
        f".{_STATE}fp4",
    )

    def __init__(self, config: ConfigDict) -> None:
        if not config.get("load_in_4bit", config.get("_load_in_4bit")):
            raise refuse("bitsandbytes' LLM.int8()", "serve the original with --quantize int8")
        check_settings(BITSANDBYTES, config)
        self.skipped = list(config.get("llm_int8_skip_modules") or ())

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        name = f"{module}.weight"

        def read_state(key: str) -> Tensor:
            return tensors.read_raw(f"{name}.{key}")

        for quant_type in ("nf4", "fp4"):
            if f"{name}.{_STATE}{quant_type}" in tensors:
                return _from_state(name, tensors.read_raw(name), read_state, quant_type, shape)
        return None


def quantize_nf4(weight: Tensor) -> QuantizedWeight:
    """Quantises with bitsandbytes itself, with QLoRA's double quantisation."""
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(weight.contiguous(), quant_type="nf4", compress_statistics=True)
    shape = weight.shape[0], weight.shape[1]
    return _from_state("a weight", packed, state.as_dict(packed=True).__getitem__, "nf4", shape)


def _from_state(
    name: str, packed: Tensor, read: Callable[[str], Tensor], quant_type: str, shape: MatrixShape
) -> QuantizedWeight:
    """Decodes a packed weight. `read` returns the tensors of its `quant_state`, by key."""
    outputs, inputs = shape
    state = json.loads(read(_STATE + quant_type).numpy().tobytes())
    if state["shape"] != list(shape):
        raise StartupError(f"{name} has shape {state['shape']}, but config.json implies {[*shape]}")
    scales = read("absmax")
    blocksize = state["blocksize"]
    if "nested_blocksize" in state:
        nested = read("nested_absmax")[uniform_g_idx(len(scales), state["nested_blocksize"])]
        scales = read("nested_quant_map")[scales.int()] * nested + state["nested_offset"]
    octets = packed.flatten().view(torch.uint8)
    codes = torch.stack([octets >> 4, octets & 15], dim=1).flatten()[: outputs * inputs]
    # A block may continue from one row into the next, so the group size must divide both.
    group_size = math.gcd(inputs, blocksize)
    block_of_group = uniform_g_idx(len(codes) // group_size, blocksize // group_size)
    return QuantizedWeight(
        encoding=Encoding(4, tuple(read("quant_map").tolist()), rounding=_DTYPES[state["dtype"]]),
        codes=codes.view(shape),
        scales=scales.float()[block_of_group].view(outputs, -1),
        g_idx=uniform_g_idx(inputs, group_size),
    )
