"""Runs functions in a real server's shards before they start. sitecustomize.py calls them."""

import json
import os
from pathlib import Path

_DIRECTORY = Path(__file__).parent


def with_shard_hook(environment, function, *arguments):
    """Returns a server's environment in which each shard calls `function(*arguments)` first.

    The function is named as "module:name", in the harness or the benchmarks."""
    hooks = json.loads(environment.get("SHARD_HOOKS", "[]"))
    inherited = environment.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    paths = [_DIRECTORY, *filter(None, [inherited]), *_DIRECTORY.parents[1:3]]
    return environment | {
        "SHARD_HOOKS": json.dumps([*hooks, [function, *map(str, arguments)]]),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
