"""Fetches adapters from the Hugging Face Hub."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from lorabay.adapters.formats import contents, other_files, registry
from lorabay.adapters.sources.limits import UNLIMITED, SizeLimits
from lorabay.adapters.sources.versions import hash_of_files
from lorabay.proto.shard_pb2 import SourceVersion
from lorabay.utils import hub
from lorabay.utils.errors import (
    AdapterError,
    AdapterNotFound,
    SourceUnavailable,
    abridge,
    source_unavailable,
)
from lorabay.utils.files import ADAPTER_CONFIG
from lorabay.utils.hub import HubClient, Token

T = TypeVar("T")

# No part can be `..`, as each becomes a part of a path.
_PART = r"\w[\w.+=-]*"
ID = re.compile(
    rf"(?P<repo>{_PART}/{_PART})(/(?P<subfolder>{_PART}(/{_PART})*))?"
    rf"(@(?P<revision>{_PART}(/{_PART})*))?"
)


class RepositoryNotFound(AdapterNotFound):
    """The Hub has no such adapter, so the id may have been meant as a directory."""


class HubAdapter(NamedTuple):
    directory: Path
    version: SourceVersion  # has the one commit that all the files come from


class _Location(NamedTuple):
    """Where an adapter lies in its repository."""

    prefix: str = ""  # of the paths in its directory
    single_file: str = ""  # the path of its GGUF file, if the id names one

    def path_of(self, name: str) -> str:
        return self.single_file or self.prefix + name

    def names(self, paths: Iterable[str]) -> list[str]:
        """Selects the adapter's files, under the names that they have in its directory."""
        if self.single_file:
            return [registry.GGUF.marker] if self.single_file in paths else []
        return [path.removeprefix(self.prefix) for path in paths if path.startswith(self.prefix)]

    def directory(self, config_path: Path, scratch: Path) -> Path:
        """Returns the directory of the downloaded adapter. For a single file, it is `scratch`."""
        if self.single_file:
            return contents.link_single_file(config_path, scratch)
        return config_path.parent


class _CachedAdapter(NamedTuple):
    config_path: Path
    version: SourceVersion


class _AdapterListing(NamedTuple):
    sizes: dict[str, int | None]  # of the files to read; some mirrors list none
    version: SourceVersion


def download(
    id: str, token: Token, into: Path, limits: SizeLimits = UNLIMITED, commit: str | None = None
) -> HubAdapter:
    """Downloads an adapter's files. `commit` overrides the revision in the id."""
    client, location = _parse_id(id, token)
    if commit:
        client = replace(client, revision=commit)
    with _as_adapter_errors(client.revision):
        if _uses_shared_cache(token):
            cached = _from_shared_cache(client, location)
            return HubAdapter(location.directory(cached.config_path, into), cached.version)
        listing = _list_adapter(client, location)
        client = replace(client, revision=listing.version.commit, cache_dir=into)
        sizes = {
            name: client.size_of(location.path_of(name)) if size is None else size
            for name, size in listing.sizes.items()
        }
        limits.check(sizes)
        config_path, *_ = [client.download(location.path_of(name)) for name in sizes]
    return HubAdapter(location.directory(config_path, into), listing.version)


def current_version(id: str, token: Token, cached: SourceVersion) -> SourceVersion:
    """Returns the adapter's version, by one HEAD request unless there is a new commit."""
    client, location = _parse_id(id, token)
    with _as_adapter_errors(client.revision):
        if _uses_shared_cache(token):
            return _from_shared_cache(client, location).version
        # Only a file shows that the token may read it, since anyone may list a gated repository.
        if _with_config(client.commit_of, location) == cached.commit:
            return cached
        return _list_adapter(client, location).version


def _parse_id(id: str, token: Token) -> tuple[HubClient, _Location]:
    """Returns a client for the id's repository, and the adapter's location in it."""
    parts = ID.fullmatch(id)
    assert parts
    client = HubClient(parts["repo"], parts["revision"], token)
    path = parts["subfolder"] or ""
    if contents.is_single_file(path):
        return client, _Location(single_file=path)
    return client, _Location(prefix=f"{path}/" if path else "")


def _with_config(action: Callable[[str], T], location: _Location) -> T:
    """Calls a method of the client with the path of the file that has the adapter's config."""
    if not location.single_file:
        with suppress(hub.FileNotInRepo, hub.HubOffline):
            return action(location.path_of(ADAPTER_CONFIG))
    return action(location.path_of(registry.GGUF.marker))


def _list_adapter(client: HubClient, location: _Location) -> _AdapterListing:
    listing = client.list_files()
    files = {name: listing.files[location.path_of(name)] for name in location.names(listing.files)}
    if not contents.has_config(files):
        missing = location.single_file or ADAPTER_CONFIG
        raise contents.no_adapter(f"the Hub has no {missing} there", files)
    other_files.check(files)
    names = contents.to_read(files)
    # The version hashes blobs, so that a commit to a README or another adapter causes no download.
    blobs = {name: files[name].blob_id or listing.commit for name in names}
    return _AdapterListing(
        sizes={name: files[name].size for name in names},
        version=SourceVersion(files=hash_of_files(blobs), commit=listing.commit),
    )


def _uses_shared_cache(token: Token) -> bool:
    """Returns whether to read the user's Hugging Face cache in place of the Hub.

    Only a caller with the server's token may, as that cache can hold private adapters."""
    return hub.is_offline() and token is None


def _from_shared_cache(client: HubClient, location: _Location) -> _CachedAdapter:
    config_path = _with_config(client.download, location)
    commit = config_path.parents[location.path_of(config_path.name).count("/")].name
    if not location.single_file:
        _check_cached_directory(replace(client, revision=commit), location, config_path.parent)
    return _CachedAdapter(config_path, SourceVersion(files=commit, commit=commit))


def _check_cached_directory(client: HubClient, location: _Location, directory: Path) -> None:
    paths = client.cached_listing()
    names = other_files.local_listing(directory) if paths is None else location.names(paths)
    other_files.check(names)
    missing = [name for name in contents.to_read(names) if not (directory / name).is_file()]
    if missing:
        raise SourceUnavailable(
            f"HF_HUB_OFFLINE is set, and the Hugging Face cache lacks {abridge(missing)}"
        )


@contextmanager
def _as_adapter_errors(revision: str | None) -> Iterator[None]:
    """Turns failures into messages that any caller may see."""
    action = "the download from the Hub"
    try:
        with hub.failing_on_rate_limits():
            yield
    except AdapterError:
        raise
    except hub.RevisionNotFound as error:
        raise AdapterNotFound(f"its Hub repository has no revision {revision}") from error
    except hub.NotReadable as error:
        raise RepositoryNotFound(
            "it is not a local directory, nor a Hub repository that this caller may read"
        ) from error
    except hub.HubOffline as error:
        raise RepositoryNotFound(
            "it is not a local directory, and HF_HUB_OFFLINE is set"
        ) from error
    except hub.HubError as error:
        if error.status is None:
            raise source_unavailable(action, error.cause) from error
        message = f"{action} failed (status {error.status})"
        raise SourceUnavailable(message, error.retry_after_s) from error
    except Exception as error:
        raise source_unavailable(action, error) from error
