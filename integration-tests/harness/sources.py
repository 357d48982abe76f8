"""A local S3, and the requests with which the sources of adapters are tested."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import boto3
import httpx
import pytest
from moto.server import ThreadedMotoServer

from harness.hub import LocalServer
from harness.reference import assert_same_output
from harness.server import TIMEOUT

PROMPT = "the lazy dog"
WEIGHTS = "adapter_model.safetensors"
CALLER_TOKEN = "hf_made_up_for_a_caller"


class FaultyProxy(BaseHTTPRequestHandler):
    """Proxies S3. Each weight download takes the next fault: a status, "cut" or an Event."""

    def do_GET(self):
        proxy = self.server.owner
        is_download = self.command == "GET" and WEIGHTS in self.path
        fault = proxy.faults.pop(0) if is_download and proxy.faults else None
        if isinstance(fault, threading.Event):
            return fault.wait()
        # The target is plain HTTP, and loading the certificates would take longer than the request.
        options = {"trust_env": False, "verify": False, "timeout": TIMEOUT}
        response = httpx.get(proxy.target + self.path, headers=dict(self.headers), **options)
        content = b"<Error><Code>SlowDown</Code></Error>" if fault == 503 else response.content
        self.send_response(503 if fault == 503 else response.status_code)
        self.send_header("Content-Length", len(content))
        if etag := response.headers.get("ETag"):
            self.send_header("ETag", etag)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:1000] if fault == "cut" else content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def local_s3():
    """Runs an S3 behind a `FaultyProxy`. `publish(prefix, directory)` returns the adapter's id."""
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    with LocalServer(FaultyProxy) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
        proxy.target = "http://{}:{}".format(*moto.get_host_and_port())
        proxy.faults = []
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        client = boto3.client("s3", "us-east-1", endpoint_url=proxy.target, **keys)
        client.create_bucket(Bucket="adapters")

        def publish(prefix, adapter_dir):
            for path in filter(Path.is_file, adapter_dir.rglob("*")):
                key = f"{prefix}/{path.relative_to(adapter_dir)}"
                client.put_object(Bucket="adapters", Key=key, Body=path.read_bytes())
            return f"s3://adapters/{prefix}"

        proxy.publish = publish
        proxy.client = client
        yield proxy
    moto.stop()


def assert_serves(server, adapter_id, adapter_dir, **parameters):
    assert_same_output(
        server.generate(PROMPT, adapter_id, **parameters), server.generate(PROMPT, adapter_dir)
    )


def error_of(server, adapter_id, **body):
    """Returns the status and error message of a completion with this adapter."""
    response = server.post("/v1/completions", prompt=PROMPT, model=str(adapter_id), **body)
    return response.status_code, response.json()["error"]["message"]


def digest(server, adapter_id, **parameters):
    """Returns the digest of the adapter that served a request, or None if the request failed."""
    return server.try_generate(PROMPT, adapter_id, **parameters).headers.get("x-adapter-digest")
