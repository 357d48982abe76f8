"""Tests named adapters: set by flags, loaded while serving, and shared through a registry."""

import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest
import torch

from harness.adapters import edit_config
from harness.models import tiny_tokenizer
from harness.reference import TOLERANCE, assert_same_output, load_peft, logprobs
from harness.server import Server, concurrently, lorabay, wait_until

PROMPT = "the quick brown fox jumps over the lazy dog, " * 20  # Long enough to be cached.


def assert_serves(server, name, adapter_dir):
    """Asserts that the name gives the directory's output.

    The expected output is scored, and so reuses no block that a request for the name cached."""
    expected = server.generate(PROMPT, adapter_dir, decoder_input_details=True)
    assert_same_output(server.generate(PROMPT, name), expected)


def record_file(registry, name):
    return registry / f"{sha256(name.encode()).hexdigest()}.json"


def status_and_type(response):
    return response.status_code, response.json()["error"]["type"]


def test_load_and_unload_respond_like_vllm(server, llama, adapter):
    adapter_dir = adapter()
    assert (
        server.load("a/b c", adapter_dir).text
        == "Success: LoRA adapter 'a/b c' added successfully."
    )
    assert_serves(server, "a/b c", adapter_dir)
    base, *cards = server.http.get("/v1/models").json()["data"]
    [card] = [card for card in cards if card["id"] == "a/b c"]
    assert (base["id"], card["root"], card["parent"]) == (str(llama), str(adapter_dir), str(llama))

    for name, path in (
        ("a/b c", adapter_dir),
        ("", adapter_dir),
        ("empty", ""),
        (str(llama), adapter_dir),
    ):
        assert status_and_type(server.load(name, path)) == (400, "InvalidUserInput")
    absent = server.load("absent", "./nothing")
    assert status_and_type(absent) == (404, "NotFoundError")
    assert "'./nothing'" in absent.text
    assert server.openai.models.retrieve("a/b c").root == str(adapter_dir)
    assert server.http.get(f"/v1/models/{llama}").json() == base
    assert status_and_type(server.http.get("/v1/models/absent")) == (404, "NotFoundError")
    assert server.unload("a/b c").text == "Success: LoRA adapter 'a/b c' removed successfully."
    assert status_and_type(server.unload("a/b c")) == (404, "NotFoundError")
    assert server.try_generate(PROMPT, "a/b c").status_code == 424
    assert not {"a/b c", "absent"} & set(server.names())


def test_only_one_of_concurrent_loads_of_a_name_succeeds(server, adapter):
    adapter_dirs = [adapter(name) for name in "abcd"]
    responses = concurrently(lambda path: server.load("raced", path), adapter_dirs)
    succeeded = [response.is_success for response in responses]
    assert sum(succeeded) == 1
    assert_serves(server, "raced", adapter_dirs[succeeded.index(True)])


@pytest.mark.parametrize("change", ["weights", "alpha"])
def test_load_inplace_invalidates_the_prefix_cache(server, adapter, tmp_path, change):
    adapter_dir = adapter()
    assert server.load(change, adapter_dir).is_success
    before = server.generate(PROMPT, change)
    if change == "weights":
        adapter(seed=1)
    else:
        edit_config(adapter_dir, lora_alpha=24)
    assert_same_output(server.generate(PROMPT, change), before)
    assert server.load(change, adapter_dir, load_inplace=True).is_success
    assert_serves(server, change, shutil.copytree(adapter_dir, tmp_path / "fresh"))
    assert server.generate(PROMPT, change)["details"]["tokens"] != before["details"]["tokens"]


def test_running_requests_finish_on_the_weights_they_began_with(server, llama, adapter):
    old = adapter("old")
    new = adapter("new")
    assert server.load("live", old).is_success
    with server.stream(PROMPT, "live", max_new_tokens=3500) as events:
        assert server.load("live", new, load_inplace=True).is_success
        assert_serves(server, "live", new)
        assert server.unload("live").is_success
        assert server.adapter("live")["running"] == 1
        tokens = [event["token"] for event in events]
    ids = tiny_tokenizer().encode(PROMPT) + [token["id"] for token in tokens]
    served = torch.tensor([token["logprob"] for token in tokens])
    assert (served - logprobs(load_peft(llama, old), ids)[-3500:]).abs().max() < TOLERANCE
    assert not server.adapter("live")


