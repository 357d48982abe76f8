"""Lets the benchmark `serial` read how long a shard's threads have worked in parallel."""

import signal
from pathlib import Path
from typing import Any

from lorabay import _native


def install(file: str) -> None:
    """Makes this process write the kernels' counter to the file whenever it gets SIGUSR1."""

    def observed_cpu(*arguments: Any, new_cpu: Any = _native.Cpu) -> Any:
        cpu = new_cpu(*arguments)
        signal.signal(signal.SIGUSR1, lambda *_: Path(file).write_text(str(cpu.parallel_seconds)))
        return cpu

    _native.Cpu = observed_cpu  # type: ignore[assignment, misc]
