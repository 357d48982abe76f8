"""Rotary positions, and the ways that models stretch them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lorabay.models.config import Config


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor
    amplitude: float
    context_length: int

    def table(self, positions: int) -> Tensor:
        """As `Heads.rotary`."""
        angles = torch.outer(torch.arange(positions).float(), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude


def read_rotary(config: Config, head_size: int) -> Rotary:
    # transformers 5 gathers in rope_parameters what earlier releases spread over the config.
    own = config.get("rope_scaling") or config.get("rope_parameters", {})
    rope = Config(config.fields | {"rope_type": own.get("type")} | own)
    kind = rope.require("rope_type", "default", "dynamic", "linear", "llama3", "yarn", "longrope")
    size, theta = int(head_size * rope.get("partial_rotary_factor", 1)), rope.get("rope_theta", 1e4)
    plain = 1.0 / theta ** (torch.arange(0, size, 2) / size)
    context = config["max_position_embeddings"]
    key = "original_max_position_embeddings"
    trained = config.get(key, rope.get(key, context))

    if kind in ("default", "dynamic"):  # the latter stretches only beyond the context
        return Rotary(plain, 1.0, context)
    if kind == "longrope":
        # Beyond the trained length all positions get other frequencies, which voids the KV cache.
        stretch = max(rope.get("factor", context / trained), 1)
        amplitude = math.sqrt(1 + math.log(stretch) / math.log(trained))
        frequencies = plain / torch.tensor(rope["short_factor"])
        return Rotary(frequencies, rope.get("attention_factor", amplitude), min(trained, context))

    # The others slow down a share of each frequency.
    factor, amplitude, slowed = rope["factor"], 1.0, torch.ones_like(plain)
    if kind == "llama3":
        turns = trained * plain / (2 * math.pi)
        slowed = 1 - _ramp(turns, rope["low_freq_factor"], rope["high_freq_factor"])
    if kind == "yarn":
        rope.require("mscale_all_dim", 0)
        rope.require("truncate", True)
        fast, slow = (
            size * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(theta))
            for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
        slowed = _ramp(torch.arange(size // 2), first, last)
        amplitude = rope.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        context = max(context, int(trained * factor))
    return Rotary(plain / factor * slowed + plain * (1 - slowed), amplitude, context)


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / (high - low or 1e-3)).clamp(0, 1)
