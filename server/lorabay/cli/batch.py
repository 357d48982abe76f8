"""Implements `lorabay batch`."""

import asyncio
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from lorabay.cli.command import ApiKey, Tenant
from lorabay.client.endpoint import Endpoint
from lorabay.client.launcher import take_keys
from lorabay.utils.errors import UserError

# A job that stops before its end exits with 1, and a bad command line with 2.
_SOME_LINES_FAILED = 3
# A progress bar that goes to a log file is redrawn only this often.
_LOGGED_PROGRESS_SECONDS = 60


def batch(
    context: typer.Context,
    requests: Annotated[Path, typer.Argument(help="A JSONL file in OpenAI's batch format")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The results file, which is resumed if it exists")
    ],
    model_id: Annotated[str | None, typer.Option(help="Start a server for this model")] = None,
    url: Annotated[str | None, typer.Option(help="Use this server instead")] = None,
    lora_adapters: Annotated[
        list[str] | None, typer.Option(help="Run every line on the linear merge of these")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="The number of requests in flight")] = 32,
    priority: Annotated[
        int,
        typer.Option(
            min=-(2**63), max=2**63 - 1, help="For lines that set none. Live requests have 0"
        ),
    ] = 1000,
    max_retries: Annotated[
        int,
        typer.Option(
            min=1, help="How often a request is retried in an outage before the job stops"
        ),
    ] = 6,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Rerun the lines whose results are errors")
    ] = False,
    api_key: ApiKey = None,
    tenant: Tenant = None,
) -> None:
    """Run a file of requests. Other flags go to the server that it starts."""
    from tqdm import tqdm

    from lorabay.client.batch import Job, Server
    from lorabay.client.embedded import EmbeddedServer
    from lorabay.client.http import connect

    if (url is None) == (model_id is None):
        raise UserError("give either --model-id or --url")
    if url and context.args:
        raise UserError(f"{context.args[0]} is a flag for a new server, and --url starts none")
    if lora_adapters and len(lora_adapters) < 2:
        raise UserError("--lora-adapters needs two or more adapters")

    @cache  # many requests meet the same outage
    def report_retry(cause: str) -> None:
        tqdm.write(f"retrying: {cause}", file=sys.stderr)

    async def run(job: Job, address: str) -> None:
        interval = 0.1 if sys.stderr.isatty() else _LOGGED_PROGRESS_SECONDS
        with tqdm(
            total=job.total,
            initial=job.done,
            unit="request",
            mininterval=interval,
            maxinterval=interval,
        ) as progress:
            async with connect(Endpoint(address, api_key, tenant)) as session:
                retries = 0 if job.is_finished else max_retries
                server = Server(
                    session,
                    address,
                    retries,
                    report_retry,
                    may_restart=url is not None,
                    priority=priority,
                )
                await job.run(server, concurrency, progress.update)

    with Job.open(requests, output, lora_adapters, retry_failed) as job:
        if job.needs_server:
            take_keys()  # its own server needs no other key than the one that the job sends
            flags = ["--model-id", model_id or "", *context.args]
            flags += [f"--api-key={api_key}"] if api_key else []
            with ExitStack() as cleanup:
                address = url or cleanup.enter_context(EmbeddedServer(flags)).url
                asyncio.run(run(job, address))
    print(f"{job.total - job.failed} succeeded and {job.failed} failed: {output}", file=sys.stderr)
    if job.failed:
        sys.exit(_SOME_LINES_FAILED)
