"""Uploads and their versions."""

import json
import os
import signal
import socket
from contextlib import contextmanager

import pytest

from harness.adapters import edit_config
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.server import concurrently, lorabay, route, wait_until

PROMPT = "the quick brown fox jumps over the lazy dog, " * 20  # long enough for the prefix cache
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FORM = {"Content-Type": "multipart/form-data; boundary=x"}
PART = b'--x\r\nContent-Disposition: form-data; name="adapter_model.safetensors"\r\n\r\n'


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    return tmp_path_factory.mktemp("registry")


@pytest.fixture(scope="module")
def replicas(start, llama, registry):
    flags = ("--adapter-registry", registry, "--max-adapter-versions", 3)
    flags += ("--max-adapter-size", "3MB", "--max-adapter-config-size", "20kB")
    first, second = concurrently(lambda _: start(llama, *flags), range(2))
    with first, second:
        yield first, second


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_serves(server, name, folder, version):
    response = server.try_generate(PROMPT, name)
    assert (
        response.json()["adapter_version"] == int(response.headers["x-adapter-version"]) == version
    )
    assert_same_output(response.json(), server.generate(PROMPT, folder, decoder_input_details=True))


@contextmanager
def half_an_upload(server, name, folder):
    """Lasts from when a part of it is on disk."""
    before, url = set(folder.rglob(WEIGHTS)), server.http.base_url
    with socket.create_connection((url.host, url.port)) as connection:
        head = f"PUT {route(name)} HTTP/1.1\r\nHost: x\r\nContent-Length: 2500000\r\n"
        head += f"Content-Type: {FORM['Content-Type']}\r\n\r\n"
        connection.sendall(head.encode() + PART + bytes(1_500_000))
        wait_until(lambda: set(folder.rglob(WEIGHTS)) - before, "the upload has begun")
        yield


def test_an_upload_is_served_as_peft_computes_it_and_replies_name_it(server, llama, adapter):
    folder = adapter(use_dora=True)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    stored = server.upload("team/sql é", folder).json()
    digest = server.try_generate("x", folder).headers["x-adapter-digest"]
    assert stored == {"name": "team/sql é", "version": 1, "digest": digest}
    reply = server.generate(PROMPT, "team/sql é", decoder_input_details=True)
    assert difference(reply, load_peft(llama, folder)) < TOLERANCE

    chat = server.chat([{"role": "user", "content": "x"}], "team/sql é@1", max_tokens=1)
    assert chat["usage"]["prompt_tokens"] == 1
    chunks = server.openai.completions.create(model="team/sql é", prompt="x", stream=True)
    with server.stream("x", "team/sql é") as events:
        replies = [reply, chat, *events, *(chunk.model_dump() for chunk in chunks)]
    assert {(each["adapter_version"], each["adapter_digest"]) for each in replies} == {(1, digest)}
    merged = server.generate("x", merged_adapters={"ids": [str(adapter("plain"))] * 2})
    assert not any(key.startswith("adapter_") for key in merged)
    assert "team/sql é" in server.names()
    assert server.openai.models.retrieve("team/sql é@1").root == "team/sql é"


def test_versions_are_named_rolled_back_and_pruned_on_every_replica(replicas, registry, adapter):
    (first, second), before = replicas, set(registry.rglob(WEIGHTS))
    folders = [None, *(adapter(str(number)) for number in range(1, 6))]
    for number in (1, 2, 3):
        assert replicas[number % 2].upload("sql", folders[number]).json()["version"] == number
        assert_serves(replicas[1 - number % 2], "sql", folders[number], number)
    assert_serves(second, "sql@2", folders[2], 2)
    merged = second.generate(PROMPT, merged_adapters={"ids": ["sql@1", str(folders[4]), "sql"]})
    assert merged["adapter_versions"] == [1, None, 3]
    plain = {"ids": [str(folders[number]) for number in (1, 4, 3)]}
    assert_same_output(merged, second.generate(PROMPT, merged_adapters=plain))

    assert first.activate("sql", 1).json()["current"] == 1
    assert_serves(second, "sql", folders[1], 1)
    assert second.upload("sql", folders[4]).is_success and first.versions("sql") == (4, [1, 3, 4])
    assert "no version 2, but only 1, 3, 4" in first.try_generate("x", "sql@2").json()["error"]
    assert [first.activate("sql", number).status_code for number in (2, -1)] == [404, 400]
    assert [first.http.delete(route(f"sql@{n}")).status_code for n in (4, 3, 3)] == [400, 200, 404]
    assert first.unload("sql").status_code == 400
    assert first.load("sql", folders[5], load_inplace=True).status_code == 400
    assert len(set(registry.rglob(WEIGHTS)) - before) == 2

    assert [each.http.delete(route("sql")).status_code for each in replicas] == [200, 404]
    assert second.try_generate("x", "sql@1").status_code == 424 and "sql" not in second.names()
    assert second.http.get(route("sql")).status_code == 404
    assert set(registry.rglob(WEIGHTS)) == before
    wait_until(lambda: not any(each.adapter("sql") for each in replicas), "every tier is free")


def test_simultaneous_uploads_each_get_a_version(replicas, adapter):
    folders = [adapter(str(number)) for number in range(3)]
    stored = concurrently(lambda n: replicas[n % 2].upload("raced", folders[n]).json(), range(3))
    assert replicas[0].versions("raced") == (3, [1, 2, 3])
    for folder, each in zip(folders, stored, strict=True):
        assert_serves(replicas[0], f"raced@{each['version']}", folder, each["version"])


