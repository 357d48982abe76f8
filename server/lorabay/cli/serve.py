"""Implements `lorabay serve`, and `lorabay-launcher` for users of LoRAX."""

import sys

import typer

from lorabay.client.launcher import launch


def serve(context: typer.Context) -> None:
    """Start the server."""
    launch(context.args)


def launcher() -> None:
    launch(sys.argv[1:])
