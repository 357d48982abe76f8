"""The byte budget, the tiers below it, and the prefix cache."""

import shutil

import pytest

from harness.adapters import edit_config, edit_tensors
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.server import concurrently, wait_until

PROMPT = "the lazy dog"
POOL = 260_000  # three adapters of rank 8
SMALL_POOL = ("--device-memory", "100MB", "--adapter-memory-fraction", POOL / 100e6)


def states(server, *ids):
    return [server.adapter(id).get("state") for id in ids]


def cache_files(server):
    return list(server.scratch.rglob("*.packed"))


def test_adapters_are_charged_by_resident_bytes(launch, llama, adapter):
    server = launch(llama, *SMALL_POOL)
    a, b, half, double = adapter("a"), adapter("b"), adapter("half"), adapter("double", r=16)
    with edit_tensors(half) as tensors:
        tensors.update({key: tensor.bfloat16() for key, tensor in tensors.items()})
    for id in (a, b, half, double):
        server.generate(PROMPT, id)
    assert states(server, a, b, half, double) == ["host", "host", "resident", "resident"]
    size = server.adapter(a)["bytes"]
    assert [server.adapter(id)["bytes"] for id in (half, double)] == [size, 2 * size]
    assert server.adapter(a)["memory_fraction"] == pytest.approx(size / POOL, rel=1e-4)

    response = server.try_generate(PROMPT, adapter("huge", r=128))
    assert response.status_code == 424
    for fact in (16 * size, server.status()["budget_bytes"], "--adapter-memory-fraction"):
        assert str(fact) in response.json()["error"]
    assert server.status()["used_bytes"] == 3 * size


def test_one_large_rank_costs_the_small_ones_nothing(server, adapter, tmp_path):
    small = adapter("small", r=4)
    folders = [adapter(r=256), *(shutil.copytree(small, tmp_path / str(n)) for n in range(20))]
    concurrently(lambda folder: server.generate(PROMPT, folder), folders)
    assert set(states(server, *folders)) == {"resident"}
    files = sum((folder / "adapter_model.safetensors").stat().st_size for folder in folders)
    assert sum(server.adapter(id)["bytes"] for id in folders) == pytest.approx(files, rel=0.1)


def test_every_tier_keeps_its_limit_and_outlives_the_source(launch, llama, adapter):
    tiers = ("--adapter-host-memory", "100kB", "--adapter-disk-cache", "100kB")
    server = launch(llama, "--max-active-adapters", 1, *tiers)
    folders = [adapter(name) for name in "abcd"]
    replies = [server.generate(PROMPT, folder) for folder in folders]
    assert states(server, *folders) == [None, "disk", "host", "resident"]
    assert [path.stat().st_size for path in cache_files(server)] == [
        server.status()["disk_used_bytes"]
    ]

    for folder in folders:
        folder.rename(folder.with_suffix(".gone"))
    with server.stream(PROMPT, max_new_tokens=300) as bystander:
        for index in (3, 2, 1):
            assert_same_output(server.generate(PROMPT, folders[index]), replies[index])
        assert server.try_generate(PROMPT, folders[0]).status_code == 424
        assert len(list(bystander)) == 300
    folders[0].with_suffix(".gone").rename(folders[0])
    wait_until(lambda: server.try_generate(PROMPT, folders[0]).is_success, "a retry succeeds")


def test_unloading_frees_every_tier(launch, llama, adapter):
    server, folder = launch(llama, *SMALL_POOL, "--adapter-host-memory", "1MB"), adapter()
    empty, names = server.status(), [f"copy-{index}" for index in range(200)]
    for name in names:
        assert server.load(name, folder).is_success
        server.generate(PROMPT, name, max_new_tokens=1)
    assert {entry["state"] for entry in server.status()["adapters"]} == {"resident", "host", "disk"}
    assert all(server.unload(name).is_success for name in names)
    assert (server.status(), server.names()) == (empty, [])
    wait_until(lambda: not cache_files(server), "the files are gone")


def test_unloading_frees_the_shards_memory(server, adapter):
    def held():
        return server.shard().memory_info().rss

    folder, names = adapter(r=1024), [f"large-{index}" for index in range(24)]
    server.generate(PROMPT, folder)
    before, size = held(), server.adapter(folder)["bytes"]
    for index, name in enumerate(names):
        assert server.load(name, edit_config(folder, lora_alpha=index + 1)).is_success
        if index % 2:  # into the pool
            server.generate(PROMPT, name, max_new_tokens=1)
    assert held() > before + 0.8 * size * len(names)
    assert all(server.unload(name).is_success for name in names)
    wait_until(lambda: held() < before + 0.2 * size * len(names), "the memory is back")


def test_a_cached_prefix_serves_only_the_weights_that_made_it(server, llama, adapter, tmp_path):
    prompt, x, y = list(range(1, 301)), adapter("x"), adapter("y")

    def run(id, **body):
        reply = server.complete(prompt, id, logprobs=0, ignore_eos=True, **body)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, reply["choices"][0]["logprobs"]["token_logprobs"][-16:]

    for id in (x, y, None):
        (cold, first), (warm, second), (scored, uncached) = run(id), run(id), run(id, echo=True)
        assert (cold, warm, scored) == (0, 256, 0)
        assert [*first, *second] == pytest.approx(uncached * 2, abs=TOLERANCE)
    assert run(shutil.copytree(x, tmp_path / "same-weights"))[0] == 256


def test_pinned_adapters_stay_and_shrink_the_room_for_others(launch, llama, adapter):
    pinned, others = adapter("pinned"), [adapter(name, r=16) for name in "ab"]
    flags = ("--lora-modules", f"pin={pinned}", "--preloaded-adapter-ids", "pin")
    server = launch(llama, *SMALL_POOL, *flags)
    wait_until(lambda: states(server, "pin") == ["resident"], "it is loaded without a request")
    for other in others:
        server.generate(PROMPT, other)
    assert states(server, "pin", *others) == ["resident", "host", "resident"]
    response = server.try_generate(PROMPT, adapter("whole-pool", r=24))
    assert response.status_code == 424 and "pinned" in response.json()["error"]

    assert server.load("pin", others[0], load_inplace=True).is_success
    reply = server.generate(PROMPT, "pin", decoder_input_details=True)
    assert difference(reply, load_peft(llama, others[0])) < TOLERANCE
    assert (server.adapter("pin")["pinned"], server.adapter("pin")["rank"]) == (True, 16)
