"""Checks and times today's kernels beside the candidates, in the layers of an 8B model."""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.gpu.candidates import CANDIDATES, TODAY
from benchmarks.gpu.layers import Case, Layers, Shapes
from benchmarks.gpu.machine import gpu_seconds
from harness import interpreter
from lorabay.ops.gpu.ops import GpuOps
from lorabay.ops.matrix import WeightFormat

_NUM_LAYERS = 32
_LAYER_BYTES = 1300 << 20  # with its adapters, and vLLM's copy of them
_CHECK_BYTES = 10 << 30  # what one process takes to check a candidate
_REPEATS = 9
# The error allowed in a row, relative to its norm. A lost adapter gives several times as much.
_TOLERANCE = 0.02
_FP8_ACTIVATIONS_TOLERANCE = 0.12


@dataclass(frozen=True)
class Plan:
    """What is run, at full size or as a rehearsal."""

    shapes: Shapes
    format: WeightFormat
    cases: Sequence[Case]


def _full_cases() -> list[Case]:
    cases = []
    for size in ((1, 1), (64, 1), (256, 1), (32, 128)):
        cases.append(Case(*size))
        counts = [count for count in (1, 8, 32) if count <= size[0]]
        cases += [Case(*size, count, rank) for count in counts for rank in (16, 64)]
    return cases


LLAMA_8B = Plan(
    Shapes(
        hidden_size=4096,
        intermediate_size=14336,
        num_heads=32,
        num_kv_heads=8,
        head_dim=128,
        ranks=(16, 64),
        adapters_per_rank=32,
    ),
    WeightFormat(torch.bfloat16, in_panels=False, device=torch.device("cuda", 0)),
    _full_cases(),
)
# The down projection's inputs are split, and the ranks take two steps.
TINY = Plan(
    Shapes(
        hidden_size=96,
        intermediate_size=528,
        num_heads=2,
        num_kv_heads=1,
        head_dim=32,
        ranks=(19,),
        adapters_per_rank=2,
    ),
    WeightFormat(torch.float16, in_panels=False),
    [Case(3, 1, num_adapters=2, rank=19), Case(1, 17, num_adapters=1, rank=19)],
)


class Check(NamedTuple):
    verdict: str  # right, wrong, failed or unsupported
    error: float | None = None
    detail: str = ""


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("job", choices=["check", "time"])
    parser.add_argument("names", nargs="*", help="the candidates to time")
    parser.add_argument("--json", type=Path, required=True)
    arguments = parser.parse_args()

    def save(results: object) -> None:
        arguments.json.write_text(json.dumps(results))

    if arguments.job == "check":
        check_all(arguments.tiny, save)
    elif TODAY in arguments.names:
        time_all(_enter(arguments.tiny), arguments.names, save)
    else:
        sys.exit("today's kernels have not passed their check, so there is nothing to compare with")


