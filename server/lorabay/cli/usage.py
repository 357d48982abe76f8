"""Implements `lorabay usage`."""

import json
import sys
from typing import Annotated

import typer
from rich.table import Table

from lorabay.cli.command import DEFAULT_URL, AnyKey, AsJson, Tenant, Url
from lorabay.cli.tables import print_table
from lorabay.client.endpoint import Endpoint
from lorabay.utils.errors import UserError


def usage(
    start: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The first day, in UTC")
    ] = None,
    end: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The last day, which is included")
    ] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV")] = False,
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
    tenant: Tenant = None,
) -> None:
    """Show the requests and tokens of each day, tenant, adapter and version."""
    from lorabay.client.usage import COUNTS, LABELS, fetch, write_csv

    if as_json and as_csv:
        raise UserError("give either --json or --csv")
    rows = fetch(Endpoint(url, key, tenant), start, end)
    if as_json:
        print(json.dumps({"usage": rows}, indent=2))
        return
    if as_csv:
        write_csv(rows, sys.stdout)
        return
    table = Table(box=None, show_footer=True)
    for label in LABELS:
        table.add_column(label, "total" if label == "day" else "", overflow="fold")
    for count in COUNTS:
        total = sum(row[count] for row in rows)
        table.add_column(count.removesuffix("_tokens"), f"{total:,}", justify="right", no_wrap=True)
    for row in rows:
        labels = [str(row[label] or "") for label in LABELS]
        table.add_row(*labels, *(f"{row[count]:,}" for count in COUNTS))
    print_table(table)
