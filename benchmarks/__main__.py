"""Parses the command line, and runs the chosen entries of the table."""

import argparse
import json
import platform
import re
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

import harness.server
from benchmarks.report import Result, draw, format_results
from benchmarks.runner import Options, run
from benchmarks.table import TABLE

DEVICES = {benchmark.name: benchmark.device for benchmark in TABLE}


def main() -> None:
    arguments = parse_arguments()
    options = Options(
        rounds=arguments.rounds,
        is_tiny=arguments.tiny or arguments.interpret,
        is_interpreted=arguments.interpret,
        with_peft=not arguments.no_peft,
        llama_server=arguments.llama_server,
        baseline=arguments.baseline and arguments.baseline.absolute(),
    )
    if not options.is_tiny:
        harness.server.TIMEOUT = 3600  # a large model starts more slowly than any in the tests
    warnings.simplefilter("ignore")
    print(describe_machine())
    all_results: list[Result] = []
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as directory:
            for benchmark in (entry for entry in TABLE if entry.name == name):
                print(f"\n== {name}", flush=True)
                results: list[Result] = []
                for results in run(benchmark, options, Path(directory)):
                    if arguments.json:
                        so_far = [asdict(result) for result in all_results + results]
                        arguments.json.write_text(json.dumps(so_far, indent=1))
                print(format_results(results), flush=True)
                all_results += results
                if arguments.plot and name == "quantized":
                    draw(results, arguments.plot)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    add = parser.add_argument
    add("names", nargs="*", help=f"any of {', '.join(DEVICES)}; by default all for the CPU")
    add("--rounds", type=int, default=3)
    add("--baseline", type=Path, help="another build of lorabay: its Python, or a built checkout")
    add("--llama-server", type=Path, help="build/bin/llama-server in llama.cpp's source")
    add("--no-peft", action="store_true", help="leaves out the slowest peer")
    add("--tiny", action="store_true", help="rehearses on the CPU, with tiny models and loads")
    add("--interpret", action="store_true", help="is like --tiny, in Triton's interpreter")
    add("--json", type=Path, help="where to write the figures of every round")
    add("--plot", type=Path, help="where to draw `quantized`, such as a .svg file")
    arguments = parser.parse_args()

    if not arguments.names:
        arguments.names = [name for name, device in DEVICES.items() if device == "cpu"]
    is_rehearsal = arguments.tiny or arguments.interpret
    for name in arguments.names:
        if name not in DEVICES:
            parser.error(f"there is no benchmark {name}")
        if DEVICES[name] == "cuda" and not is_rehearsal and not torch.cuda.is_available():
            parser.error("PyTorch sees no GPU")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.llama_server and not arguments.llama_server.is_file():
        parser.error(f"there is no file {arguments.llama_server}")
    baseline = arguments.baseline
    # Without this check, Python would fall back to the installed build and compare it with itself.
    if baseline and not baseline.is_file() and not any(baseline.glob("server/lorabay/_native*.so")):
        parser.error(f"{baseline} is no Python, and has no server/lorabay/_native.abi3.so")
    return arguments


def describe_machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [cpu[1] if cpu else platform.machine(), f"PyTorch {torch.__version__}"]
    if torch.cuda.is_available():
        parts.append(torch.cuda.get_device_name())
    return ", ".join(parts)


if __name__ == "__main__":
    main()
