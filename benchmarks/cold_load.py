"""What a cold load costs its own request, and a stream beside it."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.shared import MB, WEIGHTS, Setup, serve
from harness.adapters import edit_tensors, make_adapter


def run(setup: Setup) -> None:
    model, folder, rounds = setup.model, setup.folder, setup.rounds
    print("rank  file MB  resident MB  cold - warm s  median gap ms  longest gap ms")
    for rank, dtype in ((8, torch.float32), (256, torch.float32), (512, torch.bfloat16)):
        adapter = make_adapter(model, folder / str(rank), r=rank, strength=0.002)
        with edit_tensors(adapter) as tensors:
            tensors.update({key: tensor.to(dtype) for key, tensor in tensors.items()})
        with serve(model, "--adapter-dir", folder) as server:
            _request_seconds(server, None)
            extras, gaps = [], []
            for index in range(rounds):
                cold = _uncached_copy(adapter, f"alone-{index}")
                extras.append(_request_seconds(server, cold) - _request_seconds(server, cold))
                gaps += _gaps_beside(server, _uncached_copy(adapter, f"beside-{index}"))
            size, resident = (cold / WEIGHTS).stat().st_size, server.adapter(cold)["bytes"]
        print(
            f"{rank:>4}{size / MB:>9.0f}{resident / MB:>13.0f}{max(extras):>15.2f}"
            f"{1000 * median(gaps):>15.1f}{1000 * max(gaps):>16.1f}"
        )
        shutil.rmtree(adapter)


def _uncached_copy(adapter: Path, name: str) -> Path:
    """A new id, whose weights must really come from the disk."""
    copy = adapter / name
    copy.mkdir()
    for file in ("adapter_config.json", WEIGHTS):
        (copy / file).hardlink_to(adapter / file)
    with (copy / WEIGHTS).open("rb") as weights:
        os.fsync(weights.fileno())
        os.posix_fadvise(weights.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return copy


def _request_seconds(server: Any, adapter: Path | None) -> float:
    start = time.perf_counter()
    server.generate("Hello", adapter, max_new_tokens=1)
    return time.perf_counter() - start


def _gaps_beside(server: Any, adapter: Path) -> list[float]:
    arrivals = []
    with ThreadPoolExecutor() as pool, server.stream("Hello", max_new_tokens=4000) as events:
        loading = pool.submit(_request_seconds, server, adapter)
        for _ in events:
            arrivals.append(time.perf_counter())
            if loading.done() and len(arrivals) >= 100:
                break
    loading.result()
    return [later - earlier for earlier, later in pairwise(arrivals)]
