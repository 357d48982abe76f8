"""S3 and compatible stores, configured by the usual AWS variables and files."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from lorabay.errors import AdapterNotFound, SourceUnavailable, unavailable

SCHEME = "s3://"
_NOT_FOUND = ("NoSuchBucket", "NoSuchKey", "AccessDenied", "InvalidBucketName", "403", "404")
_creating_client = threading.Lock()  # boto3 shares clients between threads, but not sessions


class Folder:
    def __init__(self, address: str) -> None:
        if not address.startswith(SCHEME) and (default := os.environ.get("PREDIBASE_MODEL_BUCKET")):
            address = f"{default}/{address}"
        self._bucket, _, prefix = address.removeprefix(SCHEME).partition("/")
        # The closing slash keeps a/1 apart from a/10.
        self._prefix = f"{prefix.rstrip('/')}/" if prefix else ""

    def sizes(self, wanted: Iterable[str]) -> dict[str, int]:
        """Of its files, and of those beside a wanted one. A subfolder's name ends in a slash.

        The listing is not recursive, as a trainer's folder may hold many checkpoints."""
        sizes = self._list("", Delimiter="/")
        for folder in sizes.keys() & {name[: name.rfind("/") + 1] for name in wanted} - {""}:
            sizes |= self._list(folder, Delimiter="/")
        return sizes

    def sizes_below(self, subfolder: str, most: int) -> dict[str, int]:
        return self._list(subfolder, PaginationConfig={"MaxItems": most})

    def download(self, names: Iterable[str], into: Path) -> None:
        with self._client() as client:
            for name in names:
                (into / name).parent.mkdir(parents=True, exist_ok=True)
                client.download_file(self._bucket, self._prefix + name, str(into / name))

    def _list(self, subfolder: str, **options: object) -> dict[str, int]:
        with self._client() as client:
            listing, prefix = client.get_paginator("list_objects_v2"), self._prefix
            return {
                entry.get("Key", entry.get("Prefix")).removeprefix(prefix): entry.get("Size", 0)
                for page in listing.paginate(
                    Bucket=self._bucket, Prefix=prefix + subfolder, **options
                )
                for entry in page.get("Contents", []) + page.get("CommonPrefixes", [])
            }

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
            kind = AdapterNotFound if code in _NOT_FOUND else SourceUnavailable
            raise kind(f"S3 answered {code}") from error
        except (Boto3Error, BotoCoreError, OSError) as error:
            raise unavailable("the download from S3", error) from error


@cache
def _shared_client() -> Any:
    import boto3
    from botocore.config import Config

    seconds = float(os.environ.get("LORABAY_S3_TIMEOUT", 10))
    limits = Config(connect_timeout=seconds, read_timeout=seconds, retries={"mode": "standard"})
    return boto3.client("s3", config=limits, endpoint_url=endpoint(os.environ))


def endpoint(variables: Mapping[str, str]) -> str | None:
    """By LoRAX's variables. Without them, boto3 reads its own."""
    account = variables.get("R2_ACCOUNT_ID")
    r2 = f"https://{account}.r2.cloudflarestorage.com" if account else None
    return variables.get("S3_ENDPOINT_URL") or r2