def test_a_failed_update_leaves_the_old_weights_serving(server, adapter):
    adapter_dir = adapter()
    assert server.load("sturdy", adapter_dir).is_success
    before = server.generate(PROMPT, "sturdy")
    (adapter_dir / "adapter_model.safetensors").write_bytes(b"half written")
    assert status_and_type(server.load("sturdy", adapter_dir, load_inplace=True)) == (
        400,
        "BadRequestError",
    )
    assert_same_output(server.generate(PROMPT, "sturdy"), before)
    assert [entry["id"] for entry in server.status()["adapters"]].count("sturdy") == 1


def test_each_loaded_version_is_downloaded_once(server, hub, adapter):
    for version in (1, 2):
        adapter_id = hub.publish("acme/versions", adapter(seed=version))
        assert server.load("versions", adapter_id, load_inplace=True).is_success
        concurrently(lambda _: server.generate(PROMPT, "versions", max_new_tokens=100), range(4))
        assert hub.downloads[adapter_id, "adapter_model.safetensors"] == version


@pytest.mark.slow
def test_a_catalog_is_preloaded_until_host_memory_is_full(launch, llama, adapter, tmp_path):
    adapter_dirs = {name: adapter(f"catalog/{name}") for name in "abcdefghijkl"}
    (adapter_dirs["b"] / "adapter_config.json").write_text("{")
    server = launch(
        llama, "--adapter-catalog", tmp_path / "catalog", "--adapter-host-memory", "260kB"
    )
    assert server.names() == list(adapter_dirs)
    wait_until(lambda: "of 12 named adapters" in server.log, "the catalog is preloaded")
    assert "Adapter 'b' cannot be served: adapter_config.json" in server.log
    assert [server.adapter(name).get("state") for name in "acdl"] == ["host", "host", "host", None]
    assert server.status()["used_bytes"] == 0
    for name in "al":
        assert_serves(server, name, adapter_dirs[name])
    assert server.try_generate(PROMPT, "b").status_code == 424


@pytest.mark.slow
def test_names_from_flags_and_a_catalog_file_work_together(launch, llama, hub, adapter, tmp_path):
    a, b, c = (adapter(name) for name in "abc")
    entries = {"beside": "a", "remote": hub.publish("acme/listed", b)}
    content = ("\ufeff" + json.dumps(entries, indent=1).replace("\n", "\r\n\r\n")).encode()
    catalog = tmp_path / "catalog.json"
    catalog.write_bytes(content)
    vllm = json.dumps({"name": "json", "path": str(c), "base_model_name": "ignored"})
    server = launch(llama, "--adapter-catalog", catalog, "--lora-modules", f"flag={c}", vllm)
    wait_until(lambda: "Preloaded 2 of 2" in server.log, "the catalog is preloaded")
    for name, adapter_dir in {"beside": a, "remote": b, "flag": c, "json": c}.items():
        assert server.adapter(name)["state"] == "host"
        assert_serves(server, name, adapter_dir)
    assert server.unload("beside").is_success
    assert catalog.read_bytes() == content


class Replicas(NamedTuple):
    first: Server
    second: Server
    registry: Path


@pytest.fixture(scope="module")
def replicas(start, llama, tmp_path_factory):
    """Two servers on one registry. Each has one adapter slot, and no host or disk cache."""
    registry = tmp_path_factory.mktemp("registry")
    flags = ("--max-active-adapters", 1, "--adapter-host-memory", 0, "--adapter-disk-cache", 0)
    first, second = concurrently(
        lambda _: start(llama, "--adapter-registry", registry, *flags), range(2)
    )
    with first, second:
        yield Replicas(first, second, registry)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["weights", "template"])
