"""Names: given at start, changed while serving, and shared through a registry."""

import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path

import httpx
import pytest

from harness.adapters import edit_config
from harness.reference import assert_same_output
from harness.server import concurrently, lorabay, wait_until

PROMPT = "the quick brown fox jumps over the lazy dog, " * 20  # long enough for the prefix cache


def assert_serves(server, name, folder):
    uncached = server.generate(PROMPT, folder, decoder_input_details=True)
    assert_same_output(server.generate(PROMPT, name), uncached)


def error(response):
    return response.status_code, response.json()["error"]["type"]


def test_load_and_unload_answer_as_vllm_does(server, llama, adapter):
    folder = adapter()
    assert server.load("a/b c", folder).text == "Success: LoRA adapter 'a/b c' added successfully."
    assert_serves(server, "a/b c", folder)
    base, *cards = server.http.get("/v1/models").json()["data"]
    [card] = [card for card in cards if card["id"] == "a/b c"]
    assert (base["id"], card["root"], card["parent"]) == (str(llama), str(folder), str(llama))

    for name, path in (("a/b c", folder), ("", folder), ("empty", ""), (str(llama), folder)):
        assert error(server.load(name, path)) == (400, "InvalidUserInput")
    absent = server.load("absent", "./nothing")
    assert error(absent) == (404, "NotFoundError") and "'./nothing'" in absent.text
    assert server.openai.models.retrieve("a/b c").root == str(folder)
    assert server.http.get(f"/v1/models/{llama}").json() == base
    assert error(server.http.get("/v1/models/absent")) == (404, "NotFoundError")
    assert server.unload("a/b c").text == "Success: LoRA adapter 'a/b c' removed successfully."
    assert error(server.unload("a/b c")) == (404, "NotFoundError")
    assert server.try_generate(PROMPT, "a/b c").status_code == 424
    assert not {"a/b c", "absent"} & set(server.names())


def test_of_simultaneous_loads_of_one_name_one_wins(server, adapter):
    folders = [adapter(name) for name in "abcd"]
    won = [r.is_success for r in concurrently(lambda f: server.load("raced", f), folders)]
    assert sum(won) == 1
    assert_serves(server, "raced", folders[won.index(True)])


@pytest.mark.parametrize("change", ["weights", "alpha"])
def test_an_update_in_place_reaches_a_cached_prompt(server, adapter, tmp_path, change):
    folder = adapter()
    assert server.load(change, folder).is_success
    before = server.generate(PROMPT, change)
    adapter(seed=1) if change == "weights" else edit_config(folder, lora_alpha=24)
    assert_same_output(server.generate(PROMPT, change), before)
    assert server.load(change, folder, load_inplace=True).is_success
    assert_serves(server, change, shutil.copytree(folder, tmp_path / "fresh"))
    assert server.generate(PROMPT, change)["details"]["tokens"] != before["details"]["tokens"]


def test_running_requests_finish_on_the_weights_they_began_with(server, adapter):
    old, new = adapter("old"), adapter("new")
    assert server.load("live", old).is_success
    with server.stream(PROMPT, "live", max_new_tokens=3500) as events:
        assert server.load("live", new, load_inplace=True).is_success
        assert_serves(server, "live", new)
        assert server.unload("live").is_success
        assert server.adapter("live")["running"] == 1
        *_, last = events
    assert (
        last["generated_text"]
        == server.generate(PROMPT, old, max_new_tokens=3500)["generated_text"]
    )
    assert not server.adapter("live")


def test_a_failed_update_leaves_the_old_weights_serving(server, adapter):
    folder = adapter()
    assert server.load("sturdy", folder).is_success
    before = server.generate(PROMPT, "sturdy")
    (folder / "adapter_model.safetensors").write_bytes(b"half written")
    assert error(server.load("sturdy", folder, load_inplace=True)) == (400, "BadRequestError")
    assert_same_output(server.generate(PROMPT, "sturdy"), before)
    assert [entry["id"] for entry in server.status()["adapters"]].count("sturdy") == 1


def test_each_version_is_read_once(server, hub, adapter):
    for version in (1, 2):
        id = hub.publish("acme/versions", adapter(seed=version))
        assert server.load("versions", id, load_inplace=True).is_success
        concurrently(lambda _: server.generate(PROMPT, "versions", max_new_tokens=100), range(4))
        assert hub.downloads[id, "adapter_model.safetensors"] == version


