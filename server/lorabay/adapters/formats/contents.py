"""Decides which of a directory's files make up the adapter, in the same way for every source."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from lorabay.adapters.formats import registry
from lorabay.adapters.formats.base import MAX_WEIGHTS_DIR_FILES
from lorabay.utils import files
from lorabay.utils.errors import AdapterError, AdapterNotFound, abridge

# The files that say how to tokenize, pool and process images.
COMPANION_FILES = (
    *files.TOKENIZER_FILES,
    *files.TASK_FILES,
    *files.IMAGE_CONFIGS,
    files.PROCESSOR_TEMPLATE,
)
# Every file with a fixed name that an adapter may be read from.
ADAPTER_FILES = (files.ADAPTER_CONFIG, *registry.MARKERS, *COMPANION_FILES)
# Every adapter has one of these. The second holds the weights too.
CONFIG_FILES = (files.ADAPTER_CONFIG, registry.GGUF.marker)
_CHECKPOINT = re.compile(r"checkpoint-(\d{1,18})")
_CHECKPOINTS_SHOWN = 5


def adapter_paths() -> list[str]:
    """Lists the paths that an adapter may be read from, for the router.

    A path that ends in a slash is a directory, of which any file may be read."""
    return [registry.weights_dir_of(name) or name for name in ADAPTER_FILES]


def is_single_file(id: str) -> bool:
    """Returns whether an id names a GGUF file. The files beside that are no part of the adapter.

    Whatever its name is, a source delivers it in a directory, as `registry.GGUF.marker`."""
    return id.endswith(".gguf")


def has_config(listing: Collection[str]) -> bool:
    """Returns whether a directory with these files is an adapter."""
    return any(name in listing for name in CONFIG_FILES)


def to_read(listing: Collection[str]) -> list[str]:
    """Selects the listed files that a load reads. The adapter's config comes first."""
    names = [files.ADAPTER_CONFIG] if files.ADAPTER_CONFIG in listing else []
    if format := registry.detect_format(listing):
        names += format.weight_files(listing)
    superseded = files.SLOW_TOKENIZER_FILES if files.TOKENIZER in listing else ()
    return names + [name for name in COMPANION_FILES if name in listing and name not in superseded]


def present(directory: Path) -> list[str]:
    """Lists the files of a local directory that a load reads."""
    listing = {name for name in ADAPTER_FILES if (directory / name).is_file()}
    format = registry.detect_format(listing)
    if format and format.weights_dir:
        listing.update(islice(_walk(directory, format.weights_dir), MAX_WEIGHTS_DIR_FILES + 1))
    return to_read(listing)


@contextmanager
def only(directory: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yields a temporary directory that links to these files of `directory`, and to no others."""
    with TemporaryDirectory() as view:
        for name in names:
            link = Path(view, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(directory.absolute() / name)
        yield Path(view)


def link_single_file(file: Path, directory: Path) -> Path:
    """Makes an empty directory the adapter of one GGUF file, and returns the directory."""
    (directory / registry.GGUF.marker).symlink_to(file.absolute())
    return directory


def no_adapter(message: str, entries: Collection[str]) -> AdapterNotFound:
    """Makes the error for a directory without an adapter, and suggests the adapters within it.

    A trainer's output directory often holds nothing but checkpoints."""
    checkpoints = {}  # by training step
    for entry in entries:
        if match := _CHECKPOINT.fullmatch(entry.partition("/")[0]):
            checkpoints[int(match[1])] = match[0]
    latest = sorted(checkpoints, reverse=True)[:_CHECKPOINTS_SHOWN]
    if latest:
        message += "; name one of its checkpoints: "
        message += ", ".join(checkpoints[step] for step in latest)
    if len(checkpoints) > len(latest):
        message += f" and {len(checkpoints) - len(latest)} earlier"
    if gguf_files := list(filter(is_single_file, entries)):
        message += f"; name one of its GGUF files: {abridge(gguf_files)}"
    return AdapterNotFound(message)


def _walk(directory: Path, weights_dir: str) -> Iterator[str]:
    """Lists everything below `weights_dir`. The names of directories end in a slash.

    It follows links, as the format's reader does."""
    for parent, _, names in os.walk(directory / weights_dir, followlinks=True):
        for name in names:
            path = Path(parent, name)
            if path.exists() and not path.is_file():  # reading it might never end
                raise AdapterError(f"{weights_dir} holds a pipe or a device")
        prefix = f"{Path(parent).relative_to(directory)}/"
        yield prefix
        yield from (prefix + name for name in names)
