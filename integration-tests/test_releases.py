"""Tests staged versions, traffic splits, their metrics, and pulling a version's files."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import pytest

from harness.reference import TOLERANCE, difference, load_peft
from harness.server import concurrently, lorabay, route, wait_until
from lorabay import Client, Error
from lorabay.client import downloads

FORMAT_3 = Path(__file__).parent / "data/registry-format-3"
WEIGHTS = "adapter_model.safetensors"
USERS = [f"user-{number}" for number in range(60)]
MESSAGES = [{"role": "user", "content": "x"}]


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    return shutil.copytree(FORMAT_3, tmp_path_factory.mktemp("releases") / "registry")


@pytest.fixture(scope="module")
def replicas(start, llama, registry):
    """The admin's clients of two servers, which share a registry and the tenant `acme`."""
    tenants = registry.with_name("tenants.json")
    tenants.write_text(json.dumps([{"name": "acme", "key": "acme"}]))
    flags = ("--adapter-registry", registry, "--max-adapter-versions", 2, "--json-output")
    flags += ("--tenants", tenants, "--admin-key", "admin")
    first, second = concurrently(lambda _: start(llama, *flags), range(2))
    with first, second:
        yield first.with_key("admin"), second.with_key("admin")


@pytest.fixture
def release(replicas, adapter):
    """`release(name)` pushes version 1, stages version 2, and returns their directories."""

    def release(name):
        adapter_dirs = [adapter("live"), adapter("candidate")]
        assert replicas[0].upload(name, adapter_dirs[0]).json()["version"] == 1
        assert replicas[0].upload(name, adapter_dirs[1], activate=False).json()["version"] == 2
        return adapter_dirs

    return release


def version_for(server, name, user=None):
    return server.complete("x", name, max_tokens=1, user=user)["adapter_version"]


def assignment(server, name, users=USERS):
    return concurrently(lambda user: version_for(server, name, user), users, at_once=8)


def listing(server, name):
    return server.http.get(route(name)).json()


def record_of(registry, name):
    return json.loads((registry / f"{sha256(name.encode()).hexdigest()}.json").read_text())


def assert_refused(response, status, cause):
    assert response.status_code == status and cause in response.text, response.text


def test_a_registry_of_format_3_keeps_its_split_for_each_user(replicas, llama):
    """The versions are those that the server which wrote the fixture gave these users."""
    server, _ = replicas
    assert (
        "".join(map(str, assignment(server, "stored-split", USERS[:20]))) == "22221121221121122121"
    )
    assert listing(server, "stored-split")["split"] == {"1": 0.6, "2": 0.4}
    assert server.versions("stored-staged") == (None, [1])
    for name, number in [("stored-split", 1), ("stored-split", 2), ("stored-staged", 1)]:
        version_id = record_of(FORMAT_3, name)["history"]["versions"][number - 1]["id"]
        [files] = FORMAT_3.glob(f"uploads/*-{version_id}")
        response = server.generate("the fox", f"{name}@{number}", decoder_input_details=True)
        assert difference(response, load_peft(llama, files)) < TOLERANCE


def test_a_split_is_sticky_on_every_replica_and_only_grows_one_way(
    replicas, release, registry, llama
):
    first, second = replicas
    adapter_dirs = release("sql")
    assert set(assignment(second, "sql", USERS[:10])) == {1}
    assert version_for(second, "sql@2") == 2
    # An earlier release reads format 2, and would give a split's traffic to one version.
    assert record_of(registry, "sql")["format_version"] == 2

    assert first.activate("sql", split={"1": 0.8, "2": 0.2}).json()["rollback_to"] == 1
    assert record_of(registry, "sql")["format_version"] == 3
    before = assignment(first, "sql")
    assert before == assignment(second, "sql")
    assert second.activate("sql", 2, share=0.7).json()["split"] == {"1": 0.3, "2": 0.7}
    after = assignment(first, "sql")
    assert 5 < before.count(2) < 20 and 35 < after.count(2) < 50
    assert all(new >= old for old, new in zip(before, after, strict=True))
    for anonymous in (None, ""):
        assert set(assignment(second, "sql", [anonymous] * 60)) == {1, 2}
    for number, adapter_dir in enumerate(adapter_dirs, 1):
        user = USERS[after.index(number)]
        response = second.generate("the fox", "sql", user=user, decoder_input_details=True)
        assert difference(response, load_peft(llama, adapter_dir)) < TOLERANCE
    assert not any(user in first.log for user in USERS)

    assert Client(second.url, "admin").rollback("sql") == 1
    assert set(assignment(first, "sql", USERS[:10])) == {1}
    assert record_of(registry, "sql")["format_version"] == 2


