"""Accesses S3 and compatible stores, as the usual AWS variables and files configure them."""

import os
import posixpath
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lorabay.utils.errors import AdapterNotFound, SourceUnavailable, source_unavailable

SCHEME = "s3://"
DEFAULT_BUCKET_VARIABLE = "PREDIBASE_MODEL_BUCKET"  # LoRAX's, for addresses without the scheme
_NOT_FOUND = ("NoSuchBucket", "NoSuchKey", "AccessDenied", "InvalidBucketName", "403", "404")
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch")
_creating_client = threading.Lock()  # boto3 shares clients between threads, but not sessions


class S3Entry(NamedTuple):
    size: int
    etag: str  # changes with the object's content


class S3Directory:
    """The objects under one prefix of a bucket."""

    def __init__(self, address: str) -> None:
        if not address.startswith(SCHEME) and (default := os.environ.get(DEFAULT_BUCKET_VARIABLE)):
            address = f"{default}/{address}"
        self._bucket, _, prefix = address.removeprefix(SCHEME).partition("/")
        # The closing slash keeps a/1 apart from a/10.
        self._prefix = f"{prefix.rstrip('/')}/" if prefix else ""

    def is_within(self, other: "S3Directory") -> bool:
        """Returns whether this directory lies within another.

        One with `..` never does. S3 takes that literally, but a proxy or a compatible store may
        resolve it."""
        has_parent_part = ".." in self._prefix.replace("\\", "/").split("/")
        is_below = self._bucket == other._bucket and self._prefix.startswith(other._prefix)
        return is_below and not has_parent_part

    def may_be_within(self, other: "S3Directory") -> bool:
        """Returns whether any store could take this directory for one within another.

        Some stores and proxies resolve `..`, `.`, `//` and backslashes, and ignore case."""

        def resolved(directory: S3Directory) -> str:
            path = f"{directory._bucket}/{directory._prefix}".replace("\\", "/").lstrip("/")
            return posixpath.normpath(f"/{path}").lower() + "/"

        return resolved(self).startswith(resolved(other))

    def entries(self, wanted: Iterable[str]) -> dict[str, S3Entry]:
        """Lists the top level, and each subdirectory that may hold a wanted file.

        A subdirectory's name ends in a slash. The listing is not recursive, as a trainer's
        directory may hold many checkpoints."""
        entries = self.list_directory("")
        wanted_dirs = {name[: name.rfind("/") + 1] for name in wanted} - {""}
        for subdirectory in entries.keys() & wanted_dirs:
            entries |= self.list_directory(subdirectory)
        return entries

    def list_directory(self, subdirectory: str) -> dict[str, S3Entry]:
        return self._list(subdirectory, Delimiter="/")

    def sizes(self, wanted: Iterable[str]) -> dict[str, int]:
        return {name: entry.size for name, entry in self.entries(wanted).items()}

    def entries_below(self, subdirectory: str, max_entries: int) -> dict[str, S3Entry]:
        """Lists a subdirectory recursively."""
        return self._list(subdirectory, PaginationConfig={"MaxItems": max_entries})

    def download(self, names: Iterable[str], into: Path) -> None:
        with self._client() as client:
            for name in names:
                (into / name).parent.mkdir(parents=True, exist_ok=True)
                client.download_file(self._bucket, self._prefix + name, str(into / name))

    def object_entry(self) -> S3Entry:
        """Describes the object whose key is the prefix itself, for an address that names a file."""
        with self._client() as client:
            head = client.head_object(Bucket=self._bucket, Key=self._prefix.removesuffix("/"))
        return S3Entry(size=head["ContentLength"], etag=_etag(head))

    def download_object(self, path: Path) -> None:
        """Downloads the object that `object_entry` describes."""
        with self._client() as client:
            client.download_file(self._bucket, self._prefix.removesuffix("/"), str(path))

    def _list(self, subdirectory: str, **options: object) -> dict[str, S3Entry]:
        entries = {}
        with self._client() as client:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix + subdirectory, **options
            )
            for page in pages:
                for item in page.get("Contents", []) + page.get("CommonPrefixes", []):
                    name = item.get("Key", item.get("Prefix")).removeprefix(self._prefix)
                    entries[name] = S3Entry(size=item.get("Size", 0), etag=_etag(item))
        return entries

    @contextmanager
    def _client(self) -> Iterator[Any]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

        try:
            with _creating_client:
                client = _shared_client()
            yield client
        except ParamValidationError as error:
            raise AdapterNotFound(f"{self._bucket!r} is not a bucket name") from error
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code in _BAD_CREDENTIALS:
                _shared_client.cache_clear()  # a client looks its credentials up only once
            error_type = AdapterNotFound if code in _NOT_FOUND else SourceUnavailable
            raise error_type(f"S3 answered {code}") from error
        except (Boto3Error, BotoCoreError, OSError) as error:
            raise source_unavailable("the download from S3", error) from error


def _etag(item: Mapping[str, Any]) -> str:
    return str(item.get("ETag") or item.get("LastModified"))


@cache
def _shared_client() -> Any:
    """Creates the client. Without credentials it raises, so that the next call looks again."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import NoCredentialsError

    session = boto3.Session()
    if session.get_credentials() is None:
        raise NoCredentialsError()
    timeout = timeout_s()
    config = Config(connect_timeout=timeout, read_timeout=timeout, retries={"mode": "standard"})
    return session.client("s3", config=config, endpoint_url=endpoint(os.environ))


def timeout_s() -> float:
    return float(os.environ.get("LORABAY_S3_TIMEOUT", 10))


def endpoint(variables: Mapping[str, str]) -> str | None:
    """Returns the endpoint that LoRAX's variables name. Without them, boto3 reads its own."""
    account = variables.get("R2_ACCOUNT_ID")
    r2 = f"https://{account}.r2.cloudflarestorage.com" if account else None
    return variables.get("S3_ENDPOINT_URL") or r2
