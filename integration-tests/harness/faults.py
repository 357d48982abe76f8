"""Faults inside real shards. A copy of this file becomes their `sitecustomize`."""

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

    def __init__(self, folder):
        self._folder = folder
        shutil.copy(__file__, folder / "sitecustomize.py")
        paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {"PYTHONPATH": os.pathsep.join(paths)}

    @contextmanager
    def slow_steps(self):
        """Twenty a second, so that a request is still running when the test acts."""
        (self._folder / "slow").touch()
        try:
            yield
        finally:
            (self._folder / "slow").unlink()

    def doom(self, *fates):
        """What each next start of a request with DEADLY_SEED does: hang, stop or raise."""
        (self._folder / "fates").write_text(" ".join(fates))

    @contextmanager
    def dead_mount(self, root):
        """Opening weights under it hangs. Yields a way to count the reads that do."""
        (self._folder / "dead").write_text(str(root))
        try:
            yield lambda: len(list(self._folder.glob("stuck-*")))
        finally:
            (self._folder / "dead").unlink()

    def prevent_starts(self):
        (self._folder / "no-start").touch()

    @property
    def steps_overlapped(self):
        """Whether a step has come before the one before it was answered."""
        return (self._folder / "overlap").exists()


def _install(folder):
    if (folder / "no-start").exists():
        os._exit(3)
    import grpc

    sys.addaudithook(lambda event, arguments: event == "open" and _open(folder, str(arguments[0])))
    make_handler = grpc.stream_stream_rpc_method_handler
    grpc.stream_stream_rpc_method_handler = lambda method, *codecs: make_handler(
        lambda messages, context: _intercept(folder, method, messages, context), *codecs
    )


def _open(folder, path):
    with suppress(FileNotFoundError):
        while "adapter_model" in path and path.startswith((folder / "dead").read_text()):
            (folder / f"stuck-{threading.get_ident()}").touch()
            time.sleep(0.05)


def _intercept(folder, method, messages, context):
    answered = 0

    def passed_on():
        for index, message in enumerate(messages):
            if message.DESCRIPTOR.name == "Step":
                _meet(folder, message, is_early=index > answered)
            yield message

    for reply in method(passed_on(), context):
        answered += 1
        yield reply


def _meet(folder, step, is_early):
    if is_early:
        (folder / "overlap").touch()
    if (folder / "slow").exists():
        time.sleep(0.05)
    if any(request.sampling_params.seed == DEADLY_SEED for request in step.new_requests):
        fate, _, rest = (folder / "fates").read_text().partition(" ")
        (folder / "fates").write_text(rest)
        if fate == "hang":
            time.sleep(3600)
        if fate == "stop":
            signal.raise_signal(signal.SIGSTOP)  # at this thread, so that it goes no further
        raise RuntimeError("a deadly request")


if __name__ == "sitecustomize" and "lorabay.shard" in sys.orig_argv:
    _install(Path(__file__).parent)
