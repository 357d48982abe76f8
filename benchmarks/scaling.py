"""Time and memory at ten times the prompt length, the queue depth and the adapter count."""

from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.shared import (
    MB,
    PROMPT,
    Setup,
    load,
    make_adapters,
    peak_memory,
    processes,
    serve,
    warm,
)

OUTPUT = 8
# The tokens of a prompt, the requests that arrive at once, and the adapters that the server holds.
CASES = {
    "usual": (PROMPT, 16, 32),
    "10x prompt": (10 * PROMPT, 16, 32),
    "10x queue": (PROMPT, 160, 32),
    "10x adapters": (PROMPT, 16, 320),
}


def run(setup: Setup) -> None:
    adapters = make_adapters(setup.model, setup.folder, 320)
    print(f"{'':<14}{'seconds':>10}{'peak MB added':>15}")
    for name, (prompt, depth, count) in CASES.items():
        with serve(setup.model, "--adapter-dir", setup.folder) as server:
            before, seconds, peaks = _reset_peak(server), [], []
            warm(server, adapters[:count])
            # The least recently used come first, so each must be moved if they exceed the pool.
            turns = cycle(adapters[:count])
            for _ in range(setup.rounds):
                requests = list(islice(turns, depth))
                report = load(server, requests, depth, prompt_tokens=prompt, output_tokens=OUTPUT)
                seconds.append(report.seconds)
                peaks.append(peak_memory(server) - before)
        # Later rounds only add their prompts to the prefix cache.
        print(f"{name:<14}{median(seconds):>10.1f}{peaks[0] / MB:>15.0f}", flush=True)


def _reset_peak(server: Any) -> int:
    for process in processes(server):
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return peak_memory(server)
