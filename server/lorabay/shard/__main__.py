"""Started by the launcher, which reads one line of JSON from stdout and logs from stderr."""

import json
import os
import shutil
import sys
import threading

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

    from lorabay.shard.service import start  # slow, so only once the launcher is watched

    try:
        server = start(settings)
    except StartError as error:
        print(json.dumps({"Err": str(error)}), flush=True)
        sys.exit(1)
    print(json.dumps({"Ok": None}), flush=True)
    server.wait_for_termination()


def _exit_with_launcher(scratch: str) -> None:
    """However the launcher ends, its end of stdin closes."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
