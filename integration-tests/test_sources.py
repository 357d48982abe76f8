"""Directories, the Hub and S3."""

import json
import os
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import boto3
import httpx
import psutil
import pytest
import torch
from huggingface_hub import snapshot_download
from moto.server import ThreadedMotoServer
from safetensors.torch import load_file

from harness.adapters import edit_config, make_adapter
from harness.hub import LocalServer
from harness.maxtext import kernels_of, save_orbax
from harness.models import tiny_tokenizer
from harness.reference import assert_same_output
from harness.server import Server, concurrently, wait_until

PROMPT = "the lazy dog"
WEIGHTS = "adapter_model.safetensors"
SERVER_TOKEN, CALLER_TOKEN = "hf_made_up_for_the_server", "hf_made_up_for_a_caller"


class FaultyProxy(BaseHTTPRequestHandler):
    """In front of S3. A download of weights meets the next fault: a status, a cut or an Event."""

    def do_GET(self):
        proxy = self.server.owner
        is_download = self.command == "GET" and WEIGHTS in self.path
        fault = proxy.faults.pop(0) if is_download and proxy.faults else None
        if isinstance(fault, threading.Event):
            return fault.wait()
        reply = httpx.get(proxy.target + self.path, headers=dict(self.headers), trust_env=False)
        content = b"<Error><Code>SlowDown</Code></Error>" if fault == 503 else reply.content
        self.send_response(503 if fault == 503 else reply.status_code)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:1000] if fault == "cut" else content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def s3():
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    with LocalServer(FaultyProxy) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
        proxy.target, proxy.faults = "http://{}:{}".format(*moto.get_host_and_port()), []
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        client = boto3.client("s3", "us-east-1", endpoint_url=proxy.target, **keys)
        client.create_bucket(Bucket="adapters")

        def publish(prefix, folder):
            for path in filter(Path.is_file, folder.rglob("*")):
                key = f"{prefix}/{path.relative_to(folder)}"
                client.put_object(Bucket="adapters", Key=key, Body=path.read_bytes())
            return f"s3://adapters/{prefix}"

        proxy.publish, proxy.client = publish, client
        yield proxy
    moto.stop()


