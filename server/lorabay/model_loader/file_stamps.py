"""Tells whether files have changed, without reading them."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_SECOND_NS = 1_000_000_000
# How long a file system's clock may stand still, if its times are in whole seconds and if not.
_COARSE_TICK_S = 2.0
_FINE_TICK_S = 0.02


class FileStamp(NamedTuple):
    """Identifies one state of a file. Every write sets `ctime_ns`, and no program can set it back.

    The device is left out, since its number may differ with each mount."""

    path: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def stamp_files(paths: Iterable[Path]) -> list[FileStamp] | None:
    """Returns the stamps of the files that the paths lead to, or `None` if one is unreachable."""
    stamps = []
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            return None
        times = status.st_mtime_ns, status.st_ctime_ns
        stamps.append(FileStamp(str(path.absolute()), status.st_ino, status.st_size, *times))
    return stamps


def wait_until_settled(stamps: Iterable[FileStamp]) -> None:
    """Waits until a write would change the stamps, which one in the same clock tick would not."""
    newest_ns = max((stamp.ctime_ns for stamp in stamps), default=0)
    tick_s = _FINE_TICK_S if newest_ns % _SECOND_NS else _COARSE_TICK_S
    age_s = max(time.time() - newest_ns / _SECOND_NS, 0)
    time.sleep(max(tick_s - age_s, 0))
