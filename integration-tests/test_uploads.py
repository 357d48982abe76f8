"""Tests adapter uploads and their versions."""

import json
import os
import signal
import socket
from contextlib import ExitStack, contextmanager

import pytest

from harness.adapters import edit_config
from harness.faults import Faults
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.server import concurrently, lorabay, response_of_stream, route, wait_until

PROMPT = "the quick brown fox jumps over the lazy dog, " * 20  # Long enough to be cached.
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=x"}
PART_HEADER = b'--x\r\nContent-Disposition: form-data; name="adapter_model.safetensors"\r\n\r\n'


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    return tmp_path_factory.mktemp("registry")


@pytest.fixture(scope="module")
def replicas(start, llama, registry):
    """Two servers on one registry, with low limits on versions and sizes."""
    flags = ("--adapter-registry", registry, "--max-adapter-versions", 3)
    flags += ("--max-adapter-size", "3MB", "--max-adapter-config-size", "20kB")
    first, second = concurrently(lambda _: start(llama, *flags), range(2))
    with first, second:
        yield first, second


def snapshot(directory):
    """Returns every path under a registry, each file with its content.

    It leaves usage out, which is written at intervals."""
    paths = [path for path in directory.rglob("*") if not path.is_relative_to(directory / "usage")]
    return {path: path.is_file() and path.read_bytes() for path in paths}


def assert_serves(server, name, adapter_dir, version):
    response = server.try_generate(PROMPT, name)
    assert response.json()["adapter_version"] == version
    assert int(response.headers["x-adapter-version"]) == version
    expected = server.generate(PROMPT, adapter_dir, decoder_input_details=True)
    assert_same_output(response.json(), expected)


@contextmanager
def partial_upload(server, name, registry):
    """Sends half of an upload, and runs the block once its file has appeared on disk."""
    before = set(registry.rglob(WEIGHTS))
    url = server.http.base_url
    with socket.create_connection((url.host, url.port)) as connection:
        head = f"PUT {route(name)} HTTP/1.1\r\nHost: x\r\nContent-Length: 2500000\r\n"
        head += f"Content-Type: {FORM_HEADERS['Content-Type']}\r\n\r\n"
        connection.sendall(head.encode() + PART_HEADER + bytes(1_500_000))
        wait_until(lambda: set(registry.rglob(WEIGHTS)) - before, "the upload has begun")
        yield


def test_an_upload_matches_peft_and_responses_report_its_version(server, llama, adapter):
    adapter_dir = adapter(use_dora=True)
    (adapter_dir / "chat_template.jinja").write_text("{{ messages[0].content }}")
    stored = server.upload("team/sql é", adapter_dir).json()
    digest = server.try_generate("x", adapter_dir).headers["x-adapter-digest"]
    assert stored == {"name": "team/sql é", "version": 1, "digest": digest}
    response = server.generate(PROMPT, "team/sql é", decoder_input_details=True)
    assert difference(response, load_peft(llama, adapter_dir)) < TOLERANCE

    chat = server.chat([{"role": "user", "content": "x"}], "team/sql é@1", max_tokens=1)
    assert chat["usage"]["prompt_tokens"] == 1
    chunks = server.openai.completions.create(model="team/sql é", prompt="x", stream=True)
    with server.stream("x", "team/sql é") as events:
        responses = [response, chat, *events, *(chunk.model_dump() for chunk in chunks)]
    assert {(body["adapter_version"], body["adapter_digest"]) for body in responses} == {
        (1, digest)
    }
    merged = server.generate("x", merged_adapters={"ids": [str(adapter("plain"))] * 2})
    assert not any(key.startswith("adapter_") for key in merged)
    assert "team/sql é" in server.names()
    assert server.openai.models.retrieve("team/sql é@1").root == "team/sql é"