@pytest.fixture(scope="module")
def server(start, llama, s3):
    timeouts = {"HF_HUB_DOWNLOAD_TIMEOUT": "2", "LORABAY_S3_TIMEOUT": "2"}
    env = {"AWS_ENDPOINT_URL": s3.url, "HF_TOKEN": SERVER_TOKEN, **timeouts}
    with start(llama, "--hub-token-ttl-s", 0, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def home(tmp_path_factory, llama):
    """Lies within the servers' --adapter-dir."""
    home = tmp_path_factory.mktemp("home")
    make_adapter(llama, home / "acme/own")
    acme = {"name": "acme", "key": "acme", "adapter_dir": str(home / "acme")}
    (home / "tenants.json").write_text(json.dumps([acme]))
    (home / "catalog.json").write_text(json.dumps({"broken": "acme/hidden-repo@hidden-branch"}))
    return home


@pytest.fixture(scope="module")
def strict(start, llama, hub, s3, home):
    """Checks the source at each request, and has tenants, a registry and one listed prefix."""
    hub.publish("acme/hidden-repo", home / "acme/own")
    flags = ("--adapter-revalidation-s", 0, "--hub-token-ttl-s", 0)
    flags += ("--tenants", home / "tenants.json", "--admin-key", "admin")
    flags += ("--adapter-registry", home / "registry", "--adapter-catalog", home / "catalog.json")
    flags += ("--adapter-dir", "s3://adapters/listed")
    with start(llama, *flags, env={"AWS_ENDPOINT_URL": s3.url}) as server:
        yield server.with_key("admin")


def assert_serves(server, id, folder, **parameters):
    assert_same_output(server.generate(PROMPT, id, **parameters), server.generate(PROMPT, folder))


def refusal(server, id, **body):
    response = server.post("/v1/completions", prompt=PROMPT, model=str(id), **body)
    return response.status_code, response.json()["error"]["message"]


def test_folders_are_read_only_within_the_adapter_dirs(llama, adapter, tmp_path):
    inside, outside = adapter("allowed/inside"), adapter("outside")
    (tmp_path / "allowed" / "link").symlink_to(outside)
    half = shutil.copytree(inside, tmp_path / "allowed" / "half")
    (half / WEIGHTS).unlink()
    (half / WEIGHTS).symlink_to(outside / WEIGHTS)
    linked = shutil.copytree(inside, tmp_path / "allowed" / "linked")
    (outside / "tool_use.jinja").write_text("a secret")
    (linked / "additional_chat_templates").symlink_to(outside)
    with Server(llama, cwd=inside.parent) as server:
        for id in ("inside", "./inside", "../allowed/inside/"):
            assert_serves(server, id, inside, adapter_source="LOCAL")
        for id in (outside, "../outside", "link", "./nothing", "like-a/hub-id"):
            status, message = refusal(server, id)
            assert status == 404 and f"looked in {inside.parent}. " in message
        for status, message in (refusal(server, id) for id in ("half", "linked")):
            assert status == 400 and "is a link" in message
        assert server.load("name", outside).status_code == 404


def test_a_hub_id_takes_a_subfolder_and_a_revision(server, hub, adapter):
    old, new, nested = adapter("old"), adapter("new"), adapter("new/deep/er")
    hub.publish("acme/forms", old, revision="refs/pr/1")
    hub.publish("acme/forms", new)
    assert_serves(server, "acme/forms", new, adapter_source="hub")
    assert_serves(server, "acme/forms@refs/pr/1", old)
    assert_serves(server, "acme/forms/deep/er@main", nested)
    for id in ("acme/none", "acme/forms@v9", "acme/forms/deep", "acme/forms/../forms"):
        assert refusal(server, id)[0] == 404
    assert refusal(server, "acme/forms", adapter_source="local")[0] == 404


def test_many_requests_cause_one_download_of_only_what_is_needed(server, hub, adapter):
    folder = adapter()
    (folder / "optimizer.pt").write_bytes(b"large")
    (folder / "adapter_model.bin").write_bytes(b"the same again")
    hub.publish("acme/popular", folder)
    concurrently(lambda _: server.generate(PROMPT, "acme/popular"), range(30))
    fetched = {name: count for (id, name), count in hub.downloads.items() if id == "acme/popular"}
    assert fetched == {"adapter_config.json": 1, WEIGHTS: 1}
    assert hub.requests["acme/popular"] == 5  # one listing, and a HEAD and a GET for each


def test_a_folder_gives_what_it_now_holds_and_else_what_it_held(server, adapter, tmp_path):
    old, new, folder = adapter("old"), adapter("new", r=4), tmp_path / "policy"
    (link := tmp_path / "latest").symlink_to(shutil.copytree(old, folder))
    spellings = [folder, f"{folder}/", link, f"{tmp_path.name}/policy", f"./{tmp_path.name}/policy"]

    def assert_all_serve(expected):
        for id in spellings:
            assert_serves(server, id, expected)

    assert_all_serve(old)
    shutil.copyfile(new / WEIGHTS, folder / WEIGHTS)  # PEFT writes the config last
    assert_all_serve(old)
    shutil.copyfile(new / "adapter_config.json", folder / "adapter_config.json")
    assert_all_serve(new)
    assert [entry["id"] for entry in server.status()["adapters"] if entry["digest"]].count(
        str(folder)
    ) == 1

    def long_ago():
        for path in folder.iterdir():
            os.utime(path, (1, 1))

    edit_config(folder, init_lora_weights="corda")
    long_ago()
    assert "corda" in refusal(server, folder)[1]
    os.truncate(folder / WEIGHTS, 1000)
    edit_config(folder, init_lora_weights=True)
    long_ago()
    assert_all_serve(new)
    shutil.rmtree(folder)
    assert_all_serve(new)


def digest(server, id, **parameters):
    return server.try_generate(PROMPT, id, **parameters).headers.get("x-adapter-digest")


def test_an_id_follows_its_source(strict, hub, s3, adapter):
    old, new = adapter("old"), adapter("new")
    for publish in (partial(hub.publish, "acme/moving"), partial(s3.publish, "listed/moving")):
        id = publish(old)
        assert_serves(strict, id, old)
        publish(new)
        wait_until(lambda id=id: digest(strict, id) == digest(strict, new), "it is the new one")
        assert_serves(strict, id, new)
        listed = [each["digest"] for each in strict.status()["adapters"] if each["id"] == id]
        assert listed == [digest(strict, new)]
    assert hub.downloads["acme/moving", WEIGHTS] == 2

    del hub.tokens["acme/moving"]
    s3.client.delete_object(Bucket="adapters", Key="listed/moving/adapter_config.json")
    shutil.rmtree(new)
    for id in ("acme/moving", "s3://adapters/listed/moving", new):
        wait_until(lambda id=id: not digest(strict, id), "it is gone")
        assert refusal(strict, id)[0] == 404


def test_an_unchanged_adapter_is_not_downloaded_again(strict, hub, s3, adapter):
    folder = adapter()
    ids = hub.publish("acme/still", folder), s3.publish("listed/still", folder)
    for id in ids:
        assert_serves(strict, id, folder)
    (folder / "README.md").write_text("A new commit, with the same adapter")
    ids = hub.publish("acme/still", folder), s3.publish("listed/still", folder)
    requests = hub.requests["acme/still"]
    s3.faults.append(503)  # which only a download would meet
    for id in ids * 3:
        assert_serves(strict, id, folder)
    assert s3.faults.pop() and hub.downloads["acme/still", WEIGHTS] == 1
    assert hub.requests["acme/still"] - requests <= 4  # a HEAD for each request, and one listing


def test_an_outage_stops_only_the_adapters_that_need_a_token(strict, hub, adapter):
    folder = adapter()
    public = hub.publish("acme/outage-public", folder)
    private = hub.publish("acme/outage-private", folder, token=CALLER_TOKEN)
    for id in (public, private):
        assert_serves(strict, id, folder, api_token=CALLER_TOKEN)
    hub.outages |= {public, private}
    assert_serves(strict, public, folder, api_token=CALLER_TOKEN)
    status, message = refusal(strict, private, api_token=CALLER_TOKEN)
    assert status == 503 and "--hub-token-ttl-s" in message
    hub.outages -= {public, private}
    assert_serves(strict, private, folder, api_token=CALLER_TOKEN)
    assert hub.downloads[private, WEIGHTS] == 1


def test_a_request_names_only_listed_prefixes(strict, s3, adapter):
    folder = adapter()
    assert_serves(strict, s3.publish("listed/deep/one", folder), folder)
    unlisted = s3.publish("listed-not", folder)
    status, message = refusal(strict, unlisted)
    assert status == 404 and "--adapter-dir" in message
    assert strict.load("unlisted", unlisted).status_code == 404


def test_an_adapter_dir_leads_neither_to_uploads_nor_to_tenants(strict, home, adapter):
    acme, later = strict.with_key("acme"), adapter("later/adapter")
    assert acme.upload("sql", later).is_success and digest(acme, "own")
    [upload] = home.glob("registry/**/adapter_config.json")
    for id in (upload.parent, home / "acme/own"):
        assert refusal(strict, id)[0] == strict.load("stolen", id).status_code == 404

    assert digest(strict, later)
    tenants = json.loads((home / "tenants.json").read_text())
    tenants.append({"name": "beta", "key": "beta", "adapter_dir": str(later.parent)})
    (home / "tenants.json").write_text(json.dumps(tenants))
    wait_until(lambda: digest(strict.with_key("beta"), "adapter"), "the new tenant is served")
    wait_until(lambda: not digest(strict, later), "the cached copy is out of reach")


def test_only_the_operator_sees_why_its_name_fails(strict):
    def errors(caller):
        texts = [caller.try_generate(PROMPT, "broken").text, caller.http.get("/adapters").text]
        merge = {"ids": ["broken", "broken"]}
        return [*texts, caller.try_generate(PROMPT, merged_adapters=merge).text]

    assert "hidden-repo" in errors(strict)[0]
    shown = errors(strict.with_key("acme"))
    assert "operator" in shown[0] and not any("hidden-" in text for text in shown)


def test_weights_that_would_be_ignored_are_refused_from_every_source(server, hub, s3, adapter):
    folder = adapter()
    assert digest(server, folder)
    (folder / "train.log").touch()
    assert digest(server, folder)
    (folder / "tower").mkdir()
    (folder / "tower/vit.safetensors").touch()
    wait_until(lambda: not digest(server, folder), "the new file is noticed")
    for id in (folder, hub.publish("acme/tower", folder), s3.publish("tower", folder)):
        status, message = refusal(server, id)
        assert status == 400 and "tower/vit.safetensors" in message and "unused-weights" in message
    assert not hub.downloads["acme/tower", WEIGHTS]


def test_a_folder_of_checkpoints_lists_the_latest(server, hub, s3, adapter, tmp_path):
    first = adapter("run/checkpoint-500")
    shutil.copytree(first, run := tmp_path / "run" / "checkpoint-1000")
    for id in (run.parent, hub.publish("acme/run", run.parent), s3.publish("run", run.parent)):
        status, message = refusal(server, id)
        assert status == 404 and "checkpoint-1000, checkpoint-500" in message


def test_a_revoked_token_loses_its_access_but_a_short_outage_takes_none(server, hub, adapter):
    folder = adapter()
    id = hub.publish("acme/revoked", folder, token=CALLER_TOKEN)
    assert_serves(server, id, folder, api_token=CALLER_TOKEN)
    hub.rate_limits[id] = 60
    assert_serves(server, id, folder, api_token=CALLER_TOKEN)
    del hub.rate_limits[id]
    hub.tokens[id] = "hf_another"
    assert [refusal(server, id, api_token=CALLER_TOKEN)[0] for _ in range(2)] == [404, 404]


def test_a_rate_limit_is_passed_on_and_respected(server, hub, adapter):
    id = hub.publish("acme/limited", adapter())
    hub.rate_limits[id] = 120
    for _ in range(3):
        response = server.post("/v1/completions", prompt=PROMPT, model=id)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "120")
    assert hub.requests[id] == 1

    id = hub.publish("acme/limited-files", adapter())
    hub.faults[id] += [429] * 6
    assert "429" in refusal(server, id)[1] and hub.downloads[id, WEIGHTS] == 2


