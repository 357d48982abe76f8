"""Injects faults into real shards. A copy of this file becomes their `sitecustomize`."""

import os
import shutil
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

DEADLY_SEED = 666


class Faults:
    """Give a server `environment`. Files in the directory then tell its shards what to do."""

    def __init__(self, directory):
        self._directory = directory
        shutil.copy(__file__, directory / "sitecustomize.py")
        paths = [str(directory), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {"PYTHONPATH": os.pathsep.join(paths)}

    @contextmanager
    def slow_steps(self):
        """Slows steps to twenty a second, so that a request is still running when the test acts."""
        (self._directory / "slow").touch()
        try:
            yield
        finally:
            (self._directory / "slow").unlink()

    def doom(self, *fates):
        """Sets what happens at each next start of a DEADLY_SEED request: hang, stop or raise."""
        (self._directory / "fates").write_text(" ".join(fates))

    @contextmanager
    def dead_mount(self, root):
        """Makes opening weights under `root` hang. Yields a function that counts such reads."""
        (self._directory / "dead").write_text(str(root))
        try:
            yield lambda: len(list(self._directory.glob("stuck-*")))
        finally:
            (self._directory / "dead").unlink()

    def prevent_starts(self):
        (self._directory / "no-start").touch()

    @property
    def steps_overlapped(self):
        """Whether a step has arrived before the previous one was answered."""
        return (self._directory / "overlap").exists()


def _install(directory):
    if (directory / "no-start").exists():
        os._exit(3)
    import grpc

    sys.addaudithook(
        lambda event, arguments: event == "open" and _before_open(directory, str(arguments[0]))
    )
    make_handler = grpc.stream_stream_rpc_method_handler
    grpc.stream_stream_rpc_method_handler = lambda method, *codecs: make_handler(
        lambda messages, context: _intercept(directory, method, messages, context), *codecs
    )


def _before_open(directory, path):
    with suppress(FileNotFoundError):
        while "adapter_model" in path and path.startswith((directory / "dead").read_text()):
            (directory / f"stuck-{threading.get_ident()}").touch()
            time.sleep(0.05)


def _intercept(directory, method, messages, context):
    answered = 0

    def forwarded():
        for index, message in enumerate(messages):
            if message.DESCRIPTOR.name == "Step":
                _before_step(directory, message, is_early=index > answered)
            yield message

    for response in method(forwarded(), context):
        answered += 1
        yield response


def _before_step(directory, step, is_early):
    if is_early:
        (directory / "overlap").touch()
    if (directory / "slow").exists():
        time.sleep(0.05)
    if any(request.sampling_params.seed == DEADLY_SEED for request in step.new_requests):
        fate, _, rest = (directory / "fates").read_text().partition(" ")
        (directory / "fates").write_text(rest)
        if fate == "hang":
            time.sleep(3600)
        if fate == "stop":
            signal.raise_signal(signal.SIGSTOP)  # at this thread, so that it goes no further
        raise RuntimeError("a deadly request")


if __name__ == "sitecustomize" and "lorabay.shard" in sys.orig_argv:
    _install(Path(__file__).parent)
