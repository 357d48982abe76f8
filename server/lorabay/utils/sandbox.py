"""Runs a function in a process of its own, with limits on CPU time and memory.

A regex or a pickle of a few bytes can take any amount of time, memory or stack. In the shard it
would hold the GIL meanwhile, and could not be stopped.

The process is not isolated from the file system or the network, and is no security boundary.
"""

import inspect
import json
import os
import resource
import runpy
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class SandboxLimits(NamedTuple):
    seconds: int = 2  # of CPU time
    mib: int = 256  # of memory
    # Whether it may import installed packages other than torch. If not, it starts in milliseconds.
    has_packages: bool = False


_DEFAULT_LIMITS = SandboxLimits()
# Each thread's stack would count against the memory.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
}


def run_sandboxed(
    function: Callable[..., T], *arguments: Any, limits: SandboxLimits = _DEFAULT_LIMITS
) -> T:
    """Calls a function in a sandboxed process. Any failure becomes a `ValueError`.

    The function's module may import nothing of lorabay's. Arguments and results travel as JSON."""
    python = [sys.executable, "-P"] if limits.has_packages else [sys.executable, "-I", "-S"]
    command = [*python, __file__, str(limits.seconds), str(limits.mib)]
    command += [inspect.getfile(function), function.__name__]
    child = subprocess.run(
        command,
        input=json.dumps(arguments).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | _ENVIRONMENT,
    )
    if child.returncode:
        raise ValueError(f"it exceeds the limit of {limits.seconds} seconds or {limits.mib} MiB")
    result: T
    result, error_message = json.loads(child.stdout.splitlines()[-1])
    if error_message:
        raise ValueError(error_message)
    return result


def limit_memory(mib: int) -> None:
    """Limits this process's memory, and disables its core dump."""
    resource.setrlimit(resource.RLIMIT_DATA, (mib << 20, mib << 20))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _run_function(file: str, name: str) -> str:
    """Runs in the child, and returns the result and the error message as a JSON pair."""
    try:
        function = runpy.run_path(file)[name]
        return json.dumps([function(*json.load(sys.stdin)), None])
    except MemoryError:
        raise
    except Exception as error:
        return json.dumps([None, str(error)[:500] or type(error).__name__])


if __name__ == "__main__":
    seconds, mib = map(int, sys.argv[1:3])
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    limit_memory(mib)
    # transformers would import it, which takes longer than all the rest.
    sys.modules["torch"] = None  # type: ignore[assignment]
    print(_run_function(*sys.argv[3:]), flush=True)
    os._exit(0)  # the caller need not wait while Python frees its modules
