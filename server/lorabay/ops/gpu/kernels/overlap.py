"""Programmatic dependent launch: from Hopper on, a kernel may start before the last has ended.

Until it has called `wait`, it may read only weights and a step's tables, and write nothing. Every
program must call it, or the next kernel's `wait` would not cover the earlier ones. A loop that
calls it must not be pipelined, or the compiler would load ahead.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    kernel[grid](*arguments, **options, launch_pdl=_overlaps())


@cache
def _overlaps() -> bool:
    return cuda_capability_geq(9)


@triton.jit
def wait():
    if _IS_COMPILED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()
