"""Runs the `lorabay` command."""

import sys

from lorabay.client.launcher import launch


def main() -> None:
    # The launcher parses its own flags, so a server need not import Typer and the other commands.
    if sys.argv[1:2] == ["serve"]:
        launch(sys.argv[2:])
    else:
        from lorabay.cli import app

        app(prog_name="lorabay")


if __name__ == "__main__":
    main()
