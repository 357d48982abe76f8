"""Refuses a checkpoint with tensors that the model does not use, except for known leftovers."""

import re
from collections.abc import Iterable
from typing import Any

from lorabay.layers.target_modules import TargetModules
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import StartupError, abridge
from lorabay.utils.files import CONFIG
from lorabay.utils.module_names import LEGACY_BUFFERS, canonical_name

# All of these patterns match a tensor's canonical name.

# Masks and tables that older releases of transformers saved, besides `LEGACY_BUFFERS`.
_CONSTANTS = re.compile(
    r"\.(attn|attention)\.((masked_)?bias|causal_mask)$|\.embed_positions\.(_float_tensor|weights)$"
    r"|^decoder\.version$|\._extra_state$"
)
# What a quantised format saves to quantise activations and the KV cache, or saves redundantly.
_QUANTIZATION = re.compile(
    r"[._](input|output|activation|prob|[qkv]|kv)_(global_)?(scale|zero_point)$"
    r"|\.weight_(shape|zero_point)$"
)
# Heads for other tasks, and modules that predict further tokens. None changes the hidden states.
_HEADS = re.compile(
    r"(cls|classifier|pooler|score|qa_outputs|multiple_choice_head|v_head|value_head|medusa_head"
    r"|mtp\w*)\."
)
_TOWERS = re.compile(
    r"(visual|(vision|audio|image|video)_\w+|embed_(vision|audio)|\w*_projector|connector)\."
)
# SigLIP's pooling head, whose output no decoder uses.
_TOWER_POOLERS = re.compile(r"vision_\w+\.head\.")
_LAYER = re.compile(r"layers\.(\d+)\.")


def check_unused(
    names: Iterable[str],
    tensors: CheckpointTensors,
    config: Any,
    target_modules: TargetModules | None = None,
) -> None:
    """Checks the `names` of the tensors that were not loaded.

    Only a native model passes `target_modules`.
    """
    unused = []
    for name in names:
        if _is_leftover(name, config, target_modules):
            continue
        # AutoGPTQ saves a bias of zeros for every linear layer.
        if not (name.endswith(".bias") and tensors.is_zero(name)):
            unused.append(name)
    if unused:
        refuse(
            Check.UNUSED_WEIGHTS,
            StartupError,
            f"the model's weights have {abridge(unused)}, for which its {CONFIG} has no place",
        )


def _is_leftover(name: str, config: Any, target_modules: TargetModules | None) -> bool:
    canonical = canonical_name(name)
    if LEGACY_BUFFERS.search(name) or _CONSTANTS.search(canonical):
        return True
    if _QUANTIZATION.search(canonical):
        return True
    if target_modules:
        if target_modules.is_in_vision_tower(name):
            return bool(_TOWER_POOLERS.match(canonical))
        only_pools = target_modules.lm_head is target_modules.embed_tokens
        if (only_pools and canonical.startswith("lm_head.")) or target_modules.is_unused(name):
            return True
    if _HEADS.match(canonical) or _TOWERS.match(canonical):
        return True
    return _is_mtp_layer(canonical, config)


def _is_mtp_layer(canonical: str, config: Any) -> bool:
    """Recognises the multi-token prediction layers that DeepSeek stores after the model's own."""
    text_config = getattr(config, "text_config", None) or config
    num_mtp_layers = getattr(text_config, "num_nextn_predict_layers", None)
    num_mtp_layers = num_mtp_layers or getattr(text_config, "num_mtp_layers", None)
    layer = _LAYER.match(canonical)
    if not num_mtp_layers or not layer:
        return False
    return bool(0 <= int(layer[1]) - text_config.num_hidden_layers < num_mtp_layers)
