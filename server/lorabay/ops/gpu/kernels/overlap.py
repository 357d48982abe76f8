"""Programmatic dependent launch: from Hopper on, a kernel may start before the last has ended.

Until it has called `wait`, it may read only weights and a step's tables, and write nothing. Every
program must call it, or the next kernel's `wait` would not cover the earlier ones.
"""

import os
from functools import cache
from typing import Any

import triton
import triton.language as tl  # noqa: F401 (the interpreter wants it in every kernel's module)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_MODE = triton.language.constexpr(int(os.environ.get("LAB_PDL", "1")))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    kernel[grid](*arguments, **options, launch_pdl=_overlaps())


@cache
def _overlaps() -> bool:
    return cuda_capability_geq(9) and _MODE.value > 0


@triton.jit
def wait():
    if cuda_capability_geq(9):
        if _MODE == 2:
            gdc_launch_dependents()
        if _MODE > 0:
            gdc_wait()
        if _MODE == 1:
            gdc_launch_dependents()
