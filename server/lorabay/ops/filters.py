"""Temperature, top-k, top-p and the other sampling filters in plain PyTorch.

This is the reference that the sampling kernels are compared with.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Below this, exp(logit) is subnormal. That is slow to compute, and the token is never sampled.
MIN_LOGIT = -87.0
MIN_WEIGHT = torch.finfo(torch.float32).tiny
OFF = -1


class SamplingFilters(NamedTuple):
    """The sampling parameters for one row of logits, in the order in which they apply."""

    temperature: float = 0  # 0 is greedy: nothing is filtered or sampled
    log_min_p: float = -torch.inf
    top_k: int = OFF
    top_p: float = OFF
    typical_p: float = OFF
    draw: float = 1  # the uniform random number in (0, 1] that selects the token


FilterAndSample = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def filter_and_sample(logits: Tensor, max_logits: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
    """Filters each row of logits, and samples a token from what is left.

    `max_logits` is a column of the rows' maxima, and `filters` holds each row's `SamplingFilters`
    in float64. Returns the scaled logits, with -inf where filtered, and a column of token ids."""
    temperature, log_min_p, top_k, top_p, typical_p, uniform = filters[:, :, None].unbind(1)
    logits = (logits - max_logits) / temperature.where(temperature > 0, 1).float()
    logits = logits.masked_fill(logits < log_min_p.float(), -torch.inf)

    def keep_nearest(
        center: Tensor | float, weights: Tensor, target: Tensor, is_enabled: Tensor
    ) -> None:
        """Keeps the fewest logits around `center` whose weights add up to `target`."""
        distances = (logits - center).abs()
        sorted_distances, order = distances.sort(dim=1)
        last_kept = _search_cumulative(weights.gather(1, order), target)
        max_distance = sorted_distances.gather(1, last_kept)
        logits.masked_fill_((distances > max_distance) & is_enabled, -torch.inf)

    keep_nearest(0, torch.ones_like(logits), top_k, top_k >= 0)

    weights = _weights(logits)
    keep_nearest(0, weights, top_p * _row_sums(weights), top_p >= 0)

    weights = _weights(logits)
    mean = _row_sums(weights * logits.clamp(min=MIN_LOGIT)) / _row_sums(weights)
    keep_nearest(mean.float(), weights, typical_p * _row_sums(weights), typical_p >= 0)

    weights = _weights(logits)
    return logits, _search_cumulative(weights, uniform * _row_sums(weights))


def _weights(logits: Tensor) -> Tensor:
    """Returns the unnormalised probabilities."""
    return logits.exp() * (logits > MIN_LOGIT)


def _row_sums(weights: Tensor) -> Tensor:
    return weights.sum(dim=1, keepdim=True, dtype=torch.float64)


def _search_cumulative(weights: Tensor, target: Tensor) -> Tensor:
    """Finds where each row's cumulative sum reaches `target`, or else its total.

    The weight at that index is never zero."""
    cumulative = weights.cumsum(dim=1, dtype=torch.float64).mul_(weights > 0)
    target = target.minimum(cumulative.amax(dim=1, keepdim=True)).clamp(min=MIN_WEIGHT)
    return (cumulative >= target).byte().argmax(dim=1, keepdim=True)
