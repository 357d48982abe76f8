"""Tests replicas that share a registry in S3, and nothing else."""

import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from hashlib import sha256

import pytest

from harness.adapters import edit_config
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.s3_proxy import S3Proxy, make_certificate
from harness.seaweedfs import BUCKET, SeaweedFS
from harness.server import TIMEOUT, concurrently, lorabay, route, wait_until

pytestmark = pytest.mark.slow

PROMPT = "the quick brown fox jumps over the lazy dog"
WEIGHTS = "adapter_model.safetensors"
QUOTA = 2_500_000
# A replica renews its markers once a second. If it stalls for this long, it loses their files.
GRACE_S = 10
# Leaves boto3 no source of credentials. The metadata lookup is off, as in every test.
NO_CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "",
    "AWS_SECRET_ACCESS_KEY": "",
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_CONFIG_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "AWS_EC2_METADATA_SERVICE_ENDPOINT": "http://127.0.0.1:9",
}


@pytest.fixture(scope="module")
def s3():
    with SeaweedFS() as s3:
        yield s3


@pytest.fixture(scope="module")
def registry(s3):
    return s3.new_registry()


@pytest.fixture(scope="module")
def proxy(s3):
    with S3Proxy(s3.url) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def replicas(start, llama, s3, proxy, registry, tmp_path_factory):
    """The admin's clients of two replicas. The first reaches S3 through `proxy`."""
    home = tmp_path_factory.mktemp("s3-registry")
    tenants = home / "tenants.json"
    tenants.write_text(json.dumps([{"name": "acme", "key": "acme", "max_stored_size": QUOTA}]))
    flags = ("--adapter-registry", registry, "--tenants", tenants, "--admin-key", "admin")
    flags += ("--adapter-dir", f"s3://{BUCKET}")
    env = {"LORABAY_REGISTRY_GRACE_S": str(GRACE_S), "LORABAY_S3_TIMEOUT": str(2 * TIMEOUT)}
    with ExitStack() as stack:

        def launch(endpoint):
            return stack.enter_context(start(llama, *flags, env=endpoint.environment | env))

        yield [server.with_key("admin") for server in concurrently(launch, (proxy, s3))]


def stored_versions(s3, registry, name):
    """Returns the directories in the bucket that hold files of the operator's name."""
    prefix = f"uploads/{sha256(name.encode()).hexdigest()}-"
    return {key.split("/")[1] for key in s3.keys(registry) if key.startswith(prefix)}


def markers(s3, registry):
    return [key for key in s3.keys(registry) if key.startswith("disposable/")]


def wait_for_s3(condition, what):
    return wait_until(condition, what, interval=0.25)


def digest_of(server, name):
    response = server.try_generate("x", name)
    assert response.is_success, response.text
    return response.headers["x-adapter-digest"]


def is_registry_up(server):
    return server.metric("lorabay_registry_up") == 1


@contextmanager
def partial_upload(server, name, adapter_dir):
    """Sends an upload's first file and the start of its second, and keeps the connection open."""
    url = server.http.base_url
    part = '--x\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
    config = (adapter_dir / "adapter_config.json").read_text()
    with socket.create_connection((url.host, url.port)) as connection:
        head = f"PUT {route(name)} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer admin\r\n"
        head += "Content-Length: 9999999\r\nContent-Type: multipart/form-data; boundary=x\r\n\r\n"
        body = f"{part.format('adapter_config.json')}{config}\r\n{part.format(WEIGHTS)}"
        connection.sendall((head + body).encode() + bytes(100_000))
        yield


