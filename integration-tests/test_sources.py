"""Tests fetching adapters from local directories, the Hub and S3."""

import os
import shutil
import threading

import psutil
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from harness.adapters import edit_config
from harness.conversions import save_gguf
from harness.maxtext import kernels_of, save_orbax
from harness.models import tiny_tokenizer
from harness.reference import assert_same_output
from harness.server import Server, concurrently, wait_until
from harness.sources import CALLER_TOKEN, PROMPT, WEIGHTS, assert_serves, digest, error_of, local_s3

SERVER_TOKEN = "hf_made_up_for_the_server"


@pytest.fixture(scope="module")
def s3():
    with local_s3() as s3:
        yield s3


@pytest.fixture(scope="module")
def server(start, llama, s3):
    """A server that reaches the local S3, has a Hub token, and times out downloads quickly."""
    timeouts = {"HF_HUB_DOWNLOAD_TIMEOUT": "2", "LORABAY_S3_TIMEOUT": "2"}
    env = {"AWS_ENDPOINT_URL": s3.url, "HF_TOKEN": SERVER_TOKEN, **timeouts}
    with start(llama, "--hub-token-ttl-s", 0, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def lorax_server(start, llama, s3):
    """A server with LoRAX's settings for S3 and for the Hub token."""
    s3.publish("base", llama)
    env = {
        "AWS_ENDPOINT_URL": s3.url,
        "PREDIBASE_MODEL_BUCKET": "adapters",
        "HF_TOKEN": SERVER_TOKEN,
        "LORAX_USE_GLOBAL_HF_TOKEN": "1",
    }
    with start("base", "--source", "s3", "--default-adapter-source", "s3", env=env) as server:
        yield server


@pytest.mark.slow
def test_local_adapters_are_read_only_from_inside_the_adapter_dirs(llama, adapter, tmp_path):
    inside = adapter("allowed/inside")
    outside = adapter("outside")
    (tmp_path / "allowed" / "link").symlink_to(outside)
    half = shutil.copytree(inside, tmp_path / "allowed" / "half")
    (half / WEIGHTS).unlink()
    (half / WEIGHTS).symlink_to(outside / WEIGHTS)
    linked = shutil.copytree(inside, tmp_path / "allowed" / "linked")
    (outside / "tool_use.jinja").write_text("a secret")
    (linked / "additional_chat_templates").symlink_to(outside)
    with Server(llama, cwd=inside.parent) as server:
        for adapter_id in ("inside", "./inside", "../allowed/inside/"):
            assert_serves(server, adapter_id, inside, adapter_source="LOCAL")
        for adapter_id in (outside, "../outside", "link", "./nothing", "like-a/hub-id"):
            status, message = error_of(server, adapter_id)
            assert status == 404
            assert f"looked in {inside.parent}. " in message
        for status, message in (error_of(server, adapter_id) for adapter_id in ("half", "linked")):
            assert status == 400
            assert "is a link" in message
        assert server.load("name", outside).status_code == 404


def test_a_hub_id_takes_a_subfolder_and_a_revision(server, hub, adapter):
    old = adapter("old")
    new = adapter("new")
    nested = adapter("new/deep/er")
    hub.publish("acme/forms", old, revision="refs/pr/1")
    hub.publish("acme/forms", new)
    assert_serves(server, "acme/forms", new, adapter_source="hub")
    assert_serves(server, "acme/forms@refs/pr/1", old)
    assert_serves(server, "acme/forms/deep/er@main", nested)
    for adapter_id in ("acme/none", "acme/forms@v9", "acme/forms/deep", "acme/forms/../forms"):
        assert error_of(server, adapter_id)[0] == 404
    assert error_of(server, "acme/forms", adapter_source="local")[0] == 404


def test_concurrent_requests_download_only_the_needed_files_once(server, hub, adapter):
    adapter_dir = adapter()
    (adapter_dir / "optimizer.pt").write_bytes(b"large")
    (adapter_dir / "adapter_model.bin").write_bytes(b"the same again")
    hub.publish("acme/popular", adapter_dir)
    concurrently(lambda _: server.generate(PROMPT, "acme/popular"), range(30))
    fetched = {file: n for (repo, file), n in hub.downloads.items() if repo == "acme/popular"}
    assert fetched == {"adapter_config.json": 1, WEIGHTS: 1}
    assert hub.requests["acme/popular"] == 5  # One listing, then a HEAD and a GET per file.


def test_a_local_adapter_follows_its_files_and_keeps_serving_if_they_break(
    server, adapter, tmp_path
):
    old = adapter("old")
    new = adapter("new", r=4)
    adapter_dir = tmp_path / "policy"
    link = tmp_path / "latest"
    link.symlink_to(shutil.copytree(old, adapter_dir))
    aliases = [
        adapter_dir,
        f"{adapter_dir}/",
        link,
        f"{tmp_path.name}/policy",
        f"./{tmp_path.name}/policy",
    ]

    def assert_all_serve(expected):
        for adapter_id in aliases:
            assert_serves(server, adapter_id, expected)

    assert_all_serve(old)
    shutil.copyfile(new / WEIGHTS, adapter_dir / WEIGHTS)  # PEFT writes the config last.
    assert_all_serve(old)
    shutil.copyfile(new / "adapter_config.json", adapter_dir / "adapter_config.json")
    assert_all_serve(new)
    loaded = [entry["id"] for entry in server.status()["adapters"] if entry["digest"]]
    assert loaded.count(str(adapter_dir)) == 1

    def backdate_files():
        for path in adapter_dir.iterdir():
            os.utime(path, (1, 1))

    edit_config(adapter_dir, init_lora_weights="corda")
    backdate_files()
    assert "corda" in error_of(server, adapter_dir)[1]
    os.truncate(adapter_dir / WEIGHTS, 1000)
    edit_config(adapter_dir, init_lora_weights=True)
    backdate_files()
    assert_all_serve(new)
    shutil.rmtree(adapter_dir)
    assert_all_serve(new)


def test_unused_weight_files_are_rejected_from_every_source(server, hub, s3, adapter):
    adapter_dir = adapter()
    assert digest(server, adapter_dir)
    (adapter_dir / "train.log").touch()
    assert digest(server, adapter_dir)
    (adapter_dir / "tower").mkdir()
    (adapter_dir / "tower/vit.safetensors").touch()
    wait_until(lambda: not digest(server, adapter_dir), "the new file is noticed")
    for adapter_id in (
        adapter_dir,
        hub.publish("acme/tower", adapter_dir),
        s3.publish("tower", adapter_dir),
    ):
        status, message = error_of(server, adapter_id)
        assert status == 400
        assert "tower/vit.safetensors" in message
        assert "unused-weights" in message
    assert not hub.downloads["acme/tower", WEIGHTS]


def test_a_directory_of_checkpoints_gets_an_error_that_lists_them(
    server, hub, s3, adapter, tmp_path
):
    first = adapter("run/checkpoint-500")
    run = tmp_path / "run"
    shutil.copytree(first, run / "checkpoint-1000")
    for adapter_id in (run, hub.publish("acme/run", run), s3.publish("run", run)):
        status, message = error_of(server, adapter_id)
        assert status == 404
        assert "checkpoint-1000, checkpoint-500" in message


def test_a_revoked_hub_token_loses_access_but_a_rate_limited_one_keeps_it(server, hub, adapter):
    adapter_dir = adapter()
    adapter_id = hub.publish("acme/revoked", adapter_dir, token=CALLER_TOKEN)
    assert_serves(server, adapter_id, adapter_dir, api_token=CALLER_TOKEN)
    hub.rate_limits[adapter_id] = 60
    assert_serves(server, adapter_id, adapter_dir, api_token=CALLER_TOKEN)
    del hub.rate_limits[adapter_id]
    hub.tokens[adapter_id] = "hf_another"
    assert [error_of(server, adapter_id, api_token=CALLER_TOKEN)[0] for _ in range(2)] == [404, 404]


def test_a_rate_limit_is_passed_on_and_respected(server, hub, adapter):
    adapter_id = hub.publish("acme/limited", adapter())
    hub.rate_limits[adapter_id] = 120
    for _ in range(3):
        response = server.post("/v1/completions", prompt=PROMPT, model=adapter_id)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "120")
    assert hub.requests[adapter_id] == 1

    adapter_id = hub.publish("acme/limited-files", adapter())
    hub.faults[adapter_id] += [429] * 6
    assert "429" in error_of(server, adapter_id)[1]
    assert hub.downloads[adapter_id, WEIGHTS] == 2


