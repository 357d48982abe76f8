"""Programmatic dependent launch (PDL): from Hopper on, a kernel may start before the last ends.

Until it has called `pdl_wait`, a kernel may read only weights and the step's tables, and may write
nothing. Every program must call it or `pdl_exit`, or the next kernel's `pdl_wait` would not cover
the earlier kernels. A loop that calls it must not be pipelined, or the compiler would load ahead.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def launch(kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
    """Launches a kernel that calls `pdl_wait`, with PDL where the GPU has it."""
    kernel[grid](**arguments, launch_pdl=_supports_pdl())


@cache
def _supports_pdl() -> bool:
    return cuda_capability_geq(9)


@triton.jit
def pdl_wait():
    """Waits for the previous kernel to finish, and lets the next one start."""
    if _IS_COMPILED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_exit():
    """Ends a program that may not have waited. One waits for all, so idle ones leave at once."""
    if (tl.program_id(0) | tl.program_id(1) | tl.program_id(2)) == 0:
        pdl_wait()
