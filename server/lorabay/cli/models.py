"""Implements `lorabay models`."""

from typing import Annotated, Literal

import typer
from rich.filesize import decimal

from lorabay.cli.command import Command, SkippedChecks
from lorabay.utils.checks import skipping
from lorabay.utils.errors import StartupError, UserError
from lorabay.utils.imports import long_lived_allocations

app = typer.Typer(help="Examine base models.", no_args_is_help=True)


@app.command(cls=Command)
def check(
    model: Annotated[str, typer.Argument(help="A Hub id, a directory or a .gguf file")],
    revision: Annotated[str | None, typer.Option(help="The model's revision")] = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    model_impl: Literal["auto", "native", "transformers"] = "auto",
    quantize: Literal["int8", "int4", "nf4", "nf4-unsloth", "fp8"] | None = None,
    skipped_checks: SkippedChecks = None,
) -> None:
    """Check whether a model can be served, and show its memory needs.

    It downloads no weights, unless the model is a GGUF file."""
    with long_lived_allocations():
        import torch

        from lorabay.models.loader import check_model, open_checkpoint
        from lorabay.models.memory_estimate import estimate_memory
        from lorabay.utils.memory import dtype_name

    try:
        with skipping(*skipped_checks or ()):
            checkpoint = open_checkpoint(
                model, revision, model_impl=model_impl, quantize=quantize, headers_only=True
            )
            weight_dtype = checkpoint.choose_dtype(dtype, is_for_gpu=torch.cuda.is_available())
            sizes = estimate_memory(checkpoint, weight_dtype)
            target_modules = check_model(checkpoint, weight_dtype) if checkpoint.tensors else None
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
    weights = decimal(sizes.weight_bytes)
    weight_type = dtype_name(weight_dtype)
    if quantization := checkpoint.quantization.name:
        weights = f"about {weights}"
        weight_type = quantization
    print(f"  weights  {weights} in {weight_type} ({sizes.parameters:,} parameters)")
    # The transformers backend chooses how to run a model only at the start, and may need more.
    at_most = "" if checkpoint.is_native else "at most "
    at_least = "" if checkpoint.is_native else "at least "
    print(f"  context  {at_most}{sizes.context_length:,} tokens")
    if sizes.token_bytes is None:
        print("  cache    measured at start")
    else:
        kv_cache_bytes = sizes.token_bytes * sizes.context_length - sizes.window_freed_bytes
        total = decimal(kv_cache_bytes + sizes.state_bytes)
        per_token = decimal(sizes.token_bytes)
        print(f"  cache    {at_least}{per_token} a token, {total} for the whole context")
    if sizes.state_bytes:
        print(f"  state    {decimal(sizes.state_bytes)} a request")
