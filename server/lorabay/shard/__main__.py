"""Started by the launcher, which reads one line of JSON from stdout and logs from stderr."""

import gc
import json
import os
import shutil
import sys
import threading
from pathlib import Path

from loguru import logger

from lorabay import checks
from lorabay.config_defaults import with_defaults
from lorabay.confined import WITH_TRANSFORMERS, start_confined
from lorabay.errors import StartError
from lorabay.shard.settings import Settings


def main() -> None:
    settings = Settings(**json.loads(sys.argv[1]))
    threading.Thread(target=_exit_with_launcher, args=[settings.scratch], daemon=True).start()
    logger.remove()
    # `diagnose` would print local variables, tokens among them.
    logger.add(sys.stderr, format="{level}\t{message}", level="INFO", diagnose=False)
    # The engine must get the GIL back quickly while adapters are packed.
    sys.setswitchinterval(0.0005)
    with checks.skipping(*settings.skip_checks):
        _serve(settings)


def _serve(settings: Settings) -> None:
    try:
        with start_confined(with_defaults, WITH_TRANSFORMERS) as defaults:
            # Slow, so only once the launcher is watched. Collections would make it slower still,
            # since nearly all that torch allocates as it loads is there to stay.
            gc.disable()
            from lorabay.models.checkpoint import Checkpoint
            from lorabay.models.repositories import Bucket
            from lorabay.shard.service import start

            downloads = Path(settings.scratch, f"model-{settings.rank}")
            bucket = Bucket(settings.model_id, downloads) if settings.is_on_s3 else None
            checkpoint = Checkpoint(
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
    except StartError as error:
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