def test_every_route_gives_a_user_the_same_version(replicas, release):
    server, _ = replicas
    release("routes")
    assert server.activate("routes", 2, share=0.5).is_success
    users = [*USERS[:8], 17]
    expected = [str(version) for version in assignment(server, "routes", users)]
    assert set(expected) == {"1", "2"}
    model = {"model": "routes"}
    lorax = {"inputs": "x", "parameters": {"adapter_id": "routes"}}
    for path, field, body in [
        ("/v1/completions", "user", model | {"prompt": "x", "max_tokens": 1, "stream": True}),
        ("/v1/chat/completions", "user", model | {"messages": MESSAGES, "max_tokens": 1}),
        ("/v1/responses", "safety_identifier", model | {"input": "x", "max_output_tokens": 1}),
        ("/inference/v1/generate", "user", model | {"token_ids": [1], "max_tokens": 1}),
        ("/v1/embeddings", "user", model | {"input": "x"}),
        ("/score", "user", model | {"text_1": "x", "text_2": "x"}),
        ("/tokenize", "user", model | {"prompt": "x"}),
        ("/embed", "user", lorax),
    ]:
        responses = [server.post(path, **body, **{field: user}) for user in users]
        assert [reply.headers.get("x-adapter-version") for reply in responses] == expected, path
    message = model | {"messages": MESSAGES, "max_tokens": 1}
    for user, version in zip(USERS[:8], expected, strict=False):
        reply = server.post("/v1/messages", **message, metadata={"user_id": user})
        assert reply.headers["x-adapter-version"] == str(reply.json()["adapter_version"]) == version
    merge = {"ids": ["routes", "routes@1"]}
    merged = [server.generate("x", merged_adapters=merge, user=user) for user in users]
    assert [str(body["adapter_versions"][0]) for body in merged] == expected


def test_bad_changes_are_refused_and_leave_the_split(replicas, release, adapter):
    server, _ = replicas
    release("kept")
    assert server.activate("kept", 2, share=0.1).is_success
    before = listing(server, "kept")
    for status, cause, body in [
        (400, "add up to 0.9, not 1", {"split": {"1": 0.8, "2": 0.1}}),
        (400, "is 90, but must be from 0 to 1", {"split": {"1": 90, "2": 10}}),
        (400, "is -0.5", {"version": 2, "share": -0.5}),
        (400, "version 1 is the current one", {"version": 1, "share": 0.5}),
        (400, "either `version`", {"version": 2, "split": {"2": 1}}),
        (400, "either `version`", {}),
        (400, "split", {"split": {"latest": 1}}),
        (400, "`weights` is unknown", {"version": 2, "weights": 0.1}),
        (404, "no version 3", {"split": {"1": 0.9, "3": 0.1}}),
    ]:
        assert_refused(server.activate("kept", **body), status, cause)
    assert_refused(server.http.delete(route("kept@2")), 400, "end the split first")
    assert_refused(server.upload("kept", adapter(), activate="no"), 400, "activate")
    assert_refused(server.upload("kept", adapter(), stage=True), 400, "`stage` is unknown")
    assert listing(server, "kept") == before


def test_a_staged_push_keeps_a_split_whole_and_another_push_ends_it(replicas, release):
    first, second = replicas
    _, adapter_dir = release("pushed")
    assert first.activate("pushed", 2, share=0.5).is_success
    before = assignment(first, "pushed", USERS[:10])
    for replica in replicas:
        assert replica.upload("pushed", adapter_dir, activate=False).is_success
    assert first.versions("pushed") == (1, [1, 2, 4])  # The limit is 2.
    assert assignment(second, "pushed", USERS[:10]) == before
    assert first.upload("pushed", adapter_dir).is_success
    assert second.versions("pushed") == (5, [1, 5])
    assert set(assignment(second, "pushed", USERS[:10])) == {5}


