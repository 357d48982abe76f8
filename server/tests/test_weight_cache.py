"""Tests that the weight cache gives what a load without it gives, whatever happens to its files."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from harness.adapters import make_adapter
from harness.disks import fake_free_space
from harness.driver import Driver, Request
from harness.families import RAW_LOGPROBS, family_model
from harness.hooks import with_shard_hook
from harness.marks import slow
from harness.models import edit_json, tiny_model
from harness.quantized import FORMATS, quantize
from harness.server import Server
from lorabay.model_loader import progress, weight_cache
from lorabay.model_loader.weight_cache import WeightCache
from lorabay.model_loader.weights import WeightLoader
from lorabay.models.loader import load_model, open_checkpoint
from lorabay.ops.matrix import WeightFormat
from lorabay.utils import disk_cache
from lorabay.utils.disk_cache import DiskCache
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.memory import TensorAllocator

FORMAT = WeightFormat(torch.bfloat16)
LIMIT = 1 << 30
ALLOCATE = TensorAllocator().zeros


@pytest.fixture(autouse=True)
def caches_tiny_models_on_any_disk(monkeypatch):
    monkeypatch.setattr(weight_cache, "MIN_CHECKPOINT_BYTES", 0)
    fake_free_space(0.16, monkeypatch.setattr)  # just above what the cache leaves free
    # The digest of the real package is slow, and changes if a file is edited during a test.
    monkeypatch.setattr(weight_cache, "_PACKAGE", Path(progress.__file__).parent / "quantization")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def model(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture
def serve(root, tmp_path_factory):
    """Returns a function that starts a shard, and gives the logprobs of a prompt."""

    def serve(model, quantize="int4", adapter=None, **settings):
        defaults = {"weight_cache_dir": str(root), "weight_cache_size": LIMIT, "threads": 1}
        defaults |= {"dtype": "bfloat16", "max_batch_total_tokens": 256, "device_memory": 1 << 30}
        checkpoint = open_checkpoint(str(model), quantize=quantize)
        driver = Driver(checkpoint, tmp_path_factory.mktemp("shard"), **defaults | settings)
        handle = driver.download(adapter) if adapter else None
        [request] = driver.run([Request(list(range(1, 20)), 1, handle, scoring=RAW_LOGPROBS)])
        return [token.logprob for token in request.scored_prompt]

    return serve


def files_in(root):
    return sorted(path for path in root.rglob("*") if path.is_file())


def forbid_reading_matrices(monkeypatch):
    monkeypatch.delattr(WeightLoader, "read")
    monkeypatch.delattr(WeightLoader, "read_experts")


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        file.write(content)


def flip_bit(path, offset):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1]))


def test_a_second_start_reads_no_matrix_and_gives_the_same_answer(
    serve, model, root, monkeypatch, logged
):
    expected = serve(model, weight_cache_dir=None)
    assert not root.exists()
    assert serve(model) == expected
    forbid_reading_matrices(monkeypatch)
    assert serve(model) == expected
    count = len(files_in(root))
    assert any(f"Read {count} of {count} quantised matrices" in message for message in logged)


@pytest.mark.parametrize("name", ["gpt-oss", "gpt2", slow("qwen3.5-moe"), slow("gemma4-e2b")])
def test_a_family_is_the_same_from_the_cache(serve, tmp_path, logged, name):
    model = family_model(tmp_path / "model", name)
    assert serve(model) == serve(model)
    assert any("from the weight cache" in message for message in logged)


@pytest.mark.parametrize("name", ["nf4", "nvfp4", "block-fp8", slow("gptq-act-order")])
def test_a_quantised_checkpoint_is_the_same_from_the_cache(serve, tmp_path, logged, name):
    original = tiny_model(tmp_path / "original", hidden_size=96, intermediate_size=160, head_dim=16)
    model = quantize(FORMATS[name], original, tmp_path).quantized
    assert serve(model, quantize=None) == serve(model, quantize=None)
    assert any("from the weight cache" in message for message in logged)


def test_weights_that_change_in_place_miss_even_with_their_old_size_and_time(
    serve, model, monkeypatch
):
    monkeypatch.setattr("lorabay.shard.startup.model_digest", lambda *_: "misses the change")
    before = serve(model)
    weights = model / "model.safetensors"
    status = weights.stat()
    overwrite(weights, status.st_size // 2 // 4 * 4, bytes(16384))
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before != serve(model) == serve(model, weight_cache_dir=None)


@pytest.mark.parametrize("change", ["scheme", "dtype", "config", "code", "libraries", "version"])
def test_whatever_decides_the_values_is_in_the_key(serve, model, monkeypatch, logged, change):
    serve(model)
    settings = {"scheme": {"quantize": "int8"}, "dtype": {"dtype": "float32"}}.get(change, {})
    if change == "config":
        edit_json(model / "config.json", rms_norm_eps=1e-3)
    if change == "code":
        monkeypatch.setattr(weight_cache, "_PACKAGE", Path(disk_cache.__file__).parent)
    if change == "libraries":
        installed = [SimpleNamespace(version="0")]
        fake_metadata = SimpleNamespace(distributions=lambda name: installed)
        monkeypatch.setattr(weight_cache, "metadata", fake_metadata)
    if change == "version":
        monkeypatch.setattr(disk_cache, "FORMAT_VERSION", 0)
    serve(model, **settings)
    assert not any("weight cache" in message for message in logged)


def test_each_shard_has_its_own_slices(model, root, monkeypatch):
    def embedding(rank, size, is_cached):
        checkpoint = open_checkpoint(str(model), quantize="int8")
        cache = WeightCache.open(root, LIMIT, checkpoint, "", FORMAT) if is_cached else None
        group = TensorParallelGroup(rank, size)
        return load_model(checkpoint, FORMAT, group, cache=cache).embed_tokens.weight.dense()

    layouts = [(0, 1), (0, 2), (1, 2)]
    expected = {layout: embedding(*layout, is_cached=False) for layout in layouts}
    for layout in layouts * 2:
        assert embedding(*layout, is_cached=True).equal(expected[layout])


def test_weights_that_change_during_a_load_are_not_stored(model, root):
    checkpoint = open_checkpoint(str(model), quantize="int4")
    cache = WeightCache.open(root, LIMIT, checkpoint, "", FORMAT)
    overwrite(model / "model.safetensors", -4, bytes(4))
    load_model(checkpoint, FORMAT, cache=cache)
    assert not root.exists()
    assert WeightCache.open(root, LIMIT, checkpoint, "", FORMAT) is None


def test_nothing_is_stored_where_nothing_would_be_gained(serve, model, root, monkeypatch):
    serve(model, quantize=None)
    serve(model, is_on_s3=True)
    monkeypatch.setattr(weight_cache, "MIN_CHECKPOINT_BYTES", 32 << 20)
    serve(model)
    assert not root.exists()


DAMAGES = {
    "a bit of a tensor": lambda path, _: flip_bit(path, -100),
    "a bit of the pickle": lambda path, _: flip_bit(path, 40),
    "a bit of its length": lambda path, _: flip_bit(path, 3),
    "cut short": lambda path, _: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path, _: os.truncate(path, 0),
    "another matrix's file": lambda path, other: shutil.copy(other, path),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_noticed_and_replaced(serve, model, root, monkeypatch, logged, damage):
    expected = serve(model)
    DAMAGES[damage](*files_in(root)[:2])
    assert serve(model) == expected
    assert sum("Ignoring the weight cache" in message for message in logged) == 1
    forbid_reading_matrices(monkeypatch)
    assert serve(model) == expected


def test_a_loaded_value_outlives_its_file(root):
    cache = DiskCache(root, LIMIT, "key", ())
    cache.store("name", torch.arange(5000))
    loaded = cache.load("name", ALLOCATE)
    os.truncate(*files_in(root), 0)
    assert loaded.equal(torch.arange(5000))


@pytest.mark.parametrize("fault", ["not a directory", "disk full", "disk nearly full", "limit"])
def test_a_cache_that_cannot_be_written_costs_one_warning(
    serve, model, root, monkeypatch, logged, fault
):
    def fail(*_):
        raise OSError("No space left on device")

    expected = serve(model, weight_cache_dir=None)
    if fault == "not a directory":
        root.touch()
    if fault == "disk full":
        monkeypatch.setattr(os, "replace", fail)
    if fault == "disk nearly full":
        fake_free_space(0.14, monkeypatch.setattr)
    assert serve(model, weight_cache_size=100 if fault == "limit" else LIMIT) == expected
    assert sum("weight cache" in message for message in logged) == 1
    assert not files_in(root)


def test_a_model_larger_than_the_limit_is_cached_in_part(serve, model, root, logged):
    expected = serve(model)
    limit = sum(path.stat().st_size for path in files_in(root)) * 3 // 4
    shutil.rmtree(root)
    assert (
        serve(model, weight_cache_size=limit) == serve(model, weight_cache_size=limit) == expected
    )
    assert 0 < sum(path.stat().st_size for path in files_in(root)) <= limit
    assert any("from the weight cache" in message for message in logged)


def test_the_least_recently_used_key_is_evicted_and_no_other_file(root):
    def cache(key):
        return DiskCache(root, 25_000, key, ())

    value = torch.ones(10_000, dtype=torch.uint8)
    cache("used again").store("name", value)
    cache("unused").store("name", value)
    (root / "notes").mkdir()
    (root / "notes" / "large").write_bytes(bytes(50_000))
    for directory in root.iterdir():
        os.utime(directory, (0, 0))
    cache("used again")
    cache("new").store("name", value)
    assert cache("unused").load("name", ALLOCATE) is None
    assert all(cache(key).load("name", ALLOCATE).equal(value) for key in ("used again", "new"))
    assert (root / "notes" / "large").exists()


def test_only_an_abandoned_partial_file_is_deleted(root):
    DiskCache(root, LIMIT, "key", ()).store("name", 1)
    [directory] = root.iterdir()
    for name in ("abandoned.partial", "growing.partial"):
        (directory / name).touch()
    os.utime(directory / "abandoned.partial", (0, 0))
    DiskCache(root, LIMIT, "other key", ()).store("name", 1)
    assert [path.name for path in directory.glob("*.partial")] == ["growing.partial"]


def test_writers_at_once_never_show_a_reader_part_of_a_file(root, logged):
    value = torch.arange(300_000)

    def store_and_load(_):
        cache = DiskCache(root, LIMIT, "key", ())
        cache.store("name", value)
        return cache.load("name", TensorAllocator().zeros).equal(value)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(store_and_load, range(24)))
    assert len(files_in(root)) == 1 and not logged


def test_files_are_private_and_another_users_are_not_trusted(root, monkeypatch):
    DiskCache(root, LIMIT, "key", ()).store("name", 1)
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [root, *root.rglob("*")])
    other_user = SimpleNamespace(st_uid=os.geteuid() + 1)
    with monkeypatch.context() as patch:  # pytest itself calls fstat after the test
        patch.setattr(os, "fstat", lambda _: other_user)
        assert DiskCache(root, LIMIT, "key", ()).load("name", ALLOCATE) is None


def test_a_file_can_hold_only_the_listed_classes(root):
    DiskCache(root, LIMIT, "key", ()).store("name", SimpleNamespace(size=1))
    assert DiskCache(root, LIMIT, "key", ()).load("name", ALLOCATE) is None
    assert DiskCache(root, LIMIT, "key", [SimpleNamespace]).load("name", ALLOCATE).size == 1


def test_pissa_decomposes_the_weights_only_at_the_first_start(serve, model, tmp_path, monkeypatch):
    adapter = make_adapter(model, tmp_path / "adapter", init_lora_weights="pissa")
    expected = serve(model, quantize=None, adapter=adapter)
    monkeypatch.delattr("lorabay.adapters.convert.pissa.leading_vectors")
    assert serve(model, quantize=None, adapter=adapter) == expected


def test_only_a_slow_load_logs_its_progress(model, monkeypatch, logged):
    load_model(open_checkpoint(str(model)), FORMAT)
    assert not logged
    monkeypatch.setattr(progress, "INTERVAL_S", 0)
    load_model(open_checkpoint(str(model)), FORMAT)
    percentages = [int(message.split()[-1].removesuffix("%")) for message in logged]
    assert percentages == sorted(percentages) and percentages[0] < 50 < 99 <= percentages[-1]


@pytest.mark.slow
def test_a_server_caches_under_the_cache_home_unless_told_otherwise(tmp_path):
    model = tiny_model(tmp_path / "model", intermediate_size=24000)
    home = tmp_path / "home"

    def log_of(*flags):
        env = {"XDG_CACHE_HOME": str(home), "LORABAY_WEIGHT_CACHE_DIR": ""}
        env = with_shard_hook(env, "harness.disks:fake_free_space", 1)
        with Server(model, "--quantize", "int8", *flags, env=env) as server:
            return server.log

    log_of("--weight-cache-size", "0")
    assert not home.exists()
    log_of()
    assert "from the weight cache" in log_of("--weight-cache-dir", home / "lorabay" / "weights")
