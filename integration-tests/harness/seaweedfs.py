"""Runs SeaweedFS, an S3 server whose conditional writes are atomic.

moto checks a condition before it writes, and so cannot show what happens in a race."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import boto3
import psutil
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from harness.programs import installed
from harness.server import TIMEOUT, has_ended, isolated_environment, wait_until

BUCKET = "registry"
KEY = "dummy"  # Both the access key and the secret, as in `isolated_environment`.
_SERVICES = ("s3", "master", "volume", "filer")
# One process is then its own cluster, with small volumes, and no other service.
_FLAGS = (
    "-s3",
    "-master.telemetry=false",
    "-master.telemetry.url=http://127.0.0.1:9",
    "-master.peers=none",
    "-master.volumeSizeLimitMB=256",
    "-volume.max=32",
    "-volume.minFreeSpace=0",
    "-s3.port.iceberg=0",
    "-s3.iam=false",
)


class SeaweedFS:
    """An S3 server with the bucket `BUCKET`. Use it as a context manager.

    It listens on `host` alone. `prefix` is a command prefix, such as one that enters a network
    namespace."""

    def __init__(self, host="127.0.0.1", prefix=()):
        self._program = installed("weed")
        self._host = host
        self._prefix = list(prefix)
        self._temporary = tempfile.TemporaryDirectory(prefix="test-s3-")
        self._home = Path(self._temporary.name)
        flags = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        self._reservations = ExitStack()
        self._ports = {flag: self._reserve_port() for flag in flags}
        self.url = f"http://{host}:{self._ports['s3.port']}"
        # What a `Server` needs to reach it.
        self.environment = {"AWS_ENDPOINT_URL": self.url}
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        self._reservations.close()
        self._temporary.cleanup()

    def _reserve_port(self):
        """Returns a port that SeaweedFS can listen on, and that the kernel gives nobody else."""
        reservation = self._reservations.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return reservation.getsockname()[1]

    def start(self):
        """Starts it, or restarts it with its data and ports, and waits until it takes writes."""
        credentials = [{"accessKey": KEY, "secretKey": KEY}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (self._home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        # With an earlier run's Raft state, the master would wait 15 seconds for an election.
        shutil.rmtree(self._home / f"m{self._ports['master.port']}", ignore_errors=True)
        command = [
            *self._prefix,
            self._program,
            f"-logdir={self._home}",
            "server",
            f"-dir={self._home}",
            f"-ip={self._host}",
            f"-ip.bind={self._host}",
            f"-s3.config={self._home}/s3.json",
            f"-s3.localSocket={self._home}/s3.sock",
            f"-filer.localSocket={self._home}/filer.sock",
            *(f"-{flag}={port}" for flag, port in self._ports.items()),
            *_FLAGS,
        ]
        # It reads configuration files from its home and working directories.
        env = {"PATH": os.environ["PATH"], "HOME": str(self._home), "TMPDIR": str(self._home)}
        env["WEED_MASTER_VOLUME_GROWTH_COPY_1"] = "1"
        log = self._home / "log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                command, env=env, cwd=self._home, stdout=output, stderr=output
            )
        # This process may lie outside the server's network namespace.
        with subprocess.Popen(
            [*self._prefix, sys.executable, "-m", __name__, self.url],
            env=isolated_environment(PYTHONPATH=str(Path(__file__).parents[1])),
        ) as probe:
            processes = (probe, self.process)
            wait_until(lambda: any(each.poll() is not None for each in processes), "S3 is ready")
            _kill(probe)
        assert probe.returncode == 0, f"SeaweedFS did not start:\n{log.read_text()}"

    def stop(self):
        """Kills it, so that connections are refused."""
        if self.process:
            _kill(self.process)
        for service in _SERVICES:  # No flag moves these.
            port = self._ports[f"{service}.port.grpc"]
            Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)

    def new_registry(self):
        """Returns an unused address for --adapter-registry."""
        return f"s3://{BUCKET}/{uuid.uuid4().hex}"

    @cached_property
    def client(self):
        return _client(self.url)

    def keys(self, address):
        """Returns the keys below an `s3://` address, relative to it."""
        prefix = address.removeprefix(f"s3://{BUCKET}/") + "/"
        listing = self.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix)
        return [item["Key"].removeprefix(prefix) for item in listing.get("Contents", [])]


def _kill(process):
    """Kills a process with its children, since a command prefix may have forked."""
    if process.poll() is not None:
        return
    children = psutil.Process(process.pid).children(recursive=True)
    for each in [*children, process]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait(TIMEOUT)
    wait_until(lambda: all(map(has_ended, children)), "they have ended")


def _client(url):
    config = Config(retries={"total_max_attempts": 1}, proxies={})
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY}
    return boto3.client("s3", "us-east-1", endpoint_url=url, config=config, **keys)


def _takes_writes(client):
    try:
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=BUCKET)
        # A new cluster takes one write at once, and holds the next while its master warms up.
        client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
        return client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
    except (BotoCoreError, ClientError):
        return False


if __name__ == "__main__":
    probe_client = _client(sys.argv[1])
    wait_until(lambda: _takes_writes(probe_client), "S3 takes writes")
