"""A server inside this process, so that it cannot outlive it."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lorabay import _native
from lorabay.client.http import call
from lorabay.errors import UserError


@contextmanager
def embedded_server(flags: list[str]) -> Iterator[str]:
    """Yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, arguments = f"http://127.0.0.1:{port}", [*flags, "--port", str(port)]
    launcher = threading.Thread(target=_native.serve, args=(sys.executable, arguments), daemon=True)
    launcher.start()
    while not _is_healthy(url):
        launcher.join(0.1)
        if not launcher.is_alive():
            sys.exit(1)  # the launcher has said why
    try:
        yield url
    finally:
        os.kill(os.getpid(), signal.SIGTERM)  # which the launcher handles
        launcher.join()


def _is_healthy(url: str) -> bool:
    try:
        call(url, "/health")
    except UserError:
        return False
    return True
