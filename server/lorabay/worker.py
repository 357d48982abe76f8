"""Started by the router: calls a function of the extension module for each line, in limits."""

import signal
import sys

from lorabay import _native
from lorabay.utils.sandbox import limit_memory

if __name__ == "__main__":
    function, seconds, mib = getattr(_native, sys.argv[1]), *map(int, sys.argv[2:])
    limit_memory(mib)
    for task in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # of CPU time, which then ends the process
        sys.stdout.buffer.write(function(task).encode() + b"\n")
        sys.stdout.buffer.flush()
