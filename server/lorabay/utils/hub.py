"""Wraps huggingface_hub for base models and adapters: listing, downloads, the cache and errors."""

import glob
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from lorabay.utils.errors import SourceUnavailable, UserError

# As in huggingface_hub, None stands for this process's own token, and False for no token.
Token = str | bool | None

_MAX_RATE_LIMIT_WAIT_S = 2
_DEFAULT_RETRY_AFTER_S = 10  # if the Hub does not say

# Whether the current call may still wait out a rate limit. None leaves that to huggingface_hub.
_may_wait: ContextVar[bool | None] = ContextVar("may_wait", default=None)
_hook_lock = threading.Lock()


class HubError(Exception):
    """A call to the Hub failed.

    Its message is huggingface_hub's, which may quote a token or a signed URL. Only the operator
    may see it."""

    def __init__(
        self, error: Exception, status: int | None = None, retry_after_s: int | None = None
    ) -> None:
        super().__init__(" ".join(str(error).split()))
        self.cause = _root_cause(error)
        self.status = status  # of the HTTP response, if there was one
        self.retry_after_s = retry_after_s


class HubOffline(HubError):
    """HF_HUB_OFFLINE is set, and the cache lacks what was asked for."""


class RevisionNotFound(HubError):
    """The repository has no such branch, tag or commit."""


class NotReadable(HubError):
    """The repository or file does not exist, or the token may not read it."""


class FileNotInRepo(NotReadable):
    """The repository exists, but has no such file."""


class HubFile(NamedTuple):
    size: int | None  # some mirrors list none
    blob_id: str | None


class HubListing(NamedTuple):
    commit: str | None
    files: dict[str, HubFile]  # by path


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except errors.RevisionNotFoundError as error:
        raise RevisionNotFound(error) from error
    except errors.RemoteEntryNotFoundError as error:
        raise FileNotInRepo(error) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise NotReadable(error) from error
    except Exception as error:
        cause = _root_cause(error)
        if isinstance(cause, errors.OfflineModeIsEnabled):
            raise HubOffline(error) from error
        response = getattr(cause, "response", None)
        if response is None:
            raise HubError(error) from error
        if response.status_code in (401, 403, 404):
            raise NotReadable(error) from error
        retry_after_s = _retry_after_s(response) if response.status_code == 429 else None
        raise HubError(error, response.status_code, retry_after_s) from error


@dataclass(frozen=True)
class HubClient:
    """Accesses one revision of one repository. Its methods raise `HubError`."""

    repo_id: str
    revision: str | None = None
    token: Token = None
    cache_dir: Path | None = None  # by default the user's Hugging Face cache

    @_translate_errors()
    def list_files(self) -> HubListing:
        """Asks the Hub for the revision's commit and files."""
        info = huggingface_hub.model_info(
            self.repo_id,
            revision=self.revision,
            token=self.token,
            files_metadata=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )
        files = {file.rfilename: HubFile(file.size, file.blob_id) for file in info.siblings or []}
        return HubListing(info.sha, files)

    @_translate_errors()
    def commit_of(self, path: str) -> str | None:
        """Returns the revision's commit, by one HEAD request for a file."""
        url = huggingface_hub.hf_hub_url(self.repo_id, path, revision=self.revision)
        return huggingface_hub.get_hf_file_metadata(url, token=self.token).commit_hash

    @_translate_errors()
    def size_of(self, path: str) -> int:
        """Returns a file's size without downloading it."""
        info = huggingface_hub.hf_hub_download(self.repo_id, path, dry_run=True, **self._options)
        return int(info.file_size)

    @_translate_errors()
    def safetensors_headers(self) -> dict[str, Any]:
        """Returns the shape and dtype of each tensor by its name, without downloading any."""
        metadata = huggingface_hub.get_safetensors_metadata(
            self.repo_id, revision=self.revision, token=self.token
        )
        files = metadata.files_metadata.values()
        return {name: tensor for file in files for name, tensor in file.tensors.items()}

    @_translate_errors()
    def download(self, path: str) -> Path:
        """Downloads a file unless it is cached, and returns where it lies."""
        return Path(
            huggingface_hub.hf_hub_download(self.repo_id, path, dry_run=False, **self._options)
        )

    @_translate_errors()
    def download_snapshot(self, paths: Iterable[str]) -> Path:
        """Downloads those of the files that exist, in parallel, and returns their directory."""
        patterns = [glob.escape(path) for path in paths]
        return Path(
            huggingface_hub.snapshot_download(
                self.repo_id, allow_patterns=patterns, dry_run=False, **self._options
            )
        )

    def download_if_reachable(self, paths: Iterable[str]) -> None:
        """Calls `download_snapshot`, but leaves the cache as it is if the Hub is out of reach."""
        try:
            self.download_snapshot(paths)
        except HubError as error:
            if not isinstance(error.__cause__, errors.LocalEntryNotFoundError):
                raise

    @_translate_errors()
    def cached_listing(self) -> list[str] | None:
        """Returns the paths of all the revision's files, if the cache has recorded them.

        It has not if it was filled one file at a time, as PEFT and transformers do."""
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = huggingface_hub.get_cached_repo_tree(
                self.repo_id, revision=self.revision, cache_dir=self.cache_dir
            )
            return [file.path for file in tree]
        return None

    @_translate_errors()
    def is_in_cache(self, path: str) -> bool:
        """Returns whether the cache has a file, or has noted that it does not exist."""
        return bool(
            huggingface_hub.try_to_load_from_cache(
                self.repo_id, path, self.cache_dir, self.revision
            )
        )

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "token": self.token, "cache_dir": self.cache_dir}


def is_offline() -> bool:
    return constants.HF_HUB_OFFLINE


@contextmanager
def failing_on_rate_limits() -> Iterator[None]:
    """Lets the calls within wait out one short rate limit. Others raise `SourceUnavailable`.

    huggingface_hub would sleep through a rate limit five times, and has no setting for that."""
    with _hook_lock:
        _install_rate_limit_hook()
    previous = _may_wait.set(True)
    try:
        yield
    finally:
        _may_wait.reset(previous)


@cache
def _install_rate_limit_hook() -> None:
    session = huggingface_hub.get_session()
    hooks = session.event_hooks | {"response": [*session.event_hooks["response"], _on_response]}
    huggingface_hub.set_client_factory(
        lambda: type(session)(event_hooks=hooks, follow_redirects=True, timeout=None)
    )


def _on_response(response: Any) -> None:
    may_wait = _may_wait.get()
    if response.status_code != 429 or may_wait is None:
        return
    wait_s = _retry_after_s(response)
    if not may_wait or wait_s > _MAX_RATE_LIMIT_WAIT_S:
        raise SourceUnavailable("the Hub limits the rate of requests (status 429)", wait_s)
    _may_wait.set(False)


def _retry_after_s(response: Any) -> int:
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return min(limit.reset_in_seconds, 2**31)
    header = response.headers.get("Retry-After", "")
    return int(header) if re.fullmatch("[0-9]{1,9}", header) else _DEFAULT_RETRY_AFTER_S


def _root_cause(error: Exception) -> BaseException:
    """Unwraps the error with which huggingface_hub reports that the cache was no help either."""
    if isinstance(error, errors.LocalEntryNotFoundError):
        return error.__cause__ or error
    return error
