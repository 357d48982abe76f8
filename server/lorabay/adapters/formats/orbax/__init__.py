"""Reads the Orbax checkpoints into which MaxText converts adapters for JetStream."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path

from lorabay.adapters.formats.base import MAX_WEIGHTS_DIR_FILES, AdapterFormat, TensorReader
from lorabay.utils.errors import AdapterError

ORBAX_DIR = "0/items/"  # any file in it may hold weights
ORBAX_METADATA = f"{ORBAX_DIR}_METADATA"


class OrbaxFormat(AdapterFormat):
    marker = ORBAX_METADATA
    weights_dir = ORBAX_DIR

    @property
    def display_name(self) -> str:
        return "its Orbax checkpoint"

    def weight_files(self, listing: Collection[str]) -> list[str]:
        chunks = [name for name in listing if name.startswith(ORBAX_DIR) and name != self.marker]
        if len(chunks) >= MAX_WEIGHTS_DIR_FILES:
            raise AdapterError(f"{ORBAX_DIR} has more than {MAX_WEIGHTS_DIR_FILES} files")
        return [self.marker, *sorted(filter(_is_plain_path, chunks))]

    def is_complete(self, directory: Path) -> bool:
        return (directory / self.marker).is_file()

    def open(self, directory: Path) -> AbstractContextManager[TensorReader]:
        from lorabay.adapters.formats.orbax.reader import OrbaxReader  # imports torch

        if not find_spec("tensorstore"):
            raise AdapterError(
                "an Orbax checkpoint needs tensorstore: pip install 'lorabay[orbax]'"
            )
        return nullcontext(OrbaxReader(directory, directory / ORBAX_DIR))


def _is_plain_path(name: str) -> bool:
    """Returns whether a name is safe as a file's path. An object store may list any name."""
    return {"", ".", ".."}.isdisjoint(name.split("/"))
