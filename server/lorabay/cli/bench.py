"""Implements `lorabay bench`."""

import asyncio
import json
from typing import Annotated, Literal

import typer

from lorabay.cli.command import DEFAULT_URL, ApiKey, Tenant, Url
from lorabay.client.endpoint import Endpoint
from lorabay.utils.errors import UserError


def bench(
    url: Url = DEFAULT_URL,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", "--adapters", help="Adapters to mix; by default all of /v1/models"),
    ] = None,
    mix: Annotated[
        Literal["cycle", "uniform", "zipf"], typer.Option(help="How each request picks its adapter")
    ] = "cycle",
    requests: Annotated[int, typer.Option(min=1)] = 32,
    concurrency: Annotated[int, typer.Option(min=1)] = 16,
    prompt_tokens: Annotated[int, typer.Option(min=1)] = 128,
    output_tokens: Annotated[int, typer.Option(min=1)] = 64,
    vocab_size: Annotated[int, typer.Option(min=1, help="Prompts use token ids below this")] = 256,
    seed: Annotated[
        int | None,
        typer.Option(help="Makes the prompts repeatable, so they may hit a prefix cache"),
    ] = None,
    stream: Annotated[
        bool, typer.Option(help="Stream the responses, to measure the latency of tokens")
    ] = True,
    temperature: Annotated[float, typer.Option(min=0)] = 0.0,
    top_p: Annotated[float, typer.Option(min=0, max=1)] = 1.0,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON")] = False,
) -> None:
    """Benchmark any OpenAI-compatible server with a mix of adapters."""
    from lorabay.client.http import call
    from lorabay.client.load import Workload, measure

    endpoint = Endpoint(url, api_key, tenant)
    if not models:
        models = [card["id"] for card in json.loads(call(endpoint, "/v1/models"))["data"]]
    workload = Workload(
        models=models,
        requests=requests,
        concurrency=concurrency,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        mix=mix,
        vocab_size=vocab_size,
        seed=seed,
        stream=stream,
        temperature=temperature,
        top_p=top_p,
    )
    report = asyncio.run(measure(endpoint, workload))
    print(json.dumps(report.figures(), indent=2) if as_json else report)
    if report.errors:
        raise UserError(f"{len(report.errors)} requests failed, the first with: {report.errors[0]}")
