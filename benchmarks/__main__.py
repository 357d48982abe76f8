import argparse
import tempfile
import warnings
from pathlib import Path

from benchmarks import cold_load, many_adapters, prefix, throughput
from harness.models import SMOL, real_model

BENCHMARKS = {
    "throughput": throughput.run,
    "cold-load": cold_load.run,
    "prefix": prefix.run,
    "many-adapters": many_adapters.run,
}

parser = argparse.ArgumentParser(prog="make bench ARGS=")
parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
if unknown := set(arguments.names) - BENCHMARKS.keys():
    parser.error(f"there is no benchmark {min(unknown)}")
warnings.simplefilter("ignore")
for name in arguments.names or BENCHMARKS:
    print(f"\n== {name}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        BENCHMARKS[name](real_model(SMOL), Path(folder), arguments.rounds)
