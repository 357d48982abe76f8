"""Tests a full disk, a deleted scratch directory, a hung mount and a blocked log pipe."""

import fcntl
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness.adapters import edit_config, make_adapter
from harness.faults import Faults
from harness.programs import with_tmpfs
from harness.reference import assert_same_output
from harness.server import LORABAY, concurrently, isolated_environment, wait_until

pytestmark = pytest.mark.slow

PROMPT = "the lazy dog"
SPILL_TO_DISK = ("--max-active-adapters", 1, "--adapter-host-memory", 0)


@pytest.fixture(scope="module")
def adapter_dirs(llama, tmp_path_factory):
    """Twelve adapters that differ in their alpha."""
    first = make_adapter(llama, tmp_path_factory.mktemp("host-failures") / "0")
    copies = (shutil.copytree(first, first.with_name(str(n))) for n in range(1, 12))
    return [
        edit_config(adapter_dir, lora_alpha=4 + n) for n, adapter_dir in enumerate([first, *copies])
    ]


@pytest.fixture(scope="module")
def expected_outputs(server, adapter_dirs):
    return [server.generate(PROMPT, adapter_dir) for adapter_dir in adapter_dirs]


def assert_all_are_served(server, ids, expected_outputs):
    responses = concurrently(lambda adapter_id: server.generate(PROMPT, adapter_id), [*ids] * 3, 3)
    for response, expected in zip(responses, expected_outputs * 3, strict=True):
        assert_same_output(response, expected)


def test_adapters_are_served_when_tmpdir_is_smaller_than_the_disk_cache(
    launch, llama, hub, adapter_dirs, expected_outputs
):
    server = launch(llama, *SPILL_TO_DISK, command=[*with_tmpfs("TMPDIR", "400k"), *LORABAY])
    assert_all_are_served(server, adapter_dirs, expected_outputs)
    assert "No space left" in server.log
    for index, (adapter_dir, expected) in enumerate(
        zip(adapter_dirs, expected_outputs, strict=True)
    ):
        adapter_id = hub.publish(f"acme/small-disk-{index}", adapter_dir)
        assert_same_output(server.generate(PROMPT, adapter_id), expected)


def test_a_deleted_scratch_dir_and_a_hung_mount_do_not_stop_other_adapters(
    launch, llama, hub, adapter_dirs, expected_outputs, tmp_path_factory
):
    mount_point = tmp_path_factory.mktemp("mount")
    faults = Faults(tmp_path_factory.mktemp("faults"))
    server = launch(llama, *SPILL_TO_DISK, "--adapter-dir", mount_point, env=faults.environment)
    assert_all_are_served(server, adapter_dirs, expected_outputs)
    [scratch] = server.scratch.glob("lorabay-*")
    shutil.rmtree(scratch)
    remote = hub.publish("acme/cleaned", adapter_dirs[0])
    assert_same_output(server.generate(PROMPT, remote), expected_outputs[0])
    server.generate(PROMPT, merged_adapters={"ids": list(map(str, adapter_dirs[:2]))})
    assert_all_are_served(server, adapter_dirs, expected_outputs)
    assert list(scratch.glob("0/*.packed"))
    assert scratch.stat().st_mode & 0o077 == 0

    stuck = [
        shutil.copytree(adapter_dir, mount_point / adapter_dir.name) for adapter_dir in adapter_dirs
    ]
    with ThreadPoolExecutor(2 * len(stuck)) as pool, faults.hung_mount(mount_point) as count_stuck:
        responses = [pool.submit(server.generate, PROMPT, adapter_dir) for adapter_dir in stuck]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == len(stuck), "all wait")
        wait_until(lambda: count_stuck() == 2, "the reads hang")
        loads = [pool.submit(server.load, f"n{path.name}", path.name) for path in stuck]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 2 * len(stuck), "all wait")
        cold = shutil.copytree(adapter_dirs[1], adapter_dirs[1].with_name("cold"))
        for adapter_id in (cold, hub.publish("acme/beside-a-hung-mount", cold)):
            assert_same_output(server.generate(PROMPT, adapter_id), expected_outputs[1])
        assert server.load("relative", f"./{cold.parent.name}/cold").is_success
        assert not any(response.done() for response in responses + loads)
    assert all(load.result().is_success for load in loads)
    for response, expected in zip(responses, expected_outputs, strict=True):
        assert_same_output(response.result(), expected)


def test_stale_scratch_dirs_are_removed_and_an_unread_log_blocks_no_request(llama, tmp_path):
    # The scratch directories of a killed server and a running one, and one of the user's.
    killed = tmp_path / "lorabay-a"
    living = tmp_path / "lorabay-b"
    foreign = tmp_path / "lorabay-notes"
    for directory in (killed, living, foreign):
        directory.mkdir()
    (killed / "scratch.lock").touch()
    command = [*LORABAY, "serve", "--model-id", llama, "--port", "0"]
    env = isolated_environment(TMPDIR=str(tmp_path))
    with (living / "scratch.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
        try:
            # Nothing reads the log after the line with the URL.
            matches = (re.search(r"http://\S+", line) for line in process.stderr)
            url = next(filter(None, matches))[0]
            wait_until(lambda: not killed.exists(), "it is swept")
            assert living.exists()
            assert foreign.exists()
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                for _ in range(5000):  # Each logs a line, and together they overfill the pipe.
                    assert http.post("/generate").status_code == 422
                body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 2}}
                assert http.post("/generate", json=body).is_success
                metrics = http.get("/metrics").text
            assert re.search(r"^lorabay_dropped_log_lines_total [1-9]", metrics, re.MULTILINE)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
            process.stderr.close()
