"""Calls the hooks of `with_shard_hook`. Python imports this at startup, from PYTHONPATH."""

import gc
import json
import os
import pkgutil
import sys
import traceback

if "lorabay.shard" in sys.orig_argv:
    gc.disable()  # as the shard does while it imports torch, after which it enables it
    try:
        for function, *arguments in json.loads(os.environ["SHARD_HOOKS"]):
            pkgutil.resolve_name(function)(*arguments)
    except Exception:  # Python would print it and go on without the hook
        traceback.print_exc()
        os._exit(1)
