"""Finds adapters' directories and GGUF files on the server's own disks."""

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
    """Says where a caller's adapter id may lead."""

    starts: Sequence[Path]  # where a relative id is looked for, in this order
    roots: Sequence[Path] | None = None  # which nothing may lead out of
    roots_name: str = ""  # how an error refers to the roots
    private: frozenset[Path] = frozenset()  # resolved directories, which nothing may lead into


def find(id: str, scope: SearchScope) -> Path | None:
    """Returns the adapter's directory or GGUF file, or None.

    One outside the roots, or in a private directory, looks as if it did not exist."""
    without_adapter = None
    is_confined = scope.roots is not None
    for start in scope.starts:
        path = (start / id).absolute()
        # The path's own root is tried first, since any other may be a mount that hangs.
        roots = sorted(scope.roots or [], key=lambda root: not path.is_relative_to(root.absolute()))
        # Resolved first, or `/some/dir/../../allowed` would show whether that directory exists.
        directory = _resolve(path, scope.private)
        if not directory or (is_confined and not _is_within(directory, roots)):
            continue
        if contents.is_single_file(id) and os.path.isfile(directory):
            return directory
        if not os.path.isdir(directory):
            continue
        if is_confined:
            # Before a link is followed, or the error would show whether its target exists.
            _refuse_escaping_links(directory, contents.ADAPTER_FILES, roots, scope)
        if not any(os.path.isfile(directory / name) for name in contents.CONFIG_FILES):
            without_adapter = without_adapter or directory
            continue
        if is_confined:
            _refuse_escaping_links(directory, contents.present(directory), roots, scope)
        return directory
    if without_adapter:
        entries = [
            name
            for name in os.listdir(without_adapter)
            if without_adapter / name not in scope.private
        ]
        raise contents.no_adapter(f"that directory has no {ADAPTER_CONFIG}", entries)
    return None


def listing(directory: Path, scope: SearchScope) -> list[str]:
    """Lists the directory for the check of its other files, but no private directory within it."""
    names = other_files.local_listing(directory)
    return [name for name in names if directory / name.partition("/")[0] not in scope.private]


def current_version(path: Path) -> SourceVersion:
    printable = os.fsencode(path).decode(errors="replace")
    return SourceVersion(files=hash_of_files(_file_stamps(path)), directory=printable)


def check_mount(directory: Path) -> None:
    """Raises if a directory is missing because its file system fails, not because it is gone."""
    try:
        directory.stat()
    except OSError as error:
        if error.errno not in (ENOENT, ENOTDIR, EACCES, ELOOP):
            raise


@contextmanager
def detecting_writes(directory: Path) -> Iterator[None]:
    """Raises `AdapterIncomplete` if a trainer seems to write the directory while it is read."""
    before = _file_stamps(directory)
    try:
        yield
    except AdapterError as error:
        if type(error) is AdapterError and not _is_complete(directory):
            raise AdapterIncomplete(str(error)) from error
        raise
    if _file_stamps(directory) != before:
        raise AdapterIncomplete("its files changed while they were read")


def _resolve(path: Path, private: frozenset[Path]) -> Path | None:
    """Resolves an absolute path, unless it enters a private directory, even to leave it again."""
    current = Path("/")
    for part in path.parts[1:]:
        current = current.parent if part == ".." else current / part
        if os.path.islink(current):
            current = Path(os.path.realpath(current))
            # After a loop of links, `realpath` leaves the rest of a path unresolved.
            if _is_private(current, private) or os.path.realpath(current) != str(current):
                return None
        if current in private:
            return None
    return current


def _refuse_escaping_links(
    directory: Path, names: Sequence[str], roots: list[Path], scope: SearchScope
) -> None:
    """Checks the links before the files are read, so one that is swapped in between is followed.

    Whoever can write to an adapter directory is therefore trusted."""
    for name in names:
        target = Path(os.path.realpath(directory / name))
        if _is_private(target, scope.private) or not _is_within(target, roots):
            # Beyond a link in a checkpoint, the names are those of another user's files.
            is_fixed_name = name in contents.ADAPTER_FILES
            shown = name if is_fixed_name else f"a file in {registry.weights_dir_of(name)}"
            raise AdapterError(f"{shown} is a link that leads out of {scope.roots_name}")


def _is_private(resolved: Path, private: frozenset[Path]) -> bool:
    return not private.isdisjoint([resolved, *resolved.parents])


def _is_within(resolved: Path, roots: list[Path]) -> bool:
    return any(resolved.is_relative_to(os.path.realpath(root)) for root in roots)


def _file_stamps(path: Path) -> dict[str, tuple[int, int, int]]:
    """Returns the inode, size and modification time of each file that a load reads."""
    try:
        if path.is_file():
            stats = {registry.GGUF.marker: path.stat()}
        else:
            stats = {name: (path / name).stat() for name in contents.present(path)}
    except OSError:
        return {}
    return {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def _is_complete(directory: Path) -> bool:
    try:
        format = registry.detect_local_format(directory)
        if format and not format.holds_config:
            read_json(directory / ADAPTER_CONFIG, AdapterError)
        return format is not None and format.is_complete(directory)
    except (AdapterError, OSError):
        return False
