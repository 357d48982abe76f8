"""A model and adapters that are made up in memory. A tensor's name decides its values."""

import os
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.workload import DTYPE, Workload
from lorabay.adapters.convert.patches import ConvertedAdapter
from lorabay.adapters.loader import AdapterLoader
from lorabay.adapters.pool.packed import pack_adapter
from lorabay.adapters.pool.store import PackedAdapter
from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.model_loader.config_defaults import with_defaults
from lorabay.model_loader.hf_config import HFConfig
from lorabay.model_loader.quantization.base import MatrixShape, Quantization
from lorabay.model_loader.tensors import CheckpointTensors, TensorSlice
from lorabay.ops.patch import Patch
from lorabay.ops.quantized import Encoding, QuantizedWeight, uniform_g_idx
from lorabay.proto.shard_pb2 import TokenizerFiles
from lorabay.utils.memory import MappedBuffer

_SPREAD = 0.02
_GROUP_SIZE = 128


class RandomCheckpoint(Checkpoint):
    def __init__(self, workload: Workload) -> None:
        self.hf_config, self.commit = HFConfig.of(with_defaults(workload.config)), None
        self.config_dict, self.directory = workload.config, Path(os.devnull)
        self.weight_files = []
        self._workload, self.tensors = workload, _RandomTensors(workload.device)
        self.quantization = _RandomGptq(workload.device) if workload.is_4_bit else Quantization()

    def min_weight_bytes(self, dtype: torch.dtype) -> int:
        return 0

    def read_tokenizer_files(self, size: int) -> TokenizerFiles:
        return TokenizerFiles(vocab_size=size)

    def in_transformers(self) -> Any:
        """With quantised weights in floating point."""
        config, device = AutoConfig.for_model(**self._workload.config), self._workload.device
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=DTYPE)
        for name, tensor in model.state_dict().items():
            module, shape = name.removesuffix(".weight"), tuple(tensor.shape)
            if quantized := self.quantization.read(self.tensors, module, shape):
                tensor.copy_(replace(quantized, g_idx=quantized.g_idx.to(device)).dense())
            else:
                tensor.copy_(self.tensors.read(name, shape))
        return model.eval()


class _RandomTensors(CheckpointTensors):
    def __init__(self, device: str) -> None:
        super().__init__([])
        self._device = device

    def read(self, name: str, shape: tuple[int, ...], part: TensorSlice = ()) -> Tensor:
        return torch.ones(shape) if len(shape) == 1 else normal(name, shape, self._device)[part]


@dataclass
class _RandomGptq(Quantization):
    device: str
    name = "gptq"

    def read(
        self, tensors: CheckpointTensors, module: str, shape: MatrixShape
    ) -> QuantizedWeight | None:
        if not module.endswith("_proj"):
            return None
        (outputs, inputs), steps = shape, normal(module, shape, self.device) * (2.5 / _SPREAD)
        scales = normal(f"{module}.scales", (outputs, inputs // _GROUP_SIZE), self.device)
        return QuantizedWeight(
            encoding=Encoding(4),
            codes=(steps.round_().clamp_(-7, 7) + 8).byte(),
            scales=((1 + scales * 5) * (_SPREAD / 2.5)).float(),
            g_idx=uniform_g_idx(inputs, _GROUP_SIZE),
        )


def normal(name: str, shape: Sequence[int], device: str = "cpu") -> Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape, dtype=DTYPE, device=device).normal_(0, _SPREAD, generator=generator)


def random_adapter(
    workload: Workload, loader: AdapterLoader, name: str, rank: int
) -> PackedAdapter:
    """Its tensors have the names that PEFT gives those of an adapter of that `name`."""
    target_modules, patches = loader.target_modules, {}
    for site in target_modules:
        if site.name.endswith(tuple(workload.modules)):
            (outputs, inputs), module = site.shape, f"base_model.model.{site.name}"
            a = normal(f"{module}.lora_A.{name}.weight", (rank, inputs), workload.device)
            b = normal(f"{module}.lora_B.{name}.weight", (outputs, rank), workload.device)
            patches[site.index] = Patch(outputs, a=a.cpu(), b=b.cpu())
    fitted = ConvertedAdapter(patches, target_modules.vocab_size, {})
    return PackedAdapter(*pack_adapter(fitted, target_modules, loader.format, sys.maxsize))


def copy(adapter: PackedAdapter) -> PackedAdapter:
    """The same weights in memory of their own, which a shard holds and reads apart."""
    assert isinstance(adapter.place, Tensor)
    (memory := MappedBuffer(len(adapter.place)).bytes).copy_(adapter.place)
    return PackedAdapter(adapter.layout, memory)