def test_each_change_applies_to_the_other_replicas_next_request(replicas, llama, adapter):
    first, second = replicas
    # Its weights are sent to S3 in several parts.
    large = adapter("large", r=1100)
    assert (large / WEIGHTS).stat().st_size > 8 << 20
    assert second.try_generate("x", "sql").status_code == 424
    old = first.upload("sql", large).json()
    response = second.generate(PROMPT, "sql", decoder_input_details=True)
    assert difference(response, load_peft(llama, large)) < TOLERANCE

    new = first.upload("sql", adapter("small")).json()
    assert digest_of(second, "sql") == new["digest"]
    assert first.post(f"{route('sql')}/activate", split={"1": 0.5, "2": 0.5}).is_success
    versions = [
        [
            replica.complete("x", "sql", user=str(user), max_tokens=1)["adapter_version"]
            for user in range(16)
        ]
        for replica in (second, first)
    ]
    assert versions[0] == versions[1] and set(versions[0]) == {1, 2}
    assert second.activate("sql", 1).is_success
    assert digest_of(first, "sql") == old["digest"]
    pulled = second.http.get(f"{route('sql@1')}/files/{WEIGHTS}")
    assert pulled.content == (large / WEIGHTS).read_bytes()


def test_concurrent_uploads_get_distinct_versions(replicas, adapter):
    adapter_dirs = [adapter(str(number)) for number in range(8)]
    stored = concurrently(
        lambda number: replicas[number % 2].upload("raced", adapter_dirs[number]).json(), range(8)
    )
    assert sorted(upload["version"] for upload in stored) == list(range(1, 9))
    for replica in replicas:
        for upload in stored:
            assert digest_of(replica, f"raced@{upload['version']}") == upload["digest"]


def test_a_quota_holds_across_replicas(replicas, adapter):
    clients = [replica.with_key("acme") for replica in replicas]
    adapter_dir = adapter(r=200)
    # Either fits alone. They change different records, and neither replica sees the other's.
    responses = concurrently(lambda n: clients[n].upload(f"name-{n}", adapter_dir), range(2))
    assert sorted(response.status_code for response in responses) == [200, 413]
    [winner] = [number for number in range(2) if responses[number].is_success]
    assert "max_stored_size" in responses[1 - winner].text
    assert clients[winner].http.delete(route(f"name-{winner}")).is_success
    assert clients[1 - winner].upload("other", adapter_dir).is_success


def test_a_write_whose_answer_is_lost_is_applied_once(replicas, s3, proxy, registry, adapter):
    first, second = replicas
    name = "lost"
    mine = adapter("mine")
    other = adapter("other")

    def overtake():
        # Nothing in the record then shows that the first replica's write was applied.
        assert second.upload(name, other).json()["version"] == 2
        assert second.http.delete(route(f"{name}@1")).is_success
        return 500

    proxy.after_record_writes.append(overtake)
    assert first.upload(name, mine).json()["version"] == 1
    proxy.after_record_writes.append(lambda: None)
    stored = first.upload(name, mine).json()
    assert not proxy.after_record_writes
    assert second.versions(name) == (3, [2, 3])
    assert digest_of(second, name) == stored["digest"]
    disposable = {key.removeprefix("disposable/") for key in markers(s3, registry)}
    assert len(stored_versions(s3, registry, name) - disposable) == 2


def test_only_the_files_of_failed_uploads_are_cleaned_up(replicas, s3, proxy, registry, adapter):
    first, second = replicas
    good = adapter("good")
    assert first.upload("invalid", edit_config(adapter("ia3"), peft_type="IA3")).status_code == 400
    headed = adapter("headed")
    (headed / "head.safetensors").touch()
    assert "head.safetensors" in first.upload("invalid", headed).text
    assert not stored_versions(s3, registry, "invalid")

    def cut_off():
        proxy.is_cut_off = True

    with partial_upload(second, "slow", good), partial_upload(first, "abandoned", good):
        for name in ("slow", "abandoned"):
            wait_for_s3(lambda name=name: stored_versions(s3, registry, name), "a file is stored")
        # The first replica is as good as dead from the moment at which this record is written.
        proxy.after_record_writes.append(cut_off)
        response = first.upload("unanswered", good)
        assert response.status_code == 503 and "may or may not be stored" in response.text
        wait_for_s3(lambda: len(markers(s3, registry)) == 1, "only the open upload is left")
        assert not stored_versions(s3, registry, "abandoned")
        assert stored_versions(s3, registry, "slow")
        proxy.is_cut_off = False
    wait_for_s3(lambda: not markers(s3, registry), "the other upload is gone")
    assert not stored_versions(s3, registry, "slow")
    assert digest_of(second, "unanswered") == digest_of(second, good)
    wait_for_s3(lambda: is_registry_up(first), "the first replica is back")


