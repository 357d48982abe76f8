"""`lorabay models`."""

from typing import Annotated, Literal

import typer
from rich.filesize import decimal

from lorabay.cli.command import Command
from lorabay.utils.checks import Check, skipping
from lorabay.utils.errors import StartupError, UserError

app = typer.Typer(help="Examine base models.", no_args_is_help=True)


@app.command(cls=Command)
def check(
    model: Annotated[str, typer.Argument(help="A Hub id or a directory")],
    revision: Annotated[str | None, typer.Option(help="The model's revision")] = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    model_impl: Literal["auto", "native", "transformers"] = "auto",
    quantize: Literal["int8", "int4", "nf4", "nf4-unsloth", "fp8"] | None = None,
    skip_check: Annotated[
        list[Check] | None, typer.Option(help="Accepts what this check would refuse. Repeats")
    ] = None,
) -> None:
    """Without downloading weights: can the model be served, by what, and in how much memory?"""
    import torch

    from lorabay.models.loader import check_model, open_checkpoint
    from lorabay.models.memory_estimate import estimate_memory

    try:
        with skipping(*skip_check or ()):
            checkpoint = open_checkpoint(
                model, revision, model_impl=model_impl, quantize=quantize, headers_only=True
            )
            chosen = checkpoint.choose_dtype(dtype, is_for_gpu=torch.cuda.is_available())
            sizes = estimate_memory(checkpoint, chosen)
            target_modules = check_model(checkpoint, chosen) if checkpoint.tensors else None
    except StartupError as error:
        raise UserError(f"{model} cannot be served: {error}") from error
    if checkpoint.is_native:
        print(f"{model} can be served natively")
    else:
        print(f"{model} can be served through transformers, if it passes the comparison at start")
    if not checkpoint.tensors:
        print("  tensors  checked at start, as their headers could not be read")
    if target_modules and (refusal := target_modules.task.info.pooling_refusal):
        print(f"  pooling  refused: {refusal}")
    weights, kind = decimal(sizes.weight_bytes), str(chosen).removeprefix("torch.")
    if quantization := checkpoint.quantization.name:
        weights, kind = f"about {weights}", quantization
    print(f"  weights  {weights} in {kind} ({sizes.parameters:,} parameters)")
    # How transformers' module is run shows only at the start, and may cost more.
    at_most, at_least = ("", "") if checkpoint.is_native else ("at most ", "at least ")
    print(f"  context  {at_most}{sizes.context_length:,} tokens")
    if sizes.token_bytes is None:
        print("  cache    measured at start")
    else:
        whole = decimal(
            sizes.token_bytes * sizes.context_length - sizes.passed_bytes + sizes.state_bytes
        )
        each = decimal(sizes.token_bytes)
        print(f"  cache    {at_least}{each} a token, {whole} for the whole context")
    if sizes.state_bytes:
        print(f"  state    {decimal(sizes.state_bytes)} a request")
