"""Makes a test independent of the free space on the machine's disk."""

import shutil
from types import SimpleNamespace

_TOTAL_BYTES = 1 << 40


def fake_free_space(share, set_attribute=setattr):
    """Makes each disk report this share as free.

    Use it as a shard hook, or pass `monkeypatch.setattr` to undo it after the test."""
    free = int(float(share) * _TOTAL_BYTES)
    usage = SimpleNamespace(total=_TOTAL_BYTES, used=_TOTAL_BYTES - free, free=free)
    set_attribute(shutil, "disk_usage", lambda _: usage)