@pytest.mark.slow
def test_in_offline_mode_only_named_adapters_come_from_the_hub_cache(
    server, launch, llama, hub, adapter, tmp_path
):
    adapter_dir = adapter("repository/sql")
    save_gguf(adapter_dir, llama, adapter_dir.parent / "sql.gguf")
    cache = tmp_path / "cache"
    adapter_id = hub.publish("acme/offline", adapter_dir.parent)
    snapshot_download(adapter_id, cache_dir=cache, endpoint=hub.url, token=False)
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache)}
    offline = launch(llama, "--lora-modules", f"a={adapter_id}/sql", env=env)
    assert_same_output(offline.generate(PROMPT, "a"), server.generate(PROMPT, adapter_dir))
    assert offline.load("gguf", f"{adapter_id}/sql.gguf").is_success
    assert digest(offline, "gguf") == digest(offline, "a")
    status, message = error_of(offline, f"{adapter_id}/sql")
    assert status == 404
    assert "HF_HUB_OFFLINE" in message
    assert offline.load("b", "acme/not-cached").status_code == 404

    (adapter_dir / "chat_template.jinja").write_text("its own")
    adapter_id = hub.publish("acme/partly-cached", adapter_dir)
    snapshot_download(
        adapter_id, cache_dir=cache, endpoint=hub.url, token=False, ignore_patterns="*.jinja"
    )
    assert "lacks chat_template.jinja" in offline.load("c", adapter_id).text


