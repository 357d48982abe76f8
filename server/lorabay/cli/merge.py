"""Implements `lorabay merge`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from lorabay import _native
from lorabay.adapters.merge.recipe import Recipe
from lorabay.cli.command import SkippedChecks
from lorabay.utils import checks
from lorabay.utils.errors import AdapterError, UserError


def merge(
    adapters: Annotated[
        list[str], typer.Argument(help="Directories, GGUF files, Hub ids or S3 addresses")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty directory")],
    weights: Annotated[
        list[float] | None, typer.Option(help="One per adapter; 1 each by default")
    ] = None,
    strategy: Annotated[str, typer.Option(help=", ".join(_native.merge_strategies()))] = "cat",
    density: Annotated[
        float | None, typer.Option(help="The fraction of weights that pruning keeps")
    ] = None,
    majority_sign_method: Annotated[str, typer.Option(help="total or frequency")] = "total",
    model_id: Annotated[
        str, typer.Option(help="The base model, if not the one that the adapters' configs name")
    ] = "",
    skipped_checks: SkippedChecks = None,
) -> None:
    """Merge adapters into a directory that PEFT loads."""
    recipe = _validate(len(adapters), weights or [], strategy, density, majority_sign_method)
    if output.exists() and any(output.iterdir()):
        raise UserError(f"{output} is not empty")

    from lorabay.adapters.merge.directories import merge_directories
    from lorabay.adapters.sources import AdapterSources, operator_source

    with checks.skipping(*skipped_checks or []), ExitStack() as downloads:
        directories = []
        for adapter_id in adapters:
            source = operator_source(adapter_id)
            try:
                fetched = downloads.enter_context(AdapterSources([]).fetch(source))
            except AdapterError as error:
                raise UserError(f"cannot read {adapter_id!r}: {error}") from error
            directories.append((adapter_id, fetched.directory))
        rank = merge_directories(directories, recipe, output, model_id)
    print(f"Wrote an adapter of rank {rank} to {output}")


def _validate(
    count: int, weights: list[float], strategy: str, density: float | None, sign_method: str
) -> Recipe:
    """Applies the router's rules to the settings for `count` adapters."""
    try:
        settings = _native.validate_merge(count, weights, strategy, density, sign_method)
    except ValueError as error:
        raise UserError(str(error)) from error
    return Recipe(
        weights=tuple(settings["weights"]),
        strategy=settings["strategy"],
        density=settings["density"],
        majority_sign_method=settings["majority_sign_method"],
    )
