"""Kernels that stage 2 of `make verify-gpu` checks and times: the server's, and others beside them.

A candidate that a GPU shows to be right and faster moves into `lorabay.ops.gpu`.
"""

from dataclasses import dataclass

import lorabay.ops.gpu
from benchmarks.gpu.candidates.fp8 import ScaledMmOps
from benchmarks.gpu.candidates.vllm_kernels import VllmOps
from lorabay.ops.gpu.ops import GpuOps

TODAY = "today"


@dataclass(frozen=True)
class Candidate:
    ops: type[GpuOps]
    has_fp8_weights: bool = False  # what it is checked and timed on
    has_fp8_activations: bool = False
    is_deterministic: bool = True


CANDIDATES = {
    TODAY: Candidate(GpuOps),
    "vllm": Candidate(VllmOps, is_deterministic=False),  # it adds its splits atomically
    "today-fp8": Candidate(GpuOps, has_fp8_weights=True),
    "scaled-mm": Candidate(ScaledMmOps, has_fp8_weights=True, has_fp8_activations=True),
}


def install(name: str) -> None:
    """Makes this process's GPU backend run a candidate."""
    vars(lorabay.ops.gpu)["GpuOps"] = CANDIDATES[name].ops