def test_versions_are_selected_rolled_back_and_pruned_on_every_replica(replicas, registry, adapter):
    first, second = replicas
    before = set(registry.rglob(WEIGHTS))
    adapter_dirs = [None, *(adapter(str(number)) for number in range(1, 6))]
    for number in (1, 2, 3):
        writer = replicas[number % 2]
        reader = replicas[1 - number % 2]
        assert writer.upload("sql", adapter_dirs[number]).json()["version"] == number
        assert_serves(reader, "sql", adapter_dirs[number], number)
    assert_serves(second, "sql@2", adapter_dirs[2], 2)
    merged = second.generate(
        PROMPT, merged_adapters={"ids": ["sql@1", str(adapter_dirs[4]), "sql"]}
    )
    assert merged["adapter_versions"] == [1, None, 3]
    plain = {"ids": [str(adapter_dirs[number]) for number in (1, 4, 3)]}
    assert_same_output(merged, second.generate(PROMPT, merged_adapters=plain))

    assert first.activate("sql", 1).json()["current"] == 1
    assert_serves(second, "sql", adapter_dirs[1], 1)
    assert second.upload("sql", adapter_dirs[4]).is_success
    assert first.versions("sql") == (4, [1, 3, 4])
    assert "no version 2, but only 1, 3, 4" in first.try_generate("x", "sql@2").json()["error"]
    assert [first.activate("sql", number).status_code for number in (2, -1)] == [404, 400]
    assert first.http.delete(route("sql@4")).status_code == 400  # The current version.
    assert first.http.delete(route("sql@3")).status_code == 200
    assert first.http.delete(route("sql@3")).status_code == 404
    assert first.unload("sql").status_code == 400
    assert first.load("sql", adapter_dirs[5], load_inplace=True).status_code == 400
    wait_until(lambda: len(set(registry.rglob(WEIGHTS)) - before) == 2, "unused files are gone")

    assert [replica.http.delete(route("sql")).status_code for replica in replicas] == [200, 404]
    assert second.try_generate("x", "sql@1").status_code == 424
    assert "sql" not in second.names()
    assert second.http.get(route("sql")).status_code == 404
    wait_until(lambda: set(registry.rglob(WEIGHTS)) == before, "all files are gone")
    wait_until(
        lambda: not any(replica.adapter("sql") for replica in replicas), "every tier is free"
    )


def test_concurrent_uploads_get_distinct_versions(replicas, adapter):
    adapter_dirs = [adapter(str(number)) for number in range(3)]
    stored = concurrently(
        lambda n: replicas[n % 2].upload("raced", adapter_dirs[n]).json(), range(3)
    )
    assert replicas[0].versions("raced") == (3, [1, 2, 3])
    for adapter_dir, upload in zip(adapter_dirs, stored, strict=True):
        assert_serves(replicas[0], f"raced@{upload['version']}", adapter_dir, upload["version"])


def test_pause_and_resume_may_reach_different_replicas(replicas):
    first, second = replicas
    assert first.post("/pause").is_success
    wait_until(lambda: "Pausing" in second.log, "the other replica has paused")
    assert second.http.get("/is_paused").json() == {"is_paused": True}
    assert second.post("/resume").is_success
    assert first.generate("x")["details"]["generated_tokens"] == 8


def test_an_invalid_upload_is_rejected_and_leaves_no_file(replicas, registry, adapter):
    server, _ = replicas
    good = adapter("good")
    assert server.upload("kept", good).is_success
    before = snapshot(registry)
    config = (good / CONFIG).read_bytes()
    weights = (good / WEIGHTS).read_bytes()
    ia3 = (edit_config(adapter("other"), peft_type="IA3") / CONFIG).read_bytes()

    def send(*parts, name="kept"):
        return server.http.put(route(name), files=[(file, ("file", data)) for file, data in parts])

    def send_raw(content, headers=FORM_HEADERS):
        return server.http.put(route("kept"), content=content, headers=headers)

    for status, cause, response in [
        (400, "no part named adapter_config.json", send((WEIGHTS, weights))),
        (400, "neither adapter_model.safetensors", send((CONFIG, config))),
        (400, WEIGHTS, send((CONFIG, config), (WEIGHTS, weights[:5000]))),
        (400, "not valid JSON", send((CONFIG, b"{"), (WEIGHTS, weights))),
        (400, "IA3", send((CONFIG, ia3), (WEIGHTS, weights))),
        (400, "twice", send((CONFIG, config), (CONFIG, config))),
        (400, "within the adapter's directory", send(("../escape", b""))),
        (400, "cannot have an @", send((CONFIG, config), name="kept@2")),
        (400, "control characters", send((CONFIG, config), name="a\nb")),
        (400, "base model's name", send((CONFIG, config), name="__base_model__")),
        (413, "--max-adapter-size", send((WEIGHTS, bytes(3_000_001)))),
        (413, "--max-adapter-size", send(("adapters.safetensors", bytes(3_000_001)))),
        (413, "--max-adapter-size", send(("adapter_model.gguf", bytes(3_000_001)))),
        (413, "--max-adapter-size", send(("optimizer.pt", bytes(3_000_001)))),
        (413, "--max-adapter-config-size", send((CONFIG, bytes(20_001)))),
        (413, "longer than", send_raw(bytes(20_000_000))),
        (413, "1024 parts", send(*[("README.md", b"")] * 1025)),
        (400, "in no part", send_raw(iter([bytes(100_000)] * 60))),
        (400, "cut off", send_raw(PART_HEADER + weights)),
        (400, "multipart/form-data", send_raw(weights, {})),
    ]:
        assert response.status_code == status and cause in response.text, response.text
        assert str(registry) not in response.text
    assert snapshot(registry) == before

    with partial_upload(server, "kept", registry):
        assert_serves(server, "kept", good, 1)
    wait_until(lambda: snapshot(registry) == before, "the partial upload is gone")
    assert [entry["id"] for entry in server.status()["adapters"]].count("kept") == 1