def test_a_deleted_version_outlives_another_replicas_request(replicas, s3, registry, adapter):
    first, second = replicas
    old = adapter("old")
    expected = second.generate(PROMPT, old)
    assert all(concurrently(lambda name: first.upload(name, old).is_success, ["live", "idle"]))
    assert first.post("/pause").is_success
    wait_until(lambda: second.http.get("/is_paused").json()["is_paused"], "both are paused")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(second.generate, PROMPT, "live")
        wait_until(lambda: second.adapter("live").get("queued"), "the pause holds the request")
        for name in ("live", "idle"):
            assert first.http.delete(route(name)).is_success
        # The grace period of the version in use has then passed too.
        wait_for_s3(lambda: not stored_versions(s3, registry, "idle"), "the unused files are gone")
        was_kept = bool(stored_versions(s3, registry, "live")) and not held.done()
        second.shard().kill()
        assert first.post("/resume").is_success
        assert second.http.get("/is_paused").json() == {"is_paused": False}
        assert was_kept
        assert_same_output(held.result(), expected)
    wait_for_s3(lambda: not stored_versions(s3, registry, "live"), "the other files are gone")


def test_no_request_reaches_the_registry_by_its_address(replicas, s3, registry, adapter):
    _, server = replicas
    adapter_dir = adapter()
    assert server.upload("private", adapter_dir).is_success
    [version] = stored_versions(s3, registry, "private")
    prefix = registry.removeprefix(f"s3://{BUCKET}/")
    for spelling in (prefix, f"/{prefix}", f"./{prefix}", f"{prefix}/.", f"{prefix}/"):
        address = f"s3://{BUCKET}/{spelling}/uploads/{version}"
        for response in (server.try_generate("x", address), server.load("copy", address)):
            assert response.is_client_error and "within the adapter registry" in response.text

    for path in adapter_dir.iterdir():
        s3.client.upload_file(path, BUCKET, f"{prefix}-beside/{path.name}")
    assert digest_of(server, f"{registry}-beside") == digest_of(server, "private")


def test_adapters_are_served_while_s3_is_down(replicas, proxy, registry, adapter):
    first, second = replicas
    adapter_dir = adapter()
    stored = first.upload("kept", adapter_dir).json()
    tenant = first.with_key("acme")

    def assert_serves_the_last_state():
        wait_for_s3(lambda: not is_registry_up(first), "the gauge shows the outage")
        # Each would otherwise wait for a timeout, which is longer than the client's.
        assert digest_of(first, "kept") == digest_of(tenant, "kept") == stored["digest"]
        assert "kept" in first.names()
        assert first.http.get("/is_paused").is_success and first.is_healthy()
        unknown = first.post("/v1/completions", model="perhaps-new", prompt="x")
        for response in (unknown, first.activate("perhaps-new", 1)):
            assert response.status_code == 503 and "registry is down" in response.text

    proxy.is_answering.clear()
    assert_serves_the_last_state()
    proxy.is_answering.set()
    wait_for_s3(lambda: is_registry_up(first), "the gauge shows its end")

    assert first.post("/pause").is_success
    proxy.is_cut_off = True
    assert "this replica has resumed" in first.post("/resume").text
    assert_serves_the_last_state()
    for response in [
        first.upload("kept", adapter_dir),
        tenant.upload("kept", adapter_dir),
        first.activate("kept", 1),
        first.load("loaded", adapter_dir),
        first.http.delete(route("kept")),
        first.http.delete(route("perhaps-new")),
        first.post("/pause"),
    ]:
        assert response.status_code == 503 and "connection to S3" in response.text, response.text
        assert registry.rsplit("/", 1)[1] not in response.text and proxy.url not in response.text
    proxy.is_cut_off = False
    # The resume reaches the other replica as soon as it can.
    assert digest_of(second, "kept") == stored["digest"]