def test_offline_only_the_operators_adapters_come_from_the_hubs_cache(
    server, launch, llama, hub, adapter, tmp_path
):
    folder, cache = adapter("repository/sql"), tmp_path / "cache"
    id = hub.publish("acme/offline", folder.parent)
    snapshot_download(id, cache_dir=cache, endpoint=hub.url, token=False)
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache)}
    offline = launch(llama, "--lora-modules", f"a={id}/sql", env=env)
    assert_same_output(offline.generate(PROMPT, "a"), server.generate(PROMPT, folder))
    status, message = refusal(offline, f"{id}/sql")
    assert status == 404 and "HF_HUB_OFFLINE" in message
    assert offline.load("b", "acme/not-cached").status_code == 404

    (folder / "chat_template.jinja").write_text("its own")
    id = hub.publish("acme/partly-cached", folder)
    snapshot_download(id, cache_dir=cache, endpoint=hub.url, token=False, ignore_patterns="*.jinja")
    assert "lacks chat_template.jinja" in offline.load("c", id).text


def test_a_pickle_is_fetched_where_there_is_nothing_else(server, hub, s3, adapter, tmp_path):
    folder = adapter()
    old = shutil.copytree(folder, tmp_path / "old", ignore=shutil.ignore_patterns(WEIGHTS))
    torch.save(load_file(folder / WEIGHTS), old / "adapter_model.bin")
    assert_serves(server, hub.publish("acme/pickle", old), folder)
    assert_serves(server, s3.publish("pickle", old), folder)


