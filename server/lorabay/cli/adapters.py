"""`lorabay adapters`."""

import json
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from lorabay.cli.command import DEFAULT_URL, AnyKey, Command, SkippedChecks, Url
from lorabay.utils import checks
from lorabay.utils.errors import AdapterError, UserError

app = typer.Typer(help="Manage a running server's adapters, or check one.", no_args_is_help=True)
Name = Annotated[str, typer.Argument(help="What requests call the adapter")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON")]


@app.command("list", cls=Command)
def list_adapters(
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
    as_json: AsJson = False,
) -> None:
    """Show each adapter that is cached or named."""
    from lorabay.client.http import call

    cards = json.loads(call(url, "/v1/models", key=key))["data"]
    names = [card["id"] for card in cards if card["parent"]]
    status = json.loads(call(url, "/adapters", key=key))
    cached = {adapter["id"] for adapter in status["adapters"]}
    status["adapters"] += [{"id": name, "state": "named"} for name in names if name not in cached]
    if as_json:
        print(json.dumps(status, indent=2))
        return
    table = Table("state", "rank", "size", "of pool", "queued", "running", box=None)
    table.add_column("adapter", overflow="fold")
    for adapter in status["adapters"]:
        figures = [""] * 5
        if adapter.get("digest"):
            figures = [adapter["rank"], decimal(adapter["bytes"])]
            figures += [f"{adapter['memory_fraction']:.1%}", adapter["queued"], adapter["running"]]
        state = "pinned" if adapter.get("pinned") else adapter["state"]
        owner = f" ({adapter['tenant']})" if adapter.get("tenant") else ""
        table.add_row(state, *map(str, figures), adapter["id"] + owner)
    _print(table)
    print(f"pool: {decimal(status['used_bytes'])} of {decimal(status['budget_bytes'])}")


@app.command(cls=Command)
def load(
    name: Name,
    path: Annotated[str, typer.Argument(help="A directory, a Hub id or s3://bucket/prefix")],
    replace: Annotated[
        bool, typer.Option("--replace", "--inplace", help="Update a name that is in use")
    ] = False,
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
) -> None:
    """Read an adapter afresh, and give it a name."""
    from lorabay.client.http import call

    # The server may run in another directory.
    path = str(Path(path).absolute()) if path and Path(path).is_dir() else path
    body = {"lora_name": name, "lora_path": path, "load_inplace": replace}
    print(call(url, "/v1/load_lora_adapter", body, key))


@app.command(cls=Command)
def unload(name: Name, url: Url = DEFAULT_URL, key: AnyKey = None) -> None:
    """Remove a name, and free its adapter once its requests end."""
    from lorabay.client.http import call

    print(call(url, "/v1/unload_lora_adapter", {"lora_name": name}, key))


@app.command(cls=Command)
def push(
    name: Name,
    folder: Annotated[Path, typer.Argument(help="As PEFT saved it")],
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
) -> None:
    """Upload a new version, and make it the current one."""
    from lorabay.client import uploads

    stored = uploads.push(url, name, folder, key)
    print(f"{name} is at version {stored['version']} (digest {stored['digest']})")


@app.command(cls=Command)
def versions(
    name: Name, url: Url = DEFAULT_URL, key: AnyKey = None, as_json: AsJson = False
) -> None:
    """Show the stored versions of an uploaded name."""
    from lorabay.client import uploads

    history = uploads.versions(url, name, key)
    if as_json:
        print(json.dumps(history, indent=2))
        return
    table = Table("version", "created", "size", "digest", "", box=None)
    for each in history["versions"]:
        created = datetime.fromtimestamp(each["created"]).astimezone().isoformat(" ")
        mark = "current" if each["version"] == history["current"] else ""
        table.add_row(str(each["version"]), created, decimal(each["size"]), each["digest"], mark)
    _print(table)


@app.command(cls=Command)
def rollback(
    name: Name,
    version: Annotated[
        int | None, typer.Argument(help="By default, the one that the current one replaced")
    ] = None,
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
) -> None:
    """Make a stored version the current one."""
    from lorabay.client import uploads

    print(f"{name} is at version {uploads.rollback(url, name, version, key)}")


@app.command(cls=Command)
def delete(name: Name, url: Url = DEFAULT_URL, key: AnyKey = None) -> None:
    """Remove a name with its stored versions, or as NAME@2 one of them."""
    from lorabay.client import uploads

    uploads.delete(url, name, key)
    print(f"{name} is deleted")


@app.command(cls=Command)
def check(
    context: typer.Context,
    adapter: Annotated[str, typer.Argument(help="A directory, a Hub id or s3://bucket/prefix")],
    model_id: Annotated[str, typer.Option(help="The base model: a Hub id or a directory")],
    revision: Annotated[str | None, typer.Option(help="The model's revision")] = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    model_impl: Literal["auto", "native", "transformers"] = "auto",
    quantize: Literal["int8", "int4", "nf4", "nf4-unsloth", "fp8"] | None = None,
    skipped_checks: SkippedChecks = None,
) -> None:
    """Without a server: can the adapter be served, and at how many bytes?"""
    from lorabay import _native
    from lorabay.adapters.loader import AdapterLoader
    from lorabay.adapters.sources import AdapterSources, operator_source
    from lorabay.models.loader import load_model, open_checkpoint
    from lorabay.ops.matrix import WeightFormat

    context.with_resource(checks.skipping(*skipped_checks or []))
    checkpoint = open_checkpoint(model_id, revision, model_impl=model_impl, quantize=quantize)
    chosen = checkpoint.choose_dtype(dtype)
    target_modules = load_model(checkpoint, WeightFormat(chosen)).target_modules
    base = checkpoint.read_tokenizer_files(target_modules.vocab_size)
    loader = AdapterLoader(
        model_id,
        target_modules,
        WeightFormat(chosen),
        AdapterSources([]),
        sys.maxsize,
        base_tokenizer_files=base,
        quantization=checkpoint.quantization.name,
    )
    try:
        stored, vocabulary, *_ = loader.load(operator_source(adapter))
        both = (base.SerializeToString(), vocabulary.SerializeToString())
        if problem := _native.check_vocabulary(*both):
            raise AdapterError(problem)
    except AdapterError as error:
        raise UserError(f"{adapter} cannot be served: {error}") from error
    layout, dtype_name = stored.layout, str(chosen).removeprefix("torch.")
    print(f"{adapter} can be served on {model_id}")
    print(f"  size    {layout.size} bytes ({decimal(layout.size)}) in {dtype_name}")
    print(f"  rank    {layout.rank}")
    print(f"  modules {len(layout.module_indices)}")
    print(f"  digest  {layout.digest}")


def _print(table: Table) -> None:
    Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 2000).print(table)
