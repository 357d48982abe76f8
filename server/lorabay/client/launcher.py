"""Hands this process over to the launcher, which defines the flags of `serve`."""

import os
import resource
import signal
import sys

# If two variables set one flag, the later wins. vLLM's variable is read so that a server which it
# protected does not start without a key.
KEY_VARIABLES = {
    "VLLM_API_KEY": "--default-api-key",
    "LORABAY_API_KEY": "--default-api-key",
    "LORABAY_ADMIN_KEY": "--default-admin-key",
}


def take_keys() -> list[str]:
    """Moves the keys from the environment into flags for the launcher, so no child inherits them.

    The launcher runs in this process, so these flags appear in no process list."""
    flags = []
    for variable, flag in KEY_VARIABLES.items():
        if key := os.environ.pop(variable, ""):
            flags.append(f"{flag}={key}")
    return flags


def launch(arguments: list[str]) -> None:
    """Runs the server to its end, and exits with its status."""
    from lorabay import _native

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the launcher handles it
    # Each open request is a socket, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    sys.exit(_native.serve(sys.executable, [*take_keys(), *arguments]))