def test_a_cached_private_adapter_still_needs_its_token(server, hub, adapter):
    folder = adapter()
    id = hub.publish("acme/private", folder, token=CALLER_TOKEN)
    assert_serves(server, id, folder, api_token=CALLER_TOKEN)
    bearer = {"Authorization": f"Bearer {CALLER_TOKEN}"}
    assert server.post("/v1/completions", bearer, prompt=PROMPT, model=id).is_success
    assert hub.downloads[id, WEIGHTS] == 1

    assert refusal(server, id)[0] == refusal(server, id, api_token="hf_wrong")[0] == 404
    assert refusal(server, "", lora_adapters=[id, str(folder)])[0] == 404
    assert refusal(server, id, headers={"Authorization": "Bearer sk-other"})[0] == 404
    assert "sk-other" not in hub.seen_tokens
    odd = refusal(server, id, api_token=CALLER_TOKEN + "\n\u20ac")[1]
    assert CALLER_TOKEN not in odd + server.log + server.http.get("/adapters").text


def test_the_servers_token_is_for_the_operators_adapters(server, launch, llama, hub, adapter):
    folder = adapter()
    id = hub.publish("acme/operators", folder, token=SERVER_TOKEN)
    assert server.load("operators", id).is_success
    assert_serves(server, "operators", folder)
    assert refusal(server, id)[0] == 404
    lending = launch(llama, env={"HF_TOKEN": SERVER_TOKEN, "LORAX_USE_GLOBAL_HF_TOKEN": "1"})
    assert_serves(lending, id, folder)


@pytest.mark.parametrize("fault", [429, "cut", "time-out"])
def test_a_hub_download_is_retried(server, hub, adapter, fault):
    folder, never = adapter(), threading.Event()
    id = hub.publish(f"acme/{fault}", folder)
    hub.faults[id].append(never if fault == "time-out" else fault)
    assert_serves(server, id, folder)
    assert hub.downloads[id, WEIGHTS] == 2


