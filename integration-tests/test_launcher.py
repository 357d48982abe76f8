"""Tests the launcher's flags, its errors at startup, and its cleanup at exit."""

import json
import os
import shutil
import signal
import socket

import pytest

from harness.models import tiny_model
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.server import LORABAY, has_ended, lorabay, wait_until


def assert_startup_error(cause, model, *flags, env=None, tmp_path):
    """Asserts that `serve` exits with one error line that has `cause`, and cleans up."""
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    env = {"TMPDIR": str(scratch), "PORT": "0"} | (env or {})
    result = lorabay("serve", "--model-id", model, *flags, env=env)
    [error] = [line for line in result.stderr.splitlines() if line.startswith("error:")]
    assert result.returncode > 0
    assert cause in error
    assert "Traceback" not in result.stderr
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
        ("--merge-adapter-weights", "--merge-adapter-weights is not supported"),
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
    ],
)
def test_a_bad_flag_is_named(llama, tmp_path, flags, cause):
    assert_startup_error(cause, llama, *flags.split(), tmp_path=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--device cuda", "cannot use a GPU"),
        ("--num-shard 4", "--num-shard 4 does not divide the model's 6 attention heads"),
        ("--quantize awq", "no quantization_config"),
        ("--lora-modules sql=./missing", "'sql'"),
        ("--device-memory 100kB", "too little memory"),
        ("--device-memory 4MB --adapter-memory-fraction 0.9", "too little memory"),
        ("--max-total-tokens 9000", "8192"),
        ("--max-total-tokens 100 --max-input-length 100", "--max-input-length"),
    ],
)
def test_a_flag_that_does_not_fit_the_model_or_device_is_named(llama, tmp_path, flags, cause):
    assert_startup_error(cause, llama, *flags.split(), tmp_path=tmp_path)


def test_an_environment_variable_of_an_unsupported_feature_is_rejected(llama, tmp_path):
    env = {"TOKENIZER_CONFIG_PATH": "8"}
    assert_startup_error("--tokenizer-config-path", llama, env=env, tmp_path=tmp_path)


@pytest.fixture(scope="module")
def configured(start, llama, tmp_path_factory):
    """A server with a vLLM command line, seven threads and a pool sized by adapter count."""
    config_dir = tmp_path_factory.mktemp("generation-config")
    (config_dir / "generation_config.json").write_text('{"top_k": 1}')
    vllm = "-tp 1 --max_model_len 2k --seed 0 --kv-cache-dtype auto --enable_lora --dtype=auto"
    flags = (*vllm.split(), "--generation-config", config_dir, "--threads", 7)
    flags += ("--adapter-memory-fraction", 0, "--max-active-adapters", 3)
    with start(None, llama, *flags) as server:
        yield server


@pytest.mark.slow
def test_a_vllm_command_line_works(configured, server):
    assert configured.http.get("/info").json()["max_total_tokens"] == 2000
    assert "--kv-cache-dtype is not needed" in configured.log
    # The generation config's top_k of 1 makes sampling greedy.
    sampled = configured.complete("a fox", temperature=2)["choices"]
    assert sampled == server.complete("a fox")["choices"]


@pytest.mark.slow
def test_an_unknown_model_is_named(hub, tmp_path):
    env = hub.environment | {"HF_HOME": str(tmp_path / "cache")}
    assert_startup_error("nobody/nothing", "nobody/nothing", env=env, tmp_path=tmp_path)


@pytest.mark.slow
def test_an_unsupported_model_is_refused(llama, tmp_path):
    config = shutil.copytree(llama, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "t5"}))
    assert_startup_error("t5", config.parent, tmp_path=tmp_path)


def test_a_port_in_use_is_named(llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_startup_error(
            f"{port}: Address already in use", llama, "--port", port, tmp_path=tmp_path
        )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_startup_leaves_no_process_or_file(launch, llama, signal_number):
    assert_stop_cleans_up(launch(llama, wait=False), signal_number, launch, llama)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_suspended_shard_does_not_outlive_the_launcher(launch, llama, signal_number):
    server = launch(llama)
    server.shard().suspend()
    assert_stop_cleans_up(server, signal_number, launch, llama)


def assert_stop_cleans_up(server, signal_number, launch, model):
    shard = server.shard()
    processes = [shard, *shard.children(recursive=True)]
    [scratch_dir] = server.scratch.glob("lorabay-*")
    if signal_number == signal.SIGKILL:
        assert server.stop(signal_number) == -signal_number
        # The kernel kills the shard, and the next start removes the scratch directory.
        wait_until(lambda: all(map(has_ended, processes)), "no process is left")
        next_server = launch(model, env={"TMPDIR": str(server.scratch)}, wait=False)
        wait_until(lambda: not scratch_dir.exists(), "the directory is swept")
        assert next_server.stop(signal.SIGINT) == 0
    else:
        assert server.stop(signal_number) == 0
        assert all(map(has_ended, processes))
    assert not list(server.scratch.glob("lorabay-*"))
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_memory_fraction_of_zero_sizes_the_pool_for_adapters_of_rank_16(configured, adapter):
    for name in "abc":
        configured.generate("x", adapter(name, r=16))
    status = configured.status()
    assert [entry["state"] for entry in status["adapters"]] == ["resident"] * 3
    assert status["used_bytes"] == status["budget_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["portable", "reference"])
def test_lorabay_kernels_selects_the_backend(launch, tmp_path, kernels):
    model = tiny_model(tmp_path / "model", mlp_bias=True, head_dim=20)
    server = launch(model, env={"LORABAY_KERNELS": kernels})
    assert server.http.get("/info").json()["kernels"] == kernels
    response = server.generate("the quick brown fox", decoder_input_details=True)
    assert difference(response, load_peft(model)) < TOLERANCE


@pytest.mark.slow
def test_the_thread_count_follows_the_cpu_affinity_or_the_flag(configured, launch, llama):
    core = min(os.sched_getaffinity(0))
    one_core = launch(llama, command=["taskset", "--cpu-list", str(core), *LORABAY])
    assert one_core.http.get("/info").json()["threads"] == 1
    assert configured.http.get("/info").json()["threads"] == 7
    prompt = "the quick fox " * 30
    assert_same_output(one_core.generate(prompt), configured.generate(prompt))
