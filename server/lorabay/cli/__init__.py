"""Defines the `lorabay` command. Each module imports torch only when its command runs."""

from importlib.metadata import version
from typing import Annotated

import typer

from lorabay.cli import adapters, batch, bench, merge, models, serve, usage, verify
from lorabay.cli.command import PASS_THROUGH, Command

app = typer.Typer(
    help="Serves many LoRA adapters on one base model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(context_settings=PASS_THROUGH, add_help_option=False)(serve.serve)
app.add_typer(adapters.app, name="adapters")
app.add_typer(models.app, name="models")
app.command(cls=Command)(usage.usage)
app.command(cls=Command)(verify.verify)
app.command(cls=Command)(merge.merge)
app.command(cls=Command, context_settings=PASS_THROUGH)(batch.batch)
app.command(cls=Command)(bench.bench)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print("lorabay", version("lorabay"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit")
    ] = False,
) -> None:
    pass
