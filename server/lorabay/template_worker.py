"""Started by the router: renders adapters' chat templates within limits, a chat to a line."""

import resource
import signal
import sys

from lorabay import _native

if __name__ == "__main__":
    seconds, size = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for task in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # of CPU time, which then ends the process
        sys.stdout.buffer.write(_native.render_chat(task).encode() + b"\n")
        sys.stdout.buffer.flush()
