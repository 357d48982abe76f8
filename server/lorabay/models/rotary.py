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
    # LongRoPE gives a sequence beyond `short_context` other frequencies, at all its positions.
    short_context: int | None = None
    long_frequencies: Tensor | None = None
    axes: Tensor | None = (
        None  # within an image, whether each frequency turns with time, row or column
    )

    @property
    def position_bytes(self) -> int:
        return (4 if self.short_context else 2) * self.frequencies.nbytes

    def table(self, positions: int) -> Tensor:
        """As `Cache.rotary`. A long sequence's rows follow those of a short one."""
        short = self.short_context
        if not short or self.long_frequencies is None or positions <= short:
            return self._table(positions, self.frequencies)
        tables = self._table(short, self.frequencies), self._table(positions, self.long_frequencies)
        return torch.cat(tables)

    def _table(self, positions: int, frequencies: Tensor) -> Tensor:
        """In place, as it may have a million rows."""
        table = torch.outer(torch.arange(positions).float(), frequencies.repeat(2))
        cosines, sines = table.chunk(2, dim=1)
        cosines.cos_()
        sines.sin_()
        return table.mul_(self.amplitude)


def image_axes(config: Config, count: int, is_interleaved: bool, usual: list[int]) -> Tensor:
    """As `Rotary.axes`, by Qwen's `mrope_section`."""
    sections = config.rope_parameters.get("mrope_section") or usual
    if len(sections) != 3 or not (is_interleaved or sum(sections) == count):
        raise unsupported("mrope_section", sections)
    if not is_interleaved:
        return torch.arange(3).repeat_interleave(torch.tensor(sections))
    axes = torch.zeros(count, dtype=torch.int64)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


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
        return Rotary(frequencies, amplitude, context, trained, long)
    if kind == "yarn":
        context = max(context, int(trained * (rope["factor"] or 1)))
    return Rotary(frequencies, amplitude, context)
