import asyncio
import re
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from harness.adapters import make_adapter
from lorabay.client.load import Report, Workload, measure

RANKS = (8, 16, 8, 32, 16, 8, 16, 64)
VOCABULARY = 49152
MB = 1e6


def make_adapters(model: Path, folder: Path, count: int) -> list[Path]:
    """Of mixed rank, on all seven projections."""
    ranks = islice(cycle(RANKS), count)
    return [make_adapter(model, folder / f"a{i}", r=r, strength=0.02) for i, r in enumerate(ranks)]


def load(
    server: Any, models: Sequence[object], requests: int, at_once: int, **shape: Any
) -> Report:
    names = [str(model) for model in models]
    workload = Workload(names, requests, at_once, vocab_size=VOCABULARY, **shape)
    report = asyncio.run(measure(server.url, workload))
    assert not report.errors, report.errors[0]
    assert report.output_tokens == requests * workload.output_tokens
    return report


def memory(server: Any) -> int:
    """The bytes of all its processes: each shared page once, and no library files."""
    launcher = psutil.Process(server.process.pid)
    regions = [
        region for process in (launcher, *launcher.children()) for region in process.memory_maps()
    ]
    return sum(r.anonymous if re.search(r"\.so(\.|$)", r.path) else r.pss for r in regions)
