"""Runs a shard as the launcher's child process (see `launcher/src/shard/process.rs`).

The shard reads a `ShardSettings` message from stdin, and logs to stderr. It reports on its start
with one line of JSON on stdout. It then serves until the launcher kills it, or the kernel does when
the launcher exits."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from lorabay.proto import shard_pb2 as pb
from lorabay.shard.settings import ShardSettings
from lorabay.utils import checks
from lorabay.utils.errors import StartupError
from lorabay.utils.imports import long_lived_allocations

if TYPE_CHECKING:
    import grpc


def main() -> None:
    settings = ShardSettings.from_proto(pb.ShardSettings.FromString(sys.stdin.buffer.read()))
    logger.remove()
    # `diagnose` would print local variables, which may hold Hub tokens.
    logger.add(sys.stderr, format="{level}\t{message}", level="INFO", diagnose=False)
    # The step loop must get the GIL back quickly while other threads pack adapters.
    sys.setswitchinterval(0.0005)
    with checks.skipping(*settings.skip_checks):
        try:
            server = _start(settings)
        except StartupError as error:
            print(json.dumps({"Err": str(error)}), flush=True)
            sys.exit(1)
        print(json.dumps({"Ok": None}), flush=True)
        if server:
            server.wait_for_termination()


def _start(settings: ShardSettings) -> "grpc.Server | None":
    """Loads the model and starts the gRPC server. With `--download-only`, it only downloads."""
    with long_lived_allocations():
        from lorabay.model_loader.sources import open_repository
        from lorabay.models.loader import open_checkpoint
        from lorabay.shard.service import start

        downloads = Path(settings.scratch, f"model-{settings.rank}")
        repository = open_repository(
            settings.model_id, settings.revision, downloads, settings.is_on_s3
        )
        checkpoint = open_checkpoint(
            settings.model_id,
            settings.revision,
            repository,
            model_impl=settings.model_impl,
            quantize=settings.quantize,
        )
    return None if settings.download_only else start(settings, checkpoint)


if __name__ == "__main__":
    main()