def test_a_name_does_not_follow_changed_files_until_it_is_reloaded(replicas, adapter, change):
    first, second, _ = replicas
    adapter_dir = adapter()
    assert first.load(change, adapter_dir).is_success
    before = first.generate(PROMPT, change)
    if change == "weights":
        adapter(seed=1)
    else:
        (adapter_dir / "chat_template.jinja").write_text("new")
    assert_same_output(first.generate(PROMPT, change), before)
    first.generate(PROMPT, adapter("evictor"))
    for server in (first, second):
        assert "changed since it was loaded" in server.try_generate(PROMPT, change).json()["error"]
    assert second.load(change, adapter_dir, load_inplace=True).is_success
    assert_serves(first, change, adapter_dir)


@pytest.mark.slow
def test_a_named_hub_adapter_stays_at_its_commit(replicas, hub, adapter):
    first, second, _ = replicas
    old = adapter("old")
    assert first.load("moving", hub.publish("acme/pinned-by-name", old)).is_success
    hub.publish("acme/pinned-by-name", adapter("new"))
    assert_serves(second, "moving", old)


@pytest.mark.slow
def test_a_record_without_a_hash_gets_one_when_first_read(replicas, adapter):
    first, second, registry = replicas
    adapter_dir = adapter()
    record = {"format_version": 1, "name": "early", "path": str(adapter_dir), "version": 7}
    record_file(registry, "early").write_text(json.dumps(record))
    assert_serves(first, "early", adapter_dir)
    # Registries store this hash, so every release must compute it in this way.
    listing = subprocess.check_output("sha256sum adapter_*", shell=True, cwd=adapter_dir)
    stored = json.loads(record_file(registry, "early").read_text())
    assert stored == record | {"format_version": 2, "sha256": sha256(listing).hexdigest()}
    adapter(seed=1)
    assert second.try_generate(PROMPT, "early").status_code == 424


@pytest.mark.slow
def test_a_stored_hash_that_omits_config_json_is_accepted(replicas, adapter):
    first, _, registry = replicas
    adapter_dir = adapter()
    (adapter_dir / "config.json").write_text("{}")
    listing = subprocess.check_output("sha256sum adapter_*", shell=True, cwd=adapter_dir)
    record = {"format_version": 1, "name": "older", "path": str(adapter_dir), "version": 1}
    record_file(registry, "older").write_text(
        json.dumps(record | {"sha256": sha256(listing).hexdigest()})
    )
    assert_serves(first, "older", adapter_dir)


@pytest.mark.slow
def test_a_load_or_an_unload_replaces_a_corrupt_record(replicas, adapter):
    first, second, registry = replicas
    adapter_dir = adapter()
    record_file(registry, "damaged").write_text("")
    assert "restore that file" in first.try_generate(PROMPT, "damaged").json()["error"]
    assert first.load("damaged", adapter_dir).is_success
    assert_serves(second, "damaged", adapter_dir)
    record_file(registry, "damaged").write_text('{"format_version": 1, "na')
    assert second.unload("damaged").is_success
    assert "No adapter found" in first.try_generate(PROMPT, "damaged").json()["error"]


@pytest.mark.slow
def test_only_one_of_two_replicas_that_load_a_name_succeeds(replicas, adapter):
    adapter_dir = adapter()
    servers = [replicas.first, replicas.second]
    for number in range(40):
        name = f"both-{number}"
        responses = concurrently(lambda server, name=name: server.load(name, adapter_dir), servers)
        assert sorted(response.status_code for response in responses) == [200, 400]


@pytest.mark.slow
def test_a_registry_is_shared_by_replicas_and_survives_a_restart(launch, llama, adapter, tmp_path):
    old = adapter("old")
    new = adapter("new")
    flags = ("--adapter-registry", tmp_path / "registry", "--lora-modules", f"at-start={old}")
    first, second = concurrently(lambda _: launch(llama, *flags), range(2))
    assert first.load("../odd name", old).is_success
    assert_serves(second, "../odd name", old)
    assert status_and_type(second.load("../odd name", new)) == (400, "InvalidUserInput")
    assert second.load("../odd name", new, load_inplace=True).is_success
    assert_serves(first, "../odd name", new)

    assert first.unload("at-start").is_success
    wait_until(lambda: not second.adapter("at-start"), "the other replica unloads it too")
    first.stop()
    restarted = launch(llama, *flags)
    assert restarted.names() == second.names() == ["../odd name"]
    assert_serves(restarted, "../odd name", new)


