"""Describes the machine, and measures the card's bandwidth and its rate of arithmetic."""

import argparse
import json
import os
import platform
import sys
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

_PACKAGES = ("lorabay", "torch", "triton", "numpy", "transformers", "peft")
_COPIED_BYTES = 512 << 20  # ten times a Hopper's L2 cache
_MATMUL_SIZE = 8192


def gpu_rates() -> tuple[float, float]:
    """Returns the bytes a second that a copy reads and writes, and a matmul's FLOP/s."""
    source = torch.randint(256, (_COPIED_BYTES,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    # Zeros would multiply faster than real weights do.
    matrix = torch.randn(_MATMUL_SIZE, _MATMUL_SIZE, dtype=torch.bfloat16, device="cuda")
    copy_seconds = min(gpu_seconds(lambda: target.copy_(source), repeats=20))
    matmul_seconds = min(gpu_seconds(lambda: matrix @ matrix.T, repeats=20))
    return 2 * _COPIED_BYTES / copy_seconds, 2 * _MATMUL_SIZE**3 / matmul_seconds


def gpu_seconds(work: Callable[[], object], repeats: int) -> list[float]:
    """Queues the work several times after a warm-up, and returns the device's time for each."""
    work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    work()  # keeps the device busy while the first timed run is launched
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    torch.cuda.synchronize()
    return [events[index].elapsed_time(events[index + 1]) / 1000 for index in range(repeats)]


def describe(is_tiny: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"card": "none: a rehearsal in Triton's interpreter"}
    if not is_tiny:
        if not torch.cuda.is_available():
            sys.exit(f"PyTorch {torch.__version__} sees no GPU")
        card = torch.cuda.get_device_properties(0)
        bytes_per_second, flops = gpu_rates()
        facts = {
            "card": card.name,
            "compute capability": f"{card.major}.{card.minor}",
            "memory GiB": round(card.total_memory / 2**30),
            "bandwidth GB/s": round(bytes_per_second / 1e9),
            "bfloat16 TFLOP/s": round(flops / 1e12),
        }
    facts["cores"] = len(os.sched_getaffinity(0))
    facts["Python"] = platform.python_version()
    try:
        return facts | {package: version(package) for package in _PACKAGES}
    except PackageNotFoundError as error:
        sys.exit(f"{error.name} is not installed; run `make install`, or bring a bundle")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    arguments.json.write_text(json.dumps(describe(arguments.tiny)))
    import lorabay._native  # noqa: F401 (it fails here, and not in each server, if libc is too old)


if __name__ == "__main__":
    main()
