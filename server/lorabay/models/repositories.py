"""Where a base model's files come from. Each is fetched only once it is known to be needed."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from huggingface_hub import errors, snapshot_download

from lorabay import s3
from lorabay.errors import AdapterError, StartError


class Repository(Protocol):
    folder: Path
    commit: str | None

    def fetch(self, names: Sequence[str], are_extras: bool = False) -> None:
        """Puts those that exist in `folder`. A cache that is offline may lack extras."""


class Folder:
    commit: str | None = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def fetch(self, names: Sequence[str], are_extras: bool = False) -> None:
        pass


class Hub:
    """The first fetch finds the commit, and so the folder, that all others use."""

    folder: Path

    def __init__(self, model_id: str, revision: str | None) -> None:
        self._model_id, self.commit = model_id, revision

    def fetch(self, names: Sequence[str], are_extras: bool = False) -> None:
        patterns = list(map(glob.escape, names))
        try:
            path = snapshot_download(self._model_id, revision=self.commit, allow_patterns=patterns)
        except Exception as error:
            if are_extras and isinstance(error, errors.IncompleteSnapshotError):
                return
            reason = " ".join(str(error).split())
            raise StartError(
                f"model {self._model_id!r} is not a folder, and the Hub did not provide it: "
                + reason
            ) from error
        self.folder = Path(path)
        self.commit = self.folder.name


class Bucket:
    commit: str | None = None

    def __init__(self, address: str, folder: Path) -> None:
        self._address, self.folder = address, folder

    def fetch(self, names: Sequence[str], are_extras: bool = False) -> None:
        try:
            remote = s3.Folder(self._address)
            listed = remote.sizes(names)
            remote.download(listed.keys() & set(names), self.folder)
        except AdapterError as error:
            raise StartError(f"S3 did not provide model {self._address!r}: {error}") from error
