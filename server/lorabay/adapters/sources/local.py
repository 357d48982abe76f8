"""Folders on the server's own disks."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from lorabay.adapters import contents
from lorabay.errors import AdapterError, HalfWritten
from lorabay.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ORBAX_FOLDER, read_json


class Reach(NamedTuple):
    starts: Sequence[Path]  # where a relative id is looked for, in this order
    roots: Sequence[Path] | None = None  # which nothing may lead out of
    name: str = ""  # of those, in an error


def find(id: str, reach: Reach) -> Path | None:
    """A folder outside the roots looks as if it did not exist."""
    empty, anywhere = None, reach.roots is None
    for start in reach.starts:
        given = (start / id).absolute()
        # Its own first, and no more than needed, as another may be a mount that hangs.
        roots = sorted(
            reach.roots or [], key=lambda root: not given.is_relative_to(root.absolute())
        )
        # Resolved first, or `/some/folder/../../allowed` would show whether that folder exists.
        folder = Path(os.path.realpath(given))
        if not ((anywhere or _is_within(folder, roots)) and os.path.isdir(folder)):
            continue
        if not os.path.isfile(folder / ADAPTER_CONFIG):
            empty = empty or folder
            continue
        if not anywhere:
            _refuse_links(folder, contents.ADAPTER_FILES, roots, reach)
            _refuse_links(folder, contents.present(folder), roots, reach)
        return folder
    if empty:
        raise contents.no_adapter(f"that folder has no {ADAPTER_CONFIG}", os.listdir(empty))
    return None


@contextmanager
def undisturbed(folder: Path) -> Iterator[None]:
    """Around the reading of a folder that a trainer may be writing."""
    before = _marks(folder)
    try:
        yield
    except AdapterError as error:
        if type(error) is AdapterError and not _is_whole(folder):
            raise HalfWritten(str(error)) from error
        raise
    if _marks(folder) != before:
        raise HalfWritten("its files changed while they were read")


def _refuse_links(folder: Path, names: Sequence[str], roots: list[Path], reach: Reach) -> None:
    for name in names:
        if not _is_within(Path(os.path.realpath(folder / name)), roots):
            # Beyond a link in a checkpoint, the names are those of another's files.
            shown = name if name in contents.ADAPTER_FILES else f"a file in {ORBAX_FOLDER}"
            raise AdapterError(f"{shown} is a link that leads out of {reach.name}")


def _is_within(resolved: Path, roots: list[Path]) -> bool:
    return any(resolved.is_relative_to(os.path.realpath(root)) for root in roots)


def _marks(folder: Path) -> list[tuple[int, int, int]]:
    try:
        files = [(folder / name).stat() for name in contents.present(folder)]
    except OSError:
        return []
    return [(file.st_ino, file.st_size, file.st_mtime_ns) for file in files]


def _is_whole(folder: Path) -> bool:
    safetensors, pickle, orbax = (folder / name for name in ADAPTER_WEIGHTS)
    try:
        read_json(folder / ADAPTER_CONFIG, AdapterError)
        if not safetensors.is_file():
            return zipfile.is_zipfile(pickle) if pickle.is_file() else orbax.is_file()
        with safe_open(safetensors, "pt", backend="pread"):
            return True
    except (AdapterError, SafetensorError, OSError):
        return False
