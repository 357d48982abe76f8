"""The adapter registry loses nothing to restarts, releases, damage or failures of its disk."""

import json
import os
import shutil
import stat
import subprocess
from hashlib import sha256
from pathlib import Path

import pytest

from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.server import LORABAY, Server, route, wait_until

PROMPT = "the quick brown fox jumps over the lazy dog"
WEIGHTS = "adapter_model.safetensors"
# Makes flock fail as on a file system without locks, while the file that $NO_LOCKS names exists.
NO_LOCKS = """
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


def assert_serves(server, name, folder):
    assert_same_output(server.generate(PROMPT, name), server.generate(PROMPT, folder))


def status_of(server, name):
    return server.post("/v1/completions", model=name, prompt="x", max_tokens=1).status_code


def record_file(registry, name):
    return registry / f"{sha256(name.encode()).hexdigest()}.json"


def open_to_others(registry):
    entries = [*registry.glob("*.json"), registry / "uploads"]
    return [entry for entry in entries if entry.stat().st_mode & stat.S_IRWXO]


def test_by_default_uploads_outlive_a_restart_and_loads_do_not(launch, llama, adapter, tmp_path):
    first, second, namesake = adapter("first"), adapter("second"), adapter("sql")
    options = {"env": {"XDG_DATA_HOME": str(tmp_path / "data")}, "cwd": tmp_path}
    server = launch(llama, **options)
    [registry] = (tmp_path / "data/lorabay").iterdir()
    assert str(registry) in server.log
    for folder in [first, *[second] * 11]:
        assert server.upload("sql", folder).is_success
    assert server.upload("flagged", first).is_success
    assert server.http.delete(route("flagged")).is_success
    assert server.load("loaded", first).is_success
    assert not [path for path in registry.rglob("*") if path.stat().st_mode & stat.S_IRWXO]
    assert stat.S_IMODE(registry.stat().st_mode) == 0o700
    server.stop()

    # The same model by another path.
    (link := tmp_path / "link").symlink_to(llama)
    server = launch(link, "--lora-modules", f"flagged={second}", **options)
    assert server.names() == ["flagged", "sql"]
    assert server.versions("sql") == (12, list(range(1, 13)))
    assert_serves(server, "sql", second)
    assert_serves(server, "sql@1", first)
    assert_serves(server, "flagged", second)
    assert status_of(server, str(next(registry.glob("uploads/*")))) == 404

    # Neither a deleted name nor its numbers ever mean other weights.
    assert server.http.delete(route("sql")).is_success
    assert [status_of(server, id) for id in ("sql", "sql@1", "./sql")] == [404, 404, 200]
    assert server.load("sql", namesake).is_success
    assert_serves(server, "sql", namesake)
    assert server.unload("sql").is_success and status_of(server, "sql") == 404
    assert server.upload("sql", first).json()["version"] == 13
    assert server.upload("flagged", first).json()["version"] == 2
    assert status_of(server, "sql@1") == 404


def test_a_default_registry_that_cannot_be_written_refuses_only_uploads(
    launch, llama, adapter, tmp_path
):
    (blocked := tmp_path / "a-file").touch()
    server, folder = launch(llama, env={"XDG_DATA_HOME": str(blocked)}), adapter()
    assert server.upload("sql", folder).status_code == 503
    assert server.load("sql", folder).is_success and server.names() == ["sql"]
    assert_serves(server, "sql", folder)
    assert server.unload("sql").is_success


def test_format_2_opens_whole(llama, tmp_path):
    """Commit c0ea6e6 wrote the fixture, with its working directory as the only --adapter-dir."""
    home = shutil.copytree(Path(__file__).parent / "data/registry-format-2", tmp_path / "home")
    registry, adapters = home / "registry", home / "adapters"
    stored = {path: path.read_bytes() for path in registry.rglob("*") if path.is_file()}
    tenants = tmp_path / "tenants.json"
    tenants.write_text(json.dumps([{"name": "acme", "key": "acme", "adapter_dir": str(adapters)}]))
    # The adapters name a base model of 70B, which a new upload could not.
    model = shutil.copytree(llama, tmp_path / "llama-1B")
    flags = ("--adapter-registry", registry, "--tenants", tenants, "--admin-key", "admin")
    with Server(model, *flags, "--lora-modules", "unloaded=adapters/a", cwd=home) as server:
        admin, acme = server.with_key("admin"), server.with_key("acme")
        assert admin.names() == ["loaded", "sql", "team/légal"]
        assert acme.names() == ["own", "sql", "loaded", "team/légal"]
        assert admin.versions("sql") == (2, [1, 2, 3]) and acme.versions("sql") == (2, [1, 2])
        references = {name: load_peft(llama, adapters / name) for name in "abc"}
        for caller, names in [
            (admin, {"sql": "b", "sql@1": "a", "sql@3": "c", "team/légal": "c", "loaded": "c"}),
            (acme, {"sql": "a", "sql@1": "c", "own": "b", "loaded": "c"}),
        ]:
            for name, expected in names.items():
                reply = caller.generate(PROMPT, name, decoder_input_details=True)
                assert difference(reply, references[expected]) < TOLERANCE, name
        chat = admin.chat([{"role": "user", "content": "x"}], "sql", max_tokens=1)
        assert chat["usage"]["prompt_tokens"] == 1  # by the version's own template

        wait_until(lambda: not open_to_others(registry), "the registry is private")
        assert {path: path.read_bytes() for path in stored} == stored
        assert "base-model" in admin.upload("sql", adapters / "a").text
        config = adapters / "a/adapter_config.json"
        config.write_text(config.read_text().replace("acme/other-70B", "llama-1B"))
        assert admin.upload("sql", adapters / "a").json()["version"] == 5


def test_a_start_removes_no_version_whose_record_is_damaged_or_missing(
    launch, llama, adapter, tmp_path
):
    registry, folder, other = tmp_path / "registry", adapter(), adapter("other")
    server = launch(llama, "--adapter-registry", registry)
    backup = {}
    for name in ("damaged", "missing"):
        assert server.upload(name, folder).is_success
        backup[name] = record_file(registry, name).read_bytes()
    record_file(registry, "damaged").write_bytes(backup["damaged"][:-1])
    assert server.load("damaged", other).is_success
    assert [path.read_bytes() for path in registry.glob("*.damaged-*")] == [backup["damaged"][:-1]]
    server.stop()
    record_file(registry, "missing").unlink()
    (unfinished := registry / "uploads/unfinished").mkdir()
    (unfinished / ".disposable").touch()

    server = launch(llama, "--adapter-registry", registry)
    wait_until(lambda: not unfinished.exists(), "the sweep has run")
    for name, record in backup.items():
        record_file(registry, name).write_bytes(record)
        assert_serves(server, name, folder)
    assert len(list(registry.rglob(WEIGHTS))) == 2


def test_a_dead_disk_or_one_without_locks_refuses_only_changes(launch, llama, adapter, tmp_path):
    shim, switch = tmp_path / "no_locks.so", tmp_path / "no-locks"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-o", shim, "-"]
    subprocess.run(compiler, input=NO_LOCKS, text=True, check=True)
    registry, old, new = tmp_path / "registry", adapter("old"), adapter("new")
    env = {"LD_PRELOAD": str(shim), "NO_LOCKS": str(switch)}
    server = launch(llama, "--adapter-registry", registry, env=env)
    assert server.upload("sql", old).is_success and server.upload("sql", new).is_success

    def assert_refuses_only_changes(cause):
        changes = [server.upload("sql", old), server.activate("sql", 1), server.load("new", new)]
        for response in [*changes, server.http.delete(route("sql"))]:
            assert response.status_code == 503 and cause in response.text, response.text
            assert str(registry) not in response.text
        assert_serves(server, "sql", new)
        assert_serves(server, "sql@1", old)
        assert server.names() == ["sql"] and server.is_healthy()

    switch.touch()
    assert_refuses_only_changes("cannot lock")
    assert len(list(registry.glob("uploads/*"))) == 2
    switch.unlink()

    # Every call on it now fails, as on a mount whose disk has died.
    away = registry.rename(tmp_path / "away")
    registry.touch()
    assert_refuses_only_changes("Not a directory")
    wait_until(lambda: "the adapter registry failed" in server.log, "the log says so")
    registry.unlink()
    away.rename(registry)
    assert server.activate("sql", 1).is_success


def test_a_full_disk_can_be_freed_by_deleting(launch, llama, adapter, tmp_path):
    (registry := tmp_path / "registry").mkdir()
    mount = 'mount -t tmpfs -o size=1m tmpfs "$REGISTRY" && exec "$@"'
    unshare = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, "sh"]
    env = {"REGISTRY": str(registry)}
    if subprocess.run([*unshare, "true"], env=os.environ | env).returncode:
        pytest.skip("a small file system cannot be mounted here")
    server = launch(llama, "--adapter-registry", registry, env=env, command=[*unshare, *LORABAY])
    folder = adapter()

    def fill_the_disk():
        filler = Path(f"/proc/{server.process.pid}/root{registry}/filler")
        with filler.open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(4096))

    assert all(server.upload("sql", folder).is_success for _ in range(3))
    fill_the_disk()
    assert "No space" in server.upload("sql", folder).text
    for change in (
        lambda: server.activate("sql", 1),
        lambda: server.activate("sql", 2),
        lambda: server.http.delete(route("sql@1")),
        lambda: server.http.delete(route("sql")),
    ):
        fill_the_disk()
        assert change().is_success
    assert server.upload("sql", folder).json()["version"] == 4


def test_a_backup_or_a_mended_record_changes_no_versions_meaning(launch, llama, adapter, tmp_path):
    registry, folder = tmp_path / "registry", adapter()
    server = launch(llama, "--adapter-registry", registry)
    assert server.upload("sql", folder).is_success
    server.stop()
    # A backup that only adds files has kept the marker of the upload in progress.
    [version] = registry.glob("uploads/*")
    (version / ".disposable").touch()
    server = launch(llama, "--adapter-registry", registry)
    assert server.generate("x", "sql")["adapter_version"] == 1

    record_file(registry, "sql").write_text("{")
    assert server.unload("sql").is_success
    assert server.upload("sql", folder).json()["version"] == 2
