"""Lets the benchmark `serial` read how long a shard's threads have worked in parallel.

Python imports this at startup when its directory is on PYTHONPATH. On SIGUSR1 the shard then writes
the kernels' counter to the file that PARALLEL_SECONDS_FILE names.
"""

import os
import signal
import sys
from pathlib import Path
from typing import Any

if "lorabay.shard" in sys.orig_argv:
    from lorabay import _native

    def _observed_cpu(*arguments: Any, new_cpu: Any = _native.Cpu) -> Any:
        cpu = new_cpu(*arguments)
        file = Path(os.environ["PARALLEL_SECONDS_FILE"])
        signal.signal(signal.SIGUSR1, lambda *_: file.write_text(str(cpu.parallel_seconds)))
        return cpu

    _native.Cpu = _observed_cpu  # type: ignore[assignment, misc]
