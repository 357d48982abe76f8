"""S3 and compatible stores, configured by the usual AWS variables and files."""

import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

from lorabay.adapters import config, weights
from lorabay.errors import AdapterNotFound, SourceUnavailable
from lorabay.files import VOCABULARY_FILES

SCHEME = "s3://"
_NOT_FOUND = ("NoSuchBucket", "NoSuchKey", "AccessDenied", "InvalidBucketName", "403", "404")
_creating_client = threading.Lock()  # boto3 shares clients between threads, but not sessions


def download(id: str, into: Path) -> Path:
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

    bucket, _, prefix = id.removeprefix(SCHEME).partition("/")
    # The closing slash keeps a/1 apart from a/10.
    prefix = f"{prefix.rstrip('/')}/" if prefix else ""
    try:
        with _creating_client:
            client = _client()
        pages = client.get_paginator("list_objects_v2").paginate(
            Bucket=bucket, Prefix=prefix, Delimiter="/"
        )
        keys = {entry["Key"] for page in pages for entry in page.get("Contents", [])}
        if prefix + config.FILE not in keys:
            raise AdapterNotFound(f"there is no {config.FILE} at that address")
        weights_file = [name for name in weights.FILES if prefix + name in keys][:1]
        for name in (config.FILE, *weights_file, *VOCABULARY_FILES):
            if prefix + name in keys:
                client.download_file(bucket, prefix + name, str(into / name))
    except ParamValidationError as error:
        raise AdapterNotFound(f"{bucket!r} is not a bucket name") from error
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        kind = AdapterNotFound if code in _NOT_FOUND else SourceUnavailable
        raise kind(f"S3 answered {code}") from error
    except (Boto3Error, BotoCoreError, OSError) as error:
        raise SourceUnavailable(f"the download from S3 failed: {error}") from error
    return into


@cache
def _client() -> Any:
    import boto3
    from botocore.config import Config

    seconds = float(os.environ.get("LORABAY_S3_TIMEOUT", 10))
    limits = Config(connect_timeout=seconds, read_timeout=seconds, retries={"mode": "standard"})
    # LoRAX's name for AWS_ENDPOINT_URL.
    return boto3.client("s3", config=limits, endpoint_url=os.environ.get("S3_ENDPOINT_URL"))
