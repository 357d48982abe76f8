"""Reads a config's `rope_parameters`. transformers supplies the formulas for RoPE scaling."""

from dataclasses import replace

import torch

from lorabay.layers.rotary import RotaryEmbedding
from lorabay.model_loader.hf_config import HFConfig, unsupported


def read_rotary(config: HFConfig, head_dim: int, layer_type: str | None = None) -> RotaryEmbedding:
    """Returns a config's RoPE. Pass `layer_type` if the config has one for each layer type."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    rope_type = rope["rope_type"]
    context_length = config.max_position_embeddings
    if rope_type == "default":
        rotary_dim = int(head_dim * (rope.get("partial_rotary_factor") or 1))
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
        if divisors := rope.get("frequency_divisors"):  # only a GGUF file's config has these
            if len(divisors) != len(frequencies) or not all(divisor > 0 for divisor in divisors):
                raise unsupported("frequency_divisors", divisors)
            frequencies /= torch.tensor(divisors)
        return RotaryEmbedding(frequencies, 1.0, context_length)

    # Importing transformers takes over a second, which commands that read no model should not pay.
    from transformers import PreTrainedConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if rope_type not in ROPE_INIT_FUNCTIONS:
        raise unsupported("rope_type", rope_type)
    rope_init = ROPE_INIT_FUNCTIONS[rope_type]
    transformers_config = PreTrainedConfig()
    vars(transformers_config).update(vars(config), head_dim=head_dim)
    vars(transformers_config).pop("per_layer_config", None)
    # These are the frequencies of a short sequence. Beyond the context length, dynamic scaling
    # changes those of all positions with each token, which would invalidate the KV cache.
    frequencies, attention_factor = rope_init(transformers_config, layer_type=layer_type)
    trained_length = rope.get("original_max_position_embeddings")
    if rope_type == "longrope" and layer_type:  # the other layer types would have no long table
        context_length = min(context_length, trained_length)
    elif rope_type == "longrope":
        long_frequencies, _ = rope_init(transformers_config, seq_len=trained_length + 1)
        return RotaryEmbedding(
            frequencies,
            attention_factor,
            context_length,
            longrope_threshold=trained_length,
            long_frequencies=long_frequencies,
        )
    elif rope_type == "yarn":
        context_length = max(context_length, int(trained_length * (rope["factor"] or 1)))
    return RotaryEmbedding(frequencies, attention_factor, context_length)


def with_mrope(
    rotary: RotaryEmbedding, config: HFConfig, is_interleaved: bool, default_sections: list[int]
) -> RotaryEmbedding:
    """Assigns each frequency to time, height or width, as Qwen's `mrope_section` says."""
    num_frequencies = len(rotary.frequencies)
    sections = config.rope_parameters.get("mrope_section") or default_sections
    if len(sections) != 3 or not (is_interleaved or sum(sections) == num_frequencies):
        raise unsupported("mrope_section", sections)
    if is_interleaved:
        axes = torch.zeros(num_frequencies, dtype=torch.int64)
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
    else:
        axes = torch.arange(3).repeat_interleave(torch.tensor(sections))
    return replace(rotary, axes=axes)
