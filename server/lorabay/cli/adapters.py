"""Implements `lorabay adapters`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.filesize import decimal
from rich.table import Table

from lorabay.cli import releases
from lorabay.cli.command import (
    DEFAULT_URL,
    AnyKey,
    AsJson,
    Command,
    Name,
    SkippedChecks,
    Tenant,
    Url,
)
from lorabay.cli.evaluate import evaluate
from lorabay.cli.tables import print_table
from lorabay.client.endpoint import Endpoint
from lorabay.utils import checks
from lorabay.utils.errors import AdapterError, UserError
from lorabay.utils.imports import long_lived_allocations

app = typer.Typer(help="Manage a running server's adapters, or check one.", no_args_is_help=True)
AdapterId = Annotated[
    str, typer.Argument(help="A directory, a GGUF file, a Hub id or s3://bucket/prefix")
]


@app.command("list", cls=Command)
def list_adapters(
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Show each adapter that is cached or named."""
    from lorabay.client.http import call

    endpoint = Endpoint(url, key, tenant)
    cards = json.loads(call(endpoint, "/v1/models"))["data"]
    names = [card["id"] for card in cards if card["parent"]]
    status = json.loads(call(endpoint, "/adapters"))
    cached = {adapter["id"] for adapter in status["adapters"]}
    status["adapters"] += [{"id": name, "state": "named"} for name in names if name not in cached]
    if as_json:
        print(json.dumps(status, indent=2))
        return
    table = Table("state", "rank", "size", "of pool", "queued", "running", box=None)
    table.add_column("adapter", overflow="fold")
    for adapter in status["adapters"]:
        table.add_row(*_table_row(adapter))
    print_table(table)
    print(f"pool: {decimal(status['used_bytes'])} of {decimal(status['budget_bytes'])}")
    for upload in status["uploads"]:
        print(_with_owner(upload["name"], upload), releases.describe_traffic(upload))


@app.command(cls=Command)
def load(
    name: Name,
    path: AdapterId,
    replace: Annotated[
        bool, typer.Option("--replace", help="Update a name that is in use")
    ] = False,
    url: Url = DEFAULT_URL,
    key: AnyKey = None,
    tenant: Tenant = None,
) -> None:
    """Read an adapter from its source, and give it a name."""
    from lorabay.client.http import call

    # The server may run in another directory.
    path = str(Path(path).absolute()) if path and Path(path).exists() else path
    body = {"lora_name": name, "lora_path": path, "load_inplace": replace}
    print(call(Endpoint(url, key, tenant), "/v1/load_lora_adapter", body))


@app.command(cls=Command)
def unload(name: Name, url: Url = DEFAULT_URL, key: AnyKey = None, tenant: Tenant = None) -> None:
    """Remove a name, and free its adapter once its requests end."""
    from lorabay.client.http import call

    print(call(Endpoint(url, key, tenant), "/v1/unload_lora_adapter", {"lora_name": name}))


for _command in (
    releases.push,
    releases.pull,
    releases.versions,
    releases.promote,
    releases.rollback,
    releases.delete,
):
    app.command(cls=Command)(_command)
app.command("eval", cls=Command)(evaluate)


@app.command(cls=Command)
def check(
    context: typer.Context,
    adapter: AdapterId,
    model_id: Annotated[str, typer.Option(help="The base model: a Hub id or a directory")],
    revision: Annotated[str | None, typer.Option(help="The model's revision")] = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    model_impl: Literal["auto", "native", "transformers"] = "auto",
    quantize: Literal["int8", "int4", "nf4", "nf4-unsloth", "fp8"] | None = None,
    skipped_checks: SkippedChecks = None,
) -> None:
    """Check without a server whether an adapter can be served, and show its size."""
    with long_lived_allocations():
        from lorabay import _native
        from lorabay.adapters.formats.base_config import BaseModelConfig
        from lorabay.adapters.loader import AdapterLoader
        from lorabay.adapters.sources import AdapterSources, operator_source
        from lorabay.models.loader import load_model, open_checkpoint
        from lorabay.ops.matrix import WeightFormat
        from lorabay.utils.memory import dtype_name

    context.with_resource(checks.skipping(*skipped_checks or []))
    checkpoint = open_checkpoint(model_id, revision, model_impl=model_impl, quantize=quantize)
    weight_dtype = checkpoint.choose_dtype(dtype)
    target_modules = load_model(checkpoint, WeightFormat(weight_dtype)).target_modules
    base_files = checkpoint.read_tokenizer_files(target_modules.vocab_size)
    loader = AdapterLoader(
        model_id,
        target_modules,
        WeightFormat(weight_dtype),
        AdapterSources([]),
        sys.maxsize,
        base_tokenizer_files=base_files,
        quantization=checkpoint.quantization.name,
        base_config=BaseModelConfig(lambda: checkpoint.hf_config),
    )
    try:
        loaded = loader.load(operator_source(adapter))
        problem = _native.check_vocabulary(
            base_files.SerializeToString(), loaded.tokenizer_files.SerializeToString()
        )
        if problem:
            raise AdapterError(problem)
    except AdapterError as error:
        raise UserError(f"{adapter} cannot be served: {error}") from error
    layout = loaded.adapter.layout
    print(f"{adapter} can be served on {model_id}")
    print(f"  size    {layout.size} bytes ({decimal(layout.size)}) in {dtype_name(weight_dtype)}")
    print(f"  rank    {layout.rank}")
    print(f"  modules {len(layout.module_indices)}")
    print(f"  digest  {layout.digest}")


def _table_row(adapter: dict[str, Any]) -> list[str]:
    """Formats an entry of `GET /adapters`. It has figures only once it has been downloaded."""
    figures = [""] * 5
    if adapter.get("digest"):
        figures = [
            str(adapter["rank"]),
            decimal(adapter["bytes"]),
            f"{adapter['memory_fraction']:.1%}",
            str(adapter["queued"]),
            str(adapter["running"]),
        ]
    state = "pinned" if adapter.get("pinned") else adapter["state"]
    version = f"@{adapter['version']}" if adapter.get("version") else ""
    return [state, *figures, _with_owner(adapter["id"] + version, adapter)]


def _with_owner(name: str, entry: dict[str, Any]) -> str:
    return f"{name} ({entry['tenant']})" if entry.get("tenant") else name
