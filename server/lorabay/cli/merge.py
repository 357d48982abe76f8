"""Implements `lorabay merge`."""

from pathlib import Path
from typing import Annotated

import typer

from lorabay import _native
from lorabay.cli.command import SkippedChecks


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
    from lorabay.client.api import MergedAdapters

    merged = MergedAdapters(adapters, weights, strategy, density, majority_sign_method)
    rank = merged.save(output, model_id=model_id, skip_checks=skipped_checks or [])
    print(f"Wrote an adapter of rank {rank} to {output}")