def test_a_version_is_split_or_deleted_but_never_both(replicas, adapter):
    first, second = replicas
    adapter_dir = adapter()
    assert first.upload("raced", adapter_dir).is_success
    for _ in range(8):
        number = first.upload("raced", adapter_dir, activate=False).json()["version"]
        changes = [
            lambda number=number: first.activate("raced", number, share=0.5),
            lambda number=number: second.http.delete(route(f"raced@{number}")),
        ]
        split, deletion = concurrently(lambda change: change(), changes)
        assert split.is_success != deletion.is_success, (split.text, deletion.text)
        assert set(assignment(second, "raced", USERS[:4])) <= {1, number}
        assert second.activate("raced", 1).is_success


def test_staging_a_first_version_changes_nothing_for_the_bare_name(replicas, adapter):
    admin, other = replicas
    acme = other.with_key("acme")
    adapter_dir = adapter()
    assert admin.upload("first", adapter_dir, activate=False).is_success
    assert "promote one, or ask for 'first@1'" in other.try_generate("x", "first").text
    assert "first" not in other.names()
    staged = {"name": "first", "current": None, "split": None, "num_versions": 1}
    assert staged in other.status()["uploads"]
    assert_refused(other.activate("first", 1, share=0.1), 400, "promote one first")
    assert other.activate("first", 1).is_success
    assert version_for(admin, "first") == 1

    # The tenant keeps getting the operator's adapter of that name, also once it gives up its own.
    shared_digest = listing(admin, "first")["versions"][0]["digest"]
    for number, deleted in [(1, "first@1"), (2, "first")]:
        assert acme.upload("first", adapter("own"), activate=False).json()["version"] == number
        assert [upload["name"] for upload in acme.status()["uploads"]] == ["first"]
        assert acme.generate("x", "first")["adapter_digest"] == shared_digest
        assert acme.generate("x", f"first@{number}")["adapter_digest"] != shared_digest
        assert acme.http.delete(route(deleted)).is_success
        assert acme.generate("x", "first")["adapter_digest"] == shared_digest
        assert acme.names().count("first") == 1 and acme.status()["uploads"] == []

    assert admin.http.delete(route("first")).is_success
    assert admin.upload("first", adapter_dir, activate=False).json()["version"] == 2
    assert "ask for 'first@2'" in other.try_generate("x", "first").text
    assert admin.load("loaded", adapter_dir).is_success
    assert_refused(other.upload("loaded", adapter_dir, activate=False), 400, "loaded from a path")
    assert admin.try_generate("x", "loaded").is_success


def test_a_tenant_evaluates_its_staged_version_against_the_operators(replicas, adapter, tmp_path):
    admin, acme = (Client(replicas[0].url, key) for key in ("admin", "acme"))
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"text": "the quick brown fox"}))

    def losses(client, *adapters):
        return [totals["loss"] for totals in client.evaluate(adapters, data)["adapters"]]

    assert admin.push("shadowed", adapter("shared")) == 1
    assert acme.push("shadowed", adapter("own"), stage=True) == 1
    [expected] = losses(admin, "shadowed")
    live, staged = losses(acme, "shadowed", "shadowed@1")
    assert live == pytest.approx(expected, abs=1e-4) and abs(staged - live) > 1e-3
    acme.delete("shadowed")
    assert losses(acme, "shadowed") == pytest.approx([expected], abs=1e-4)


