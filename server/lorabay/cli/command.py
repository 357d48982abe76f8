"""Defines the options and the error handling that the commands share."""

import re
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from lorabay.utils.checks import Check
from lorabay.utils.errors import UserError

PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}
DEFAULT_URL = "http://127.0.0.1:3000"
Url = Annotated[str, typer.Option(envvar="LORABAY_URL", help="The server's address")]
ApiKey = Annotated[str | None, typer.Option(envvar="LORABAY_API_KEY", help="The server's key")]
# If a server has no admin key, its API key does that job too.
AnyKey = Annotated[
    str | None,
    typer.Option(
        "--admin-key",
        "--api-key",
        envvar=["LORABAY_ADMIN_KEY", "LORABAY_API_KEY"],
        help="The server's key",
    ),
]
Tenant = Annotated[
    str | None, typer.Option(metavar="NAME", help="With the admin's key, act as this tenant")
]
Name = Annotated[str, typer.Argument(help="The name by which requests select the adapter")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON")]
SkippedChecks = Annotated[
    list[Check] | None,
    typer.Option("--skip-check", help="Skip this check, as `serve` can. Can be repeated"),
]


class Command(TyperCommand):
    """Reports a user's error in one line, without a traceback."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Lets a repeatable option take several values at once, as those of `serve` do."""
        repeatable: set[str] = set()
        for parameter in self.params:
            if parameter.multiple:
                repeatable.update(parameter.opts)
        expanded: list[str] = []
        option = None
        for argument in args:
            if re.match(r"--|-[a-z]$", argument):
                option = argument if argument in repeatable else None
            elif option and expanded[-1] != option:
                expanded.append(option)
            expanded.append(argument)
        return super().parse_args(ctx, expanded)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (UserError, OSError) as error:
            sys.exit(f"error: {error}")
