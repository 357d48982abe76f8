"""A full disk, a cleaner, a dead mount and an unread log each fail only what they must."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness.adapters import edit_config, make_adapter
from harness.faults import Faults
from harness.reference import assert_same_output
from harness.server import LORABAY, concurrently, isolated_environment, wait_until

PROMPT = "the lazy dog"
SPILLING = ("--max-active-adapters", 1, "--adapter-host-memory", 0)


@pytest.fixture(scope="module")
def folders(llama, tmp_path_factory):
    first = make_adapter(llama, tmp_path_factory.mktemp("mishaps") / "0")
    copies = (shutil.copytree(first, first.with_name(str(n))) for n in range(1, 12))
    return [edit_config(folder, lora_alpha=4 + n) for n, folder in enumerate([first, *copies])]


@pytest.fixture(scope="module")
def answers(server, folders):
    return [server.generate(PROMPT, folder) for folder in folders]


def assert_all_are_served(server, ids, answers):
    replies = concurrently(lambda id: server.generate(PROMPT, id), [*ids] * 3, 3)
    for reply, answer in zip(replies, answers * 3, strict=True):
        assert_same_output(reply, answer)


def test_a_tmpdir_that_is_smaller_than_the_disk_cache(launch, llama, hub, folders, answers):
    mount = 'mount -t tmpfs -o size=400k tmpfs "$TMPDIR" && exec "$@"'
    unshare = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, "sh"]
    if subprocess.run([*unshare, "true"], env=os.environ | {"TMPDIR": "/tmp"}).returncode:
        pytest.skip("a small file system cannot be mounted here")
    small = launch(llama, *SPILLING, command=[*unshare, *LORABAY])
    assert_all_are_served(small, folders, answers)
    assert "No space left" in small.log
    for index, (folder, answer) in enumerate(zip(folders, answers, strict=True)):
        id = hub.publish(f"acme/small-disk-{index}", folder)
        assert_same_output(small.generate(PROMPT, id), answer)


def test_a_cleaner_and_a_dead_mount(launch, llama, hub, folders, answers, tmp_path_factory):
    dead, faults = tmp_path_factory.mktemp("mount"), Faults(tmp_path_factory.mktemp("faults"))
    server = launch(llama, *SPILLING, "--adapter-dir", dead, env=faults.environment)
    assert_all_are_served(server, folders, answers)
    [scratch] = server.scratch.glob("lorabay-*")
    shutil.rmtree(scratch)
    assert_same_output(server.generate(PROMPT, hub.publish("acme/cleaned", folders[0])), answers[0])
    server.generate(PROMPT, merged_adapters={"ids": list(map(str, folders[:2]))})
    assert_all_are_served(server, folders, answers)
    assert list(scratch.glob("0/*.packed")) and scratch.stat().st_mode & 0o077 == 0

    stuck = [shutil.copytree(folder, dead / folder.name) for folder in folders]
    with ThreadPoolExecutor(2 * len(stuck)) as pool, faults.dead_mount(dead) as count_stuck:
        replies = [pool.submit(server.generate, PROMPT, folder) for folder in stuck]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == len(stuck), "all wait")
        wait_until(lambda: count_stuck() == 2, "the reads hang")
        loads = [pool.submit(server.load, f"n{each.name}", each.name) for each in stuck]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 2 * len(stuck), "all wait")
        cold = shutil.copytree(folders[1], folders[1].with_name("cold"))
        for id in (cold, hub.publish("acme/beside-a-dead-mount", cold)):
            assert_same_output(server.generate(PROMPT, id), answers[1])
        assert server.load("relative", f"./{cold.parent.name}/cold").is_success
        assert not any(reply.done() for reply in replies + loads)
    assert all(load.result().is_success for load in loads)
    for reply, answer in zip(replies, answers, strict=True):
        assert_same_output(reply.result(), answer)


def test_an_unread_log_and_the_leavings_of_a_killed_server(llama, tmp_path):
    killed, living, foreign = (tmp_path / f"lorabay-{name}" for name in ("a", "b", "notes"))
    for folder in (killed, living, foreign):
        folder.mkdir()
    (killed / "scratch.lock").touch()
    command = [*LORABAY, "serve", "--model-id", llama, "--port", "0"]
    env = isolated_environment(TMPDIR=str(tmp_path))
    with (living / "scratch.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
        try:
            ready = next(filter(None, (re.search(r"http://\S+", line) for line in process.stderr)))
            wait_until(lambda: not killed.exists(), "it is swept")
            assert living.exists() and foreign.exists()
            with httpx.Client(base_url=ready[0], trust_env=False, timeout=60) as http:
                for _ in range(5000):  # each is a line, and together they overfill the pipe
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
