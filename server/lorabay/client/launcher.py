"""Hands this process over to the launcher, which defines the flags of `serve`."""

import os
import resource
import signal
import sys

# Of two for one flag, the later wins. A server that vLLM's variable guarded must not come up open.
_KEY_VARIABLES = {
    "VLLM_API_KEY": "--default-api-key",
    "LORABAY_API_KEY": "--default-api-key",
    "LORABAY_ADMIN_KEY": "--default-admin-key",
}


def take_keys() -> list[str]:
    """Moves the keys from the environment into flags for the launcher, so no child inherits them.

    The launcher runs in this process, so its flags are in no list of processes."""
    keys = [(flag, os.environ.pop(variable, "")) for variable, flag in _KEY_VARIABLES.items()]
    return [f"{flag}={key}" for flag, key in keys if key]


def launch(arguments: list[str]) -> None:
    from lorabay import _native

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the launcher handles it
    # Each open request is a socket, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.exit(_native.serve(sys.executable, [*take_keys(), *arguments]))