def test_each_version_has_its_requests_errors_and_latency(replicas, registry, adapter):
    writer, server = replicas
    name = 'a"b\\c} 1'
    adapter_dirs = [adapter(str(number)) for number in range(2)]
    (adapter_dirs[1] / "chat_template.jinja").write_text("{{ raise_exception('broken') }}")
    for adapter_dir in adapter_dirs:
        assert writer.upload(name, adapter_dir).is_success
    assert writer.upload(name, adapter("lost"), activate=False).is_success
    [lost] = registry.glob(f"uploads/*-{record_of(registry, name)['history']['versions'][2]['id']}")
    (lost / WEIGHTS).write_bytes(b"")

    for _ in range(3):
        server.chat(MESSAGES, f"{name}@1", max_tokens=2)
    server.complete("x", name, max_tokens=2)
    assert server.post("/v1/chat/completions", model=name, messages=MESSAGES).status_code == 400
    assert "(version 3)" in server.try_generate("x", f"{name}@3").text
    assert server.activate(name, 3, share=0.1).status_code == 503

    def requests(version, outcome):
        labels = {"adapter": name, "version": str(version), "outcome": outcome}
        return server.metric("lorabay_adapter_requests_total", **labels)

    outcomes = ("finished", "rejected", "failed")
    counts = [[requests(version, outcome) for outcome in outcomes] for version in (1, 2, 3)]
    assert counts == [[3, 0, 0], [1, 1, 0], [0, 0, 1]]
    versions = listing(server, name)["versions"]
    assert [(entry["requests"], entry["errors"]) for entry in versions] == [(3, 0), (2, 1), (1, 1)]
    labels = {"adapter": name, "version": "1"}
    total_seconds = server.metric("lorabay_adapter_request_seconds_sum", **labels)
    assert versions[0]["mean_latency_s"] == pytest.approx(total_seconds / 3)
    assert 0 < versions[0]["mean_time_to_first_token_s"] < versions[0]["mean_latency_s"]
    assert server.metric("lorabay_adapter_requests_running", **labels) == 0
    for outsider in (server.with_key("acme"), server.with_key("wrong")):
        samples = outsider.metrics()["lorabay_adapter_requests_total"]
        assert name not in [sample.labels["adapter"] for sample in samples]

    def logged():
        lines = [json.loads(line) for line in server.log.splitlines() if "Generation" in line]
        fields = [line.get("fields", line) for line in lines]
        ours = [line for line in fields if line.get("adapter", "").startswith(name)]
        return [(line["version"], line["message"].split()[1]) for line in ours]

    wait_until(lambda: len(logged()) == 5, "the requests are logged")
    assert logged() == [*[(1, "finished")] * 3, (2, "finished"), (2, "rejected")]
    models = {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}
    assert models[name]["adapter_version"] == 2


def test_a_pull_gives_the_uploaded_files_or_nothing(replicas, registry, adapter, tmp_path):
    writer, reader = (Client(replica.url, "admin") for replica in replicas)
    source = adapter()
    (source / "README.md").unlink(missing_ok=True)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    writer.push("team/é", adapter("older"))
    assert writer.push("team/é", source, stage=True) == 2

    def files_in(directory):
        paths = filter(Path.is_file, directory.rglob("*"))
        return {path.relative_to(directory): path.read_bytes() for path in paths}

    assert reader.pull("team/é@2", tmp_path / "new/pulled") == 2
    assert files_in(tmp_path / "new/pulled") == files_in(source)
    assert reader.pull("team/é", tmp_path / "current") == 1
    with pytest.raises(Error, match="not an empty directory"):
        reader.pull("team/é@2", tmp_path / "current")
    with pytest.raises(Error, match="no version 3"):
        reader.pull("team/é@3", tmp_path / "missing")
    # A tenant can run the operator's adapters, but not read them.
    with pytest.raises(Error, match="nothing has been uploaded"):
        Client(replicas[1].url, "acme").pull("team/é", tmp_path / "missing")
    for file in (".lock", "..%2F..%2F.lock", "%FF"):
        assert replicas[1].http.get(f"{route('team/é@2')}/files/{file}").is_client_error

    [stored] = registry.glob("uploads/*/additional_chat_templates/tool_use.jinja")
    stored.write_text("{{ other }}")
    with pytest.raises(Error, match="differ from those uploaded"):
        reader.pull("team/é@2", tmp_path / "damaged")
    assert not list((tmp_path / "damaged").iterdir())


@pytest.mark.parametrize("name", ["../../outside", "a/../../../outside", "{tmp_path}/outside"])
def test_a_pull_writes_no_file_outside_its_directory(replicas, monkeypatch, tmp_path, name):
    files = [{"name": name.format(tmp_path=tmp_path), "size": 1}]
    listing = json.dumps({"name": "sql", "version": 1, "sha256": "", "files": files})
    monkeypatch.setattr(downloads, "call", lambda *_: listing)
    with pytest.raises(Error, match="outside the adapter's directory"):
        Client(replicas[0].url, "admin").pull("sql", tmp_path / "pulled")
    assert list(tmp_path.rglob("*")) == [tmp_path / "pulled"]


@pytest.mark.slow
def test_a_batch_job_stays_on_one_version_of_a_split(replicas, release, tmp_path):
    server, _ = replicas
    release("nightly")
    assert server.activate("nightly", 2, share=0.5).is_success
    line = json.dumps({"body": {"model": "nightly", "prompt": "x", "max_tokens": 1}})
    (tmp_path / "in.jsonl").write_text(f"{line}\n" * 30)
    flags = ("--url", server.url, "--api-key", "admin")
    result = lorabay("batch", "in.jsonl", "-o", "out.jsonl", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert len({record["response"]["body"]["adapter_version"] for record in records}) == 1
