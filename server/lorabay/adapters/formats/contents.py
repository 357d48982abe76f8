"""Which of a directory's files make the adapter, wherever the directory is."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from lorabay.utils.errors import AdapterError, AdapterNotFound
from lorabay.utils.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    IMAGE_CONFIGS,
    ORBAX_DIR,
    ORBAX_METADATA,
    PROCESSOR_TEMPLATE,
    SLOW_TOKENIZER_FILES,
    TASK_FILES,
    TOKENIZER,
    TOKENIZER_FILES,
)

ADAPTER_FILES = (
    ADAPTER_CONFIG,
    *ADAPTER_WEIGHTS,
    *TOKENIZER_FILES,
    *TASK_FILES,
    *IMAGE_CONFIGS,
    PROCESSOR_TEMPLATE,
)
_CHECKPOINT = re.compile(r"checkpoint-(\d{1,18})")
_CHECKPOINTS_SHOWN = 5
MAX_ORBAX_FILES = 4096


def to_read(listed: Collection[str]) -> list[str]:
    unread = [name for name in ADAPTER_WEIGHTS if name in listed][1:]
    unread += SLOW_TOKENIZER_FILES if TOKENIZER in listed else []
    names = [name for name in ADAPTER_FILES if name in listed and name not in unread]
    if ORBAX_METADATA not in names:
        return names
    inner = [name for name in listed if name.startswith(ORBAX_DIR) and name != ORBAX_METADATA]
    if len(inner) >= MAX_ORBAX_FILES:
        raise AdapterError(f"{ORBAX_DIR} has more than {MAX_ORBAX_FILES} files")
    # A store's listing may have any names, and each becomes a path.
    return names + sorted(name for name in inner if not {"", ".", ".."} & set(name.split("/")))


def present(folder: Path) -> list[str]:
    names = to_read([name for name in ADAPTER_FILES if (folder / name).is_file()])
    if ORBAX_METADATA not in names:
        return names
    return to_read({*names, *islice(_orbax_entries(folder), MAX_ORBAX_FILES + 1)})


def _orbax_entries(folder: Path) -> Iterator[str]:
    """Through links, as tensorstore follows them. Subfolders end in a slash."""
    for inner, _, files in os.walk(folder / ORBAX_DIR, followlinks=True):
        if any(path.exists() and not path.is_file() for path in map(Path(inner).joinpath, files)):
            raise AdapterError(f"{ORBAX_DIR} holds a pipe or a device")  # it may never end
        yield from (f"{Path(inner).relative_to(folder)}/{name}" for name in ("", *files))


@contextmanager
def only(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """A temporary directory that shows these files of `folder`, and no others."""
    with TemporaryDirectory() as view:
        for name in names:
            link = Path(view, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder.absolute() / name)
        yield Path(view)


def no_adapter(message: str, entries: Iterable[str]) -> AdapterNotFound:
    """A trainer's output directory often holds nothing but checkpoints."""
    matches = filter(None, (_CHECKPOINT.fullmatch(entry.partition("/")[0]) for entry in entries))
    steps = {int(match[1]): match[0] for match in matches}
    if latest := sorted(steps, reverse=True)[:_CHECKPOINTS_SHOWN]:
        rest = f" and {len(steps) - len(latest)} earlier" if len(steps) > len(latest) else ""
        message += (
            f"; name one of its checkpoints: {', '.join(map(steps.__getitem__, latest))}{rest}"
        )
    return AdapterNotFound(message)
