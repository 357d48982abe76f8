"""Runs a server in a child process, which cannot outlive this one.

The launcher handles signals for its whole process, so it cannot share one with a notebook. The
child reads its flags from stdin, and stops when anything more arrives there, when stdin closes or
when the caller dies. `PR_SET_PDEATHSIG` would not do, as it fires when the calling thread ends.
The launcher sends its URL, or why it could not start, on a pipe (see `launcher/src/ready.rs`)."""

import json
import os
import select
import signal
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from subprocess import PIPE, Popen
from typing import IO, Any, Self

from lorabay.client.launcher import launch
from lorabay.utils.errors import UserError

_CALLER_POLL_SECONDS = 1


class EmbeddedServer:
    """Starts a server, and returns once it is ready. `stop` waits for its end."""

    def __init__(self, flags: Sequence[str], log_level: str = "info") -> None:
        ready_read_fd, ready_write_fd = os.pipe()
        with open(ready_read_fd, "rb") as ready_pipe:
            try:
                process = _spawn(log_level, ready_write_fd)
            finally:
                os.close(ready_write_fd)
            self.stop = weakref.finalize(self, _stop, process)
            log_relay = threading.Thread(target=_relay_log, args=[process.stderr], daemon=True)
            try:
                log_relay.start()
                # The flags are not on its command line, as they may hold keys.
                _send_line(process, json.dumps({"caller_pid": os.getpid(), "flags": flags}))
                message = json.loads(ready_pipe.readline() or "{}")
            except BaseException:
                self.stop()
                raise
        if "url" not in message:
            self.stop()
            log_relay.join()  # its last lines may explain the failure
            raise UserError(message.get("error", "the server ended before it was ready"))
        self.url: str = message["url"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def to_arguments(flags: Mapping[str, Any]) -> Iterator[str]:
    """Turns keywords into a command line. A list or a mapping repeats its flag."""
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, Mapping):
            items: list[Any] = [f"{key}={item}" for key, item in value.items()]
        elif isinstance(value, list | tuple):
            items = list(value)
        else:
            items = [value]
        for item in items:
            if item is True:
                yield flag
            elif item is not None and item is not False:
                yield f"{flag}={item}"


def _spawn(log_level: str, ready_fd: int) -> "Popen[bytes]":
    log_level = os.environ.get("LOG_LEVEL") or log_level
    environment = os.environ | {
        "PORT": "0",
        # People want to see the server's address at any level.
        "LOG_LEVEL": f"{log_level},lorabay_router::serving=info",
        "NO_COLOR": "1",
        "LORABAY_READY_FD": str(ready_fd),
    }
    return Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=PIPE,
        stderr=PIPE,
        pass_fds=[ready_fd],
        env=environment,
        start_new_session=True,  # Ctrl-C is for the caller
    )


def _relay_log(stderr: IO[bytes]) -> None:
    """Copies the server's log to `sys.stderr`, which a notebook shows."""
    with stderr:
        for line in stderr:
            with suppress(OSError, ValueError):
                sys.stderr.write(line.decode(errors="replace"))


def _send_line(process: "Popen[bytes]", line: str) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        os.write(process.stdin.fileno(), f"{line}\n".encode())


def _stop(process: "Popen[bytes]") -> None:
    # In a fork of the caller, `poll` reports the server as ended, so a fork does not stop it.
    if process.poll() is None:
        # Closing stdin is not enough, as a fork may hold the pipe open.
        _send_line(process, "")
    assert process.stdin
    process.stdin.close()
    process.wait()


def _run_child() -> None:
    with open(0, "rb", buffering=0) as stdin:
        request = json.loads(stdin.readline())
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        # A child inherits blocked signals, and Ray's workers block this one.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        arguments = [stdin, request["caller_pid"]]
        threading.Thread(target=_stop_with_caller, args=arguments, daemon=True).start()
        # Uploads end with this server, and it sees none of `lorabay serve`'s.
        launch(["--temporary-uploads", *request["flags"]])


def _stop_with_caller(stdin: IO[bytes], caller_pid: int) -> None:
    # If the caller is killed, its forks keep stdin open, so the parent's id is checked too.
    while os.getppid() == caller_pid:
        readable, _, _ = select.select([stdin], [], [], _CALLER_POLL_SECONDS)
        if readable:
            break
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    _run_child()
