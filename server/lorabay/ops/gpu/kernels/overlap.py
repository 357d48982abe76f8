"""Programmatic dependent launch: from Hopper on, a kernel may start before the last has ended.

Until a program has called `wait`, it may read only weights and a step's tables, and write nothing.
A loop that calls it must have one stage, or the compiler would load ahead.
"""

import os
from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_MODE = triton.language.constexpr(int(os.environ.get("LAB_PDL", "1")))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    kernel[grid](*arguments, **options, launch_pdl=_overlaps())


@cache
def _overlaps() -> bool:
    return cuda_capability_geq(9) and _MODE.value > 0


@triton.jit
def wait():
    if IS_COMPILED and cuda_capability_geq(9):
        if _MODE == 2:
            gdc_launch_dependents()
        if _MODE > 0:
            gdc_wait()
        if _MODE == 1:
            gdc_launch_dependents()


@triton.jit
def idle():
    """In place of `wait`. One program must wait, or the next kernel would overtake the last."""
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait()
