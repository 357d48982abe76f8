"""Directories on the server's own disks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from errno import EACCES, ELOOP, ENOENT, ENOTDIR
from pathlib import Path
from typing import NamedTuple

from lorabay.adapters.formats import contents, other_files, registry
from lorabay.adapters.sources.versions import hash_of_files
from lorabay.proto.shard_pb2 import SourceVersion
from lorabay.utils.errors import AdapterError, AdapterIncomplete
from lorabay.utils.files import ADAPTER_CONFIG, read_json


class SearchScope(NamedTuple):
    starts: Sequence[Path]  # where a relative id is looked for, in this order
    roots: Sequence[Path] | None = None  # which nothing may lead out of
    name: str = ""  # of those, in an error
    private: frozenset[Path] = frozenset()  # resolved directories, which nothing may lead into


def find(id: str, reach: SearchScope) -> Path | None:
    """A directory outside the roots, or in a private directory, looks as if it did not exist."""
    empty, anywhere = None, reach.roots is None
    for start in reach.starts:
        given = (start / id).absolute()
        # Its own first, and no more than needed, as another may be a mount that hangs.
        roots = sorted(
            reach.roots or [], key=lambda root: not given.is_relative_to(root.absolute())
        )
        # Resolved first, or `/some/folder/../../allowed` would show whether that directory exists.
        folder = _resolve(given, reach.private)
        if not (folder and (anywhere or _is_within(folder, roots)) and os.path.isdir(folder)):
            continue
        if not anywhere:
            # Before a link is followed, or the error would show whether its target exists.
            _refuse_links(folder, contents.ADAPTER_FILES, roots, reach)
        if not os.path.isfile(folder / ADAPTER_CONFIG):
            empty = empty or folder
            continue
        if not anywhere:
            _refuse_links(folder, contents.present(folder), roots, reach)
        return folder
    if empty:
        entries = [name for name in os.listdir(empty) if empty / name not in reach.private]
        raise contents.no_adapter(f"that directory has no {ADAPTER_CONFIG}", entries)
    return None


def listing(folder: Path, reach: SearchScope) -> list[str]:
    """Lists the directory for the check of its other files, but no private directory within it."""
    names = other_files.local_listing(folder)
    return [name for name in names if folder / name.partition("/")[0] not in reach.private]


def current_version(folder: Path) -> SourceVersion:
    directory = os.fsencode(folder).decode(errors="replace")
    return SourceVersion(files=hash_of_files(_marks(folder)), directory=directory)


def check_mount(folder: Path) -> None:
    """Raises if a directory cannot be found because its file system fails, not because it is gone."""
    try:
        folder.stat()
    except OSError as error:
        if error.errno not in (ENOENT, ENOTDIR, EACCES, ELOOP):
            raise


@contextmanager
def undisturbed(folder: Path) -> Iterator[None]:
    """Around the reading of a directory that a trainer may be writing."""
    before = _marks(folder)
    try:
        yield
    except AdapterError as error:
        if type(error) is AdapterError and not _is_whole(folder):
            raise AdapterIncomplete(str(error)) from error
        raise
    if _marks(folder) != before:
        raise AdapterIncomplete("its files changed while they were read")


def _resolve(given: Path, private: frozenset[Path]) -> Path | None:
    """Resolves an absolute path, unless it enters a private directory, even to leave it again."""
    current = Path("/")
    for part in given.parts[1:]:
        current = current.parent if part == ".." else current / part
        if os.path.islink(current):
            current = Path(os.path.realpath(current))
            # After a loop of links, `realpath` leaves the rest of a path unresolved.
            if _is_private(current, private) or os.path.realpath(current) != str(current):
                return None
        if current in private:
            return None
    return current


def _refuse_links(
    folder: Path, names: Sequence[str], roots: list[Path], reach: SearchScope
) -> None:
    for name in names:
        target = Path(os.path.realpath(folder / name))
        if _is_private(target, reach.private) or not _is_within(target, roots):
            # Beyond a link in a checkpoint, the names are those of another's files.
            is_fixed_name = name in contents.ADAPTER_FILES
            shown = name if is_fixed_name else f"a file in {registry.weights_dir_of(name)}"
            raise AdapterError(f"{shown} is a link that leads out of {reach.name}")


def _is_private(resolved: Path, private: frozenset[Path]) -> bool:
    return not private.isdisjoint([resolved, *resolved.parents])


def _is_within(resolved: Path, roots: list[Path]) -> bool:
    return any(resolved.is_relative_to(os.path.realpath(root)) for root in roots)


def _marks(folder: Path) -> dict[str, tuple[int, int, int]]:
    try:
        files = {name: (folder / name).stat() for name in contents.present(folder)}
    except OSError:
        return {}
    return {name: (file.st_ino, file.st_size, file.st_mtime_ns) for name, file in files.items()}


def _is_whole(folder: Path) -> bool:
    try:
        read_json(folder / ADAPTER_CONFIG, AdapterError)
        format = registry.detect_local_format(folder)
        return format is not None and format.is_complete(folder)
    except (AdapterError, OSError):
        return False