def test_a_catalog_is_read_as_far_as_host_memory_has_room(launch, llama, adapter, tmp_path):
    folders = {name: adapter(f"catalog/{name}") for name in "abcdefghijkl"}
    (folders["b"] / "adapter_config.json").write_text("{")
    server = launch(
        llama, "--adapter-catalog", tmp_path / "catalog", "--adapter-host-memory", "260kB"
    )
    assert server.names() == list(folders)
    assert "Adapter 'b' cannot be served: adapter_config.json" in server.log
    assert [server.adapter(name).get("state") for name in "acdl"] == ["host", "host", "host", None]
    assert server.status()["used_bytes"] == 0
    for name in "al":
        assert_serves(server, name, folders[name])
    assert server.try_generate(PROMPT, "b").status_code == 424


def test_names_from_flags_and_a_catalog_file_work_together(launch, llama, hub, adapter, tmp_path):
    a, b, c = (adapter(name) for name in "abc")
    entries = {"beside": "a", "remote": hub.publish("acme/listed", b)}
    content = ("\ufeff" + json.dumps(entries, indent=1).replace("\n", "\r\n\r\n")).encode()
    (catalog := tmp_path / "catalog.json").write_bytes(content)
    vllm = json.dumps({"name": "json", "path": str(c), "base_model_name": "ignored"})
    server = launch(llama, "--adapter-catalog", catalog, "--lora-modules", f"flag={c}", vllm)
    for name, folder in {"beside": a, "remote": b, "flag": c, "json": c}.items():
        assert server.adapter(name)["state"] == "host"
        assert_serves(server, name, folder)
    assert server.unload("beside").is_success and catalog.read_bytes() == content


@pytest.fixture(scope="module")
def replicas(start, llama, tmp_path_factory):
    """Two on one registry, each with room for one adapter and no lower tier."""
    registry = tmp_path_factory.mktemp("registry")
    flags = ("--max-active-adapters", 1, "--adapter-host-memory", 0, "--adapter-disk-cache", 0)
    first, second = concurrently(
        lambda _: start(llama, "--adapter-registry", registry, *flags), range(2)
    )
    with first, second:
        yield first, second, lambda name: registry / f"{sha256(name.encode()).hexdigest()}.json"


@pytest.mark.parametrize("change", ["weights", "template"])
def test_a_name_changes_only_by_a_load(replicas, adapter, change):
    (first, second, _), folder = replicas, adapter()
    assert first.load(change, folder).is_success
    before = first.generate(PROMPT, change)
    adapter(seed=1) if change == "weights" else (folder / "chat_template.jinja").write_text("new")
    assert_same_output(first.generate(PROMPT, change), before)
    first.generate(PROMPT, adapter("evictor"))
    for server in (first, second):
        assert "changed since it was loaded" in server.try_generate(PROMPT, change).json()["error"]
    assert second.load(change, folder, load_inplace=True).is_success
    assert_serves(first, change, folder)


def test_a_name_on_the_hub_keeps_its_commit(replicas, hub, adapter):
    (first, second, _), old = replicas, adapter("old")
    assert first.load("moving", hub.publish("acme/moving", old)).is_success
    hub.publish("acme/moving", adapter("new"))
    assert_serves(second, "moving", old)


def test_a_record_without_a_hash_gets_that_of_its_first_read(replicas, adapter):
    (first, second, file_of), folder = replicas, adapter()
    record = {"format_version": 1, "name": "early", "path": str(folder), "version": 7}
    file_of("early").write_text(json.dumps(record))
    assert_serves(first, "early", folder)
    # Registries keep this, so no release may compute it otherwise.
    listing = subprocess.check_output("sha256sum adapter_*", shell=True, cwd=folder)
    stored = json.loads(file_of("early").read_text())
    assert stored == record | {"sha256": sha256(listing).hexdigest()}
    adapter(seed=1)
    assert second.try_generate(PROMPT, "early").status_code == 424


def test_a_hash_from_before_config_json_was_read_still_holds(replicas, adapter):
    (first, _, file_of), folder = replicas, adapter()
    (folder / "config.json").write_text("{}")
    listing = subprocess.check_output("sha256sum adapter_*", shell=True, cwd=folder)
    record = {"format_version": 1, "name": "older", "path": str(folder), "version": 1}
    file_of("older").write_text(json.dumps(record | {"sha256": sha256(listing).hexdigest()}))
    assert_serves(first, "older", folder)


def test_a_load_or_an_unload_replaces_a_damaged_record(replicas, adapter):
    (first, second, file_of), folder = replicas, adapter()
    file_of("damaged").write_text("")
    assert "restore that file" in first.try_generate(PROMPT, "damaged").json()["error"]
    assert first.load("damaged", folder).is_success
    assert_serves(second, "damaged", folder)
    file_of("damaged").write_text('{"format_version": 1, "na')
    assert second.unload("damaged").is_success
    assert "No adapter found" in first.try_generate(PROMPT, "damaged").json()["error"]


