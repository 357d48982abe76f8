"""Implements the commands of `lorabay adapters` that manage uploaded versions."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal
from rich.table import Table

from lorabay.cli.command import DEFAULT_URL, AnyKey, AsJson, Name, Tenant, Url
from lorabay.cli.tables import print_table
from lorabay.client.endpoint import Endpoint


def push(
    name: Name,
    path: Annotated[Path, typer.Argument(help="An adapter's directory, or a GGUF file")],
    stage: Annotated[
        bool, typer.Option("--stage", help="Give it no traffic, so that only NAME@N reaches it")
    ] = False,
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
    tenant: Tenant = None,
) -> None:
    """Upload a new version, and give it all traffic unless it is staged."""
    from lorabay.client import uploads

    stored = uploads.push(Endpoint(url, key, tenant), name, path, stage=stage)
    version = stored["version"]
    outcome = f"{name}@{version} is staged" if stage else f"{name} is at version {version}"
    print(f"{outcome} (digest {stored['digest']})")


def pull(
    adapter: Annotated[str, typer.Argument(help="NAME@2, or NAME for the current version")],
    directory: Annotated[Path, typer.Argument(help="A new or empty directory")],
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
    tenant: Tenant = None,
) -> None:
    """Download the files of an uploaded version."""
    from lorabay.client import downloads

    version = downloads.pull(Endpoint(url, key, tenant), adapter, directory)
    print(f"{adapter.partition('@')[0]}@{version} is in {directory}")


def versions(
    name: Name,
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Show the stored versions of a name, with the requests that this replica has served."""
    from lorabay.client import uploads

    history = uploads.versions(Endpoint(url, key, tenant), name)
    if as_json:
        print(json.dumps(history, indent=2))
        return
    figures = ("traffic", "requests", "errors", "latency")
    table = Table("version", *figures, "created", "size", "digest", "", box=None)
    for stored in history["versions"]:
        table.add_row(*_version_row(stored, history["current"]))
    print_table(table)


def promote(
    name: Name,
    version: Annotated[int, typer.Argument(help="A stored version")],
    share: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Give it only this share, and the current one the rest"),
    ] = None,
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
    tenant: Tenant = None,
) -> None:
    """Give a stored version all traffic, or a share of it."""
    from lorabay.client import uploads

    history = uploads.promote(Endpoint(url, key, tenant), name, version, share)
    print(f"{name} {describe_traffic(history)}")


def rollback(
    name: Name,
    version: Annotated[
        int | None, typer.Argument(help="Defaults to the version before the last change")
    ] = None,
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
    tenant: Tenant = None,
) -> None:
    """End a split, or else return to the version that the current one replaced."""
    from lorabay.client import uploads

    print(f"{name} is at version {uploads.rollback(Endpoint(url, key, tenant), name, version)}")


def delete(name: Name, url: Url = DEFAULT_URL, key: AnyKey = None, tenant: Tenant = None) -> None:
    """Remove a name with its stored versions, or with NAME@2 only that version."""
    from lorabay.client import uploads

    uploads.delete(Endpoint(url, key, tenant), name)
    print(f"{name} is deleted")


def describe_traffic(traffic: dict[str, Any]) -> str:
    """Completes a sentence about a name, from the `current` and `split` that the server reports."""
    if split := traffic["split"]:
        shares = (f"{_percent(share)} to version {number}" for number, share in split.items())
        return f"sends {' and '.join(shares)}"
    if traffic["current"] is None:
        return "has only staged versions"
    return f"is at version {traffic['current']}"


def _version_row(stored: dict[str, Any], current: int | None) -> list[str]:
    latency = stored["mean_latency_s"]
    mark = "staged" if stored["staged"] and not stored["share"] else ""
    return [
        str(stored["version"]),
        _percent(stored["share"]),
        str(stored["requests"]),
        str(stored["errors"]),
        "-" if latency is None else f"{latency:.3f} s",
        datetime.fromtimestamp(stored["created"]).astimezone().isoformat(" "),
        decimal(stored["size"]),
        stored["digest"],
        "current" if stored["version"] == current else mark,
    ]


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
