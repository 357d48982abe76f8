"""Starts that cannot work, and ends that leave nothing behind."""

import json
import os
import shutil
import signal
import socket

import pytest

from harness.models import tiny_model
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.server import LORABAY, has_ended, lorabay, wait_until


def assert_refused(cause, model, *flags, env=None, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    env = {"TMPDIR": str(scratch), "PORT": "0"} | (env or {})
    result = lorabay("serve", "--model-id", model, *flags, env=env)
    [error] = [line for line in result.stderr.splitlines() if line.startswith("error:")]
    assert result.returncode > 0 and cause in error and "Traceback" not in result.stderr
    assert not list(scratch.glob("lorabay-*"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--no-such-flag", "--no-such-flag"),
        ("--adapter-memory-fraction 1.5", "--adapter-memory-fraction"),
        ("--adapter-cycle-time-s -1", "--adapter-cycle-time-s"),
        ("--max-active-adapters 0", "--max-active-adapters"),
        ("--queue-timeout-s 0", "--queue-timeout-s"),
        ("--device-memory lots", "--device-memory"),
        ("--served-model-name one two", "cannot be used with"),
        ("--device cuda", "cannot use a GPU"),
        ("--device cpu --dtype float16", "float16"),
        ("--num-shard 4", "--num-shard 4 does not divide the model's 6 attention heads"),
        ("--merge-adapter-weights", "--merge-adapter-weights is not supported"),
        ("--quantize awq", "no quantization_config"),
        ("--quantize hqq-2bit", "--quantize"),
        ("--sharded true", "--num-shard"),
        ("--sharded true --num-shard 2 --api-key=", "--api-key must be"),
        ("--cors-allow-credentials true", "--cors-allow-origin"),
        ("--tensor-parallel-size 0", "--num-shard"),
        ("--kv-cache-dtype fp8", "--kv-cache-dtype is not supported"),
        ("-pp 2", "--pipeline-parallel-size is not supported"),
        ("--generation-config /no/such/dir", "--generation-config"),
        ("--chat-template /no/such/file", "--chat-template"),
        ("--adapter-source pbase", "pbase"),
        ("--otlp-endpoint https://127.0.0.1:9", "TLS"),
        ("--adapter-dir /no/such/dir", "/no/such/dir"),
        ("--lora-modules sql", "NAME=PATH"),
        ("--lora-modules sql=./a sql=./b", '"sql" is named twice'),
        ("--adapter-catalog /no/such/file", "--adapter-catalog"),
        ("--lora-modules sql=./missing", "'sql'"),
        ("--device-memory 100kB", "too little memory"),
        ("--device-memory 4MB --adapter-memory-fraction 0.9", "too little memory"),
        ("--max-total-tokens 9000", "8192"),
        ("--max-total-tokens 100 --max-input-length 100", "--max-input-length"),
    ],
)
def test_a_bad_flag_is_named(llama, tmp_path, flags, cause):
    assert_refused(cause, llama, *flags.split(), tmp_path=tmp_path)


def test_a_variable_for_a_missing_feature_is_refused(llama, tmp_path):
    assert_refused(
        "--tokenizer-config-path", llama, env={"TOKENIZER_CONFIG_PATH": "8"}, tmp_path=tmp_path
    )


def test_a_command_line_of_vllms_works(launch, server, llama, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 1}')
    flags = "-tp 1 --max_model_len 2k --seed 0 --kv-cache-dtype auto --enable_lora --dtype=auto"
    moved = launch(None, llama, *flags.split(), "--generation-config", tmp_path)
    assert moved.http.get("/info").json()["max_total_tokens"] == 2000
    assert "--kv-cache-dtype is not needed" in moved.log
    sampled = moved.complete("a fox", temperature=2)["choices"]
    assert sampled == server.complete("a fox")["choices"]


def test_an_unknown_model_is_named(hub, tmp_path):
    env = hub.environment | {"HF_HOME": str(tmp_path / "cache")}
    assert_refused("nobody/nothing", "nobody/nothing", env=env, tmp_path=tmp_path)


def test_an_unsupported_model_is_refused(llama, tmp_path):
    config = shutil.copytree(llama, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "t5"}))
    assert_refused("t5", config.parent, tmp_path=tmp_path)


def test_a_port_in_use_is_named(llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(f"{port}: Address already in use", llama, "--port", port, tmp_path=tmp_path)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_if_it_is_stopped_while_it_starts(launch, llama, how):
    assert_leaves_nothing(launch(llama, wait=False), how, launch, llama)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_not_even_a_stopped_shard_is_left(launch, llama, how):
    server = launch(llama)
    server.shard().suspend()
    assert_leaves_nothing(server, how, launch, llama)


def assert_leaves_nothing(server, how, launch, model):
    shard = server.shard()
    processes = [shard, *shard.children(recursive=True)]
    [scratch_dir] = server.scratch.glob("lorabay-*")
    if how == signal.SIGKILL:
        assert server.stop(how) == -how
        # The kernel kills the shard, and the next start sweeps its directory away.
        wait_until(lambda: all(map(has_ended, processes)), "no process is left")
        next_server = launch(model, env={"TMPDIR": str(server.scratch)}, wait=False)
        wait_until(lambda: not scratch_dir.exists(), "the directory is swept")
        assert next_server.stop(signal.SIGINT) == 0
    else:
        assert server.stop(how) == 0
        assert all(map(has_ended, processes))
    assert not list(server.scratch.glob("lorabay-*"))
    assert "Traceback" not in server.log


def test_a_fraction_of_zero_sizes_the_pool_for_adapters_of_rank_16(launch, llama, adapter):
    server = launch(llama, "--adapter-memory-fraction", 0, "--max-active-adapters", 3)
    for name in "abc":
        server.generate("x", adapter(name, r=16))
    status = server.status()
    assert [entry["state"] for entry in status["adapters"]] == ["resident"] * 3
    assert status["used_bytes"] == status["budget_bytes"]


@pytest.mark.parametrize("kernels", ["portable", "reference"])
def test_the_backend_can_be_chosen(launch, tmp_path, kernels):
    model = tiny_model(tmp_path / "model", mlp_bias=True, head_dim=20)
    server = launch(model, env={"LORABAY_KERNELS": kernels})
    assert server.http.get("/info").json()["kernels"] == kernels
    reply = server.generate("the quick brown fox", decoder_input_details=True)
    assert difference(reply, load_peft(model)) < TOLERANCE


def test_threads_follow_the_usable_cores_or_the_flag(launch, llama):
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *LORABAY]
    confined, told = launch(llama, command=one_core), launch(llama, "--threads", 7)
    assert [server.http.get("/info").json()["threads"] for server in (confined, told)] == [1, 7]
    assert_same_output(*(server.generate("the quick fox " * 30) for server in (confined, told)))
