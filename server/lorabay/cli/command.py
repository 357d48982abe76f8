"""What the commands share."""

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
# Where a server has no admin key, its API key does that job too.
AnyKey = Annotated[
    str | None,
    typer.Option(
        "--admin-key",
        "--api-key",
        envvar=["LORABAY_ADMIN_KEY", "LORABAY_API_KEY"],
        help="The server's key",
    ),
]
SkippedChecks = Annotated[
    list[Check] | None,
    typer.Option("--skip-check", help="Accept what this check refuses, as `serve` would; repeats"),
]


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Lets a repeating option take several values at once, as those of `serve` do."""
        repeating = {name for option in self.params if option.multiple for name in option.opts}
        expanded: list[str] = []
        option = None
        for argument in args:
            if re.match(r"--|-[a-z]$", argument):
                option = argument if argument in repeating else None
            elif option and expanded[-1] != option:
                expanded.append(option)
            expanded.append(argument)
        return super().parse_args(ctx, expanded)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (UserError, OSError) as error:
            sys.exit(f"error: {error}")
