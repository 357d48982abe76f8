"""Runs vLLM's dense LoRA kernels in lorabay's layers, as a peer of its own.

This compares kernels, and not servers. They are imported from the directory that VLLM_KERNELS
names, with stand-ins for the rest of vLLM, so they need neither its build nor its PyTorch. The
settings are vLLM 0.36's defaults, but `max_lora_rank` and the grid fit each batch exactly.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import Mock

import torch
import triton
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lorabay.ops import OutputSlice
from lorabay.ops.gpu.lora import has_adapter
from lorabay.ops.gpu.ops import GpuOps
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import Patch

_PACKAGE = "vllm.lora.ops.triton_ops"
# Both are filled in the run that precedes a capture. vLLM also prepares them outside its graphs.
_METADATA = WeakTensorKeyDictionary()  # by a batch's slots
_WEIGHTS = WeakTensorKeyDictionary()  # by adapter table, and then by module index and rank


class _Weights(NamedTuple):
    """The adapters of one rank, stacked as vLLM stores them. The lists have one for each slice."""

    a: list[Tensor]
    b: list[Tensor]
    scale: float


@dataclass(frozen=True)
class VllmOps(GpuOps):
    """A batch's adapters must be plain LoRAs, with one rank and one scale."""

    def _lora_launcher(self, x: Tensor, bias: Tensor | None, slices: Sequence[OutputSlice]) -> Any:
        if not has_adapter(self.batch, slices):
            return None
        kernels = _import_kernels()
        rank, metadata = self._metadata()
        weights = self._weights(slices, rank, x.shape[1])
        shrunk = x.new_empty(len(slices), len(x), rank, dtype=torch.float32)

        @contextmanager
        def shrinking() -> Iterator[None]:
            yield
            kernels.shrink(x, weights.a, shrunk, *metadata, weights.scale)

        return SimpleNamespace(
            shrinking=shrinking,
            expand=lambda out: kernels.expand(shrunk, weights.b, out, *metadata, add_inputs=True),
            can_activate=lambda _: False,
        )

    def _metadata(self) -> tuple[int, tuple[Tensor, ...]]:
        """Returns the batch's rank, and the tensors that tell the kernels each token's adapter."""
        slots = self.batch.adapter_slots
        if slots not in _METADATA:
            rank = int(self.adapter_table[int(slots.max()), 0, 1])
            stacked = self._slots_of_rank(rank)
            metadata = _import_kernels().metadata.make(len(stacked), len(slots), slots.device)
            metadata.prepare_tensors((slots - stacked[0]).clamp(min=-1))
            _METADATA[slots] = rank, metadata.meta_args(len(slots), specialize_active_lora=True)
        cached: tuple[int, tuple[Tensor, ...]] = _METADATA[slots]
        return cached

    def _weights(self, slices: Sequence[OutputSlice], rank: int, inputs: int) -> _Weights:
        by_layer: dict[tuple[int, int], _Weights] = _WEIGHTS.setdefault(self.adapter_table, {})
        key = (slices[0].module_index, rank)
        if key not in by_layer:
            format = WeightFormat(self.dtype, in_panels=False)
            a = []
            b = []
            for module_index, _, _ in slices:
                entries = self.adapter_table[self._slots_of_rank(rank), module_index].tolist()
                patches: list[Any] = [
                    Patch.read(x, self.pool_memory, format, inputs) for x in entries
                ]
                a.append(torch.stack([patch.a for patch in patches]))
                b.append(torch.stack([patch.b for patch in patches]).contiguous())
            by_layer[key] = _Weights(a, b, patches[0].scale)
        return by_layer[key]

    def _slots_of_rank(self, rank: int) -> list[int]:
        return (self.adapter_table[:, 0, 1] == rank).nonzero().flatten().tolist()


@cache
def _import_kernels() -> SimpleNamespace:
    if "VLLM_KERNELS" not in os.environ:
        raise NotImplementedError("VLLM_KERNELS is not set")
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    platform = SimpleNamespace(
        is_cuda=torch.cuda.is_available,
        is_device_capability=lambda capability: 10 * major + minor == capability,
        has_device_capability=lambda capability: 10 * major + minor >= capability,
    )
    settings = SimpleNamespace(
        VLLM_BATCH_INVARIANT=False,
        VLLM_LORA_DISABLE_PDL=False,
        VLLM_LORA_ENABLE_DUAL_STREAM=False,
        VLLM_TUNED_CONFIG_FOLDER=None,
    )
    stand_ins: dict[str, dict[str, Any]] = {
        "vllm": {"envs": settings},
        "vllm.logger": {"init_logger": Mock()},
        "vllm.platforms": {"current_platform": platform},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.math_utils": {
            "cdiv": triton.cdiv,
            "next_power_of_2": triton.next_power_of_2,
            "prev_power_of_2": None,
        },
        "vllm.utils.mem_utils": {"get_max_shared_memory_bytes": None},
        "vllm.utils.torch_utils": {
            "async_tensor_h2d": torch.tensor,
            "direct_register_custom_op": Mock(),
        },
        _PACKAGE: {"__path__": [os.environ["VLLM_KERNELS"]]},
    }
    for name, attributes in stand_ins.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(attributes)
    return SimpleNamespace(
        shrink=import_module(f"{_PACKAGE}.lora_shrink_op").lora_shrink,
        expand=import_module(f"{_PACKAGE}.lora_expand_op").lora_expand,
        metadata=import_module(f"{_PACKAGE}.lora_kernel_metadata").LoRAKernelMeta,
    )