def test_a_flood_of_is_paused_shares_its_reads(replicas, proxy, monkeypatch):
    """A pause and a resume would otherwise wait for one read for each of those requests."""
    tenant = replicas[0].with_key("acme")

    def has_recovered():
        tenant.names()  # This scans the registry, which may otherwise not be due for a minute.
        return is_registry_up(replicas[0])

    wait_for_s3(has_recovered, "the replica reads from S3")
    reads = []

    def read_slowly(path):
        if "/pauses/" in path:
            reads.append(path)
            time.sleep(0.3)

    monkeypatch.setattr(proxy, "on_request", read_slowly)
    with ThreadPoolExecutor(64) as pool:
        assert all(
            response.is_success for response in pool.map(tenant.http.get, ["/is_paused"] * 64)
        )
    assert 0 < len(reads) < 64


def test_a_new_replica_has_the_uploads_and_joins_a_pause(
    replicas, launch, llama, s3, proxy, registry, adapter, tmp_path, monkeypatch
):
    first, second = replicas
    stored = first.upload("early", adapter()).json()
    assert second.post("/pause").is_success
    profiles = tmp_path / "credentials"
    profiles.write_text("[team]\naws_access_key_id=dummy\naws_secret_access_key=dummy")
    env = {"AWS_SHARED_CREDENTIALS_FILE": str(profiles), "AWS_PROFILE": "team"}
    env |= {"LORABAY_REGISTRY_GRACE_S": str(GRACE_S)}

    def is_confirmed():
        key = registry.removeprefix(f"s3://{BUCKET}/") + "/pauses/current.json"
        pauses = json.load(s3.client.get_object(Bucket=BUCKET, Key=key)["Body"])
        return all(pause["confirmed"] for pause in pauses)

    def hold_until_confirmed(path):
        """The new replica would wait only two seconds for a running one to confirm the pause."""
        if "/pauses/" in path:
            wait_for_s3(is_confirmed, "the second replica confirms the pause")

    with monkeypatch.context() as patch:
        patch.setattr(proxy, "on_request", hold_until_confirmed)
        env = proxy.environment | NO_CREDENTIALS | env
        new = launch(llama, "--adapter-registry", registry, env=env)
    assert new.log.index("Pausing") < new.log.index("Ready at")
    assert new.post("/resume").is_success
    assert digest_of(first, "early") == digest_of(new, "early") == stored["digest"]

    def num_requests():
        rows = first.http.get("/usage").json()["usage"]
        return sum(row["requests"] for row in rows if row["adapter"] == "early")

    wait_until(lambda: num_requests() == 2, "usage adds up both replicas", interval=0.2)


def test_a_store_that_cannot_keep_a_registry_is_refused_at_start(llama, s3, tmp_path):
    def refusal(registry, env, *flags):
        run = lorabay(
            "serve",
            "--model-id",
            llama,
            "--port",
            0,
            "--adapter-registry",
            registry,
            *flags,
            env=env,
        )
        assert run.returncode != 0 and "secret" not in run.stderr
        return run.stderr

    registry = s3.new_registry()
    certificate = make_certificate(tmp_path / "s3.pem")
    with S3Proxy(s3.url, certificate) as proxy:
        assert "certificate is not trusted" in refusal(registry, proxy.environment)
        for condition in ("If-Match", "If-None-Match"):
            proxy.ignored_condition = condition
            message = refusal(registry, proxy.environment | {"AWS_CA_BUNDLE": str(certificate)})
            assert f"must support conditional writes: it ignores {condition}" in message
    assert not s3.keys(registry)
    wrong_key = s3.environment | {"AWS_SECRET_ACCESS_KEY": "secret"}
    assert "SignatureDoesNotMatch" in refusal(registry, wrong_key)
    assert "S3 cannot be reached" in refusal(registry, {})
    assert "no AWS credentials" in refusal(registry, s3.environment | NO_CREDENTIALS)
    assert "gs:// is not supported" in refusal("gs://user:secret@bucket", {})
    assert "lies within" in refusal(
        registry, s3.environment, "--adapter-dir", f"{registry}/uploads"
    )
