"""Kernels that may be faster than the server's, but that no GPU has yet run.

Stage 2 of `make verify-gpu` checks and times each, and stage 3 runs the winners in the real server.
One that a GPU shows to be right and faster replaces the kernel in `lorabay.ops.gpu`, and those that
it has beaten are deleted. They serve native models only.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import lorabay.ops.gpu
from benchmarks.gpu.candidates.launcher import Candidate
from benchmarks.gpu.candidates.ops import CandidateOps, FusingOps
from benchmarks.gpu.candidates.vllm_kernels import VllmOps
from lorabay.ops.gpu.batch import NARROW_SEGMENT_ROWS, Batch
from lorabay.ops.gpu.ops import GpuOps

TODAY = "today"

_STREAMING = Candidate(sums_splits_once=True, tiling={"max_programs": 1 << 16})
_BESIDE = replace(_STREAMING, uses_side_stream=True)
_BY_ROW = replace(_BESIDE, expands_by_row=True)
CANDIDATES = {
    TODAY: Candidate(),
    "side-stream": Candidate(uses_side_stream=True),
    "streaming": _STREAMING,
    "side-streaming": _BESIDE,
    "side-streaming-8-warps": replace(
        _BESIDE, tiling={**_BESIDE.tiling, "expand_warps": 8, "gated_warps": 8}
    ),
    "side-rows": _BY_ROW,
    "fused": Candidate(shrinks_slices_together=True, fuses_into_consumer=True),
    "side-streaming-fused": replace(
        _BESIDE, shrinks_slices_together=True, fuses_into_consumer=True
    ),
    "side-rows-fused": replace(_BY_ROW, fuses_into_consumer=True),
    "vllm": Candidate(is_vllm=True),
    "today-fp8": Candidate(has_fp8_weights=True),
    "scaled-mm": Candidate(has_fp8_weights=True, uses_scaled_mm=True),
}


def ops_factory(for_small_batches: str, for_large_batches: str) -> Callable[..., Any]:
    """Returns a stand-in for the class `GpuOps`, which runs the candidates of these names."""
    small = CANDIDATES[for_small_batches]
    large = CANDIDATES[for_large_batches]

    def make_ops(batch: Batch, *arguments: Any) -> Any:
        candidate = small if batch.segment_rows == NARROW_SEGMENT_ROWS else large
        if candidate.is_shipped:
            return GpuOps(batch, *arguments)
        if candidate.is_vllm:
            return VllmOps(batch, *arguments)
        ops = CandidateOps(batch, *arguments, candidate=candidate)
        return FusingOps(ops) if candidate.fuses_into_consumer else ops

    return make_ops


def install(for_small_batches: str, for_large_batches: str) -> None:
    """Makes this process's GPU backend run the candidates."""
    vars(lorabay.ops.gpu)["GpuOps"] = ops_factory(for_small_batches, for_large_batches)
