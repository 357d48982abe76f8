"""Converts PiSSA and OLoRA, which subtract their initial B A from the base weight before training.

For rank r, that is the weight's projection onto r orthonormal vectors: its first singular vectors,
or those of its QR decomposition. Subtracting it in the adapter makes a plain LoRA of rank 2r."""

from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lorabay.adapters.formats.peft_adapter import PeftModule
from lorabay.adapters.low_rank import leading_vectors, project
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.utils.errors import AdapterError

# A decomposition takes far longer than all else in a load, so its vectors are cached on disk. The
# smallest set also stays in memory, for a server without that cache.
_MIN_VECTORS = 64
_vectors_in_memory: WeakKeyDictionary[Callable[[], Tensor], Tensor] = WeakKeyDictionary()


def subtract_initial_factors(
    module: PeftModule, target: TargetModule, target_modules: TargetModules, method: str
) -> PeftModule:
    """Returns the module with a LoRA that applies to the unaltered base weight."""
    # PEFT alters no embedding, and a weight that it has saved is the altered one.
    lora = module.lora
    if not lora or module.is_embedding or module.saved_weight is not None:
        return module
    if (
        module.is_parameter
        or target.num_experts
        or (target is target_modules.lm_head and target_modules.is_tied)
    ):
        raise AdapterError(
            f"init_lora_weights is {method!r}, which is not supported on {target.name}; "
            "save it with PEFT's path_initial_model_for_weight_conversion"
        )
    if (lora.b.shape[0], lora.a.shape[1]) != target.shape or lora.rank > min(target.shape):
        raise AdapterError(
            f"the LoRA factors of {target.name} do not fit its weight's {list(target.shape)}"
        )
    read_weight = target.unquantized or target.weight
    weight = read_weight().float()
    if method == "olora":
        b = torch.linalg.qr(weight[:, : lora.rank]).Q
        a = b.T @ weight
    else:
        vectors = _cached_vectors(target, target_modules, weight, lora.rank)
        b, a = project(weight, vectors[:, : lora.rank])
        a = a / lora.scale
    a = torch.cat([lora.a.float(), a])
    b = torch.cat([lora.b.float(), -b], dim=1)
    return replace(module, lora=replace(lora, a=a, b=b))


def _cached_vectors(
    target: TargetModule, target_modules: TargetModules, weight: Tensor, rank: int
) -> Tensor:
    """Returns at least `rank` of the weight's leading singular vectors.

    Their number depends only on the rank, so that no earlier load changes an adapter's digest."""
    count = max(_MIN_VECTORS, 1 << (rank - 1).bit_length())
    if count == _MIN_VECTORS and (vectors := _vectors_in_memory.get(target.weight)) is not None:
        return vectors
    name = f"{count} singular vectors of {target.name}"
    vectors = target_modules.cached_tensor(name, lambda: leading_vectors(weight, count))
    if count == _MIN_VECTORS:
        _vectors_in_memory[target.weight] = vectors
    return vectors
