"""Fetches adapters from the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lorabay.adapters.formats import contents, other_files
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


class _AdapterListing(NamedTuple):
    sizes: dict[str, int | None]  # of the files to read; some mirrors list none
    version: SourceVersion


def download(
    id: str, token: Token, into: Path, limits: SizeLimits = UNLIMITED, commit: str | None = None
) -> HubAdapter:
    """Downloads an adapter's files. `commit` overrides the revision in the id."""
    client, prefix = _parse_id(id, token)
    if commit:
        client = replace(client, revision=commit)
    with _as_adapter_errors(client.revision):
        if _uses_shared_cache(token):
            return _from_shared_cache(client, prefix)
        listing = _list_adapter(client, prefix)
        client = replace(client, revision=listing.version.commit, cache_dir=into)
        sizes = {
            name: client.size_of(prefix + name) if size is None else size
            for name, size in listing.sizes.items()
        }
        limits.check(sizes)
        paths = {name: client.download(prefix + name) for name in sizes}
    return HubAdapter(paths[ADAPTER_CONFIG].parent, listing.version)


def current_version(id: str, token: Token, cached: SourceVersion) -> SourceVersion:
    """Returns the adapter's version, by one HEAD request unless there is a new commit."""
    client, prefix = _parse_id(id, token)
    with _as_adapter_errors(client.revision):
        if _uses_shared_cache(token):
            return _from_shared_cache(client, prefix).version
        # Only a file shows that the token may read it, since anyone may list a gated repository.
        if client.commit_of(prefix + ADAPTER_CONFIG) == cached.commit:
            return cached
        return _list_adapter(client, prefix).version


def _parse_id(id: str, token: Token) -> tuple[HubClient, str]:
    """Returns a client for the id's repository, and the prefix of the adapter's paths in it."""
    parts = ID.fullmatch(id)
    assert parts
    prefix = f"{parts['subfolder']}/" if parts["subfolder"] else ""
    return HubClient(parts["repo"], parts["revision"], token), prefix


def _list_adapter(client: HubClient, prefix: str) -> _AdapterListing:
    listing = client.list_files()
    files = {
        path.removeprefix(prefix): file
        for path, file in listing.files.items()
        if path.startswith(prefix)
    }
    if ADAPTER_CONFIG not in files:
        raise contents.no_adapter(f"the Hub has no {ADAPTER_CONFIG} there", files)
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


def _from_shared_cache(client: HubClient, prefix: str) -> HubAdapter:
    config_path = client.download(prefix + ADAPTER_CONFIG)
    directory = config_path.parent
    commit = config_path.parents[prefix.count("/")].name
    paths = replace(client, revision=commit).cached_listing()
    if paths is None:
        names = other_files.local_listing(directory)
    else:
        names = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    other_files.check(names)
    missing = [name for name in contents.to_read(names) if not (directory / name).is_file()]
    if missing:
        raise SourceUnavailable(
            f"HF_HUB_OFFLINE is set, and the Hugging Face cache lacks {abridge(missing)}"
        )
    return HubAdapter(directory, SourceVersion(files=commit, commit=commit))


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
