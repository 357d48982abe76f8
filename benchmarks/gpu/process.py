"""Runs one part as a process group with a time limit, and collects what it has written."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu.bundle import ROOT
from benchmarks.gpu.report import Outcome
from benchmarks.gpu.stages import Part

# After its limit, a part has this long to stop its servers and write its results.
GRACE_SECONDS = 15
_LOG_LINES = 12


def run_part(
    stage: int, part: Part, environment: dict[str, str], directory: Path, seconds: float
) -> Outcome:
    """Runs the part, with its log and its results in `directory`."""
    stem = f"{stage}-{part.name.replace(' ', '-')}"
    log = directory / f"{stem}.log"
    results_file = directory / f"{stem}.results"
    results_file.unlink(missing_ok=True)
    start = time.monotonic()
    exit_code = _run(
        [sys.executable, *part.arguments, str(results_file)], environment, log, seconds
    )

    outcome = Outcome(stage, part.name, "passed", seconds=round(time.monotonic() - start))
    if exit_code is None:
        outcome.status = "timed out"
    elif exit_code:
        outcome.status = "failed"
    if outcome.status != "passed":
        outcome.reason = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES:])
    try:
        outcome.results = part.read_results(results_file)
    except (OSError, ValueError, SyntaxError) as error:  # it is absent, or cut off
        if outcome.status == "passed":
            outcome.status = "failed"
            outcome.reason = f"its results are unreadable: {error}"
    return outcome


def _run(command: list[str], environment: dict[str, str], log: Path, seconds: float) -> int | None:
    """Returns the command's exit code, or None if it ran out of time. No child outlives it."""
    with log.open("w") as output:
        child = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        child.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
