"""Sampling's temperature, filters and draw in plain PyTorch, as the oracle for the kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Below this a logit's weight is subnormal, which is slow to compute and never drawn.
NEGLIGIBLE = -87.0
SMALLEST = torch.finfo(torch.float32).tiny
OFF = -1


class SamplingFilters(NamedTuple):
    """Of one row, in the order that they apply."""

    temperature: float = 0  # with 0, nothing is dropped or drawn
    floor: float = -torch.inf  # the logarithm of min_p
    top_k: int = OFF
    top_p: float = OFF
    typical_p: float = OFF
    draw: float = 1  # above 0, and at most 1


FilterAndSample = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def filter_and_sample(logits: Tensor, highest: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    """Takes a column of each row's highest logit, and each row's `SamplingFilters` in float64.

    Gives the logits, scaled and with minus infinity for those dropped, and a column of tokens."""
    temperature, floor, top_k, top_p, typical_p, draws = settings[:, :, None].unbind(1)
    logits = (logits - highest) / temperature.where(temperature > 0, 1).float()
    logits = logits.masked_fill(logits < floor.float(), -torch.inf)

    def keep_nearest(
        centre: Tensor | float, weights: Tensor, wanted: Tensor, is_on: Tensor
    ) -> None:
        distances = (logits - centre).abs()
        ordered, order = distances.sort(dim=1)
        widest = ordered.gather(1, _reaching(weights.gather(1, order), wanted))
        logits.masked_fill_((distances > widest) & is_on, -torch.inf)

    keep_nearest(0, torch.ones_like(logits), top_k, top_k >= 0)
    weights = _weights(logits)
    keep_nearest(0, weights, top_p * _total(weights), top_p >= 0)
    weights = _weights(logits)
    mean = _total(weights * logits.clamp(min=NEGLIGIBLE)) / _total(weights)
    keep_nearest(mean.float(), weights, typical_p * _total(weights), typical_p >= 0)
    weights = _weights(logits)
    return logits, _reaching(weights, draws * _total(weights))


def _weights(logits: Tensor) -> Tensor:
    return logits.exp() * (logits > NEGLIGIBLE)


def _total(weights: Tensor) -> Tensor:
    return weights.sum(dim=1, keepdim=True, dtype=torch.float64)


def _reaching(weights: Tensor, wanted: Tensor) -> Tensor:
    """The index at which the weights add up to that, or to all they have. It has weight."""
    totals = weights.cumsum(dim=1, dtype=torch.float64).mul_(weights > 0)
    wanted = wanted.minimum(totals.amax(dim=1, keepdim=True)).clamp(min=SMALLEST)
    return (totals >= wanted).byte().argmax(dim=1, keepdim=True)