def test_adapter_model_bin_is_downloaded_if_there_are_no_safetensors(
    server, hub, s3, adapter, tmp_path
):
    adapter_dir = adapter()
    old = shutil.copytree(adapter_dir, tmp_path / "old", ignore=shutil.ignore_patterns(WEIGHTS))
    torch.save(load_file(adapter_dir / WEIGHTS), old / "adapter_model.bin")
    assert_serves(server, hub.publish("acme/pickle", old), adapter_dir)
    assert_serves(server, s3.publish("pickle", old), adapter_dir)


def test_a_cached_private_adapter_still_needs_its_token(server, hub, adapter):
    adapter_dir = adapter()
    adapter_id = hub.publish("acme/private", adapter_dir, token=CALLER_TOKEN)
    assert_serves(server, adapter_id, adapter_dir, api_token=CALLER_TOKEN)
    bearer = {"Authorization": f"Bearer {CALLER_TOKEN}"}
    assert server.post("/v1/completions", bearer, prompt=PROMPT, model=adapter_id).is_success
    assert hub.downloads[adapter_id, WEIGHTS] == 1

    assert (
        error_of(server, adapter_id)[0]
        == error_of(server, adapter_id, api_token="hf_wrong")[0]
        == 404
    )
    assert error_of(server, "", lora_adapters=[adapter_id, str(adapter_dir)])[0] == 404
    assert error_of(server, adapter_id, headers={"Authorization": "Bearer sk-other"})[0] == 404
    assert "sk-other" not in hub.seen_tokens
    _, message = error_of(server, adapter_id, api_token=CALLER_TOKEN + "\n\u20ac")
    assert CALLER_TOKEN not in message + server.log + server.http.get("/adapters").text


def test_the_servers_hub_token_is_used_only_for_named_adapters(server, hub, adapter):
    adapter_dir = adapter()
    adapter_id = hub.publish("acme/operators", adapter_dir, token=SERVER_TOKEN)
    assert server.load("operators", adapter_id).is_success
    assert_serves(server, "operators", adapter_dir)
    assert error_of(server, adapter_id)[0] == 404


@pytest.mark.slow
def test_lorax_use_global_hf_token_lends_the_token_to_requests(server, lorax_server, hub, adapter):
    adapter_dir = adapter()
    adapter_id = hub.publish("acme/lent", adapter_dir, token=SERVER_TOKEN)
    response = lorax_server.generate(PROMPT, adapter_id, adapter_source="hub")
    assert_same_output(response, server.generate(PROMPT, adapter_dir))


@pytest.mark.parametrize("fault", [429, "cut", "time-out"])
def test_a_hub_download_is_retried(server, hub, adapter, fault):
    adapter_dir = adapter()
    never = threading.Event()
    adapter_id = hub.publish(f"acme/{fault}", adapter_dir)
    hub.faults[adapter_id].append(never if fault == "time-out" else fault)
    assert_serves(server, adapter_id, adapter_dir)
    assert hub.downloads[adapter_id, WEIGHTS] == 2


def test_a_failing_hub_is_not_mistaken_for_a_missing_adapter(server, hub, adapter):
    adapter_id = hub.publish("acme/failing", adapter())
    hub.faults[adapter_id].append(500)
    status, message = error_of(server, adapter_id)
    assert status == 503
    assert "status 500" in message
    wait_until(lambda: server.try_generate(PROMPT, adapter_id).is_success, "a retry succeeds")
    assert not list(server.scratch.glob("lorabay-*/*/tmp*"))


