"""Runs the router's tasks in a sandboxed process. See router/text/src/sandbox.rs."""

import signal
import sys

from lorabay import _native
from lorabay.utils.sandbox import limit_memory

FUNCTIONS = {b"try_grammar": _native.try_grammar, b"render_chat": _native.render_chat}


def main(cpu_seconds: int, memory_mib: int) -> None:
    """Answers each line of stdin with one line on stdout, until stdin closes."""
    limit_memory(memory_mib)
    _native.lower_thread_priority()
    for task in sys.stdin.buffer:
        name, _, argument = task.partition(b" ")
        del task  # This copy would count against the memory limit.
        # The timer counts CPU time, and its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        result = FUNCTIONS[name](argument)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(result.encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(cpu_seconds=int(sys.argv[1]), memory_mib=int(sys.argv[2]))
