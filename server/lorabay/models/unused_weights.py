"""Refuses a checkpoint with tensors that the model has no place for, except known leftovers."""

import re
from collections.abc import Iterable
from typing import Any

from lorabay.checks import Check, refuse
from lorabay.errors import StartError, abridge
from lorabay.files import CONFIG
from lorabay.models.sites import Sites
from lorabay.models.tensors import Tensors
from lorabay.spellings import BUFFERS, stem

# All of these patterns are for a name's `stem`.
# Masks and tables that older releases of transformers saved, besides `BUFFERS`.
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
    names: Iterable[str], tensors: Tensors, config: Any, sites: Sites | None = None
) -> None:
    """`names` are those of the tensors that were not loaded. Only a native model gives `sites`."""
    unused = [
        name
        for name in names
        if not _is_leftover(name, config, sites)
        # AutoGPTQ saves a bias of zeros for every linear layer.
        and not (name.endswith(".bias") and tensors.is_zero(name))
    ]
    if unused:
        refuse(
            Check.UNUSED_WEIGHTS,
            StartError,
            f"the model's weights have {abridge(unused)}, for which its {CONFIG} has no place",
        )


def _is_leftover(name: str, config: Any, sites: Sites | None) -> bool:
    short = stem(name)
    if BUFFERS.search(name) or _CONSTANTS.search(short) or _QUANTIZATION.search(short):
        return True
    if sites and sites.is_of_tower(name):
        return bool(_TOWER_POOLERS.match(short))
    if sites and short.startswith("lm_head.") and sites.head is sites.tokens:  # it only pools
        return True
    if sites and sites.is_idle(name):
        return True
    return bool(_HEADS.match(short) or _TOWERS.match(short)) or _is_draft_layer(short, config)


def _is_draft_layer(short: str, config: Any) -> bool:
    """DeepSeek's design stores the layers of multi-token prediction after the model's own."""
    text = getattr(config, "text_config", None) or config
    count = getattr(text, "num_nextn_predict_layers", None) or getattr(text, "num_mtp_layers", None)
    if not (count and (layer := _LAYER.match(short))):
        return False
    return bool(0 <= int(layer[1]) - text.num_hidden_layers < count)
