"""Started by the router: compiles the grammar on stdin within limits, and prints any problem."""

import resource
import sys

from lorabay import _native

if __name__ == "__main__":
    seconds, size = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.stdout.buffer.write((_native.try_grammar(sys.stdin.buffer.read()) or "").encode())
