"""Fetches a base model's files, each only once it is known to be needed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from loguru import logger

from lorabay.model_loader.tensors import TensorHeader
from lorabay.utils import s3
from lorabay.utils.errors import AdapterError, StartupError, abridge, safe_error_name
from lorabay.utils.files import ADAPTER_CONFIG, CONFIG
from lorabay.utils.hub import FileNotInRepo, HubClient, HubError


class NotCached(StartupError):
    """The Hub is out of reach, and its cache lacks a file that the model has or may have."""


class Repository(Protocol):
    """A source of a base model's files."""

    directory: Path
    commit: str | None

    def fetch(self, names: Sequence[str], strict: bool = True) -> None:
        """Puts those of the files that exist into `directory`, or raises `NotCached`.

        If `strict`, it also raises if it cannot tell whether one exists."""


class LocalRepository:
    """A model in a local directory, which needs no fetching."""

    commit: str | None = None

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def fetch(self, names: Sequence[str], strict: bool = True) -> None:
        pass


class HubRepository:
    """A model on the Hub. As in transformers, all files come from the commit of the first."""

    def __init__(self, model_id: str, revision: str | None, first_file: str = CONFIG) -> None:
        self._model_id = model_id
        self._first_file = first_file
        client = HubClient(model_id, revision)
        with self._as_startup_error():
            try:
                self.directory = client.download(first_file).parents[first_file.count("/")]
            except FileNotInRepo:
                # It may be an adapter, which the error will say.
                self.directory = client.download_snapshot([ADAPTER_CONFIG])
        self.commit: str | None = self.directory.name
        # The directory is <cache>/models--org--name/snapshots/<commit>.
        self._client = HubClient(model_id, self.commit, cache_dir=self.directory.parents[2])

    def fetch(self, names: Sequence[str], strict: bool = True) -> None:
        with self._as_startup_error():
            # With the first file among them, huggingface_hub never warns that no file matched.
            self._client.download_if_reachable([self._first_file, *names])
        absent = [name for name in names if not (self.directory / name).is_file()]
        if missing := self._possibly_on_hub(absent, strict):
            raise NotCached(
                f"the Hub cannot be reached, and its cache lacks {abridge(missing)}, which model "
                f"{self._model_id!r} has or may have; start once with access to the Hub, or give "
                "--model-id a directory with all of the model's files"
            )

    def headers(self) -> dict[str, TensorHeader]:
        """Reads the names and shapes of the model's tensors, without downloading them."""
        try:
            tensors = self._client.safetensors_headers()
        except HubError as error:  # such as for a model that has only pickles
            logger.warning(
                "The Hub did not provide safetensors headers ({})", safe_error_name(error.cause)
            )
            return {}
        return {name: TensorHeader(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    @contextmanager
    def _as_startup_error(self) -> Iterator[None]:
        try:
            yield
        except HubError as error:
            raise StartupError(
                f"model {self._model_id!r} is not a directory, and the Hub did not provide it: "
                f"{error}"
            ) from error

    def _possibly_on_hub(self, absent: list[str], strict: bool) -> list[str]:
        """Selects those of the files absent from the cache that the repository has or may have."""
        listing = self._client.cached_listing()
        if listing is not None:
            return [path for path in listing if path in absent]
        if not strict:
            return []
        return [name for name in absent if self._may_exist(name)]

    def _may_exist(self, absent_name: str) -> bool:
        if self._client.is_in_cache(absent_name):  # as a note that it was not found
            return False
        try:  # a read-only cache records no listing, even while the Hub can be reached
            self._client.commit_of(absent_name)
        except HubError as error:
            return not isinstance(error, FileNotInRepo)
        return True


class S3Repository:
    """A model on S3, which is downloaded into `directory`."""

    commit: str | None = None

    def __init__(self, address: str, directory: Path) -> None:
        self._address = address
        self.directory = directory

    def fetch(self, names: Sequence[str], strict: bool = True) -> None:
        try:
            remote = s3.S3Directory(self._address)
            sizes = remote.sizes(names)
            remote.download(sizes.keys() & set(names), self.directory)
        except AdapterError as error:
            raise StartupError(f"S3 did not provide model {self._address!r}: {error}") from error
