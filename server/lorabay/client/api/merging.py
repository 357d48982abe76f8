"""Implements `lorabay.MergedAdapters`, and with it `lorabay merge`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from lorabay import _native
from lorabay.adapters.merge.recipe import Recipe
from lorabay.utils import checks
from lorabay.utils.errors import AdapterError, UserError


@dataclass(frozen=True)
class MergedAdapters:
    """Describes a merge, with the fields of the HTTP API's `merged_adapters`.

    Pass it as a call's `adapter`, or `save` it. The default is the exact weighted sum."""

    ids: Sequence[str | os.PathLike[str]]
    weights: Sequence[float] | None = None
    merge_strategy: str = "cat"
    density: float | None = None
    majority_sign_method: str = "total"

    def __post_init__(self) -> None:
        if isinstance(self.ids, str | os.PathLike):
            raise TypeError("`ids` must be a list of adapters")
        # Tuples make it hashable, and keep later changes to the caller's lists out of it.
        object.__setattr__(self, "ids", tuple(map(os.fspath, self.ids)))
        if self.weights is not None:
            object.__setattr__(self, "weights", tuple(map(float, self.weights)))
        self._recipe()

    def save(
        self,
        directory: str | os.PathLike[str],
        *,
        model_id: str | os.PathLike[str] = "",
        skip_checks: Sequence[str] = (),
    ) -> int:
        """Writes the merge to a new or empty directory that PEFT loads, and returns its rank.

        It needs no server, so the ids must be paths, Hub ids or S3 addresses. `model_id` is the
        base model, if that is not the one that the adapters' configs name."""
        output = Path(directory)
        if output.exists() and any(output.iterdir()):
            raise UserError(f"{output} is not empty")

        from lorabay.adapters.merge.directories import merge_directories
        from lorabay.adapters.sources import AdapterSources, operator_source

        with checks.skipping(*skip_checks), ExitStack() as downloads:
            directories = []
            for adapter_id in map(str, self.ids):
                source = operator_source(adapter_id)
                try:
                    fetched = downloads.enter_context(AdapterSources([]).fetch(source))
                except AdapterError as error:
                    raise UserError(f"cannot read {adapter_id!r}: {error}") from error
                directories.append((adapter_id, fetched.directory))
            return merge_directories(directories, self._recipe(), output, os.fspath(model_id))

    def _recipe(self) -> Recipe:
        """Validates the settings by the router's rules, and fills in their defaults."""
        try:
            settings = _native.validate_merge(
                len(self.ids),
                list(self.weights or []),
                self.merge_strategy,
                self.density,
                self.majority_sign_method,
            )
        except ValueError as error:
            raise UserError(str(error)) from error
        return Recipe(
            weights=tuple(settings["weights"]),
            strategy=settings["strategy"],
            density=settings["density"],
            majority_sign_method=settings["majority_sign_method"],
        )
