"""Fetches adapters from S3."""

import os
from collections.abc import Sequence
from pathlib import Path

from lorabay.adapters.formats import contents, other_files, registry
from lorabay.adapters.formats.base import MAX_WEIGHTS_DIR_FILES
from lorabay.adapters.sources.limits import UNLIMITED, SizeLimits
from lorabay.adapters.sources.versions import hash_of_files
from lorabay.proto.shard_pb2 import SourceVersion
from lorabay.utils.errors import AdapterNotFound, SourceUnavailable
from lorabay.utils.files import ADAPTER_CONFIG
from lorabay.utils.s3 import DEFAULT_BUCKET_VARIABLE, SCHEME, S3Directory, S3Entry


def check_allowed(id: str, adapter_buckets: Sequence[str]) -> None:
    """Refuses an address outside the listed prefixes and LoRAX's default bucket."""
    allowed = list(adapter_buckets)
    if default := os.environ.get(DEFAULT_BUCKET_VARIABLE):
        allowed.append(SCHEME + default.removeprefix(SCHEME))
    remote = S3Directory(id)
    if not any(remote.is_within(S3Directory(address)) for address in allowed):
        raise AdapterNotFound("it is not within an s3://bucket/prefix that --adapter-dir lists")


def check_not_private(id: str, private_buckets: Sequence[str]) -> None:
    """Refuses an address within the adapter registry, before S3 is asked what exists there."""
    if any(S3Directory(id).may_be_within(S3Directory(address)) for address in private_buckets):
        raise AdapterNotFound("it lies within the adapter registry; name an upload by its name")


def download(
    id: str, into: Path, limits: SizeLimits = UNLIMITED, skipped_files: Sequence[str] = ()
) -> SourceVersion:
    """`skipped_files` are the parts of an upload that were not stored."""
    files = _files_to_read(id, skipped_files)
    limits.check({name: entry.size for name, entry in files.items()})
    if contents.is_single_file(id):
        S3Directory(id).download_object(into / registry.GGUF.marker)
    else:
        S3Directory(id).download(files, into)
    # Unlike the Hub, S3 has no commit that holds the files together.
    if _files_to_read(id) != files:
        raise SourceUnavailable("its files changed while they were read")
    return SourceVersion(files=hash_of_files(files))


def current_version(id: str) -> SourceVersion:
    return SourceVersion(files=hash_of_files(_files_to_read(id)))


def _files_to_read(id: str, skipped_files: Sequence[str] = ()) -> dict[str, S3Entry]:
    remote = S3Directory(id)
    if contents.is_single_file(id):
        return {registry.GGUF.marker: remote.object_entry()}
    listed = remote.entries(contents.ADAPTER_FILES)
    if not contents.has_config(listed):
        raise contents.no_adapter(f"there is no {ADAPTER_CONFIG} at that address", listed)
    other_files.check([*other_files.listing(remote.list_directory), *skipped_files])
    for weights_dir in registry.WEIGHTS_DIRS:
        if any(name and weights_dir.startswith(name) for name in listed):
            listed |= remote.entries_below(weights_dir, MAX_WEIGHTS_DIR_FILES + 1)
    return {name: listed[name] for name in contents.to_read(listed)}
