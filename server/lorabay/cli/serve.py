"""Hands over to the launcher, which defines the flags."""

import signal
import sys

import typer


def serve(context: typer.Context) -> None:
    """Start the server."""
    _launch(context.args)


def launcher() -> None:
    _launch(sys.argv[1:])


def _launch(arguments: list[str]) -> None:
    from lorabay import _native

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the launcher handles it
    sys.exit(_native.serve(sys.executable, arguments))
