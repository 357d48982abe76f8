"""Tests that the adapter registry survives restarts, upgrades, corruption and disk failures."""

import json
import shutil
import stat
import subprocess
from hashlib import sha256
from pathlib import Path

import pytest

from harness.programs import with_tmpfs
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.server import LORABAY, Server, route, wait_until

PROMPT = "the quick brown fox jumps over the lazy dog"
WEIGHTS = "adapter_model.safetensors"
# Makes flock fail as on a file system without locks, while the file that $NO_LOCKS names exists.
FLOCK_SHIM = """
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
int flock(int file, int operation) {
    if (access(getenv("NO_LOCKS"), F_OK) == 0) return errno = ENOLCK, -1;
    return syscall(SYS_flock, file, operation);
}
"""


def assert_serves(server, name, adapter_dir):
    assert_same_output(server.generate(PROMPT, name), server.generate(PROMPT, adapter_dir))


def status_of(server, name):
    return server.post("/v1/completions", model=name, prompt="x", max_tokens=1).status_code


def record_file(registry, name):
    return registry / f"{sha256(name.encode()).hexdigest()}.json"


def world_accessible(registry):
    entries = [*registry.glob("*.json"), registry / "uploads"]
    return [entry for entry in entries if entry.stat().st_mode & stat.S_IRWXO]


@pytest.mark.slow
def test_by_default_uploads_survive_a_restart_and_loads_do_not(launch, llama, adapter, tmp_path):
    first = adapter("first")
    second = adapter("second")
    same_name = adapter("sql")
    options = {"env": {"XDG_DATA_HOME": str(tmp_path / "data")}, "cwd": tmp_path}
    server = launch(llama, **options)
    [registry] = (tmp_path / "data/lorabay").iterdir()
    assert str(registry) in server.log
    for adapter_dir in [first, *[second] * 11]:
        assert server.upload("sql", adapter_dir).is_success
    assert server.upload("flagged", first).is_success
    assert server.http.delete(route("flagged")).is_success
    assert server.load("loaded", first).is_success
    # An unrelated server of the same model must not follow this pause.
    assert server.post("/pause").is_success and not (registry / "pauses").exists()
    assert not [path for path in registry.rglob("*") if path.stat().st_mode & stat.S_IRWXO]
    assert stat.S_IMODE(registry.stat().st_mode) == 0o700
    server.stop()

    # The same model by another path has the same default registry.
    link = tmp_path / "link"
    link.symlink_to(llama)
    server = launch(link, "--lora-modules", f"flagged={second}", **options)
    assert server.names() == ["flagged", "sql"]
    assert server.versions("sql") == (12, list(range(1, 13)))
    assert_serves(server, "sql", second)
    assert_serves(server, "sql@1", first)
    assert_serves(server, "flagged", second)
    assert status_of(server, str(next(registry.glob("uploads/*")))) == 404

    # A deleted name does not fall back to a directory, and its version numbers are not reused.
    assert server.http.delete(route("sql")).is_success
    assert [status_of(server, adapter_id) for adapter_id in ("sql", "sql@1", "./sql")] == [
        404,
        404,
        200,
    ]
    assert server.load("sql", same_name).is_success
    assert_serves(server, "sql", same_name)
    assert server.unload("sql").is_success
    assert status_of(server, "sql") == 404
    assert server.upload("sql", first).json()["version"] == 13
    assert server.upload("flagged", first).json()["version"] == 2
    assert status_of(server, "sql@1") == 404


@pytest.mark.slow
def test_an_unwritable_default_registry_rejects_only_uploads(launch, llama, adapter, tmp_path):
    blocked = tmp_path / "a-file"
    blocked.touch()
    server = launch(llama, env={"XDG_DATA_HOME": str(blocked)})
    adapter_dir = adapter()
    assert server.upload("sql", adapter_dir).status_code == 503
    assert server.load("sql", adapter_dir).is_success
    assert server.names() == ["sql"]
    assert_serves(server, "sql", adapter_dir)
    assert server.unload("sql").is_success


def test_a_registry_of_format_2_is_read_completely(llama, tmp_path):
    """Commit c0ea6e6 wrote the fixture, with its working directory as the only --adapter-dir."""
    home = shutil.copytree(Path(__file__).parent / "data/registry-format-2", tmp_path / "home")
    registry = home / "registry"
    adapters = home / "adapters"
    stored = {path: path.read_bytes() for path in registry.rglob("*") if path.is_file()}
    tenants = tmp_path / "tenants.json"
    tenants.write_text(json.dumps([{"name": "acme", "key": "acme", "adapter_dir": str(adapters)}]))
    # The adapters name a base model of 70B, which a new upload could not.
    model = shutil.copytree(llama, tmp_path / "llama-1B")
    flags = ("--adapter-registry", registry, "--tenants", tenants, "--admin-key", "admin")
    with Server(model, *flags, "--lora-modules", "unloaded=adapters/a", cwd=home) as server:
        admin = server.with_key("admin")
        acme = server.with_key("acme")
        assert admin.names() == ["loaded", "sql", "team/légal"]
        assert acme.names() == ["own", "sql", "loaded", "team/légal"]
        assert admin.versions("sql") == (2, [1, 2, 3])
        assert acme.versions("sql") == (2, [1, 2])
        references = {name: load_peft(llama, adapters / name) for name in "abc"}
        for caller, names in [
            (admin, {"sql": "b", "sql@1": "a", "sql@3": "c", "team/légal": "c", "loaded": "c"}),
            (acme, {"sql": "a", "sql@1": "c", "own": "b", "loaded": "c"}),
        ]:
            for name, expected in names.items():
                response = caller.generate(PROMPT, name, decoder_input_details=True)
                assert difference(response, references[expected]) < TOLERANCE, name
        chat = admin.chat([{"role": "user", "content": "x"}], "sql", max_tokens=1)
        assert chat["usage"]["prompt_tokens"] == 1  # Rendered by that version's chat template.

        wait_until(lambda: not world_accessible(registry), "the registry is private")
        assert {path: path.read_bytes() for path in stored} == stored
        assert "base-model" in admin.upload("sql", adapters / "a").text
        config = adapters / "a/adapter_config.json"
        config.write_text(config.read_text().replace("acme/other-70B", "llama-1B"))
        assert admin.upload("sql", adapters / "a").json()["version"] == 5