def test_a_failing_hub_is_not_mistaken_for_a_missing_adapter(server, hub, adapter):
    id = hub.publish("acme/failing", adapter())
    hub.faults[id].append(500)
    status, message = refusal(server, id)
    assert status == 503 and "status 500" in message
    wait_until(lambda: server.try_generate(PROMPT, id).is_success, "a retry succeeds")
    assert not list(server.scratch.glob("lorabay-*/*/tmp*"))


def test_a_full_disk_fails_only_the_download(server, hub, s3, adapter):
    folder, shard = adapter(), server.shard()
    ids = [hub.publish("acme/no-room", folder), s3.publish("no-room", folder)]
    # A write then fails half-way, as on a full disk.
    limits = shard.rlimit(psutil.RLIMIT_FSIZE)
    shard.rlimit(psutil.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        for status, message in (refusal(server, id) for id in ids):
            assert status == 503 and "File too large" in message
        assert server.try_generate(PROMPT, folder).is_success
        assert not list(server.scratch.glob("lorabay-*/*/tmp*"))
    finally:
        shard.rlimit(psutil.RLIMIT_FSIZE, limits)
    wait_until(lambda: all(server.try_generate(PROMPT, id).is_success for id in ids), "it has room")
    assert server.shard() == shard


def test_chat_templates_come_from_every_source(server, hub, s3, adapter):
    tokenizer, folder = tiny_tokenizer(), adapter()
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools"}
    tokenizer.save_pretrained(folder)
    body = {"messages": [{"role": "user", "content": "x"}], "tool_choice": "none"}
    for id in (hub.publish("acme/templates", folder), s3.publish("templates", folder)):
        for tools, text in (([], "plain"), ([{"function": {"name": "f"}}], "with tools")):
            reply = server.post("/tokenize", model=id, tools=tools, **body).json()
            assert tokenizer.decode(reply["tokens"]) == text


def test_lorax_settings_find_the_model_and_adapters_on_s3(server, launch, s3, llama, adapter):
    folder = adapter()
    s3.publish("base", llama)
    s3.publish("bare/one", folder)
    env = {"AWS_ENDPOINT_URL": s3.url, "PREDIBASE_MODEL_BUCKET": "adapters"}
    other = launch("base", "--source", "s3", "--default-adapter-source", "s3", env=env)
    assert_same_output(other.generate(PROMPT, "bare/one"), server.generate(PROMPT, folder))


def test_a_file_past_its_limit_is_refused_from_s3s_listing(server, s3, adapter):
    ((folder := adapter()) / "generation_config.json").write_text("{}".ljust(4 << 20))
    assert_serves(server, s3.publish("largest", folder), folder)
    (folder / "generation_config.json").write_text("{}".ljust((4 << 20) + 1))
    assert "limit is 4194304" in server.try_generate("x", s3.publish("too-large", folder)).text


def test_an_s3_prefix_is_a_whole_directory_listed_in_pages(server, s3, adapter):
    one, ten = adapter("one"), adapter("ten")
    for index in range(10):
        (one / f"a-note-{index}").write_text("listed before the adapter's files")
    s3.publish("a/1", one)
    s3.publish("a/10", ten)
    s3.publish("a/1/checkpoint-5", ten)
    assert s3.client.list_objects_v2(Bucket="adapters", Prefix="a/1/")["IsTruncated"]
    assert_serves(server, "s3://adapters/a/1", one)
    assert_serves(server, "adapters/a/10/", ten, adapter_source="s3")
    for id in (
        "s3://adapters/a",
        "s3://adapters/a/100",
        "s3://no-bucket/a/1",
        "s3://",
        "s3://a b/c",
    ):
        assert refusal(server, id)[0] == 404


@pytest.mark.parametrize("fault", [503, "cut", "time-out"])
def test_an_s3_download_is_retried(server, s3, adapter, fault):
    folder = adapter()
    s3.faults.append(threading.Event() if fault == "time-out" else fault)
    assert_serves(server, s3.publish(f"retried/{fault}", folder), folder)
    assert not s3.faults


def test_an_s3_download_that_is_always_cut_off_is_never_served(server, s3, adapter):
    s3.faults += ["cut"] * 10
    status, message = refusal(server, s3.publish("always-cut", adapter()))
    s3.faults.clear()
    assert status == 503 and "S3" in message


def test_an_orbax_checkpoint_is_fetched_whole_from_s3(server, s3, adapter, tmp_path):
    peft = adapter(target_modules=["q_proj"])
    folder = save_orbax(kernels_of(peft, head_dim=12), peft, tmp_path / "orbax")
    assert_serves(server, s3.publish("orbax", folder), folder)
