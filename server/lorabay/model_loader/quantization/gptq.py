"""GPTQ and AWQ, which differ in how they pack the same three tensors."""

import torch
from torch import Tensor

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.quantization.base import (
    CheckpointQuantization,
    MatrixShape,
    read_g_idx,
    refuse,
    runs,
    unpack,
)
from lorabay.model_loader.quantization.verdicts import PACKED_INTEGERS, check_settings
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.ops.quantized import Encoding, QuantizedWeight

# Where each of eight successive values lies in one of AWQ's words.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class _PackedIntegers(CheckpointQuantization):
    def __init__(self, config: ConfigDict) -> None:
        # GPTQModel's `dynamic` and AutoRound's `extra_config` give modules settings of their own.
        overrides = [
            each for key in ("dynamic", "extra_config") for each in (config.get(key) or {}).values()
        ]
        overrides = [each for each in overrides if int((config | each)["bits"]) < 16]
        check_settings(PACKED_INTEGERS, config, *overrides)
        settings = [config, *(config | each for each in overrides)]
        for each in settings:
            if "int" not in (kind := str(each.get("data_type") or "int")) or "mx" in kind:
                raise refuse(f"the data_type {kind}", "only int is")
        self._bits = {int(each["bits"]) for each in settings}
        self._sizes = {each.get("group_size", -1) for each in settings}

    def tensor_names(self, weight: str) -> list[str]:
        module = weight.removesuffix(".weight")
        return [f"{module}.{name}" for name in ("qweight", "qzeros", "scales", "g_idx")]


class Gptq(_PackedIntegers):
    name = "gptq"

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self._format = str(config.get("checkpoint_format") or config.get("format") or "gptq")
        if others := self._bits - {4, 8}:
            raise refuse(f"{min(others)}-bit GPTQ", "only 4 and 8 bits are")
        if self._format not in ("gptq", "gptq_v2"):
            raise refuse(f"GPTQ in the format {self._format}")
        self.weight_bits = config["bits"] + 32 / max(config.get("group_size", -1), 32)

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        if (name := f"{module}.qweight") not in tensors:
            return None
        outputs, inputs = shape
        found = tensors.shape(name)[0]
        bits = next((n for n in self._bits if -(-inputs * n // 32) == found), min(self._bits))
        packed = tensors.read_raw(name, (-(-inputs * bits // 32), outputs), torch.int32)
        scales, zeros = _scales_and_zeros(tensors, module, outputs, bits)
        if self._format == "gptq":  # which stores each less 1, with any borrow from the next
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        g_idx = read_g_idx(tensors, f"{module}.g_idx", inputs, len(scales))
        return QuantizedWeight(
            encoding=Encoding(bits, rounding=scales.dtype),
            codes=unpack(packed.T, bits)[:, :inputs],
            scales=scales.T.float(),
            zeros=unpack(zeros, bits).T[:outputs],
            g_idx=runs(name, inputs, len(scales), self._sizes) if g_idx is None else g_idx,
        )


class Awq(_PackedIntegers):
    name = "awq"

    def __init__(self, config: ConfigDict) -> None:
        config = {"bits": 4, "group_size": 128} | config
        super().__init__(config)
        if others := self._bits - {4}:
            raise refuse(f"{min(others)}-bit AWQ", "only 4 bits are")
        for key in ("version", "format", "checkpoint_format"):
            if (value := str(config.get(key) or "gemm").lower()) != "gemm":
                raise refuse(f"AWQ's {key} {value}", "only gemm is")
        if str(config.get("backend")).lower() == "llm-awq":
            raise refuse("AWQ's backend llm-awq", "only gemm is")
        self.weight_bits = 4 + 48 / max(config["group_size"], 32)
        self.skipped = list(config.get("modules_to_not_convert") or ())

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        if (name := f"{module}.qweight") not in tensors:
            return None
        outputs, inputs = shape
        packed = tensors.read_raw(name, (inputs, -(-outputs // 8)), torch.int32)
        scales, zeros = _scales_and_zeros(tensors, module, outputs, 4)
        g_idx = read_g_idx(tensors, f"{module}.g_idx", inputs, len(scales))

        def by_output(words: Tensor) -> Tensor:
            codes = unpack(words.T[..., None])[..., _AWQ_NIBBLES]
            return codes.mT.flatten(0, 1)[:outputs]

        return QuantizedWeight(
            encoding=Encoding(4, rounding=scales.dtype),
            codes=by_output(packed),
            scales=scales.T.float(),
            zeros=by_output(zeros),
            g_idx=runs(name, inputs, len(scales), self._sizes) if g_idx is None else g_idx,
        )


def _scales_and_zeros(
    tensors: CheckpointTensors, module: str, outputs: int, bits: int
) -> tuple[Tensor, Tensor]:
    groups = tensors.shape(f"{module}.scales")[0]
    zeros = tensors.read_raw(f"{module}.qzeros", (groups, -(-outputs * bits // 32)), torch.int32)
    return tensors.read(f"{module}.scales", (groups, outputs)), zeros