@pytest.mark.slow
def test_a_restart_removes_only_unfinished_uploads(launch, llama, adapter, tmp_path):
    registry = tmp_path / "registry"
    adapter_dir = adapter()
    server = launch(llama, "--adapter-registry", registry)
    assert server.upload("restored", adapter_dir).is_success
    [restored_version] = registry.glob("uploads/*")
    backup = {}
    for name in ("damaged", "missing"):
        assert server.upload(name, adapter_dir).is_success
        backup[name] = record_file(registry, name).read_bytes()

    # A load replaces a corrupt record, and keeps a copy of it.
    corrupt_record = backup["damaged"][:-1]
    record_file(registry, "damaged").write_bytes(corrupt_record)
    assert server.load("damaged", adapter("other")).is_success
    assert [path.read_bytes() for path in registry.glob("*.damaged-*")] == [corrupt_record]
    assert server.post("/pause").is_success
    server.stop()

    record_file(registry, "missing").unlink()
    # A backup that only adds files keeps the marker from while the upload was in progress.
    (restored_version / ".disposable").touch()
    unfinished = registry / "uploads/unfinished"
    unfinished.mkdir()
    (unfinished / ".disposable").touch()
    server = launch(llama, "--adapter-registry", registry)
    wait_until(lambda: not unfinished.exists(), "the sweep has run")
    # The stored pause has ended with the only replica that applied it.
    assert server.http.get("/is_paused").json() == {"is_paused": False}
    assert server.generate("x", "restored")["adapter_version"] == 1
    for name, record in backup.items():
        record_file(registry, name).write_bytes(record)
        assert_serves(server, name, adapter_dir)
    assert len(list(registry.rglob(WEIGHTS))) == 3

    # Removing a corrupt record does not free its version numbers.
    record_file(registry, "restored").write_text("{")
    assert server.unload("restored").is_success
    assert server.upload("restored", adapter_dir).json()["version"] == 2


@pytest.mark.slow
def test_a_failed_disk_or_one_without_locks_makes_the_registry_read_only(
    launch, llama, adapter, tmp_path
):
    shim = tmp_path / "no_locks.so"
    no_locks_flag = tmp_path / "no-locks"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-o", shim, "-"]
    subprocess.run(compiler, input=FLOCK_SHIM, text=True, check=True)
    registry = tmp_path / "registry"
    old = adapter("old")
    new = adapter("new")
    env = {"LD_PRELOAD": str(shim), "NO_LOCKS": str(no_locks_flag)}
    server = launch(llama, "--adapter-registry", registry, env=env)
    assert server.upload("sql", old).is_success
    assert server.upload("sql", new).is_success

    def assert_read_only(cause):
        changes = [server.upload("sql", old), server.activate("sql", 1), server.load("new", new)]
        for response in [*changes, server.http.delete(route("sql"))]:
            assert response.status_code == 503 and cause in response.text, response.text
            assert str(registry) not in response.text
        assert_serves(server, "sql", new)
        assert_serves(server, "sql@1", old)
        assert server.names() == ["sql"]
        assert server.is_healthy()

    no_locks_flag.touch()
    assert_read_only("cannot lock")
    assert len(list(registry.glob("uploads/*"))) == 2
    no_locks_flag.unlink()

    # Every system call on the registry fails from here on, as on a mount whose disk has failed.
    away = registry.rename(tmp_path / "away")
    registry.touch()
    assert_read_only("Not a directory")
    wait_until(lambda: "the adapter registry failed" in server.log, "the log says so")
    registry.unlink()
    away.rename(registry)
    assert server.activate("sql", 1).is_success


@pytest.mark.slow
def test_rollback_and_delete_work_on_a_full_disk(launch, llama, adapter, tmp_path):
    registry = tmp_path / "registry"
    registry.mkdir()
    command = [*with_tmpfs("REGISTRY", "1m"), *LORABAY]
    env = {"REGISTRY": str(registry)}
    server = launch(llama, "--adapter-registry", registry, env=env, command=command)
    adapter_dir = adapter()

    def fill_the_disk():
        filler = Path(f"/proc/{server.process.pid}/root{registry}/filler")
        with filler.open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(4096))

    assert all(server.upload("sql", adapter_dir).is_success for _ in range(3))
    assert server.post("/pause").is_success
    fill_the_disk()
    assert "No space" in server.upload("sql", adapter_dir).text
    for change in (
        lambda: server.post("/resume"),
        lambda: server.activate("sql", 1),
        lambda: server.activate("sql", 2),
        lambda: server.http.delete(route("sql@1")),
        lambda: server.http.delete(route("sql")),
    ):
        fill_the_disk()
        assert change().is_success
    assert server.upload("sql", adapter_dir).json()["version"] == 4
