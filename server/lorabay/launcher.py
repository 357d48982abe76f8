"""The way into the launcher, which is in Rust and defines the flags of `serve`."""

import os
import sys

from lorabay import _native


def run(arguments: list[str]) -> int:
    """Serves until it is stopped, and returns the exit status."""
    # With RUST_BACKTRACE set, each level of a bad grammar would capture the whole stack.
    os.environ["RUST_LIB_BACKTRACE"] = "0"
    return _native.serve(sys.executable, arguments)
