"""`lorabay batch`."""

import asyncio
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lorabay.cli.command import ApiKey
from lorabay.cli.serve import take_keys
from lorabay.errors import UserError


def batch(
    context: typer.Context,
    requests: Annotated[Path, typer.Argument(help="JSONL in OpenAI's batch format")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Resumed if it exists")],
    model_id: Annotated[str | None, typer.Option(help="Start a server for this model")] = None,
    url: Annotated[str | None, typer.Option(help="Use this server instead")] = None,
    lora_adapters: Annotated[
        list[str] | None, typer.Option(help="Run every line on the linear merge of these")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests at a time")] = 32,
    api_key: ApiKey = None,
) -> None:
    """Run a file of requests. Other flags go to the server that it starts."""
    from lorabay.client.batch import Job
    from lorabay.client.embedded import embedded_server

    if (url is None) == (model_id is None):
        raise UserError("give either --model-id or --url")
    if url and context.args:
        raise UserError(f"with --url, {context.args[0]} has no server to go to")
    if lora_adapters and len(lora_adapters) < 2:
        raise UserError("--lora-adapters needs two or more adapters")

    with Job.open(requests, output, lora_adapters) as job:
        if job.done < job.total:
            take_keys()  # its own server needs no other key than the one that the job sends
            flags = ["--model-id", model_id or "", *context.args]
            flags += [f"--api-key={api_key}"] if api_key else []
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            with (
                nullcontext(url) if url else embedded_server(flags) as address,
                Progress(*columns, console=Console(stderr=True)) as progress,
            ):
                bar = progress.add_task("Requests", total=job.total, completed=job.done)
                asyncio.run(job.run(address, concurrency, lambda: progress.advance(bar), api_key))
    print(f"{job.total - job.failed} succeeded and {job.failed} failed: {output}", file=sys.stderr)