@pytest.mark.slow
def test_a_running_request_keeps_its_version_through_a_shard_restart(
    launch, llama, adapter, tmp_path
):
    faults = Faults(tmp_path)
    server = launch(llama, "--max-adapter-versions", 1, env=faults.environment)
    old = adapter("old")
    assert server.upload("live", old).is_success
    with ExitStack() as open_streams:
        with faults.slow_steps():
            stream = open_streams.enter_context(server.stream("x", "live", max_new_tokens=1000))
            events = [next(stream)]
            assert server.post("/pause").is_success
        assert server.upload("live", adapter("new")).is_success
        assert server.versions("live") == (2, [2])
        assert len(list(server.data_home.rglob(WEIGHTS))) == 2
        server.shard().kill()
        assert server.post("/resume").is_success
        events += stream
    assert {event["adapter_version"] for event in events} == {1}
    expected = server.generate("x", old, max_new_tokens=1000)
    assert_same_output(response_of_stream(events), expected)
    wait_until(lambda: len(list(server.data_home.rglob(WEIGHTS))) == 1, "the old files are gone")
    assert server.generate("x", "live")["adapter_version"] == 2


@pytest.mark.slow
def test_an_acknowledged_upload_survives_sigkill_and_stays_pinned(launch, llama, adapter, tmp_path):
    registry = tmp_path / "registry"
    adapter_dirs = [adapter(name) for name in "abc"]
    flags = ("--adapter-registry", registry, "--lora-modules", f"sql={adapter_dirs[0]}")
    flags += ("--preloaded-adapter-ids", "sql")

    def pinned(server):
        return [entry["digest"] for entry in server.status()["adapters"] if entry["pinned"]]

    server = launch(llama, *flags)
    digests = [
        server.upload("sql", adapter_dir).json()["digest"] for adapter_dir in adapter_dirs[1:]
    ]
    assert pinned(server) == digests[1:]
    assert server.activate("sql", 1).is_success
    assert pinned(server) == digests[:1]
    assert server.upload("sql", adapter_dirs[0], activate=False).is_success
    assert server.activate("sql", 3, share=0.99).is_success
    server.generate("x", "sql")
    assert pinned(server) == digests[:1]  # Neither a staged version nor a canary takes the pin.
    assert server.activate("sql", 1).is_success
    assert server.http.delete(route("sql@3")).is_success
    with partial_upload(server, "sql", registry):
        server.stop(signal.SIGKILL)
    foreign = registry / "uploads/checkpoint-500"
    foreign.mkdir()
    server = launch(llama, *flags)
    assert server.versions("sql") == (1, [1, 2])
    assert pinned(server) == digests[:1]
    assert_serves(server, "sql", adapter_dirs[1], 1)
    wait_until(lambda: len(list(registry.rglob(WEIGHTS))) == 2, "the partial upload is swept")

    # A version whose files were tampered with is neither served nor rolled back to.
    second = (adapter_dirs[2] / WEIGHTS).read_bytes()
    [stored] = [path for path in registry.rglob(WEIGHTS) if path.read_bytes() == second]
    os.replace(adapter_dirs[0] / WEIGHTS, stored)
    assert server.activate("sql", 2).status_code == 503
    assert server.versions("sql")[0] == 1
    assert foreign.exists()


@pytest.mark.slow
def test_the_commands_push_and_roll_back(server, adapter, tmp_path):
    def run(*arguments):
        return lorabay("adapters", *arguments, "--url", server.url)

    first = adapter("checkpoint-1")
    second = adapter("checkpoint-2")
    (second / "additional_chat_templates").mkdir()
    (second / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    assert "checkpoint-2, checkpoint-1" in run("push", "a/cli", tmp_path).stderr
    pushed = [run("push", "a/cli", adapter_dir) for adapter_dir in (first, second)]
    assert "a/cli is at version 2" in pushed[1].stdout
    assert "100%" in pushed[1].stderr
    assert list(server.data_home.rglob("additional_chat_templates/tool_use.jinja"))
    assert run("rollback", "a/cli").stdout == "a/cli is at version 1\n"
    assert_serves(server, "a/cli", first, 1)
    assert run("rollback", "a/cli").stderr == "error: a/cli has no version before 1\n"
    _, *rows = map(str.split, run("versions", "a/cli").stdout.splitlines())
    assert [(row[0], row[-1] == "current") for row in rows] == [("1", True), ("2", False)]
    assert run("rollback", "a/cli", 2).returncode == 0
    assert json.loads(run("versions", "a/cli", "--json").stdout)["current"] == 2
    assert run("delete", "a/cli").returncode == 0
    assert "a/cli" not in server.names()
