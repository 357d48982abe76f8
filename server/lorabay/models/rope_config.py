"""Reads a config's `rope_parameters`. transformers has the formulas for RoPE scaling."""

import torch
from torch import Tensor

from lorabay.layers.rotary import RotaryEmbedding
from lorabay.model_loader.hf_config import HFConfig, unsupported


def mrope_axes(config: HFConfig, count: int, is_interleaved: bool, usual: list[int]) -> Tensor:
    """As `RotaryEmbedding.axes`, by Qwen's `mrope_section`."""
    sections = config.rope_parameters.get("mrope_section") or usual
    if len(sections) != 3 or not (is_interleaved or sum(sections) == count):
        raise unsupported("mrope_section", sections)
    if not is_interleaved:
        return torch.arange(3).repeat_interleave(torch.tensor(sections))
    axes = torch.zeros(count, dtype=torch.int64)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


def read_rotary(config: HFConfig, head_dim: int, layer_type: str | None = None) -> RotaryEmbedding:
    """`layer_type` is for a family in which each kind of layer has its own."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, context = rope["rope_type"], config.max_position_embeddings
    if kind == "default":
        size = int(head_dim * (rope.get("partial_rotary_factor") or 1))
        return RotaryEmbedding(
            1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0, context
        )

    # This takes over a second, so only a model that is stretched pays for it.
    from transformers import PreTrainedConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if kind not in ROPE_INIT_FUNCTIONS:
        raise unsupported("rope_type", kind)
    theirs = PreTrainedConfig()
    vars(theirs).update(vars(config), head_dim=head_dim)
    vars(theirs).pop("per_layer_config", None)
    # These are the frequencies of a short sequence. Beyond the context dynamic scaling gives all
    # positions others with each token, which would void the KV cache.
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](theirs, layer_type=layer_type)
    trained = rope.get("original_max_position_embeddings")
    if kind == "longrope" and layer_type:  # other kinds of layer would have no long table
        context = min(context, trained)
    elif kind == "longrope":
        long, _ = ROPE_INIT_FUNCTIONS[kind](theirs, seq_len=trained + 1, layer_type=layer_type)
        return RotaryEmbedding(frequencies, amplitude, context, trained, long)
    if kind == "yarn":
        context = max(context, int(trained * (rope["factor"] or 1)))
    return RotaryEmbedding(frequencies, amplitude, context)
