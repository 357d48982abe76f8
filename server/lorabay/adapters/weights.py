"""The file that holds an adapter's tensors."""

import math
import pickle
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorabay.errors import AdapterError

FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
_LFS_POINTER = b"version https://git-lfs"

SizeCheck = Callable[[dict[str, list[int]]], None]


def read_weights(folder: Path, check_size: SizeCheck) -> dict[str, Tensor]:
    """`check_size` gets each tensor's shape, before reading where it can."""
    path = next((folder / name for name in FILES if (folder / name).is_file()), None)
    if path is None:
        raise AdapterError(f"it has neither {FILES[0]} nor {FILES[1]}")
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise AdapterError(f"{path.name} is a Git LFS pointer; run `git lfs pull`")
        read = _read_pickle if path.suffix == ".bin" else _read_safetensors
        tensors = read(path, check_size)
    except (OSError, SafetensorError) as error:
        raise AdapterError(f"cannot read {path.name}: {error}") from error
    for key, tensor in tensors.items():
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise AdapterError(f"tensor {key} has the unsupported type {tensor.dtype}")
        if not is_finite(tensor):
            raise AdapterError(f"tensor {key} has non-finite values")
    return tensors


def is_finite(tensor: Tensor) -> bool:
    # The extremes show NaN too, and take no memory.
    return tensor.numel() == 0 or all(map(math.isfinite, torch.aminmax(tensor)))


def _read_safetensors(path: Path, check_size: SizeCheck) -> dict[str, Tensor]:
    # Not mapped: a file that is cut short while mapped kills the process.
    with safe_open(path, "pt", backend="pread") as file:
        keys = file.keys()
        check_size({key: file.get_slice(key).get_shape() for key in keys})
        return {key: file.get_tensor(key) for key in keys}


def _read_pickle(path: Path, check_size: SizeCheck) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise AdapterError(f"{path.name} is damaged, or holds more than tensors") from error
    except Exception as error:  # damage shows as nearly any kind of exception
        raise AdapterError(f"cannot read {path.name}: {error!r}") from error
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(tensor, Tensor) and tensor.layout == torch.strided
        for key, tensor in tensors.items()
    ):
        raise AdapterError(f"{path.name} does not hold a dictionary of tensors")
    check_size({key: list(tensor.shape) for key, tensor in tensors.items()})
    return {key: tensor.detach() for key, tensor in tensors.items()}