def test_a_bad_upload_names_its_cause_and_leaves_nothing(replicas, registry, adapter):
    (server, _), good = replicas, adapter("good")
    assert server.upload("kept", good).is_success
    before, (config, weights) = (
        files(registry),
        ((good / f).read_bytes() for f in (CONFIG, WEIGHTS)),
    )
    ia3 = (edit_config(adapter("other"), peft_type="IA3") / CONFIG).read_bytes()

    def send(*parts, name="kept"):
        return server.http.put(route(name), files=[(file, ("file", data)) for file, data in parts])

    def send_raw(content, headers=FORM):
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
        (413, "--max-adapter-size", send(("optimizer.pt", bytes(3_000_001)))),
        (413, "--max-adapter-config-size", send((CONFIG, bytes(20_001)))),
        (413, "longer than", send_raw(bytes(20_000_000))),
        (413, "1024 parts", send(*[("README.md", b"")] * 1025)),
        (400, "in no part", send_raw(iter([bytes(100_000)] * 60))),
        (400, "cut off", send_raw(PART + weights)),
        (400, "multipart/form-data", send_raw(weights, {})),
    ]:
        assert response.status_code == status and cause in response.text, response.text
        assert str(registry) not in response.text
    assert files(registry) == before

    with half_an_upload(server, "kept", registry):
        assert_serves(server, "kept", good, 1)
    wait_until(lambda: files(registry) == before, "the cut-off upload is gone")
    assert [each["id"] for each in server.status()["adapters"]].count("kept") == 1


def test_a_running_request_keeps_its_version_even_through_a_restart(launch, llama, adapter):
    server, old = launch(llama, "--max-adapter-versions", 1), adapter("old")
    expected = server.generate("x", old, max_new_tokens=2000)
    assert server.upload("live", old).is_success
    with server.stream("x", "live", max_new_tokens=2000) as stream:
        events = [next(stream)]
        assert server.post("/pause").is_success
        assert server.upload("live", adapter("new")).is_success
        assert (
            server.versions("live") == (2, [2]) and len(list(server.data_home.rglob(WEIGHTS))) == 2
        )
        server.shard().kill()
        assert server.post("/resume").is_success
        events += stream
    assert {event["adapter_version"] for event in events} == {1}
    assert_same_output({"details": {"tokens": [event["token"] for event in events]}}, expected)
    wait_until(lambda: len(list(server.data_home.rglob(WEIGHTS))) == 1, "the old files are gone")
    assert server.generate("x", "live")["adapter_version"] == 2


def test_an_acknowledged_upload_outlives_a_kill_and_keeps_a_pin(launch, llama, adapter, tmp_path):
    registry, folders = tmp_path / "registry", [adapter(name) for name in "abc"]
    flags = ("--adapter-registry", registry, "--lora-modules", f"sql={folders[0]}")
    flags += ("--preloaded-adapter-ids", "sql")

    def pinned(server):
        return [each["digest"] for each in server.status()["adapters"] if each["pinned"]]

    server = launch(llama, *flags)
    digests = [server.upload("sql", folder).json()["digest"] for folder in folders[1:]]
    assert pinned(server) == digests[1:]
    assert server.activate("sql", 1).is_success and pinned(server) == digests[:1]
    with half_an_upload(server, "sql", registry):
        server.stop(signal.SIGKILL)
    (foreign := registry / "uploads/checkpoint-500").mkdir()
    server = launch(llama, *flags)
    assert server.versions("sql") == (1, [1, 2]) and pinned(server) == digests[:1]
    assert_serves(server, "sql", folders[1], 1)
    wait_until(lambda: len(list(registry.rglob(WEIGHTS))) == 2, "the cut-off upload is swept")

    # A version whose files were tampered with is neither served nor rolled back to.
    second = (folders[2] / WEIGHTS).read_bytes()
    [stored] = [path for path in registry.rglob(WEIGHTS) if path.read_bytes() == second]
    os.replace(folders[0] / WEIGHTS, stored)
    assert server.activate("sql", 2).status_code == 503 and server.versions("sql")[0] == 1
    assert foreign.exists()


def test_the_commands_push_and_roll_back(server, adapter, tmp_path):
    def run(*arguments):
        return lorabay("adapters", *arguments, "--url", server.url)

    first, second = adapter("checkpoint-1"), adapter("checkpoint-2")
    (second / "additional_chat_templates").mkdir()
    (second / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    assert "checkpoint-2, checkpoint-1" in run("push", "a/cli", tmp_path).stderr
    pushed = [run("push", "a/cli", folder) for folder in (first, second)]
    assert "a/cli is at version 2" in pushed[1].stdout and "100%" in pushed[1].stderr
    assert list(server.data_home.rglob("additional_chat_templates/tool_use.jinja"))
    assert run("rollback", "a/cli").stdout == "a/cli is at version 1\n"
    assert_serves(server, "a/cli", first, 1)
    assert run("rollback", "a/cli").stderr == "error: a/cli has no version before 1\n"
    _, *rows = map(str.split, run("versions", "a/cli").stdout.splitlines())
    assert [(row[0], row[-1] == "current") for row in rows] == [("1", True), ("2", False)]
    assert run("rollback", "a/cli", 2).returncode == 0
    assert json.loads(run("versions", "a/cli", "--json").stdout)["current"] == 2
    assert run("delete", "a/cli").returncode == 0 and "a/cli" not in server.names()
