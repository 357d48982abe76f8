"""Where a base model's files come from. Each is fetched only once it is known to be needed."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import huggingface_hub
from huggingface_hub import errors, hf_hub_download, snapshot_download
from loguru import logger

from lorabay.model_loader.tensors import TensorHeader
from lorabay.utils import s3
from lorabay.utils.errors import AdapterError, StartupError, abridge, safe_error_name
from lorabay.utils.files import ADAPTER_CONFIG, CONFIG


class NotCached(StartupError):
    """The Hub is out of reach, and its cache lacks a file that the model has or may have."""


class Repository(Protocol):
    directory: Path
    commit: str | None

    def fetch(self, names: Sequence[str], needs_proof: bool = True) -> None:
        """Puts those that exist in `folder`, or raises `NotCached`.

        With `needs_proof` it also does so if it cannot tell whether one exists."""


class LocalRepository:
    commit: str | None = None

    def __init__(self, folder: Path) -> None:
        self.directory = folder

    def fetch(self, names: Sequence[str], needs_proof: bool = True) -> None:
        pass


class HubRepository:
    """All files come from the commit that config.json does, as in transformers."""

    def __init__(self, model_id: str, revision: str | None) -> None:
        self._model_id = model_id
        with self._reporting():
            try:
                self.directory = Path(hf_hub_download(model_id, CONFIG, revision=revision)).parent
            except errors.RemoteEntryNotFoundError:
                # It may be an adapter, which the error will say.
                path = snapshot_download(model_id, revision=revision, allow_patterns=ADAPTER_CONFIG)
                self.directory = Path(path)
        self.commit: str | None = self.directory.name

    def fetch(self, names: Sequence[str], needs_proof: bool = True) -> None:
        # With the config among them, the client never warns that no file matched.
        patterns = list(map(glob.escape, [CONFIG, *names]))
        with self._reporting(), suppress(errors.LocalEntryNotFoundError):  # the Hub is out of reach
            snapshot_download(self._model_id, revision=self.commit, allow_patterns=patterns)
        absent = [name for name in names if not (self.directory / name).is_file()]
        if missing := self._that_may_exist(absent, needs_proof):
            raise NotCached(
                f"the Hub cannot be reached, and its cache lacks {abridge(missing)}, which model "
                f"{self._model_id!r} has or may have; start once with access to the Hub, or give "
                "--model-id a directory with all of the model's files"
            )

    def headers(self) -> dict[str, TensorHeader]:
        """Reads the names and shapes of the model's tensors, without downloading them."""
        try:
            metadata = huggingface_hub.get_safetensors_metadata(
                self._model_id, revision=self.commit
            )
        except Exception as error:  # such as for a model that has only pickles
            logger.warning(
                "The Hub did not provide safetensors headers ({})", safe_error_name(error)
            )
            return {}
        return {
            name: TensorHeader(tensor.shape, tensor.dtype)
            for file in metadata.files_metadata.values()
            for name, tensor in file.tensors.items()
        }

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = " ".join(str(error).split())
            raise StartupError(
                f"model {self._model_id!r} is not a directory, and the Hub did not provide it: "
                + reason
            ) from error

    def _that_may_exist(self, names: list[str], needs_proof: bool) -> list[str]:
        """A cache holds the commit's list of files, unless it was filled one file at a time."""
        cache_dir = self.directory.parents[2]
        try:
            listed = huggingface_hub.get_cached_repo_tree(
                self._model_id, revision=self.commit, cache_dir=cache_dir
            )
        except errors.CachedRepoTreeNotFoundError:
            return [name for name in names if needs_proof and self._may_exist(name, cache_dir)]
        return [file.path for file in listed if file.path in names]

    def _may_exist(self, name: str, cache_dir: Path) -> bool:
        # The cache notes each file that was asked for and not found.
        if huggingface_hub.try_to_load_from_cache(self._model_id, name, cache_dir, self.commit):
            return False
        try:  # a cache that is read-only holds no list even while the Hub can be reached
            huggingface_hub.get_hf_file_metadata(
                huggingface_hub.hf_hub_url(self._model_id, name, revision=self.commit)
            )
        except Exception as error:
            return not isinstance(error, errors.RemoteEntryNotFoundError)
        return True


class S3Repository:
    commit: str | None = None

    def __init__(self, address: str, folder: Path) -> None:
        self._address, self.directory = address, folder

    def fetch(self, names: Sequence[str], needs_proof: bool = True) -> None:
        try:
            remote = s3.S3Directory(self._address)
            listed = remote.sizes(names)
            remote.download(listed.keys() & set(names), self.directory)
        except AdapterError as error:
            raise StartupError(f"S3 did not provide model {self._address!r}: {error}") from error
