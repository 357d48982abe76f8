"""Refuses a checkpoint with tensors that the model has no place for, except known leftovers."""

import re
from collections.abc import Iterable
from typing import Any

from lorabay.layers.target_modules import TargetModules
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import StartupError, abridge
from lorabay.utils.files import CONFIG
from lorabay.utils.module_names import LEGACY_BUFFERS, canonical_name

# All of these patterns are for a name's `stem`.
# Masks and tables that older releases of transformers saved, besides `LEGACY_BUFFERS`.
_CONSTANTS = re.compile(
    r"\.(attn|attention)\.((masked_)?bias|causal_mask)$|\.embed_positions\.(_float_tensor|weights)$"
    r"|^decoder\.version$|\._extra_state$"
)
# What a quantised format saves to round activations and the KV cache, or only repeats.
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
# What follows the last layer of SigLIP, whose pooled output no decoder takes.
_TOWER_POOLERS = re.compile(r"vision_\w+\.head\.")
_LAYER = re.compile(r"layers\.(\d+)\.")


def check_unused(
    names: Iterable[str],
    tensors: CheckpointTensors,
    config: Any,
    target_modules: TargetModules | None = None,
) -> None:
    """`names` are those of the tensors that were not loaded. Only a native model gives `sites`."""
    unused = [
        name
        for name in names
        if not _is_leftover(name, config, target_modules)
        # AutoGPTQ saves a bias of zeros for every linear layer.
        and not (name.endswith(".bias") and tensors.is_zero(name))
    ]
    if unused:
        refuse(
            Check.UNUSED_WEIGHTS,
            StartupError,
            f"the model's weights have {abridge(unused)}, for which its {CONFIG} has no place",
        )


def _is_leftover(name: str, config: Any, target_modules: TargetModules | None) -> bool:
    short = canonical_name(name)
    if LEGACY_BUFFERS.search(name) or _CONSTANTS.search(short) or _QUANTIZATION.search(short):
        return True
    if target_modules and target_modules.is_in_vision_tower(name):
        return bool(_TOWER_POOLERS.match(short))
    if (
        target_modules
        and short.startswith("lm_head.")
        and target_modules.lm_head is target_modules.embed_tokens
    ):  # it only pools
        return True
    if target_modules and target_modules.is_unused(name):
        return True
    return bool(_HEADS.match(short) or _TOWERS.match(short)) or _is_draft_layer(short, config)


def _is_draft_layer(short: str, config: Any) -> bool:
    """DeepSeek's design stores the layers of multi-token prediction after the model's own."""
    text = getattr(config, "text_config", None) or config
    count = getattr(text, "num_nextn_predict_layers", None) or getattr(text, "num_mtp_layers", None)
    if not (count and (layer := _LAYER.match(short))):
        return False
    return bool(0 <= int(layer[1]) - text.num_hidden_layers < count)
