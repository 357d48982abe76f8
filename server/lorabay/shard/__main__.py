"""Started by the launcher, which reads one line of JSON from stdout and logs from stderr."""

import gc
import json
import os
import shutil
import sys
import threading
from pathlib import Path

from loguru import logger

from lorabay.model_loader.config_defaults import with_defaults
from lorabay.shard.settings import ShardSettings
from lorabay.utils import checks
from lorabay.utils.errors import StartupError
from lorabay.utils.sandbox import TRANSFORMERS_LIMITS, start_sandboxed


def main() -> None:
    settings = ShardSettings(**json.loads(sys.argv[1]))
    threading.Thread(target=_exit_with_launcher, args=[settings.scratch], daemon=True).start()
    logger.remove()
    # `diagnose` would print local variables, tokens among them.
    logger.add(sys.stderr, format="{level}\t{message}", level="INFO", diagnose=False)
    # The engine must get the GIL back quickly while adapters are packed.
    sys.setswitchinterval(0.0005)
    with checks.skipping(*settings.skip_checks):
        _serve(settings)


def _serve(settings: ShardSettings) -> None:
    try:
        with start_sandboxed(with_defaults, TRANSFORMERS_LIMITS) as defaults:
            # Slow, so only once the launcher is watched. Collections would make it slower still,
            # since nearly all that torch allocates as it loads is there to stay.
            gc.disable()
            from lorabay.model_loader.repositories import S3Repository
            from lorabay.models.loader import open_checkpoint
            from lorabay.shard.service import start

            downloads = Path(settings.scratch, f"model-{settings.rank}")
            bucket = S3Repository(settings.model_id, downloads) if settings.is_on_s3 else None
            checkpoint = open_checkpoint(
                settings.model_id,
                settings.revision,
                bucket,
                defaults,
                settings.model_impl,
                settings.quantize,
            )
        gc.freeze()
        gc.enable()
        server = None if settings.download_only else start(settings, checkpoint)
    except StartupError as error:
        print(json.dumps({"Err": str(error)}), flush=True)
        sys.exit(1)
    print(json.dumps({"Ok": None}), flush=True)
    if server:
        server.wait_for_termination()


def _exit_with_launcher(scratch: str) -> None:
    """However the launcher ends, its end of stdin closes."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
