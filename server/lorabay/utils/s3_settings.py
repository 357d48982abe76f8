"""Prints the S3 endpoint and credentials that boto3 finds, for the router's adapter registry."""

import json
import os
import sys

from botocore.httpsession import get_cert_path
from botocore.session import get_session

from lorabay.utils import s3

# An instance's or a pod's credentials are replaced at least five minutes before they expire.
_REFRESH_AFTER_S = 120


def look_up() -> dict[str, object]:
    """Returns the fields of the router's `S3Settings`."""
    session = get_session()
    credentials = session.get_credentials()
    if credentials is None:
        sys.exit("there are no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    keys = credentials.get_frozen_credentials()
    client = session.create_client("s3", endpoint_url=s3.endpoint(os.environ))
    region = client.meta.region_name
    ca_bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    return {
        "endpoint": client.meta.endpoint_url,
        "region": "us-east-1" if region in (None, "aws-global") else region,
        "ca_bundle": get_cert_path(ca_bundle or True),
        "timeout_s": s3.timeout_s(),
        "access_key": keys.access_key,
        "secret_key": keys.secret_key,
        "token": keys.token,
        "refresh_after_s": None if credentials.method == "env" else _REFRESH_AFTER_S,
    }


if __name__ == "__main__":
    print(json.dumps(look_up()))
