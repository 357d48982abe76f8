"""Runs a function in a process of its own, within limits.

A regex or a pickle of a few bytes can take any amount of time, memory or stack. In the shard it
would hold the GIL meanwhile, and could not be stopped."""

import inspect
import json
import resource
import runpy
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_CPU_SECONDS = 2
_MEMORY_MIB = 256

T = TypeVar("T")


def run_confined(function: Callable[..., T], *arguments: Any) -> T:
    """Its module may import only the standard library, and values travel as JSON.

    Any failure becomes a `ValueError`."""
    # Isolated, and without site-packages: it starts in milliseconds.
    command = [sys.executable, "-I", "-S", __file__, inspect.getfile(function), function.__name__]
    child = subprocess.run(command, input=json.dumps(arguments).encode(), capture_output=True)
    if child.returncode:
        raise ValueError(f"it exceeds the limit of {_CPU_SECONDS} seconds or {_MEMORY_MIB} MiB")
    result: T
    result, problem = json.loads(child.stdout)
    if problem:
        raise ValueError(problem)
    return result


def _answer(file: str, name: str) -> str:
    try:
        return json.dumps([runpy.run_path(file)[name](*json.load(sys.stdin)), None])
    except MemoryError:
        raise
    except Exception as error:
        return json.dumps([None, str(error)[:500] or type(error).__name__])


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_MIB << 20, _MEMORY_MIB << 20))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(_answer(*sys.argv[1:]))
