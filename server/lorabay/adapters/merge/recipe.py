"""Validates the settings of a merge."""

import math
from dataclasses import dataclass

from lorabay.utils.errors import AdapterError

_PRUNING = ("ties", "dare_ties", "dare_linear", "magnitude_prune")
STRATEGIES = ("cat", "linear", "svd", *_PRUNING, *(f"{name}_svd" for name in _PRUNING))


@dataclass(frozen=True)
class Recipe:
    """Says how to merge adapters.

    Its repr seeds DARE, so renaming the class or changing its fields changes the results."""

    weights: tuple[float, ...]
    strategy: str
    density: float | None = None
    majority_sign_method: str = "total"

    @staticmethod
    def checked(
        count: int, weights: list[float], strategy: str, density: float | None, sign_method: str
    ) -> "Recipe":
        """Validates a user's settings for `count` adapters, and drops what the strategy ignores."""
        strategy = strategy.lower() or "cat"
        sign_method = sign_method.lower() or "total"
        if weights and len(weights) != count:
            raise AdapterError(f"the merge has {count} adapters but {len(weights)} weights")
        if not all(map(math.isfinite, weights)):
            raise AdapterError("the merge's weights must be finite")
        if strategy not in STRATEGIES:
            raise AdapterError(f"the strategy {strategy!r} is not one of {', '.join(STRATEGIES)}")
        if not strategy.startswith(_PRUNING):
            density = None
        elif density is None or not 0 < density <= 1:
            raise AdapterError(f"{strategy} needs a density above 0 and at most 1")
        if sign_method not in ("total", "frequency"):
            raise AdapterError("the majority sign method must be total or frequency")
        return Recipe(tuple(weights or [1.0] * count), strategy, density, sign_method)

    @property
    def needs_equal_ranks(self) -> bool:
        return self.strategy != "cat" and not self.strategy.endswith("svd")
