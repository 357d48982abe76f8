"""Reads GPTQ and AWQ, which differ in how they pack the same three tensors."""

import torch
from torch import Tensor

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.quantization.base import (
    CheckpointQuantization,
    MatrixShape,
    packed_length,
    read_g_idx,
    refuse,
    scale_indices,
    unpack,
)
from lorabay.model_loader.quantization.verdicts import PACKED_INTEGERS, check_settings
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.ops.quantized import Encoding, QuantizedWeight

# The nibble of an int32 word in which AWQ stores each of eight successive codes.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class _PackedIntegers(CheckpointQuantization):
    def __init__(self, config: ConfigDict) -> None:
        # GPTQModel's `dynamic` and AutoRound's `extra_config` give modules settings of their own.
        overrides = []
        for key in ("dynamic", "extra_config"):
            for override in (config.get(key) or {}).values():
                if int((config | override)["bits"]) < 16:
                    overrides.append(override)
        check_settings(PACKED_INTEGERS, config, *overrides)
        all_settings = [config, *(config | override for override in overrides)]
        for settings in all_settings:
            data_type = str(settings.get("data_type") or "int")
            if "int" not in data_type or "mx" in data_type:
                raise refuse(f"the data_type {data_type}", "only int is")
        self._bits = {int(settings["bits"]) for settings in all_settings}
        self._group_sizes = {settings.get("group_size", -1) for settings in all_settings}

    def tensor_names(self, weight: str) -> list[str]:
        module = weight.removesuffix(".weight")
        return [f"{module}.{name}" for name in ("qweight", "qzeros", "scales", "g_idx")]


class Gptq(_PackedIntegers):
    name = "gptq"

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self._format = str(config.get("checkpoint_format") or config.get("format") or "gptq")
        if unsupported_bits := self._bits - {4, 8}:
            raise refuse(f"{min(unsupported_bits)}-bit GPTQ", "only 4 and 8 bits are")
        if self._format not in ("gptq", "gptq_v2"):
            raise refuse(f"GPTQ in the format {self._format}")
        self.weight_bits = config["bits"] + 32 / max(config.get("group_size", -1), 32)

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        name = f"{module}.qweight"
        if name not in tensors:
            return None
        outputs, inputs = shape
        num_words = tensors.shape(name)[0]
        fitting = (bits for bits in self._bits if packed_length(inputs, bits) == num_words)
        bits = next(fitting, min(self._bits))
        packed = tensors.read_raw(name, (packed_length(inputs, bits), outputs), torch.int32)
        scales, zeros = _scales_and_zeros(tensors, module, outputs, bits)
        if self._format == "gptq":  # v1 subtracts 1 from each zero, with borrows across the word
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        g_idx = read_g_idx(tensors, f"{module}.g_idx", inputs, len(scales))
        if g_idx is None:
            g_idx = scale_indices(name, inputs, len(scales), self._group_sizes)
        return QuantizedWeight(
            encoding=Encoding(bits, rounding=scales.dtype),
            codes=unpack(packed.T, bits)[:, :inputs],
            scales=scales.T.float(),
            zeros=unpack(zeros, bits).T[:outputs],
            g_idx=g_idx,
        )


class Awq(_PackedIntegers):
    name = "awq"

    def __init__(self, config: ConfigDict) -> None:
        config = {"bits": 4, "group_size": 128} | config
        super().__init__(config)
        if unsupported_bits := self._bits - {4}:
            raise refuse(f"{min(unsupported_bits)}-bit AWQ", "only 4 bits are")
        for key in ("version", "format", "checkpoint_format"):
            value = str(config.get(key) or "gemm").lower()
            if value != "gemm":
                raise refuse(f"AWQ's {key} {value}", "only gemm is")
        if str(config.get("backend")).lower() == "llm-awq":
            raise refuse("AWQ's backend llm-awq", "only gemm is")
        self.weight_bits = 4 + 48 / max(config["group_size"], 32)
        self.skipped = list(config.get("modules_to_not_convert") or ())

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        name = f"{module}.qweight"
        if name not in tensors:
            return None
        outputs, inputs = shape
        packed = tensors.read_raw(name, (inputs, packed_length(outputs, 4)), torch.int32)
        scales, zeros = _scales_and_zeros(tensors, module, outputs, 4)
        g_idx = read_g_idx(tensors, f"{module}.g_idx", inputs, len(scales))
        if g_idx is None:
            g_idx = scale_indices(name, inputs, len(scales), self._group_sizes)

        def unpack_outputs(words: Tensor) -> Tensor:
            codes = unpack(words.T[..., None])[..., _AWQ_NIBBLES]
            return codes.mT.flatten(0, 1)[:outputs]

        return QuantizedWeight(
            encoding=Encoding(4, rounding=scales.dtype),
            codes=unpack_outputs(packed),
            scales=scales.T.float(),
            zeros=unpack_outputs(zeros),
            g_idx=g_idx,
        )


def _scales_and_zeros(
    tensors: CheckpointTensors, module: str, outputs: int, bits: int
) -> tuple[Tensor, Tensor]:
    groups = tensors.shape(f"{module}.scales")[0]
    zeros = tensors.read_raw(
        f"{module}.qzeros", (groups, packed_length(outputs, bits)), torch.int32
    )
    return tensors.read(f"{module}.scales", (groups, outputs)), zeros
