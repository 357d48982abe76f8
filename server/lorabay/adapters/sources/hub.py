"""The Hugging Face Hub."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lorabay.adapters.formats import contents, other_files
from lorabay.adapters.sources.limits import UNLIMITED, SizeLimits
from lorabay.adapters.sources.versions import hash_of_files
from lorabay.proto.shard_pb2 import SourceVersion
from lorabay.utils.errors import (
    AdapterError,
    AdapterNotFound,
    SourceUnavailable,
    abridge,
    source_unavailable,
)
from lorabay.utils.files import ADAPTER_CONFIG

# No part can be `..`, as each becomes a part of a path.
_PART = r"\w[\w.+=-]*"
ID = re.compile(
    rf"(?P<repo>{_PART}/{_PART})(/(?P<subfolder>{_PART}(/{_PART})*))?"
    rf"(@(?P<revision>{_PART}(/{_PART})*))?"
)
_UNREADABLE = "it is not a local directory, nor a Hub repository that this caller may read"
_LONGEST_WAIT_S = 2  # for a rate limit, and only once
_USUAL_WAIT_S = 10  # where the Hub does not say

# As in huggingface_hub: None for the server's own, False for none.
Token = str | bool | None

_may_wait: ContextVar[bool | None] = ContextVar("may_wait", default=None)
_installing = threading.Lock()


class RepositoryNotFound(AdapterNotFound):
    """The id may have been meant as a directory."""


class _Listing(NamedTuple):
    sizes: dict[str, int | None]  # of the files to read; some mirrors list none
    version: SourceVersion


def download(
    id: str, token: Token, into: Path, limits: SizeLimits = UNLIMITED, commit: str | None = None
) -> tuple[Path, SourceVersion]:
    """Returns the directory, and the version with the one commit that all its files come from."""
    from huggingface_hub import hf_hub_download

    repo, subfolder, revision = _parts(id)
    revision = commit or revision
    with _explained(revision):
        if _reads_shared_cache(token):
            return _from_shared_cache(repo, subfolder, revision)
        sizes, version = _list(repo, subfolder, revision, token)
        where: dict[str, Any] = {"revision": version.commit, "token": token, "cache_dir": into}

        def size(name: str) -> int:
            if (known := sizes[name]) is not None:
                return known
            return int(hf_hub_download(repo, subfolder + name, dry_run=True, **where).file_size)

        limits.check({name: size(name) for name in sizes})
        paths = [hf_hub_download(repo, subfolder + name, dry_run=False, **where) for name in sizes]
    return Path(paths[0]).parent, version


def current_version(id: str, token: Token, cached: SourceVersion) -> SourceVersion:
    """Takes one HEAD request, and a listing only if the repository has a new commit."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    repo, subfolder, revision = _parts(id)
    with _explained(revision):
        if _reads_shared_cache(token):
            return _from_shared_cache(repo, subfolder, revision)[1]
        # Only a file shows that the token may read it, since anyone may list a gated repository.
        url = hf_hub_url(repo, subfolder + ADAPTER_CONFIG, revision=revision)
        if get_hf_file_metadata(url, token=token).commit_hash == cached.commit:
            return cached
        return _list(repo, subfolder, revision, token).version


def _list(repo: str, subfolder: str, revision: str | None, token: Token) -> _Listing:
    from huggingface_hub import constants, model_info

    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    info = model_info(repo, revision=revision, token=token, files_metadata=True, timeout=timeout)
    listed = {
        file.rfilename.removeprefix(subfolder): file
        for file in info.siblings or []
        if file.rfilename.startswith(subfolder)
    }
    if ADAPTER_CONFIG not in listed:
        raise contents.no_adapter(f"the Hub has no {ADAPTER_CONFIG} there", listed)
    other_files.check(listed)
    names = contents.to_read(listed)
    # By blobs, so that a commit to a README or to another subfolder causes no download.
    blobs = {name: listed[name].blob_id or info.sha for name in names}
    return _Listing(
        sizes={name: listed[name].size for name in names},
        version=SourceVersion(files=hash_of_files(blobs), commit=info.sha),
    )


def _reads_shared_cache(token: Token) -> bool:
    """That cache would give a private adapter to a caller without the server's token."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE and token is None


def _from_shared_cache(
    repo: str, subfolder: str, revision: str | None
) -> tuple[Path, SourceVersion]:
    from huggingface_hub import errors, get_cached_repo_tree, hf_hub_download

    config = Path(hf_hub_download(repo, subfolder + ADAPTER_CONFIG, revision=revision))
    commit = config.parents[subfolder.count("/")].name
    try:
        paths = [file.path for file in get_cached_repo_tree(repo, revision=commit)]
        listed = [path.removeprefix(subfolder) for path in paths if path.startswith(subfolder)]
    except errors.CachedRepoTreeNotFoundError:  # it was filled one file at a time, as by PEFT
        listed = other_files.local_listing(config.parent)
    other_files.check(listed)
    missing = [name for name in contents.to_read(listed) if not (config.parent / name).is_file()]
    if missing:
        raise SourceUnavailable(
            f"HF_HUB_OFFLINE is set, and the Hugging Face cache lacks {abridge(missing)}"
        )
    return config.parent, SourceVersion(files=commit, commit=commit)


def _parts(id: str) -> tuple[str, str, str | None]:
    parts = ID.fullmatch(id)
    assert parts
    return parts["repo"], f"{parts['subfolder']}/" if parts["subfolder"] else "", parts["revision"]


@contextmanager
def _explained(revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    with _installing:
        _install_hook()
    outside = _may_wait.set(True)
    try:
        yield
    except AdapterError:
        raise
    except errors.RevisionNotFoundError as error:
        raise AdapterNotFound(f"its Hub repository has no revision {revision}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise RepositoryNotFound(_UNREADABLE) from error
    except Exception as error:
        is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
        cause = (error.__cause__ or error) if is_wrapped else error
        if isinstance(cause, errors.OfflineModeIsEnabled):
            reason = "it is not a local directory, and HF_HUB_OFFLINE is set"
            raise RepositoryNotFound(reason) from error
        if (response := getattr(cause, "response", None)) is None:
            raise source_unavailable("the download from the Hub", cause) from error
        if (status := response.status_code) in (401, 403, 404):
            raise RepositoryNotFound(_UNREADABLE) from error
        wait = _asked_wait(response) if status == 429 else None
        reason = f"the download from the Hub failed (status {status})"
        raise SourceUnavailable(reason, wait) from error
    finally:
        _may_wait.reset(outside)


@cache
def _install_hook() -> None:
    """huggingface_hub sleeps out a rate limit five times, and has no setting for that."""
    from huggingface_hub import get_session, set_client_factory

    usual = get_session()
    hooks = usual.event_hooks | {"response": [*usual.event_hooks["response"], _refuse_to_wait]}
    set_client_factory(lambda: type(usual)(event_hooks=hooks, follow_redirects=True, timeout=None))


def _refuse_to_wait(response: Any) -> None:
    if response.status_code == 429 and (may_wait := _may_wait.get()) is not None:
        wait = _asked_wait(response)
        if not may_wait or wait > _LONGEST_WAIT_S:
            raise SourceUnavailable("the Hub limits the rate of requests (status 429)", wait)
        _may_wait.set(False)


def _asked_wait(response: Any) -> int:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if (limit := parse_ratelimit_headers(response.headers)) and limit.remaining == 0:
        return min(limit.reset_in_seconds, 2**31)
    asked = response.headers.get("Retry-After", "")
    return int(asked) if re.fullmatch("[0-9]{1,9}", asked) else _USUAL_WAIT_S
