"""Tests the adapter pool's byte budget, the host and disk tiers, and the prefix cache."""

import shutil

import pytest

from harness.adapters import edit_config, edit_tensors
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.server import concurrently, wait_until

PROMPT = "the lazy dog"
POOL_BYTES = 260_000  # Fits three adapters of rank 8.
SMALL_POOL = ("--device-memory", "100MB", "--adapter-memory-fraction", POOL_BYTES / 100e6)


def states(server, *ids):
    return [server.adapter(adapter_id).get("state") for adapter_id in ids]


def cache_files(server):
    return list(server.scratch.rglob("*.packed"))


@pytest.mark.slow
def test_adapters_count_against_the_pool_by_their_resident_bytes(launch, llama, adapter):
    server = launch(llama, *SMALL_POOL)
    a = adapter("a")
    b = adapter("b")
    half = adapter("half")  # Saved in bfloat16 below, but resident in float32.
    double = adapter("double", r=16)
    with edit_tensors(half) as tensors:
        tensors.update({key: tensor.bfloat16() for key, tensor in tensors.items()})
    for adapter_id in (a, b, half, double):
        server.generate(PROMPT, adapter_id)
    assert states(server, a, b, half, double) == ["host", "host", "resident", "resident"]
    size = server.adapter(a)["bytes"]
    assert [server.adapter(adapter_id)["bytes"] for adapter_id in (half, double)] == [
        size,
        2 * size,
    ]
    assert server.adapter(a)["memory_fraction"] == pytest.approx(size / POOL_BYTES, rel=1e-4)

    response = server.try_generate(PROMPT, adapter("huge", r=128))
    assert response.status_code == 424
    for fact in (16 * size, server.status()["budget_bytes"], "--adapter-memory-fraction"):
        assert str(fact) in response.json()["error"]
    assert server.status()["used_bytes"] == 3 * size


def test_small_adapters_are_not_padded_to_the_largest_rank(server, adapter, tmp_path):
    small = adapter("small", r=4)
    adapter_dirs = [adapter(r=256), *(shutil.copytree(small, tmp_path / str(n)) for n in range(20))]
    concurrently(lambda adapter_dir: server.generate(PROMPT, adapter_dir), adapter_dirs)
    assert set(states(server, *adapter_dirs)) == {"resident"}
    file_bytes = sum(
        (adapter_dir / "adapter_model.safetensors").stat().st_size for adapter_dir in adapter_dirs
    )
    assert sum(server.adapter(adapter_id)["bytes"] for adapter_id in adapter_dirs) == pytest.approx(
        file_bytes, rel=0.1
    )


@pytest.mark.slow
def test_every_tier_keeps_its_limit_and_serves_after_the_source_is_gone(launch, llama, adapter):
    tiers = ("--adapter-host-memory", "100kB", "--adapter-disk-cache", "100kB")
    server = launch(llama, "--max-active-adapters", 1, *tiers)
    adapter_dirs = [adapter(name) for name in "abcd"]
    responses = [server.generate(PROMPT, adapter_dir) for adapter_dir in adapter_dirs]
    assert states(server, *adapter_dirs) == [None, "disk", "host", "resident"]
    disk_bytes = server.status()["disk_used_bytes"]
    wait_until(
        lambda: [file.stat().st_size for file in cache_files(server)] == [disk_bytes],
        "the shard has written the one file",
    )

    for adapter_dir in adapter_dirs:
        adapter_dir.rename(adapter_dir.with_suffix(".gone"))
    with server.stream(PROMPT, max_new_tokens=300) as other_stream:
        for index in (3, 2, 1):
            assert_same_output(server.generate(PROMPT, adapter_dirs[index]), responses[index])
        assert server.try_generate(PROMPT, adapter_dirs[0]).status_code == 424
        assert len(list(other_stream)) == 300
    adapter_dirs[0].with_suffix(".gone").rename(adapter_dirs[0])
    wait_until(lambda: server.try_generate(PROMPT, adapter_dirs[0]).is_success, "a retry succeeds")


