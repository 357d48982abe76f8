"""The settings of a merge. The router's `MergeRecipe` validates them, also for `lorabay merge`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """Says how to merge adapters.

    Its repr seeds DARE, so renaming the class or changing its fields changes the results."""

    weights: tuple[float, ...]
    strategy: str
    density: float | None = None
    majority_sign_method: str = "total"

    @property
    def needs_equal_ranks(self) -> bool:
        return self.strategy != "cat" and not self.strategy.endswith("svd")
