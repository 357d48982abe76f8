"""Folders on the server's own disks."""

import os
from collections.abc import Sequence
from pathlib import Path

from lorabay.adapters import config, weights
from lorabay.errors import AdapterError, AdapterNotFound
from lorabay.files import VOCABULARY_FILES


def find(id: str, adapter_dirs: Sequence[Path], anywhere: bool) -> Path | None:
    """A folder outside the adapter dirs looks as if it did not exist."""
    roots = [Path(os.path.realpath(root)) for root in adapter_dirs]

    def is_allowed(path: Path) -> bool:
        return anywhere or any(map(Path(os.path.realpath(path)).is_relative_to, roots))

    starts = [Path(), *roots] if anywhere else [*roots, Path()]
    # Resolved first, or `/some/folder/../../allowed` would show whether that folder exists.
    resolved = (Path(os.path.realpath(start / id)) for start in starts)
    folders = [folder for folder in resolved if is_allowed(folder) and os.path.isdir(folder)]
    folder = next((folder for folder in folders if os.path.isfile(folder / config.FILE)), None)
    if folder is None:
        if folders:
            raise AdapterNotFound(f"that folder has no {config.FILE}")
        return None
    for name in (config.FILE, *weights.FILES, *VOCABULARY_FILES):
        if not is_allowed(folder / name):
            raise AdapterError(f"{name} is a link that leads out of every --adapter-dir")
    return folder
