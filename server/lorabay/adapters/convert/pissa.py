"""PiSSA and OLoRA, which take their first factors' product out of the base weight.

For rank r that is the weight's projection onto r orthonormal vectors: its first singular vectors,
or those of its QR decomposition. Subtracting it makes a plain adapter of rank 2r."""

from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lorabay.adapters.formats.peft_adapter import PeftModule
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.utils.errors import AdapterError

# A decomposition takes far longer than all else in a load, so this many vectors of it are kept.
_KEPT_RANK = 64
_singular_vectors: WeakKeyDictionary[Callable[[], Tensor], Tensor] = WeakKeyDictionary()


def subtract(
    module: PeftModule, site: TargetModule, target_modules: TargetModules, method: str
) -> PeftModule:
    # PEFT alters no embedding, and a weight that it has saved is the altered one.
    if not (lora := module.lora) or module.is_embedding or module.saved_weight is not None:
        return module
    if (
        module.is_parameter
        or site.num_experts
        or (site is target_modules.lm_head and target_modules.is_tied)
    ):
        raise AdapterError(
            f"init_lora_weights is {method!r}, which is not supported on {site.name}; save it with "
            "PEFT's path_initial_model_for_weight_conversion"
        )
    if (lora.b.shape[0], lora.a.shape[1]) != site.shape or lora.rank > min(site.shape):
        raise AdapterError(
            f"the LoRA factors of {site.name} do not fit its weight's {list(site.shape)}"
        )
    source = site.unquantized or site.weight
    weight = source().float()
    if method == "olora":
        b = torch.linalg.qr(weight[:, : lora.rank]).Q
        a = b.T @ weight
    else:
        b, a = _principal_part(source, weight, lora.rank)
        a = a / lora.scale
    return replace(
        module,
        lora=replace(
            lora, a=torch.cat([lora.a.float(), a]), b=torch.cat([lora.b.float(), -b], dim=1)
        ),
    )


def _principal_part(
    source: Callable[[], Tensor], weight: Tensor, rank: int
) -> tuple[Tensor, Tensor]:
    is_tall = len(weight) > weight.shape[1]
    wide = weight.T if is_tall else weight
    if rank > _KEPT_RANK or (vectors := _singular_vectors.get(source)) is None:
        # Several times faster than an SVD. Squaring costs digits, hence float64.
        vectors = torch.linalg.eigh((exact := wide.double()) @ exact.T).eigenvectors.flip(1).float()
        _singular_vectors[source] = vectors[:, :_KEPT_RANK].clone()
    left = vectors[:, :rank].contiguous()
    right = left.T @ wide
    return (right.T, left.T) if is_tall else (left, right)
