import argparse
import gc
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu.measures import ORIGINALS, Measures, speed
from benchmarks.gpu.peers import Peft, bytes_per_second
from benchmarks.gpu.workload import WORKLOADS, Workload, tiny

COUNTS = 0, 8, 32
LOAD = 0.6  # at which requests arrive, as a share of what the base model can take
CHECKED = 16  # requests


def row(measure: str, figure: str) -> None:
    print(f"| {measure} | {figure} |", flush=True)


def speed_rows(measure: str, speeds: dict[int, float]) -> None:
    for count, own in speeds.items():
        row(f"{measure}, {count} adapters", f"{own:,.0f} tokens/s, {own / speeds[0]:.1%}")


def percentiles(seconds: list[float]) -> str:
    return "median {:.1f} ms, p99 {:.1f} ms".format(*np.percentile(seconds, [50, 99]) * 1e3)


def measure(workload: Workload, scratch: Path, bandwidth: float) -> list[tuple[Any, str]]:
    """Gives some of the timed requests, each with the name of its adapter."""
    measures = Measures(workload, scratch, max(COUNTS))
    row("Start", f"{measures.start_seconds:.0f} s")
    speed_rows("Uniform batch", measures.speeds(COUNTS))
    runs = {count: measures.traffic(count) for count in COUNTS}
    speed_rows("Mixed traffic", {count: speed(requests) for count, requests in runs.items()})

    rate = LOAD * speed(runs[0]) / workload.output
    for count in (0, max(COUNTS)):
        times = [request.times for request in measures.traffic(count, rate)]
        first = percentiles([each[1] - each[0] for each in times])
        gaps = percentiles([b - a for each in times for a, b in pairwise(each[1:])])
        row(f"Arrivals, {count} adapters", f"{rate:.0f}/s. First token: {first}. Others: {gaps}")

    for count in (0, 1):
        step = measures.decode_seconds(count)
        ratio = step * bandwidth / (measures.weight_bytes() + count * measures.adapter_bytes)
        row(f"One row, {count} adapters", f"{step * 1e3:.2f} ms, {ratio:.2f} times its weights")

    if workload.registered:
        warm, cold = measures.first_token_seconds()
        row("First token", f"{warm * 1e3:.1f} ms warm, {cold * 1e3:.1f} ms cold")
        (few, usual), (many, own) = measures.speeds_by_registered().items()
        row(f"{many:,} registered", f"{own:,.0f} tokens/s, {own / usual:.1%} of that with {few}")
    return [(each, measures.original(each.adapter)) for each in runs[max(COUNTS)][-CHECKED:]]


def compare(workload: Workload, answers: list[tuple[Any, str]], times_peft: bool) -> None:
    peft, others = Peft(workload), dict(zip(ORIGINALS, reversed(ORIGINALS), strict=True))
    right = peft.agreement(answers)
    wrong = peft.agreement([(request, others[name]) for request, name in answers])
    for name, (best, shortfall, in_nucleus) in {"own": right, "other": wrong}.items():
        figure = f"{best:.1%} of greedy tokens, {shortfall:.3f} below its best logit on average"
        row(f"PEFT with the {name} adapter", f"{figure}; {in_nucleus:.1%} of sampled ones")
    if not right.shortfall <= wrong.shortfall / 5:
        raise SystemExit("error: the tokens are not PEFT's")
    if times_peft:
        speed_rows("PEFT", {count: peft.speed(count) for count in COUNTS})


def free_the_card() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)


parser = argparse.ArgumentParser(prog="make bench-gpu ARGS=")
parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=WORKLOADS)
parser.add_argument("--no-peft", action="store_true", help="leaves out PEFT's speed")
parser.add_argument("--tiny", action="store_true", help="only checks this program, on a CPU")
arguments = parser.parse_args()
if not arguments.tiny and not torch.cuda.is_available():
    parser.error("PyTorch sees no GPU")

torch.set_num_threads(1)  # as in a server
bandwidth = bytes_per_second("cpu" if arguments.tiny else "cuda")
card = "Tiny models on a CPU" if arguments.tiny else torch.cuda.get_device_name()
print(f"{card}: reads {bandwidth / 1e9:,.0f} GB/s. PyTorch {torch.__version__}")
for name in arguments.models:
    print(f"\n| Measure | {name} |\n|---|---|")
    workload = tiny(WORKLOADS[name]) if arguments.tiny else WORKLOADS[name]
    free_the_card()
    with tempfile.TemporaryDirectory() as scratch:
        answers = measure(workload, Path(scratch), bandwidth)
    free_the_card()
    compare(workload, answers, name == "dense" and not arguments.no_peft)
