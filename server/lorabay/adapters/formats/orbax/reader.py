"""Turns the arrays of MaxText's Orbax checkpoint back into PEFT's tensors.

The result is what PEFT computes for the original adapter. MaxText scales and permutes some base
weights without doing the same to adapters, so JetStream's own answers can differ.
"""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from lorabay.adapters.formats.base import TensorReader
from lorabay.adapters.formats.keys import PREFIX
from lorabay.adapters.formats.orbax.arrays import list_arrays, write_arrays
from lorabay.utils.errors import AdapterError, abridge
from lorabay.utils.files import ADAPTER_CONFIG, read_json
from lorabay.utils.sandbox import SandboxLimits, run_sandboxed

_MODULES = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}
_ARRAY_NAME = re.compile(
    rf"(params\.)+decoder\.layers\.self_attention\.(?P<module>{'|'.join(_MODULES)})"
    r"\.lora_(?P<factor>[ab])\.kernel"
)
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_MAX_LAYERS = 1024
_FIELDS_WITH_OTHER_WEIGHTS = (
    "bias", "lora_bias", "modules_to_save", "target_parameters", "trainable_token_indices",
    "use_dora",
)  # fmt: skip


class OrbaxReader(TensorReader):
    def __init__(self, adapter_dir: Path, checkpoint_dir: Path) -> None:
        self._adapter_dir = adapter_dir
        self._checkpoint_dir = str(checkpoint_dir.absolute())
        arrays = run_sandboxed(list_arrays, self._checkpoint_dir, limits=_limits(0))
        if unknown := [name for name in arrays if not _ARRAY_NAME.fullmatch(name)]:
            raise AdapterError(
                f"its checkpoint has more than LoRA on attention: {abridge(unknown)}"
            )
        if unsupported := {dtype for _, dtype in arrays.values()} - _DTYPES.keys():
            raise AdapterError(f"its checkpoint has the unsupported type {min(unsupported)}")
        self._meta_arrays = {
            name: torch.empty(shape, dtype=_DTYPES[dtype], device="meta")
            for name, (shape, dtype) in arrays.items()
        }
        self.shapes = {key: list(meta.shape) for key, meta in _as_peft(self._meta_arrays).items()}

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        _refuse_dropped_weights(self._adapter_dir)
        num_bytes = sum(meta.nbytes for meta in self._meta_arrays.values())
        with TemporaryDirectory() as scratch:
            files = {name: f"{scratch}/{index}" for index, name in enumerate(self._meta_arrays)}
            run_sandboxed(write_arrays, self._checkpoint_dir, files, limits=_limits(num_bytes))
            arrays = {}
            for name, meta in self._meta_arrays.items():
                flat = torch.from_file(files[name], size=meta.numel(), dtype=meta.dtype)
                arrays[name] = flat.view_as(meta)
            tensors = _as_peft(arrays)
        return {key: tensors[key] for key in keys}


def _limits(size: int) -> SandboxLimits:
    mib = math.ceil(size / 2**20)
    return SandboxLimits(seconds=10 + mib // 10, mib=1024 + 4 * mib, has_packages=True)


def _as_peft(arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Splits MaxText's stacked arrays into one tensor for each layer, under PEFT's keys."""
    by_module: dict[str, dict[str, Tensor]] = {}
    for name, array in arrays.items():
        parts = _ARRAY_NAME.fullmatch(name)
        assert parts
        factors = by_module.setdefault(parts["module"], {})
        if parts["factor"] in factors:
            raise AdapterError(f"its checkpoint has {name} twice")
        factors[parts["factor"]] = array
    tensors = {}
    for module, factors in by_module.items():
        if len(factors) < 2:
            raise AdapterError(f"its checkpoint has only lora_{min(factors)} for {module}")
        for factor, stacked in zip("AB", _by_layer(module, **factors), strict=True):
            for layer, tensor in enumerate(stacked):
                path = f"model.layers.{layer}.self_attn.{_MODULES[module]}"
                tensors[f"{PREFIX}{path}.lora_{factor}.weight"] = tensor.clone(
                    memory_format=torch.contiguous_format
                )
    return tensors


def _by_layer(module: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Returns A as [layers, rank, inputs] and B as [layers, outputs, rank].

    MaxText has the layers on the second axis."""
    shapes = f"{module} has factors of shape {list(a.shape)} and {list(b.shape)}"
    is_out = module == "out"
    if (a.dim(), b.dim()) != ((4, 3) if is_out else (3, 4)) or not a.numel() or not b.numel():
        raise AdapterError(f"{shapes}, which are not MaxText's")
    num_layers = a.shape[1]
    rank = a.shape[-1]
    # MaxText's converter writes this one as [hidden, layers, rank]. Its loader wants the reverse.
    if is_out and b.shape[2] == rank:
        if b.shape[0] == rank:
            raise AdapterError(f"{shapes}, which do not show which axis of lora_b is the rank")
        b = b.permute(2, 1, 0)
    if b.shape[:2] != (rank, num_layers) or num_layers > _MAX_LAYERS:
        raise AdapterError(f"{shapes}, which do not fit together")
    return a.movedim(1, 0).flatten(1, -2).mT, b.movedim(1, 0).flatten(2).mT


def _refuse_dropped_weights(directory: Path) -> None:
    """Refuses a config that asks for weights which the checkpoint cannot hold.

    MaxText's converter keeps only the factors on attention, whatever the config says."""
    config = read_json(directory / ADAPTER_CONFIG, AdapterError)
    if not isinstance(targets := config.get("target_modules"), list):
        raise AdapterError("beside an Orbax checkpoint, target_modules must be a list")
    dropped = [name for name in map(str, targets) if not name.endswith(tuple(_MODULES.values()))]
    dropped += [
        key
        for key in _FIELDS_WITH_OTHER_WEIGHTS
        if config.get(key) not in (None, False, [], "none")
    ]
    if dropped:
        raise AdapterError(
            f"its config has {abridge(dropped)}, but MaxText converts only LoRA on attention; "
            f"serve the PEFT directory, or remove those from {ADAPTER_CONFIG} to do without"
        )
