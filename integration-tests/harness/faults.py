"""Injects faults into real shards."""

import os
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.hooks import with_shard_hook

# A request with this seed triggers the faults that `Faults.on_poison_request` sets.
POISON_SEED = 666


class Faults:
    """Controls the shards of a server started with `environment`, through files in a directory."""

    def __init__(self, directory):
        self._directory = directory
        self.environment = with_shard_hook({}, "harness.faults:install", directory)

    @contextmanager
    def slow_steps(self):
        """Slows steps down, so that a request is still running when the test acts.

        Each request gets at most twenty steps and twenty tokens a second, even with draft tokens.
        """
        (self._directory / "slow").touch()
        try:
            yield
        finally:
            (self._directory / "slow").unlink()

    def on_poison_request(self, *actions):
        """Sets what the shard does each time a POISON_SEED request starts: hang, stop or raise."""
        (self._directory / "actions").write_text(" ".join(actions))

    @contextmanager
    def hung_mount(self, root):
        """Makes opening weights under `root` hang. Yields a function that counts such reads."""
        (self._directory / "hung-mount").write_text(str(root))
        try:
            yield lambda: len(list(self._directory.glob("stuck-*")))
        finally:
            (self._directory / "hung-mount").unlink()

    def prevent_starts(self):
        (self._directory / "no-start").touch()

    @property
    def steps_overlapped(self):
        """Whether a step has arrived before the previous one was answered."""
        return (self._directory / "overlap").exists()

    @property
    def bitmasks_followed(self):
        """Whether a grammar's bitmask has arrived after its step."""
        return (self._directory / "bitmasks").exists()


def install(directory):
    """Hooks the shard's file opens and its streaming RPCs."""
    directory = Path(directory)
    if (directory / "no-start").exists():
        os._exit(3)
    import grpc

    make_handler = grpc.stream_stream_rpc_method_handler

    def audit(event, arguments):
        if event == "open":
            _before_open(directory, str(arguments[0]))

    def make_intercepted_handler(method, *codecs):
        def intercepted(messages, context):
            return _intercept(directory, method, messages, context)

        return make_handler(intercepted, *codecs)

    sys.addaudithook(audit)
    grpc.stream_stream_rpc_method_handler = make_intercepted_handler


def set_image_timeout(seconds):
    """Sets how long the shard waits for an image's URL, for which there is no flag."""
    from lorabay.multimodal import image_io

    image_io._FETCH_SECONDS = float(seconds)


def _before_open(directory, path):
    with suppress(FileNotFoundError):
        while "adapter_model" in path and path.startswith((directory / "hung-mount").read_text()):
            (directory / f"stuck-{threading.get_ident()}").touch()
            time.sleep(0.05)


def _intercept(directory, method, messages, context):
    num_answered = 0

    def forwarded():
        num_steps = 0
        for message in messages:
            is_on_step_stream = message.DESCRIPTOR.name == "StepMessage"
            if is_on_step_stream and message.HasField("step"):
                _before_step(directory, message.step, overlaps=num_steps > num_answered)
                num_steps += 1
            elif is_on_step_stream and message.grammar_bitmasks.by_request_id:
                (directory / "bitmasks").touch()
            yield message

    for response in method(forwarded(), context):
        num_answered += 1
        yield response


def _before_step(directory, step, overlaps):
    if overlaps:
        (directory / "overlap").touch()
    if (directory / "slow").exists():
        draft_lengths = [len(request.draft_token_ids) for request in step.scheduled_requests]
        time.sleep(0.05 * (1 + max(draft_lengths, default=0)))
    if any(request.sampling_params.seed == POISON_SEED for request in step.new_requests):
        action, _, rest = (directory / "actions").read_text().partition(" ")
        (directory / "actions").write_text(rest)
        if action == "hang":
            time.sleep(3600)
        if action == "stop":
            signal.raise_signal(signal.SIGSTOP)  # Sent to this thread, so that it stops here.
        raise RuntimeError("a poison request")
