"""Tests which directories and buckets an adapter id can reach."""

import os
import random
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from harness.hub import LocalServer
from harness.marks import slow
from lorabay.adapters.sources import AdapterSources, private_dirs
from lorabay.adapters.sources.s3 import check_allowed
from lorabay.proto.shard_pb2 import AdapterSource
from lorabay.utils import s3
from lorabay.utils.errors import AdapterError, AdapterNotFound, SourceUnavailable
from lorabay.utils.files import ADAPTER_CONFIG

ADAPTERS = ("open", "registry/secret", "acme/secret", "acme/beta/secret", "acme/registry/secret")


@pytest.fixture
def root(tmp_path):
    """An --adapter-dir with two registries, and a tenant's directory that holds another's."""
    for name in ADAPTERS:
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / ADAPTER_CONFIG).touch()
    links = {
        "to-registry": "registry",
        "to-beta": "acme/beta",
        "acme/to-beta": "beta",
        "registry/to-open": "../open",
        "loop": "loop",
        "trick": "loop/../to-registry",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    return tmp_path


def reached(root, id, tenant=None, **fields):
    """Returns the path that an adapter id resolves to, or the error."""
    sources = AdapterSources([root], private_dirs=[root / "to-registry", root / "acme/registry"])
    tenants = {"acme": str(root / "acme"), "beta": str(root / "to-beta")}
    adapter = AdapterSource(
        id=str(id),
        source="local",
        tenant_dir=tenants.get(tenant),
        private_dirs=tenants.values(),
        **fields,
    )
    try:
        with sources.fetch(adapter) as fetched:
            return str(Path(fetched.version.directory).relative_to(root))
    except AdapterError as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize(
    ("tenant", "allowed"),
    [slow(None, "open"), ("acme", "acme/secret"), slow("beta", "acme/beta/secret")],
)
def test_each_caller_reaches_only_its_own_adapters(root, tenant, allowed):
    parts = ["open", "registry", "acme", "beta", "secret", "secret", "..", "..", "loop", "trick"]
    parts += ["to-registry", "to-beta", "to-open"]
    generator = random.Random(1)
    relative = ["/".join(generator.choices(parts, k=generator.randint(1, 4))) for _ in range(300)]
    ids = [*relative, *(root / path for path in [*relative, *ADAPTERS, "trick/secret"])]
    assert {reached(root, id, tenant) for id in ids} & set(ADAPTERS) == {allowed}


def test_errors_do_not_show_what_a_private_directory_holds(root):
    (root / "registry/checkpoint-5").mkdir()
    unknown = reached(root, "absent")
    for name in ("", "secret", "absent", "to-open", "to-open/../open", "absent/../../open"):
        assert reached(root, f"registry/{name}") == reached(root, f"trick/{name}") == unknown

    for name in ("secret", "absent"):
        (root / f"link-{name}").mkdir()
        (root / f"link-{name}" / ADAPTER_CONFIG).symlink_to(f"../registry/{name}/{ADAPTER_CONFIG}")
    assert "is a link" in reached(root, "link-secret") == reached(root, "link-absent")


def test_a_gguf_file_is_confined_like_a_directory(root, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    for directory in (*(root / name for name in ADAPTERS), outside):
        (directory / "a.gguf").touch()
    for name, target in {"out": outside, "stored": "../registry/secret"}.items():
        (root / f"acme/{name}.gguf").symlink_to(f"{target}/a.gguf")
    os.mkfifo(root / "acme/pipe.gguf")
    assert reached(root, "open/a.gguf") == "open/a.gguf"
    assert reached(root, "secret/a.gguf", "acme") == "acme/secret/a.gguf"
    for id in (outside / "a.gguf", "registry/secret/a.gguf", "acme/secret/a.gguf"):
        assert reached(root, id) == reached(root, "absent.gguf")
    for id in ("out.gguf", "stored.gguf", "pipe.gguf", "../open/a.gguf", "beta/secret/a.gguf"):
        assert reached(root, id, "acme") == reached(root, "absent.gguf", "acme")


def test_preloaded_and_stored_adapters_are_confined_only_for_tenants(root):
    for field in ("is_unconfined", "is_stored"):
        assert reached(root, root / "acme/secret", **{field: True}) == "acme/secret"
        assert "NotFound" in reached(root, root / "open", "acme", **{field: True})


def test_only_the_operator_is_told_where_the_server_looked(root):
    assert f"looked in {root}. " in reached(root, "./absent")
    assert str(root) not in reached(root, "./absent", "acme")
    with pytest.raises(AdapterNotFound, match="has no --adapter-dir"):
        AdapterSources([]).fetch(AdapterSource(id="./absent")).__enter__()


def test_a_private_directory_stays_known_while_its_mount_hangs(root, monkeypatch):
    resolver = private_dirs.PrivateDirResolver()
    assert resolver.resolve([root / "to-beta"]) == [root / "acme/beta"]
    revived = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(private_dirs, "_TIMEOUT_S", 0)
        patch.setattr(os.path, "realpath", lambda path: revived.wait() and path)
        try:
            assert resolver.resolve([root / "to-beta"]) == [root / "acme/beta"]
        finally:
            revived.set()


def test_an_s3_address_must_lie_within_a_listed_prefix(monkeypatch):
    listed = ["s3://whole", "s3://shared/team/"]
    monkeypatch.setenv(s3.DEFAULT_BUCKET_VARIABLE, "lorax")
    for id in ("s3://whole", "s3://whole/a", "s3://shared/team", "s3://shared/team/a", "a/b"):
        check_allowed(id, listed)
    outside = ["s3://whole2/a", "s3://shared", "s3://shared/team2", "s3://shared/team/../a"]
    for id in [*outside, "s3://", "../other/a"]:
        with pytest.raises(AdapterNotFound, match="--adapter-dir"):
            check_allowed(id, listed)


class EmptyBucket(BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = "Credential=current/" in self.headers["Authorization"]
        self.send_response(200 if is_known else 403)
        self.end_headers()
        refusal = b"<Error><Code>InvalidAccessKeyId</Code></Error>"
        self.wfile.write(b"<ListBucketResult/>" if is_known else refusal)

    def log_message(self, *_):
        pass


def test_s3_reloads_credentials_until_they_work(tmp_path, monkeypatch):
    credentials = tmp_path / "credentials"

    def write_key(key):
        credentials.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy")

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials))
    with LocalServer(EmptyBucket) as bucket:
        monkeypatch.setenv("S3_ENDPOINT_URL", bucket.url)
        s3._shared_client.cache_clear()
        directory = s3.S3Directory("s3://bucket/prefix")
        try:
            with pytest.raises(SourceUnavailable, match="NoCredentialsError"):
                directory.entries([])
            write_key("revoked")
            with pytest.raises(SourceUnavailable, match="InvalidAccessKeyId"):
                directory.entries([])
            write_key("current")
            assert directory.entries([]) == {}
        finally:
            s3._shared_client.cache_clear()
