"""Adapters on S3."""

from pathlib import Path

from lorabay.adapters import contents
from lorabay.adapters.sources.limits import UNLIMITED, SizeLimits
from lorabay.files import ADAPTER_CONFIG, ORBAX_FOLDER
from lorabay.s3 import Folder


def download(id: str, into: Path, limits: SizeLimits = UNLIMITED) -> Path:
    folder = Folder(id)
    sizes = folder.sizes(contents.ADAPTER_FILES)
    if ADAPTER_CONFIG not in sizes:
        raise contents.no_adapter(f"there is no {ADAPTER_CONFIG} at that address", sizes)
    if any(name and ORBAX_FOLDER.startswith(name) for name in sizes):
        sizes |= folder.sizes_below(ORBAX_FOLDER, contents.MAX_ORBAX_FILES + 1)
    names = contents.to_read(sizes)
    limits.check({name: sizes[name] for name in names})
    folder.download(names, into)
    return into
