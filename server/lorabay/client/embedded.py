"""A server in a child process, which cannot outlive this one.

The launcher handles signals for its whole process, so it cannot share one with a notebook."""

import json
import os
import re
import select
import signal
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory
from typing import IO, Self

from lorabay.client.launcher import launch
from lorabay.utils.errors import UserError

_READY = re.compile(r"Ready at (http://\S+:\d+)")
_FAILURE = "error: "


class EmbeddedServer:
    def __init__(self, flags: Sequence[str], log_level: str = "info") -> None:
        """Returns once it is ready. Its log goes to `sys.stderr`, which a notebook shows."""
        # Its log gives the address.
        levels = f"{os.environ.get('LOG_LEVEL') or log_level},lorabay_router::serving=info"
        self._process = process = Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=PIPE,
            stderr=PIPE,
            env=os.environ | {"PORT": "0", "LOG_LEVEL": levels, "NO_COLOR": "1"},
            start_new_session=True,  # Ctrl-C is for the caller
        )
        self.stop = weakref.finalize(self, _stop, process)
        log = _Log(process)
        try:
            # Not on its command line, as there may be keys.
            _send(process, json.dumps([os.getpid(), flags]))
            log.is_settled.wait()
            if not log.url:
                cause = log.failure.removeprefix(_FAILURE).partition("Usage:")[0].strip()
                raise UserError(cause or "the server ended before it was ready")
        except BaseException:
            self.stop()
            raise
        self.url = log.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class _Log:
    """Passes on what the server writes, except why it did not start."""

    def __init__(self, process: "Popen[bytes]") -> None:
        self.is_settled, self.url, self.failure = threading.Event(), "", ""
        threading.Thread(target=self._follow, args=[process.stderr], daemon=True).start()

    def _follow(self, lines: IO[bytes]) -> None:
        with lines:
            for line in (raw.decode(errors="replace") for raw in lines):
                if self.failure or (line.startswith(_FAILURE) and not self.url):
                    self.failure += line
                else:
                    with suppress(OSError, ValueError):
                        sys.stderr.write(line)
                if not self.url and (ready := _READY.search(line)):
                    self.url = ready[1]
                    self.is_settled.set()
        self.is_settled.set()


def _send(process: "Popen[bytes]", line: str) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        os.write(process.stdin.fileno(), f"{line}\n".encode())


def _stop(process: "Popen[bytes]") -> None:
    # In a forked copy of the caller, it counts as ended.
    if process.poll() is None:
        # Closing is not enough, as such a copy may hold the pipe too.
        _send(process, "")
    assert process.stdin
    process.stdin.close()
    process.wait()


def _serve() -> None:
    def stop_when_told() -> None:
        # If the caller is killed, processes that it has forked keep the pipe open.
        while os.getppid() == caller and not select.select([lifeline], [], [], 1)[0]:
            pass
        os.kill(os.getpid(), signal.SIGINT)

    with open(0, "rb", buffering=0) as lifeline:
        caller, flags = json.loads(lifeline.readline())
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        threading.Thread(target=stop_when_told, daemon=True).start()
        # Uploads end with this server, and it sees none of `lorabay serve`'s.
        with TemporaryDirectory(prefix="lorabay-data-", ignore_cleanup_errors=True) as data_home:
            os.environ["XDG_DATA_HOME"] = data_home
            launch(flags)


if __name__ == "__main__":
    _serve()