def test_of_two_replicas_that_load_one_name_one_is_refused(replicas, adapter):
    folder = adapter()
    for name in (f"both-{number}" for number in range(40)):
        replies = concurrently(lambda server, name=name: server.load(name, folder), replicas[:2])
        assert sorted(reply.status_code for reply in replies) == [200, 400]


def test_a_registry_reaches_replicas_and_outlives_restarts(launch, llama, adapter, tmp_path):
    old, new = adapter("old"), adapter("new")
    flags = ("--adapter-registry", tmp_path / "registry", "--lora-modules", f"at-start={old}")
    first, second = concurrently(lambda _: launch(llama, *flags), range(2))
    assert first.load("../odd name", old).is_success
    assert_serves(second, "../odd name", old)
    assert error(second.load("../odd name", new)) == (400, "InvalidUserInput")
    assert second.load("../odd name", new, load_inplace=True).is_success
    assert_serves(first, "../odd name", new)

    assert first.unload("at-start").is_success
    wait_until(lambda: not second.adapter("at-start"), "the other replica frees it unasked")
    first.stop()
    restarted = launch(llama, *flags)
    assert restarted.names() == second.names() == ["../odd name"]
    assert_serves(restarted, "../odd name", new)


def test_a_kill_loses_no_acknowledged_load(launch, llama, adapter, tmp_path):
    flags, folder, acknowledged = ("--adapter-registry", tmp_path / "registry"), adapter(), []
    server, numbers = launch(llama, *flags), count()

    def keep_loading():
        with suppress(httpx.TransportError):
            while server.load(name := f"name-{next(numbers)}", folder).is_success:
                acknowledged.append(name)

    with ThreadPoolExecutor() as pool:
        for _ in range(4):
            pool.submit(keep_loading)
        wait_until(lambda: len(acknowledged) > 40, "some loads are acknowledged")
        server.stop(signal.SIGKILL)
    (tmp_path / "registry" / ".tmpCutOff").write_text('{"format_version": 1, "na')
    restarted = launch(llama, *flags)
    assert set(acknowledged) <= set(restarted.names()) and "WARN" not in restarted.log


def test_registry_files_of_format_1_are_read_and_later_ones_named(
    launch, llama, hub, adapter, tmp_path
):
    """The first release wrote that directory."""
    registry = shutil.copytree(
        Path(__file__).parent / "data/registry-format-1", tmp_path / "registry"
    )
    folder, second = adapter("first"), adapter("second")
    hub.publish("acme/registered", second)
    flags = ("--adapter-registry", registry, "--lora-modules", f"unloaded={folder}")
    server = launch(llama, *flags, cwd=tmp_path)
    expected = {"acme/légal chat": second, "remote": second, "sql": folder, "sql@2": second}
    assert server.names() == list(expected)
    for name, source in expected.items():
        assert_serves(server, name, source)
    assert {json.loads(path.read_text())["format_version"] for path in registry.glob("*.json")} == {
        1
    }
    # An upload can take over a name, and changes the meaning of no other.
    assert all(server.upload("sql", folder).is_success for _ in range(2))
    assert_serves(server, "sql@2", second)

    path = registry / f"{sha256(b'remote').hexdigest()}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    assert "format version 3" in server.try_generate(PROMPT, "remote").json()["error"]

    shutil.rmtree(registry)
    assert server.load("unstored", folder).status_code == 503
    assert server.try_generate(PROMPT, "unstored").status_code == 424


def test_the_commands_manage_a_server(server, adapter, tmp_path):
    def run(*arguments):
        return lorabay("adapters", *arguments, "--url", server.url, cwd=tmp_path)

    name = "[bold]:smile:"
    adapter("relative", r=6)
    assert run("load", name, "relative").returncode == 0
    refused = run("load", name, "relative")
    assert refused.returncode == 1 and "already been loaded" in refused.stderr
    assert run("load", name, "relative", "--replace").returncode == 0
    [row] = [line.split() for line in run("list").stdout.splitlines() if name in line]
    assert row[:2] == ["host", "6"]
    assert run("unload", name).returncode == 0
    assert name not in [
        entry["id"] for entry in json.loads(run("list", "--json").stdout)["adapters"]
    ]


def test_check_agrees_with_the_server(server, llama, adapter):
    folder = adapter(use_dora=True)
    server.generate(PROMPT, folder)
    entry, result = (
        server.adapter(folder),
        lorabay("adapters", "check", folder, "--model-id", llama),
    )
    assert f" {entry['bytes']} bytes" in result.stdout and entry["digest"] in result.stdout
    (folder / "tokenizer.json").write_text("{}")
    result = lorabay("adapters", "check", folder, "--model-id", llama)
    assert result.returncode == 1 and "tokenizer.json is malformed" in result.stderr
