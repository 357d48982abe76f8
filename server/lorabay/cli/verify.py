"""Implements `lorabay verify`."""

import json
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from lorabay.cli.command import DEFAULT_URL, AsJson, Url
from lorabay.cli.tables import print_table, quote
from lorabay.client.endpoint import Endpoint
from lorabay.client.verification.verdict import Precision, Verdict
from lorabay.utils.errors import UserError


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


def verify(
    adapter: Annotated[
        str, typer.Argument(help="PEFT's directory, or a Hub id such as org/repo/subfolder@v1")
    ],
    model_id: Annotated[str, typer.Option(help="The base model: a directory or a Hub id")],
    served_as: Annotated[str, typer.Option(metavar="NAME", help="The adapter's `model` name")],
    url: Url = DEFAULT_URL,
    # It is not read from LORABAY_API_KEY, which would send that key to other people's servers.
    api_key: Annotated[
        str | None, typer.Option(envvar="LORABAY_VERIFY_API_KEY", help="The server's key")
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="A text to use as a prompt. Can be repeated")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="A file as for `adapters eval`, whose first 32 prompts are used"),
    ] = None,
    extra_body: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="More fields for the adapter's requests, such as `lora`"),
    ] = None,
    base_served_as: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The base model's `model` name. Defaults to that in /v1/models"
        ),
    ] = None,
    precision: Annotated[
        Precision,
        typer.Option(help="That of the server's weights, if it does not serve the base model"),
    ] = Precision.BITS_16,
    dtype: Annotated[Dtype, typer.Option(help="The dtype in which PEFT runs")] = Dtype.FLOAT32,
    device: Annotated[str, typer.Option(help="Where PEFT runs, such as cuda")] = "cpu",
    as_json: AsJson = False,
) -> None:
    """Check whether any OpenAI-compatible server applies an adapter as PEFT does.

    The verdict is match, ignored or mismatch. Only a match exits with 0."""
    fields = _parse_extra_body(extra_body)

    from transformers.utils import logging as transformers_logging

    from lorabay.client.verification import verify as verification
    from lorabay.client.verification.completions import ServedModel
    from lorabay.client.verification.prompts import read_prompts
    from lorabay.client.verification.reference import Reference, ReferenceOptions

    warnings.simplefilter("ignore")
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    prompts = read_prompts(prompt or [], data)
    target = verification.Target(
        endpoint=Endpoint(url, api_key),
        adapter=ServedModel(served_as, fields),
        model_id=model_id,
        base_name=base_served_as,
        precision=precision,
    )
    try:
        reference = Reference(adapter, model_id, ReferenceOptions(dtype, device))
        report = verification.verify(reference, target, prompts)
    except UserError as error:
        # It may quote the server, which must not control the terminal.
        escaped = (char if char.isprintable() else repr(char)[1:-1] for char in str(error))
        raise UserError("".join(escaped)) from None
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    if report["verdict"] != Verdict.MATCH:
        raise typer.Exit(1)


def _parse_extra_body(text: str | None) -> dict[str, Any]:
    try:
        fields = json.loads(text or "{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise UserError("--extra-body must be a JSON object")
    if reserved := sorted(fields.keys() & {"prompt", "max_tokens", "temperature", "echo"}):
        raise UserError(f"--extra-body cannot set `{reserved[0]}`")
    return fields


def _print_report(report: dict[str, Any]) -> None:
    heading = "ignored, or too weak to tell" if report["too_weak"] else report["verdict"]
    print(f"{heading}: {report['reason']}\n")
    if not report["has_logprobs"]:
        print("The server returns no logprobs, so only its choices of tokens were compared.\n")
    figures = Table(box=None, show_header=False)
    figures.add_row("tokens compared", str(report["tokens"]))
    allowed = f"at most {report['tolerance']:.3f} allowed"
    figures.add_row("server's error", f"{report['error']:.3f} ({allowed})")
    source = "measured" if report["noise_is_measured"] else "assumed"
    figures.add_row("its base model's error", f"{report['noise']:.3f} ({source})")
    figures.add_row("adapter's effect", f"{report['effect']:.3f}")
    if report["applied_share"] is not None:
        figures.add_row("share of it applied", f"{report['applied_share']:.0%}")
    print_table(figures)

    print("\nThe logprobs that differ most:")
    table = Table("after", "token", "server", "PEFT", "base", "PEFT's choice", box=None)
    for difference in report["differences"]:
        logprobs = (difference[f"{model}_logprob"] for model in ("server", "peft", "base"))
        table.add_row(
            quote(difference["context"]),
            quote(difference["token"]),
            *("chosen" if logprob is None else f"{logprob:.3f}" for logprob in logprobs),
            quote(difference["peft_token"]),
        )
    print_table(table)
