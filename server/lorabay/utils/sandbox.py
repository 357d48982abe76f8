"""Runs a function in a process of its own, within limits.

A regex or a pickle of a few bytes can take any amount of time, memory or stack. In the shard it
would hold the GIL meanwhile, and could not be stopped."""

import inspect
import json
import os
import resource
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class SandboxLimits(NamedTuple):
    seconds: int = 2  # of CPU time
    mib: int = 256
    has_packages: bool = False  # all but torch. Without them it starts in milliseconds


_USUAL = SandboxLimits()
TRANSFORMERS_LIMITS = SandboxLimits(seconds=60, mib=2048, has_packages=True)
# Each thread's stack would count against the memory.
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
}


def run_sandboxed(function: Callable[..., T], *arguments: Any, limits: SandboxLimits = _USUAL) -> T:
    """Its module may import nothing of lorabay's, and values travel as JSON.

    Any failure becomes a `ValueError`."""
    with start_sandboxed(function, limits) as call:
        return call(*arguments)


@contextmanager
def start_sandboxed(
    function: Callable[..., T], limits: SandboxLimits
) -> Iterator[Callable[..., T]]:
    """Runs its module now, as `__sandboxed__`. The function may then be called once."""
    python = [sys.executable, "-P"] if limits.has_packages else [sys.executable, "-I", "-S"]
    command = [*python, __file__, str(limits.seconds), str(limits.mib)]
    command += [inspect.getfile(function), function.__name__]
    child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=os.environ | _VARIABLES)

    def call(*arguments: Any) -> T:
        output, _ = child.communicate(json.dumps(arguments).encode())
        if child.returncode:
            raise ValueError(
                f"it exceeds the limit of {limits.seconds} seconds or {limits.mib} MiB"
            )
        result: T
        result, problem = json.loads(output.splitlines()[-1])
        if problem:
            raise ValueError(problem)
        return result

    with child:
        try:
            yield call
        finally:
            child.kill()  # in case it was never called


def limit_memory(mib: int) -> None:
    """Of this process, which then also leaves no core dump."""
    resource.setrlimit(resource.RLIMIT_DATA, (mib << 20, mib << 20))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _answer(file: str, name: str) -> str:
    try:
        function = runpy.run_path(file, run_name="__sandboxed__")[name]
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
    print(_answer(*sys.argv[3:]), flush=True)
    os._exit(0)  # the caller need not wait while Python frees its modules
