"""S3 and compatible stores, configured by the usual AWS variables and files."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from lorabay.adapters import contents
from lorabay.adapters.sources.limits import UNLIMITED, SizeLimits
from lorabay.errors import AdapterNotFound, SourceUnavailable, unavailable
from lorabay.files import ADAPTER_CONFIG, ORBAX_FOLDER

SCHEME = "s3://"
_NOT_FOUND = ("NoSuchBucket", "NoSuchKey", "AccessDenied", "InvalidBucketName", "403", "404")
# Not a recursive listing, as a trainer's folder may hold many checkpoints.
_FOLDERS = {name[: name.rfind("/") + 1] for name in contents.ADAPTER_FILES}
_creating_client = threading.Lock()  # boto3 shares clients between threads, but not sessions


def download(id: str, into: Path, limits: SizeLimits = UNLIMITED) -> Path:
    """Of an adapter."""

    def choose(names: set[str]) -> list[str]:
        if ADAPTER_CONFIG not in names:
            raise contents.no_adapter(f"there is no {ADAPTER_CONFIG} at that address", names)
        return contents.to_read(names)

    return download_files(id, into, choose, limits)


def download_files(
    id: str, into: Path, choose: Callable[[set[str]], Iterable[str]], limits: SizeLimits = UNLIMITED
) -> Path:
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

    if not id.startswith(SCHEME) and (default := os.environ.get("PREDIBASE_MODEL_BUCKET")):
        id = f"{default}/{id}"
    bucket, _, prefix = id.removeprefix(SCHEME).partition("/")
    # The closing slash keeps a/1 apart from a/10.
    prefix = f"{prefix.rstrip('/')}/" if prefix else ""
    try:
        with _creating_client:
            client = _client()
        listing = client.get_paginator("list_objects_v2")

        def sizes_in(folder: str, **options: object) -> dict[str, int]:
            return {
                entry.get("Key", entry.get("Prefix")).removeprefix(prefix): entry.get("Size", 0)
                for page in listing.paginate(Bucket=bucket, Prefix=prefix + folder, **options)
                for entry in page.get("Contents", []) + page.get("CommonPrefixes", [])
            }

        # With a delimiter, a subfolder is listed by its name and a slash.
        sizes = sizes_in("", Delimiter="/")
        for folder in (_FOLDERS & sizes.keys()) - {""}:
            sizes |= sizes_in(folder, Delimiter="/")
        if any(ORBAX_FOLDER.startswith(name) for name in sizes.keys() - {""}):
            most = {"MaxItems": contents.MAX_ORBAX_FILES + 1}
            sizes |= sizes_in(ORBAX_FOLDER, PaginationConfig=most)
        names = list(choose(set(sizes)))
        limits.check({name: sizes.get(name, 0) for name in names})
        for name in names:
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            client.download_file(bucket, prefix + name, str(into / name))
    except ParamValidationError as error:
        raise AdapterNotFound(f"{bucket!r} is not a bucket name") from error
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        kind = AdapterNotFound if code in _NOT_FOUND else SourceUnavailable
        raise kind(f"S3 answered {code}") from error
    except (Boto3Error, BotoCoreError, OSError) as error:
        raise unavailable("the download from S3", error) from error
    return into


@cache
def _client() -> Any:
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
