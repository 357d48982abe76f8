"""A shard's directory for downloads and the disk cache."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ScratchDir:
    shared: Path  # by the shards of one start, in TMPDIR
    rank: int

    def directory(self) -> Path:
        """Made at each use, as a cleaner of TMPDIR may have removed it."""
        self.shared.mkdir(0o700, parents=True, exist_ok=True)
        # Another user could have taken the name meanwhile.
        if self.shared.lstat().st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        (own := self.shared / str(self.rank)).mkdir(exist_ok=True)
        return own