def check_all(is_tiny: bool, save: Callable[[object], None]) -> None:
    """Checks the candidates on all cores, which also leaves their kernels in Triton's cache."""
    workers = 1
    if not is_tiny:
        card_bytes = torch.cuda.get_device_properties(0).total_memory
        workers = max(min(len(os.sched_getaffinity(0)), card_bytes // _CHECK_BYTES), 1)
    spawn = multiprocessing.get_context("spawn")
    checks: dict[str, Check] = {}
    # A CUDA error breaks its process for good, so on a GPU each check has a new one.
    with ProcessPoolExecutor(workers, spawn, max_tasks_per_child=None if is_tiny else 1) as pool:
        names = {pool.submit(_try_check, is_tiny, name): name for name in CANDIDATES}
        for future in as_completed(names):
            checks[names[future]] = future.result()
            save({name: checks[name]._asdict() for name in CANDIDATES if name in checks})
    shipped = [name for name, candidate in CANDIDATES.items() if candidate.ops is GpuOps]
    if wrong := [name for name in shipped if checks[name].verdict != "right"]:
        sys.exit(f"the server's own kernels have failed: {', '.join(wrong)}")


def check(plan: Plan, name: str) -> Check:
    """Compares one layer with float64, and looks for unwritten outputs and for races."""
    candidate = CANDIDATES[name]
    layers = Layers(plan.shapes, plan.format, count=1, is_fp8=candidate.has_fp8_weights)
    tolerance = _FP8_ACTIVATIONS_TOLERANCE if candidate.has_fp8_activations else _TOLERANCE
    max_error = 0.0
    for case in _cases_of(name, plan):
        step = layers.prepare(case)
        forward = partial(layers.forward, candidate.ops, step)
        expected = layers.reference(step)
        with patch.object(Tensor, "new_empty", _new_poisoned):
            actual = forward()[: case.num_tokens]
        error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error <= tolerance:
            return Check("wrong", round(error, 4), str(case))
        max_error = max(max_error, error)
        may_race = actual.is_cuda and candidate.is_deterministic
        if may_race and not _is_repeatable(forward, case.num_tokens):
            return Check("wrong", round(error, 4), f"a race changes its bits at {case}")
    return Check("right", round(max_error, 4))


def time_all(plan: Plan, names: Sequence[str], save: Callable[[object], None]) -> None:
    """Times the candidates in turns on each case."""
    timings: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
    results: dict[str, Any] = {"µs": timings}
    for is_fp8 in (False, True):
        group = [name for name in names if CANDIDATES[name].has_fp8_weights == is_fp8]
        layers = Layers(plan.shapes, plan.format, _num_layers(plan), is_fp8)
        for case in plan.cases:
            step = layers.prepare(case)
            for name in [name for name in group if case in _cases_of(name, plan)]:
                try:
                    seconds = _seconds(partial(layers.forward, CANDIDATES[name].ops, step), plan)
                except Exception as error:
                    if name == TODAY:
                        raise
                    traceback.print_exc()
                    results.setdefault("failed", {})[name] = repr(error)
                    group.remove(name)
                    continue
                micros = [1e6 * each / layers.count for each in seconds]
                spread = (max(micros) - min(micros)) / 2
                timings[str(case)][name] = {"median": median(micros), "spread": spread}
            save(results)
        del layers
        torch.cuda.empty_cache()


@cache
def _enter(is_tiny: bool) -> Plan:
    """Prepares this process for its plan."""
    if not is_tiny:
        return LLAMA_8B
    interpreter.patch_interpreter()
    return TINY


def _try_check(is_tiny: bool, name: str) -> Check:
    plan = _enter(is_tiny)
    device = plan.format.device
    lacks_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)
    if CANDIDATES[name].has_fp8_activations and lacks_fp8:
        return Check("unsupported", detail="the card cannot multiply FP8")
    try:
        return check(plan, name)
    except NotImplementedError as error:
        return Check("unsupported", detail=str(error))
    except Exception as error:
        traceback.print_exc()
        return Check("failed", detail=repr(error))


def _cases_of(name: str, plan: Plan) -> list[Case]:
    """Leaves out the cases in which a candidate runs nothing new."""
    if name == TODAY:
        return list(plan.cases)
    if CANDIDATES[name].has_fp8_weights:
        return [case for case in plan.cases if case.num_adapters in (0, 1) and case.rank < 64]
    return [case for case in plan.cases if case.num_adapters]


def _new_poisoned(tensor: Tensor, *shape: Any, **options: Any) -> Tensor:
    options.setdefault("dtype", tensor.dtype)
    options.setdefault("device", tensor.device)
    empty: Tensor = torch.empty(*shape, **options)
    return empty.fill_(torch.nan) if empty.is_floating_point() else empty


def _is_repeatable(forward: Callable[[], Tensor], num_tokens: int) -> bool:
    """Returns whether runs with PDL, eager or in a graph, give the bits of a run without it."""
    with patch("lorabay.ops.gpu.kernels.dependent_launch._supports_pdl", lambda: False):
        expected = forward()[:num_tokens]
    outputs = [forward()]
    graph, output = _capture(forward)
    for _ in range(_REPEATS):
        graph.replay()
        outputs.append(output.clone())
    return all(output[:num_tokens].equal(expected) for output in outputs)


def _capture(forward: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    forward()  # compiles, which a capture does not allow
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, forward()


def _seconds(forward: Callable[[], Tensor], plan: Plan) -> list[float]:
    if plan.format.device.type == "cuda":
        graph, _ = _capture(forward)
        return gpu_seconds(graph.replay, _REPEATS)
    start = time.perf_counter()
    forward()
    return [time.perf_counter() - start]


def _num_layers(plan: Plan) -> int:
    if plan.format.device.type != "cuda":
        return 1
    free_bytes, _ = torch.cuda.mem_get_info()
    return min(free_bytes * 3 // 4 // _LAYER_BYTES, _NUM_LAYERS)


if __name__ == "__main__":
    main()
