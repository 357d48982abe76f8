"""The adapters that MaxText converts for JetStream, turned back into PEFT's tensors."""

import math
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from lorabay.adapters.formats.keys import PREFIX
from lorabay.adapters.formats.orbax_arrays import list_arrays, write_arrays
from lorabay.utils.errors import AdapterError, abridge
from lorabay.utils.files import ADAPTER_CONFIG, ORBAX_DIR, read_json
from lorabay.utils.sandbox import SandboxLimits, run_sandboxed

_MODULES = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}
_NAME = re.compile(
    rf"(params\.)+decoder\.layers\.self_attention\.(?P<module>{'|'.join(_MODULES)})"
    r"\.lora_(?P<factor>[ab])\.kernel"
)
_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_MAX_LAYERS = 1024
_OTHER_WEIGHTS = (
    "bias", "lora_bias", "modules_to_save", "target_parameters", "trainable_token_indices",
    "use_dora",
)  # fmt: skip


def read_orbax(
    folder: Path, check_size: Callable[[dict[str, list[int]]], None]
) -> dict[str, Tensor]:
    if not find_spec("tensorstore"):
        raise AdapterError("an Orbax checkpoint needs tensorstore: pip install 'lorabay[orbax]'")
    items = str((folder / ORBAX_DIR).absolute())
    listed = run_sandboxed(list_arrays, items, limits=_limits(0))
    if stray := [name for name in listed if not _NAME.fullmatch(name)]:
        raise AdapterError(f"its checkpoint has more than LoRA on attention: {abridge(stray)}")
    if others := {dtype for _, dtype in listed.values()} - _TYPES.keys():
        raise AdapterError(f"its checkpoint has the unsupported type {min(others)}")
    blanks = {
        name: torch.empty(shape, dtype=_TYPES[dtype], device="meta")
        for name, (shape, dtype) in listed.items()
    }
    check_size({key: list(tensor.shape) for key, tensor in _as_peft(blanks).items()})
    _refuse_dropped_weights(folder)

    with TemporaryDirectory() as scratch:
        files = {name: f"{scratch}/{index}" for index, name in enumerate(blanks)}
        size = sum(blank.nbytes for blank in blanks.values())
        run_sandboxed(write_arrays, items, files, limits=_limits(size))
        return _as_peft(
            {
                name: torch.from_file(files[name], size=own.numel(), dtype=own.dtype).view_as(own)
                for name, own in blanks.items()
            }
        )


def _limits(size: int) -> SandboxLimits:
    mib = math.ceil(size / 2**20)
    return SandboxLimits(seconds=10 + mib // 10, mib=1024 + 4 * mib, has_packages=True)


def _as_peft(arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
    by_module: dict[str, dict[str, Tensor]] = {}
    for name, array in arrays.items():
        parts = _NAME.fullmatch(name)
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
                own = f"model.layers.{layer}.self_attn.{_MODULES[module]}"
                tensors[f"{PREFIX}{own}.lora_{factor}.weight"] = tensor.clone(
                    memory_format=torch.contiguous_format
                )
    return tensors


def _by_layer(module: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """[layers, rank, inputs] and [layers, outputs, rank]. MaxText has the layers second."""
    shapes = f"{module} has factors of shape {list(a.shape)} and {list(b.shape)}"
    is_out = module == "out"
    if (a.dim(), b.dim()) != ((4, 3) if is_out else (3, 4)) or not a.numel() or not b.numel():
        raise AdapterError(f"{shapes}, which are not MaxText's")
    layers, rank = a.shape[1], a.shape[-1]
    # MaxText's converter writes this one as [hidden, layers, rank]. Its loader wants the reverse.
    if is_out and b.shape[2] == rank:
        if b.shape[0] == rank:
            raise AdapterError(f"{shapes}, which do not show which axis of lora_b is the rank")
        b = b.permute(2, 1, 0)
    if b.shape[:2] != (rank, layers) or layers > _MAX_LAYERS:
        raise AdapterError(f"{shapes}, which do not fit together")
    return a.movedim(1, 0).flatten(1, -2).mT, b.movedim(1, 0).flatten(2).mT


def _refuse_dropped_weights(folder: Path) -> None:
    """MaxText's converter keeps only the factors on attention, whatever the config says."""
    config = read_json(folder / ADAPTER_CONFIG, AdapterError)
    if not isinstance(targets := config.get("target_modules"), list):
        raise AdapterError("beside an Orbax checkpoint, target_modules must be a list")
    dropped = [name for name in map(str, targets) if not name.endswith(tuple(_MODULES.values()))]
    dropped += [key for key in _OTHER_WEIGHTS if config.get(key) not in (None, False, [], "none")]
    if dropped:
        raise AdapterError(
            f"its config has {abridge(dropped)}, but MaxText converts only LoRA on attention; "
            f"serve the PEFT directory, or remove those from {ADAPTER_CONFIG} to do without"
        )
