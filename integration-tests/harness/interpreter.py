"""Makes Triton's interpreter several times faster, and mends its rounding to FP8."""

from dataclasses import replace

import torch
import triton.language as tl
from triton.runtime import interpreter


def patch_interpreter():
    builder = interpreter.interpreter_builder
    # It would repeat each integer operation in 64 bits, for an assertion of its debug mode.
    builder.options = replace(builder.options, sanitize_overflow=False)
    _patch_language_once_per_launch()
    _round_to_fp8_in_pytorch(builder)


def _patch_language_once_per_launch():
    """It would patch all of `triton.language` again at each call of a device function."""
    launch = interpreter.InterpretedFunction.run
    call = interpreter.InterpretedFunction.__call__
    patched_packages = set()  # a launch undoes the patches at its end

    def launch_afresh(kernel, *arguments, **options):
        patched_packages.clear()
        return launch(kernel, *arguments, **options)

    def call_quickly(function, *arguments, **options):
        package = function.fn.__module__.partition(".")[0]
        if package in patched_packages:
            return function.rewrite()(*arguments, **options)
        patched_packages.add(package)
        return call(function, *arguments, **options)

    interpreter.InterpretedFunction.run = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_quickly


def _round_to_fp8_in_pytorch(builder):
    """Its own rounding loses the carry into the exponent, and so turns 127 into 64."""
    convert = builder.create_fp_to_fp

    def create_fp_to_fp(source, target_type, rounding):
        if target_type.scalar != tl.float8e4nv:
            return convert(source, target_type, rounding)
        codes = torch.from_numpy(source.data).to(torch.float8_e4m3fn).view(torch.uint8)
        return interpreter.TensorHandle(codes.numpy(), tl.float8e4nv)

    builder.create_fp_to_fp = create_fp_to_fp
