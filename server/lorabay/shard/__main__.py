"""Started by the launcher, which reads one line of JSON from stdout and logs from stderr."""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

from loguru import logger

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

    # Slow, so only once the launcher is watched.
    from lorabay.models.checkpoint import Checkpoint
    from lorabay.shard.service import start

    try:
        if settings.is_on_s3:
            checkpoint = Checkpoint.from_s3(
                settings.model_id, Path(settings.scratch, f"model-{settings.rank}")
            )
        else:
            checkpoint = Checkpoint(settings.model_id, settings.revision)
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
