"""Provides a shard's directory for downloads and the disk cache."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ScratchDir:
    shared: Path  # the directory in TMPDIR that the shards of one server share
    rank: int

    def directory(self) -> Path:
        """Returns the directory, and creates it again if a cleaner of TMPDIR has removed it."""
        self.shared.mkdir(0o700, parents=True, exist_ok=True)
        # Another user could have taken the name meanwhile.
        if self.shared.lstat().st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        directory = self.shared / str(self.rank)
        directory.mkdir(exist_ok=True)
        return directory
