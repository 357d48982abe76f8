"""Tests fairness between adapters, cancellation, pausing and preemption on a real server."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import chain

import pytest

from harness.faults import Faults
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.server import concurrently, response_of_stream, wait_until

PROMPT = "seven wizards pack boxes"


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def one_slot(start, llama, faults):
    """A server whose adapter pool fits one adapter of rank 8."""
    flags = ("--device-memory", "100MB", "--adapter-memory-fraction", 0.001)
    flags += ("--adapter-cycle-time-s", 0.2, "--max-total-tokens", 8192)
    with start(llama, *flags, env=faults.environment) as server:
        yield server


def is_idle(server):
    return not any(entry["queued"] or entry["running"] for entry in server.status()["adapters"])


def open_request(server, adapter, inputs=PROMPT, priority=0):
    """Returns a socket with a very long request on it. Closing it disconnects the client."""
    parameters = {"adapter_id": str(adapter), "ignore_eos_token": True}
    body = json.dumps({"inputs": inputs, "parameters": parameters, "priority": priority})
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    connection.sendall(f"POST /generate HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    return connection


@contextmanager
def holding_the_pool(server, adapter):
    """Runs a very long request, whose priority keeps its adapter from being drained for others."""
    with open_request(server, adapter, priority=-1):
        wait_until(lambda: server.adapter(adapter).get("running"), "it runs")
        yield


def test_a_busy_adapter_does_not_starve_a_waiting_one(one_slot, faults, adapter):
    busy = adapter("busy")
    waiter = adapter("waiter")
    done = threading.Event()

    def keep_busy(length):
        while not done.is_set():
            one_slot.generate(PROMPT, busy, max_new_tokens=length)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_busy, length) for length in (211, 307, 401, 503)]
        try:
            with faults.slow_steps():
                wait_until(lambda: one_slot.adapter(busy).get("running") == 4, "all four run")
            assert one_slot.adapter(busy)["memory_fraction"] > 0.5
            assert one_slot.generate(PROMPT, waiter)["details"]["generated_tokens"] == 8
        finally:
            done.set()
    assert [client.result() for client in clients] == [None] * 4


def test_a_waiting_adapter_does_not_block_the_base_model(one_slot, faults, adapter):
    running = adapter("running")
    waiting = adapter("waiting")
    with faults.slow_steps(), holding_the_pool(one_slot, running), open_request(one_slot, waiting):
        wait_until(lambda: one_slot.adapter(waiting).get("waiting_for") == "pool", "it waits")
        one_slot.generate(PROMPT)
        assert (one_slot.adapter(running)["running"], one_slot.adapter(waiting)["queued"]) == (1, 1)


def test_a_disconnect_releases_the_adapter_at_any_stage(one_slot, faults, adapter, hub):
    first = adapter("first")
    second = adapter("second")
    remote = hub.publish("acme/abandoned", first)
    release = hub.hold(remote)

    def disconnect_when(adapter_id, key, inputs=PROMPT):
        with open_request(one_slot, adapter_id, inputs):
            wait_until(lambda: one_slot.adapter(adapter_id).get(key), f"it is {key}")
        wait_until(lambda: not one_slot.adapter(adapter_id).get(key), "it is released")

    disconnect_when(remote, "queued")  # During the download.
    release.set()
    with faults.slow_steps():
        with holding_the_pool(one_slot, second):
            disconnect_when(first, "queued")
        disconnect_when(first, "running", inputs="~" * 6000)  # During prefill.
        disconnect_when(first, "running")
    one_slot.generate(PROMPT, second)
    assert is_idle(one_slot)


def test_a_pause_holds_running_and_new_requests_and_changes_no_token(one_slot, faults, adapter):
    adapter_dir = adapter("paused")
    assert one_slot.http.post("/pause?mode=abort").status_code == 400
    with ThreadPoolExecutor() as pool, ExitStack() as open_streams:
        try:
            with faults.slow_steps():
                request = one_slot.stream("x", adapter_dir, max_new_tokens=1000)
                stream = open_streams.enter_context(request)
                events = [next(stream)]
                assert one_slot.http.post("/pause?mode=keep&clear_cache=false").is_success
            late = pool.submit(one_slot.generate, "x", adapter_dir)
            wait_until(lambda: one_slot.adapter(adapter_dir)["queued"] == 2, "both wait")
            num_generated = one_slot.metric("lorabay_generated_tokens_total")
            assert one_slot.load("while-paused", adapter_dir).is_success
            assert one_slot.is_healthy()
            assert one_slot.metric("lorabay_generated_tokens_total") == num_generated
            assert not late.done()
        finally:
            assert one_slot.post("/resume").is_success
        events += stream
        assert late.result()
    expected = one_slot.generate("x", adapter_dir, max_new_tokens=1000)
    assert_same_output(response_of_stream(events), expected)


def test_a_slow_download_stalls_neither_streams_nor_other_loads(server, adapter, hub):
    running = adapter("running")
    third = adapter("third")
    slow = hub.publish("acme/slow", adapter("slow"))
    release = hub.hold(slow)
    with ThreadPoolExecutor() as pool:
        download = pool.submit(server.generate, PROMPT, slow)
        try:
            wait_until(lambda: hub.downloads[slow, "adapter_model.safetensors"], "it downloads")
            with server.stream(PROMPT, running, max_new_tokens=200) as events:
                server.generate(PROMPT, third)
                assert len(list(events)) == 200
            assert server.adapter(slow)["state"] == "downloading"
        finally:
            release.set()
    assert download.result()["details"]["generated_tokens"] == 8


def test_a_reused_slot_keeps_nothing_of_its_last_adapter(one_slot, llama, adapter):
    one_slot.generate(PROMPT, adapter("everything"))
    small = adapter("small", r=40, target_modules=["q_proj"])
    response = one_slot.generate(PROMPT, small, decoder_input_details=True)
    assert one_slot.status()["used_bytes"] == one_slot.adapter(small)["bytes"]
    assert difference(response, load_peft(llama, small)) < TOLERANCE


@pytest.mark.slow
def test_every_request_equals_its_solo_run_under_memory_pressure(launch, server, llama, adapter):
    """Uses two slots for eight adapters, chunked prefill, and a KV cache that forces preemption."""
    flags = ("--max-active-adapters", 2, "--adapter-cycle-time-s", 0.05)
    constrained = launch(
        llama, *flags, "--max-batch-total-tokens", 448, "--max-batch-prefill-tokens", 32
    )
    ranks = [1, 5, 8, 24, 3, 16, 7, 64]
    adapters = [None, *(adapter(f"rank-{rank}", r=rank) for rank in ranks)]

    def run(target, case):
        inputs = "the lazy dog " * (1 + case % 5 * 7)
        adapter_id = adapters[case % 9]
        settings = {"do_sample": case % 2 == 0, "seed": case, "max_new_tokens": 10 + case % 4 * 30}
        return target.generate(inputs, adapter_id, **settings)

    solo_runs = [run(server, case) for case in range(45)]
    responses = concurrently(lambda index: run(constrained, index % 45), range(500), at_once=24)
    for index, response in enumerate(responses):
        assert_same_output(response, solo_runs[index % 45])
    assert is_idle(constrained)
    assert constrained.http.get("/health").status_code == 200


@pytest.mark.slow
def test_overlapped_steps_give_the_same_tokens(launch, server, llama, adapter, tmp_path):
    """Covers chunked prefill, preemption, and requests that finish during their next step."""
    faults = Faults(tmp_path)
    flags = ("--max-batch-total-tokens", 448, "--max-batch-prefill-tokens", 32)
    env = faults.environment | {"LORABAY_STEPS_IN_FLIGHT": "2"}
    overlapped = launch(llama, *flags, "--max-active-adapters", 2, env=env)
    adapters = [None, adapter("a"), adapter("b", r=3), adapter("c", r=20)]
    variants = [
        {},
        {"temperature": 1, "top_p": 0.9},
        {"frequency_penalty": 1, "repetition_penalty": 1.2},
        {"temperature": 1, "stop": ["e", "o"]},
        {"temperature": 1, "stop_token_ids": list(range(1, 15)), "min_tokens": 5},
        {"temperature": 1, "guided_regex": "[a-f]{12}"},
        {"temperature": 1, "n": 3, "echo": True},
    ]

    def run(target, case):
        prompt = "the lazy dog " * (1 + case % 5 * 7)
        adapter_id = adapters[case % 4]
        with target.stream(prompt, adapter_id, max_new_tokens=200) as cancelled:
            next(cancelled)
        body = {"seed": case, "max_tokens": 100, "logprobs": 0} | variants[case % 7]
        return target.complete(prompt, adapter_id, **body)["choices"]

    solo_runs = [run(server, case) for case in range(28)]
    batched = concurrently(lambda case: run(overlapped, case), range(28), at_once=12)
    for choice, solo in zip(chain(*batched), chain(*solo_runs), strict=True):
        logprobs = choice["logprobs"]["token_logprobs"][1:]
        assert logprobs == pytest.approx(solo["logprobs"]["token_logprobs"][1:], abs=TOLERANCE)
        assert choice["text"] == solo["text"]
        assert choice["finish_reason"] == solo["finish_reason"]
    assert {choice["finish_reason"] for choice in chain(*solo_runs)} == {"stop", "length"}
    wait_until(lambda: overlapped.metric("vllm:kv_cache_usage_perc") == 0, "every block is free")
    assert faults.steps_overlapped
    assert overlapped.metric("lorabay_shard_restarts_total") == 0


@pytest.mark.slow
def test_a_request_overtakes_another_adapters_sequences_that_fill_the_batch(
    launch, server, llama, faults, adapter
):
    flooded = adapter("flooded")
    other = adapter("other")
    small_batch = launch(llama, "--max-batch-prefill-tokens", 8, env=faults.environment)
    small_batch.generate(PROMPT, other)
    flood = {"n": 12, "temperature": 1, "seed": 1, "max_tokens": 600, "ignore_eos": True}
    with ThreadPoolExecutor() as pool, faults.slow_steps():
        response = pool.submit(small_batch.complete, PROMPT, flooded, **flood)
        wait_until(lambda: small_batch.adapter(flooded).get("running") == 8, "the batch is full")
        late = small_batch.generate(PROMPT * 10, other)
        assert small_batch.adapter(flooded)["queued"] == 4
    assert_same_output(late, server.generate(PROMPT * 10, other))
    assert response.result()["choices"] == server.complete(PROMPT, flooded, **flood)["choices"]


def test_only_requests_with_the_same_cache_salt_share_a_prefix(server):
    def cached(salt):
        usage = server.complete([7] * 130, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "b", "a", None)] == [0, 0, 128, 0]


def test_unloading_after_parallel_sampling_does_not_hang_the_server(one_slot, adapter):
    assert one_slot.load("sampled", adapter()).is_success
    settings = {"n": 16, "temperature": 1, "max_tokens": 20}
    responses = concurrently(lambda _: one_slot.complete(PROMPT, "sampled", **settings), range(3))
    assert [len(response["choices"]) for response in responses] == [16] * 3
    assert one_slot.unload("sampled").is_success
    assert one_slot.generate(PROMPT)["details"]["generated_tokens"] == 8
    wait_until(lambda: not one_slot.adapter("sampled"), "it has left every tier")
