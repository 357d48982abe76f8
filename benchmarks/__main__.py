import argparse
import tempfile
import warnings
from pathlib import Path

from benchmarks import (
    accuracy,
    cold_load,
    embeddings,
    families,
    idle,
    images,
    judges,
    large,
    many_adapters,
    model_impl,
    prefix,
    push,
    quantized,
    scaling,
    serial,
    speculation,
    startup,
    throughput,
    variants,
    zipf,
)
from benchmarks.shared import Setup
from harness.models import SMOL, real_model

BENCHMARKS = {
    "throughput": throughput.run,
    "quantized": quantized.run,
    "formats": quantized.run_formats,
    "large": large.run,
    "serial": serial.run,
    "variants": variants.run,
    "families": families.run,
    "model-impl": model_impl.run,
    "embeddings": embeddings.run,
    "judges": judges.run,
    "images": images.run,
    "speculation": speculation.run,
    "scaling": scaling.run,
    "zipf": zipf.run,
    "many-adapters": many_adapters.run,
    "idle": idle.run,
    "cold-load": cold_load.run,
    "push": push.run,
    "prefix": prefix.run,
    "startup": startup.run,
    "accuracy": accuracy.run,
}

parser = argparse.ArgumentParser(prog="make bench ARGS=")
parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--llama-server", type=Path, help="build/bin/llama-server in its source")
parser.add_argument("--no-peft", action="store_true", help="leaves out the slowest peer")
parser.add_argument("--plot", type=Path, help="where to draw `quantized`, such as a .svg file")
arguments = parser.parse_args()
if unknown := set(arguments.names) - BENCHMARKS.keys():
    parser.error(f"there is no benchmark {min(unknown)}")
if arguments.llama_server and not arguments.llama_server.is_file():
    parser.error(f"there is no file {arguments.llama_server}")
warnings.simplefilter("ignore")
for name in arguments.names or BENCHMARKS:
    print(f"\n== {name}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        BENCHMARKS[name](
            Setup(
                real_model(SMOL),
                Path(folder),
                arguments.rounds,
                arguments.llama_server,
                not arguments.no_peft,
                arguments.plot,
            )
        )
