"""`lorabay batch`."""

import asyncio
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lorabay.cli.command import ApiKey
from lorabay.client.launcher import take_keys
from lorabay.utils.errors import UserError

# A job that stops before its end exits with 1, and a bad command line with 2.
_SOME_LINES_FAILED = 3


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
    max_retries: Annotated[
        int, typer.Option(min=1, help="Of a request that meets an outage, before the job stops")
    ] = 6,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run again the lines whose records are errors")
    ] = False,
    api_key: ApiKey = None,
) -> None:
    """Run a file of requests. Other flags go to the server that it starts."""
    from lorabay.client.batch import Job, Server
    from lorabay.client.embedded import EmbeddedServer
    from lorabay.client.http import connect

    if (url is None) == (model_id is None):
        raise UserError("give either --model-id or --url")
    if url and context.args:
        raise UserError(f"with --url, {context.args[0]} has no server to go to")
    if lora_adapters and len(lora_adapters) < 2:
        raise UserError("--lora-adapters needs two or more adapters")

    @cache  # many requests meet the same outage
    def report(cause: str) -> None:
        print(f"retrying: {cause}", file=sys.stderr)

    async def run(job: Job, address: str) -> None:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True)) as progress:
            bar = progress.add_task("Requests", total=job.total, completed=job.done)
            async with connect(address, api_key) as session:
                retries = 0 if job.is_finished else max_retries
                server = Server(session, address, retries, report, may_restart=url is not None)
                await job.run(server, concurrency, lambda: progress.advance(bar))

    with Job.open(requests, output, lora_adapters, retry_failed) as job:
        if job.needs_server:
            take_keys()  # its own server needs no other key than the one that the job sends
            flags = ["--model-id", model_id or "", *context.args]
            flags += [f"--api-key={api_key}"] if api_key else []
            with ExitStack() as own:
                asyncio.run(run(job, url or own.enter_context(EmbeddedServer(flags)).url))
    print(f"{job.total - job.failed} succeeded and {job.failed} failed: {output}", file=sys.stderr)
    if job.failed:
        sys.exit(_SOME_LINES_FAILED)