def test_a_full_disk_fails_only_the_download(server, hub, s3, adapter):
    adapter_dir = adapter()
    shard = server.shard()
    ids = [hub.publish("acme/no-room", adapter_dir), s3.publish("no-room", adapter_dir)]
    # A write then fails half-way, as on a full disk.
    limits = shard.rlimit(psutil.RLIMIT_FSIZE)
    shard.rlimit(psutil.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        for status, message in (error_of(server, adapter_id) for adapter_id in ids):
            assert status == 503
            assert "File too large" in message
        assert server.try_generate(PROMPT, adapter_dir).is_success
        assert not list(server.scratch.glob("lorabay-*/*/tmp*"))
    finally:
        shard.rlimit(psutil.RLIMIT_FSIZE, limits)
    wait_until(
        lambda: all(server.try_generate(PROMPT, adapter_id).is_success for adapter_id in ids),
        "it has room",
    )
    assert server.shard() == shard


def test_chat_templates_come_from_every_source(server, hub, s3, adapter):
    tokenizer = tiny_tokenizer()
    adapter_dir = adapter()
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools"}
    tokenizer.save_pretrained(adapter_dir)
    body = {"messages": [{"role": "user", "content": "x"}], "tool_choice": "none"}
    for adapter_id in (
        hub.publish("acme/templates", adapter_dir),
        s3.publish("templates", adapter_dir),
    ):
        for tools, text in (([], "plain"), ([{"function": {"name": "f"}}], "with tools")):
            response = server.post("/tokenize", model=adapter_id, tools=tools, **body).json()
            assert tokenizer.decode(response["tokens"]) == text


@pytest.mark.slow
def test_lorax_settings_find_the_model_and_adapters_on_s3(server, lorax_server, s3, adapter):
    adapter_dir = adapter()
    s3.publish("bare/one", adapter_dir)
    response = lorax_server.generate(PROMPT, "bare/one")
    assert_same_output(response, server.generate(PROMPT, adapter_dir))


def test_an_oversized_file_is_rejected_from_the_s3_listing(server, s3, adapter):
    adapter_dir = adapter()
    (adapter_dir / "generation_config.json").write_text("{}".ljust(4 << 20))
    assert_serves(server, s3.publish("largest", adapter_dir), adapter_dir)
    (adapter_dir / "generation_config.json").write_text("{}".ljust((4 << 20) + 1))
    assert "limit is 4194304" in server.try_generate("x", s3.publish("too-large", adapter_dir)).text


def test_an_s3_prefix_matches_a_whole_directory_across_listing_pages(server, s3, adapter):
    one = adapter("one")
    ten = adapter("ten")
    for index in range(10):
        (one / f"a-note-{index}").write_text("listed before the adapter's files")
    s3.publish("a/1", one)
    s3.publish("a/10", ten)
    s3.publish("a/1/checkpoint-5", ten)
    assert s3.client.list_objects_v2(Bucket="adapters", Prefix="a/1/")["IsTruncated"]
    assert_serves(server, "s3://adapters/a/1", one)
    assert_serves(server, "adapters/a/10/", ten, adapter_source="s3")
    for adapter_id in (
        "s3://adapters/a",
        "s3://adapters/a/100",
        "s3://no-bucket/a/1",
        "s3://",
        "s3://a b/c",
    ):
        assert error_of(server, adapter_id)[0] == 404


@pytest.mark.parametrize("fault", [503, "cut", "time-out"])
def test_an_s3_download_is_retried(server, s3, adapter, fault):
    adapter_dir = adapter()
    s3.faults.append(threading.Event() if fault == "time-out" else fault)
    assert_serves(server, s3.publish(f"retried/{fault}", adapter_dir), adapter_dir)
    assert not s3.faults


def test_an_s3_download_that_is_always_truncated_is_never_served(server, s3, adapter):
    s3.faults += ["cut"] * 10
    status, message = error_of(server, s3.publish("always-cut", adapter()))
    s3.faults.clear()
    assert status == 503
    assert "S3" in message


@pytest.mark.slow
def test_an_orbax_checkpoint_is_fetched_whole_from_s3(server, s3, adapter, tmp_path):
    peft = adapter(target_modules=["q_proj"])
    adapter_dir = save_orbax(kernels_of(peft, head_dim=12), peft, tmp_path / "orbax")
    assert_serves(server, s3.publish("orbax", adapter_dir), adapter_dir)