@pytest.mark.slow
def test_unloading_frees_every_tier(launch, llama, adapter):
    server = launch(llama, *SMALL_POOL, "--adapter-host-memory", "1MB")
    adapter_dir = adapter()
    empty = server.status()
    names = [f"copy-{index}" for index in range(200)]
    for name in names:
        assert server.load(name, adapter_dir).is_success
        server.generate(PROMPT, name, max_new_tokens=1)
    assert {entry["state"] for entry in server.status()["adapters"]} == {"resident", "host", "disk"}
    assert all(server.unload(name).is_success for name in names)
    assert (server.status(), server.names()) == (empty, [])
    wait_until(lambda: not cache_files(server), "the files are gone")


def test_unloading_frees_the_shards_memory(server, adapter):
    def shard_rss():
        return server.shard().memory_info().rss

    adapter_dir = adapter(r=1024)
    names = [f"large-{index}" for index in range(24)]
    server.generate(PROMPT, adapter_dir)
    before = shard_rss()
    size = server.adapter(adapter_dir)["bytes"]
    for index, name in enumerate(names):
        assert server.load(name, edit_config(adapter_dir, lora_alpha=index + 1)).is_success
        if index % 2:  # Moves every other adapter into the pool.
            server.generate(PROMPT, name, max_new_tokens=1)
    assert shard_rss() > before + 0.8 * size * len(names)
    assert all(server.unload(name).is_success for name in names)
    wait_until(lambda: shard_rss() < before + 0.2 * size * len(names), "the memory is back")


def test_the_prefix_cache_is_shared_only_between_equal_weights(server, adapter, tmp_path):
    prompt = list(range(300, 0, -1))  # No other test sends a prompt that starts like this.
    x = adapter("x")
    y = adapter("y")

    def run(adapter_id, **body):
        """Returns the number of cached tokens, and the output's logprobs."""
        response = server.complete(prompt, adapter_id, logprobs=0, ignore_eos=True, **body)
        num_cached = response["usage"]["prompt_tokens_details"]["cached_tokens"]
        return num_cached, response["choices"][0]["logprobs"]["token_logprobs"][-16:]

    for adapter_id in (x, y, None):
        cold_cached, cold_logprobs = run(adapter_id)
        warm_cached, warm_logprobs = run(adapter_id)
        # The cached blocks have no prompt logprobs, so this request computes them again.
        echo_cached, expected = run(adapter_id, echo=True)
        assert (cold_cached, warm_cached, echo_cached) == (0, 256, 0)
        assert cold_logprobs == pytest.approx(expected, abs=TOLERANCE)
        assert warm_logprobs == pytest.approx(expected, abs=TOLERANCE)
    copy_cached, _ = run(shutil.copytree(x, tmp_path / "same-weights"))
    assert copy_cached == 256


@pytest.mark.slow
def test_pinned_adapters_stay_resident_and_leave_less_room_for_others(launch, llama, adapter):
    pinned = adapter("pinned")
    others = [adapter(name, r=16) for name in "ab"]
    flags = ("--lora-modules", f"pin={pinned}", "--preloaded-adapter-ids", "pin")
    server = launch(llama, *SMALL_POOL, *flags)
    wait_until(lambda: states(server, "pin") == ["resident"], "it is loaded without a request")
    for other in others:
        server.generate(PROMPT, other)
    assert states(server, "pin", *others) == ["resident", "host", "resident"]
    rejection = server.try_generate(PROMPT, adapter("whole-pool", r=24))
    assert rejection.status_code == 424
    assert "pinned" in rejection.json()["error"]

    assert server.load("pin", others[0], load_inplace=True).is_success
    response = server.generate(PROMPT, "pin", decoder_input_details=True)
    assert difference(response, load_peft(llama, others[0])) < TOLERANCE
    assert (server.adapter("pin")["pinned"], server.adapter("pin")["rank"]) == (True, 16)
