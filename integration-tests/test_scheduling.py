"""Turns, cancellation and preemption, with real processes."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest

from harness.faults import Faults
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.server import concurrently, wait_until

PROMPT = "seven wizards pack boxes"
ENDLESS = 8000


@pytest.fixture(scope="module")
def one_slot(start, llama):
    """The pool has room for one adapter of rank 8."""
    flags = ("--device-memory", "100MB", "--adapter-memory-fraction", 0.001)
    with start(llama, *flags, "--adapter-cycle-time-s", 0.2, "--max-total-tokens", 8192) as server:
        yield server


def is_idle(server):
    return not any(entry["queued"] or entry["running"] for entry in server.status()["adapters"])


def abandoned(server, adapter, inputs=PROMPT):
    """A connection with an endless request on it. Closing it is a client that leaves."""
    parameters = {"adapter_id": str(adapter), "ignore_eos_token": True}
    body = json.dumps({"inputs": inputs, "parameters": parameters})
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    connection.sendall(f"POST /generate HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    return connection


def test_a_second_adapter_gets_its_turn_while_the_first_is_kept_busy(one_slot, adapter):
    busy, waiter, done = adapter("busy"), adapter("waiter"), threading.Event()

    def keep_busy(length):
        while not done.is_set():
            one_slot.generate(PROMPT, busy, max_new_tokens=length)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_busy, length) for length in (211, 307, 401, 503)]
        try:
            wait_until(lambda: one_slot.adapter(busy).get("running") == 4, "all four run")
            assert one_slot.adapter(busy)["memory_fraction"] > 0.5
            assert one_slot.generate(PROMPT, waiter)["details"]["generated_tokens"] == 8
        finally:
            done.set()
    assert [client.result() for client in clients] == [None] * 4


def test_a_waiting_adapter_does_not_hold_up_the_base_model(one_slot, adapter):
    running, waiting = adapter("running"), adapter("waiting")
    with one_slot.stream(PROMPT, running, max_new_tokens=ENDLESS), abandoned(one_slot, waiting):
        wait_until(lambda: one_slot.adapter(waiting).get("state") == "host", "it waits")
        one_slot.generate(PROMPT)
        assert (one_slot.adapter(running)["running"], one_slot.adapter(waiting)["queued"]) == (1, 1)


def test_a_client_that_leaves_releases_its_adapter_at_any_stage(one_slot, adapter, hub):
    first, second = adapter("first"), adapter("second")
    release = hub.hold(remote := hub.publish("acme/abandoned", first))

    def leave_when(id, key, inputs=PROMPT):
        with abandoned(one_slot, id, inputs):
            wait_until(lambda: one_slot.adapter(id).get(key), f"it is {key}")
        wait_until(lambda: not one_slot.adapter(id).get(key), "it is released")

    leave_when(remote, "queued")  # while downloading
    release.set()
    with one_slot.stream(PROMPT, second, max_new_tokens=ENDLESS):
        leave_when(first, "queued")
    leave_when(first, "running", inputs="~" * 6000)  # in its prompt
    leave_when(first, "running")
    one_slot.generate(PROMPT, second)
    assert is_idle(one_slot)


def test_a_slow_download_stalls_neither_streams_nor_other_loads(server, adapter, hub):
    running, third = adapter("running"), adapter("third")
    release = hub.hold(slow := hub.publish("acme/slow", adapter("slow")))
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.generate, PROMPT, slow)
        try:
            wait_until(lambda: hub.downloads[slow, "adapter_model.safetensors"], "it downloads")
            with server.stream(PROMPT, running, max_new_tokens=200) as events:
                server.generate(PROMPT, third)
                assert len(list(events)) == 200
            assert server.adapter(slow)["state"] == "downloading"
        finally:
            release.set()
    assert held.result()["details"]["generated_tokens"] == 8


def test_a_reused_slot_keeps_nothing_of_its_last_adapter(one_slot, llama, adapter):
    one_slot.generate(PROMPT, adapter("everything"))
    small = adapter("small", r=40, target_modules=["q_proj"])
    reply = one_slot.generate(PROMPT, small, decoder_input_details=True)
    assert one_slot.status()["used_bytes"] == one_slot.adapter(small)["bytes"]
    assert difference(reply, load_peft(llama, small)) < TOLERANCE


def test_every_request_equals_its_solo_run_under_pressure(launch, server, llama, adapter):
    """Two slots for eight adapters, chunked prompts, and a KV cache that forces preemption."""
    flags = ("--max-active-adapters", 2, "--adapter-cycle-time-s", 0.05)
    tight = launch(llama, *flags, "--max-batch-total-tokens", 448, "--max-batch-prefill-tokens", 32)
    ranks = [1, 5, 8, 24, 3, 16, 7, 64]
    adapters = [None, *(adapter(f"rank-{rank}", r=rank) for rank in ranks)]

    def run(target, case):
        inputs, id = "the lazy dog " * (1 + case % 5 * 7), adapters[case % 9]
        settings = {"do_sample": case % 2 == 0, "seed": case, "max_new_tokens": 10 + case % 4 * 30}
        return target.generate(inputs, id, **settings)

    alone = [run(server, case) for case in range(45)]
    for index, reply in enumerate(concurrently(lambda i: run(tight, i % 45), range(500), 24)):
        assert_same_output(reply, alone[index % 45])
    assert is_idle(tight) and tight.http.get("/health").status_code == 200


def test_two_steps_in_flight_give_the_tokens_of_one(launch, server, llama, adapter, tmp_path):
    """With chunked prompts, preemption, and rows that end while their next step is under way."""
    faults = Faults(tmp_path)
    flags = ("--max-batch-total-tokens", 448, "--max-batch-prefill-tokens", 32)
    env = faults.environment | {"LORABAY_STEPS_IN_FLIGHT": "2"}
    eager = launch(llama, *flags, "--max-active-adapters", 2, env=env)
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
        prompt, id = "the lazy dog " * (1 + case % 5 * 7), adapters[case % 4]
        with target.stream(prompt, id, max_new_tokens=200) as cancelled:
            next(cancelled)
        body = {"seed": case, "max_tokens": 100, "logprobs": 0} | variants[case % 7]
        return target.complete(prompt, id, **body)["choices"]

    alone = [run(server, case) for case in range(28)]
    together = concurrently(lambda case: run(eager, case), range(28), 12)
    for ours, theirs in zip(chain(*together), chain(*alone), strict=True):
        scores = [choice["logprobs"].pop("token_logprobs")[1:] for choice in (ours, theirs)]
        assert scores[0] == pytest.approx(scores[1], abs=TOLERANCE)
        assert (ours["text"], ours["finish_reason"]) == (theirs["text"], theirs["finish_reason"])
    assert {choice["finish_reason"] for choice in chain(*alone)} == {"stop", "length"}
    wait_until(lambda: eager.metric("vllm:kv_cache_usage_perc") == 0, "every block is back")
    assert faults.steps_overlapped and eager.metric("lorabay_shard_restarts_total") == 0


def test_a_request_overtakes_a_flood_that_has_every_row(launch, server, llama, adapter):
    flooded, other = adapter("flooded"), adapter("other")
    narrow = launch(llama, "--max-batch-prefill-tokens", 8)
    narrow.generate(PROMPT, other)
    flood = {"n": 12, "temperature": 1, "seed": 1, "max_tokens": 600, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(narrow.complete, PROMPT, flooded, **flood)
        wait_until(lambda: narrow.adapter(flooded).get("running") == 8, "every row is taken")
        late = narrow.generate(PROMPT * 10, other)
        assert narrow.adapter(flooded)["queued"] == 4
    assert_same_output(late, server.generate(PROMPT * 10, other))
    assert reply.result()["choices"] == server.complete(PROMPT, flooded, **flood)["choices"]


def test_only_requests_with_one_salt_share_a_prefix(server):
    def cached(salt):
        usage = server.complete([7] * 130, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "b", "a", None)] == [0, 0, 128, 0]


def test_unloading_after_many_samples_freezes_nothing(one_slot, adapter):
    assert one_slot.load("sampled", adapter()).is_success
    settings = {"n": 16, "temperature": 1, "max_tokens": 20}
    replies = concurrently(lambda _: one_slot.complete(PROMPT, "sampled", **settings), range(3))
    assert [len(reply["choices"]) for reply in replies] == [16] * 3
    assert one_slot.unload("sampled").is_success
    assert one_slot.generate(PROMPT)["details"]["generated_tokens"] == 8
    wait_until(lambda: not one_slot.adapter("sampled"), "it has left every tier")