@pytest.mark.slow
def test_sigkill_loses_no_acknowledged_load(launch, llama, adapter, tmp_path):
    flags = ("--adapter-registry", tmp_path / "registry")
    adapter_dir = adapter()
    acknowledged = []
    server = launch(llama, *flags)
    numbers = count()

    def keep_loading():
        with suppress(httpx.TransportError):
            while server.load(name := f"name-{next(numbers)}", adapter_dir).is_success:
                acknowledged.append(name)

    with ThreadPoolExecutor() as pool:
        for _ in range(4):
            pool.submit(keep_loading)
        wait_until(lambda: len(acknowledged) > 40, "some loads are acknowledged")
        server.stop(signal.SIGKILL)
    (tmp_path / "registry" / ".tmpCutOff").write_text('{"format_version": 1, "na')
    restarted = launch(llama, *flags)
    assert set(acknowledged) <= set(restarted.names())
    assert "WARN" not in restarted.log


def test_a_registry_of_format_1_is_read_and_an_unknown_format_is_rejected(
    launch, llama, hub, adapter, tmp_path
):
    """The first release wrote the fixture."""
    registry = shutil.copytree(
        Path(__file__).parent / "data/registry-format-1", tmp_path / "registry"
    )
    adapter_dir = adapter("first")
    second = adapter("second")
    hub.publish("acme/registered", second)
    flags = ("--adapter-registry", registry, "--lora-modules", f"unloaded={adapter_dir}")
    server = launch(llama, *flags, cwd=tmp_path)
    expected = {"acme/légal chat": second, "remote": second, "sql": adapter_dir, "sql@2": second}
    assert server.names() == list(expected)
    for name, source in expected.items():
        assert_serves(server, name, source)
    # A record is rewritten in format 2 when it gets its hash, and the others stay as they are.
    wait_until(lambda: "named adapters" in server.log, "the preload has written its records")
    records = [json.loads(path.read_text()) for path in registry.glob("*.json")]
    formats = {record["name"]: record["format_version"] for record in records}
    assert formats == dict.fromkeys(expected, 2) | {"unloaded": 1}
    # An upload can take over "sql", and "sql@2" still means the adapter loaded under that name.
    assert all(server.upload("sql", adapter_dir).is_success for _ in range(2))
    assert_serves(server, "sql@2", second)

    path = record_file(registry, "remote")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))
    assert "format version 4" in server.try_generate(PROMPT, "remote").json()["error"]

    registry.rename(tmp_path / "gone")  # Unlike a removal, this cannot race with a write of usage.
    assert server.load("unstored", adapter_dir).status_code == 503
    assert server.try_generate(PROMPT, "unstored").status_code == 424


def test_the_commands_manage_a_server(server, adapter, tmp_path):
    def run(*arguments):
        return lorabay("adapters", *arguments, "--url", server.url, cwd=tmp_path)

    name = "[bold]:smile:"
    adapter("relative", r=6)
    assert run("load", name, "relative").returncode == 0
    refused = run("load", name, "relative")
    assert refused.returncode == 1
    assert "already been loaded" in refused.stderr
    assert run("load", name, "relative", "--replace").returncode == 0
    [row] = [line.split() for line in run("list").stdout.splitlines() if name in line]
    assert row[:2] == ["host", "6"]
    assert run("unload", name).returncode == 0
    listed = json.loads(run("list", "--json").stdout)["adapters"]
    assert name not in [entry["id"] for entry in listed]


@pytest.mark.slow
def test_adapters_check_reports_the_size_and_digest_that_the_server_does(server, llama, adapter):
    adapter_dir = adapter(use_dora=True)
    server.generate(PROMPT, adapter_dir)
    entry = server.adapter(adapter_dir)
    result = lorabay("adapters", "check", adapter_dir, "--model-id", llama)
    assert f" {entry['bytes']} bytes" in result.stdout
    assert entry["digest"] in result.stdout
    (adapter_dir / "tokenizer.json").write_text("{}")
    result = lorabay("adapters", "check", adapter_dir, "--model-id", llama)
    assert result.returncode == 1
    assert "tokenizer.json is malformed" in result.stderr
