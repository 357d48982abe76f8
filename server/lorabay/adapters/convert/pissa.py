"""Converts PiSSA and OLoRA, which subtract their initial B A from the base weight before training.

For rank r, that is the weight's projection onto r orthonormal vectors: its first singular vectors,
or those of its QR decomposition. Subtracting it in the adapter makes a plain LoRA of rank 2r."""

from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lorabay.adapters.formats.peft_adapter import PeftModule
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.utils.errors import AdapterError

# A decomposition takes far longer than all else in a load, so this many vectors of it are cached.
_CACHED_RANK = 64
_singular_vectors: WeakKeyDictionary[Callable[[], Tensor], Tensor] = WeakKeyDictionary()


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
        b, a = _principal_part(read_weight, weight, lora.rank)
        a = a / lora.scale
    a = torch.cat([lora.a.float(), a])
    b = torch.cat([lora.b.float(), -b], dim=1)
    return replace(module, lora=replace(lora, a=a, b=b))


def _principal_part(
    read_weight: Callable[[], Tensor], weight: Tensor, rank: int
) -> tuple[Tensor, Tensor]:
    """Returns B and A of the weight's best approximation at this rank.

    `read_weight` is the key under which the decomposition is cached."""
    is_tall = len(weight) > weight.shape[1]
    wide = weight.T if is_tall else weight
    if rank > _CACHED_RANK or (vectors := _singular_vectors.get(read_weight)) is None:
        # This is several times faster than an SVD. Squaring loses precision, hence float64.
        precise = wide.double()
        vectors = torch.linalg.eigh(precise @ precise.T).eigenvectors.flip(1).float()
        _singular_vectors[read_weight] = vectors[:, :_CACHED_RANK].clone()
    left = vectors[:, :rank].contiguous()
    right = left.T @ wide
    return (right.T, left.T) if is_tall else (left, right)
