"""Implements `lorabay adapters eval`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from lorabay.cli.command import DEFAULT_URL, AnyKey, AsJson, Tenant, Url
from lorabay.cli.tables import print_table, quote
from lorabay.client.endpoint import Endpoint


def evaluate(
    adapters: Annotated[
        list[str], typer.Argument(help="Such as NAME@1 NAME@2. __base_model__ is the base model")
    ],
    data: Annotated[
        Path, typer.Option(help="A JSON Lines file of chats, or of prompts and completions")
    ],
    show: Annotated[int, typer.Option(min=0, help="The number of examples to print")] = 5,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The limit of an answer. Defaults to its example's length and 32"),
    ] = None,
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Compare adapters on examples: their loss, exact matches, and where they differ most."""
    from lorabay.client import evaluation

    report = evaluation.evaluate(Endpoint(url, key, tenant), adapters, data, max_tokens)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    table = Table("adapter", "loss", "tokens", "exact matches", box=None)
    for totals in report["adapters"]:
        matches = f"{totals['exact_matches']} of {totals['answers']}"
        table.add_row(totals["adapter"], f"{totals['loss']:.4f}", str(totals["tokens"]), matches)
    print_table(table)
    names = [totals["adapter"] for totals in report["adapters"]]
    if show:
        order = "that differ most" if len(names) > 1 else "with the highest loss"
        print(f"\nThe examples {order}:")
    for example in report["examples"][:show]:
        _print_example(example, names)


def _print_example(example: dict[str, Any], names: list[str]) -> None:
    print(f"\nline {example['line']}: {quote(example['prompt'])}")
    table = Table(box=None, show_header=False)
    if example["expected"] is not None:
        table.add_row("expected", "", quote(example["expected"]))
    for name, result in zip(names, example["results"], strict=True):
        answer = "" if result["answer"] is None else quote(result["answer"])
        table.add_row(name, f"loss {result['loss']:.4f}", answer)
    print_table(table)
