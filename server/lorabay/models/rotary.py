"""Rotary positions. transformers has the formulas by which models stretch them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lorabay.models.config import Config, unsupported


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Tensor
    amplitude: float
    context_length: int

    @property
    def position_bytes(self) -> int:
        return 2 * self.frequencies.nbytes

    def table(self, positions: int) -> Tensor:
        """As `Heads.rotary`. In place, as it may have a million rows."""
        table = torch.outer(torch.arange(positions).float(), self.frequencies.repeat(2))
        cosines, sines = table.chunk(2, dim=1)
        cosines.cos_()
        sines.sin_()
        return table.mul_(self.amplitude)


def read_rotary(config: Config, head_dim: int, layer_type: str | None = None) -> Rotary:
    """`layer_type` is for a family in which each kind of layer has its own."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, context = rope["rope_type"], config.max_position_embeddings
    if kind == "default":
        size = int(head_dim * (rope.get("partial_rotary_factor") or 1))
        return Rotary(1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0, context)

    # This takes over a second, so only a model that is stretched pays for it.
    from transformers import PreTrainedConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if kind not in ROPE_INIT_FUNCTIONS:
        raise unsupported("rope_type", kind)
    theirs = PreTrainedConfig()
    vars(theirs).update(vars(config))
    # These are the frequencies of a short sequence. Beyond the context, or LongRoPE's trained
    # length, all positions would get others, which voids the KV cache.
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](theirs, layer_type=layer_type)
    trained = rope.get("original_max_position_embeddings")
    if kind == "longrope":
        context = min(context, trained)
    if kind == "yarn":
        context = max(context, int(trained * (rope["factor"] or 1)))
    return Rotary(frequencies, amplitude, context)
