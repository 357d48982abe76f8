"""Resolves the links in the paths of directories that requests may not reach."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

_TIMEOUT_S = 2


class PrivateDirResolver:
    """Resolves paths on a thread, so that one tenant's hung mount stops no other load.

    While a mount hangs, each path counts as what it last resolved to."""

    def __init__(self) -> None:
        self._last_resolved: dict[Path, Path] = {}
        self._hung: threading.Thread | None = None

    def resolve(self, paths: Sequence[Path]) -> list[Path]:
        if paths and not (self._hung and self._hung.is_alive()):
            thread = threading.Thread(target=self._refresh, args=(paths,), daemon=True)
            thread.start()
            thread.join(_TIMEOUT_S)
            if thread.is_alive():
                self._hung = thread
        return [self._last_resolved.get(path) or Path(os.path.abspath(path)) for path in paths]

    def _refresh(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self._last_resolved[path] = Path(os.path.realpath(path))
