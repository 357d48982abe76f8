import argparse
import gc
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu import peers
from benchmarks.gpu.measures import Measures
from benchmarks.gpu.workload import LLAMA_3_8B, TINY

KEPT = {0: "", 8: "at least 90%", 32: "at least 80%"}


def row(measure: str, figure: str, target: str = "") -> None:
    print(f"| {measure} | {figure} | {target} |", flush=True)


parser = argparse.ArgumentParser(prog="make bench-gpu ARGS=")
parser.add_argument("--no-peft", action="store_true")
parser.add_argument("--tiny", action="store_true", help="only checks this program, on a CPU")
arguments = parser.parse_args()
workload = TINY if arguments.tiny else LLAMA_3_8B
if not arguments.tiny and not torch.cuda.is_available():
    parser.error("PyTorch sees no GPU")

bandwidth = peers.bytes_per_second(workload)
card = "A tiny model on a CPU" if arguments.tiny else torch.cuda.get_device_name()
print(f"{card}: reads {bandwidth / 1e9:,.0f} GB/s. PyTorch {torch.__version__}\n")
print("| Measure | Figure | Target |\n|---|---|---|")
# Before the shard, whose KV cache takes all that is free.
if not arguments.no_peft:
    for count, speed in peers.peft_speeds(workload, list(KEPT)).items():
        row(f"PEFT, {count} adapters", f"{speed:,.0f} tokens/s")
gc.collect()
torch.cuda.empty_cache()

with tempfile.TemporaryDirectory() as scratch:
    measures = Measures(workload, Path(scratch))
    speeds = measures.speeds(list(KEPT))
    for count, speed in speeds.items():
        figure = f"{speed:,.0f} tokens/s, {speed / speeds[0]:.0%} of the base"
        row(f"lorabay, {count} adapters", figure, KEPT[count])

    for name, extra in {"the base model": 0, "an adapter": measures.adapter_bytes}.items():
        step, read = measures.decode_seconds(extra > 0), measures.weight_bytes() + extra
        figure = f"{step * 1e3:.2f} ms, {step * bandwidth / read:.2f} times reading the weights"
        row(f"One-row decode of {name}", figure, "at most 1.35 times")

    warm, cold = measures.first_token_seconds()
    figure = f"{warm * 1e3:.1f} ms warm, {cold * 1e3:.1f} ms cold"
    row("First token", figure, "at most 20 ms apart")

    (few, usual), (many, speed) = measures.speeds_by_registered().items()
    figure = f"{speed:,.0f} tokens/s, {speed / usual:.0%} of that with {few}"
    row(f"{many:,} adapters registered", figure, "at least 95%")
