"""Tests that one tenant holds up no other, and that `priority` orders a tenant's own requests.

Each flood stays stuck until its test ends it, so the other tenant's answer proves that it did not
wait. benchmarks/fairness.py measures the speeds."""

import json
import os
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from harness.adapters import make_adapter
from harness.faults import Faults
from harness.hooks import with_shard_hook
from harness.server import TIMEOUT, concurrently, lorabay, route, wait_until
from harness.vision import picture, png, tiny_vision_model, user_message

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "x"}]


@pytest.fixture(scope="module")
def home(tmp_path_factory, llama):
    home = tmp_path_factory.mktemp("fairness")
    for name in ("first", "second", "third"):
        make_adapter(llama, home / name)
    tenants = [{"name": name, "key": name, "adapter_dir": str(home)} for name in ("a", "b")]
    limits = {"max_concurrent_requests": 2}
    tenants += [{"name": "small", "key": "small"} | limits]
    tenants += [tenants[0] | {"name": "few", "key": "few", "max_adapter_names": 2}]
    (home / "tenants.json").write_text(json.dumps(tenants))
    return home


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def server(start, llama, home, faults):
    flags = ("--tenants", home / "tenants.json", "--admin-key", "admin")
    flags += ("--max-active-adapters", 1, "--adapter-cycle-time-s", 0.1)
    flags += ("--max-reply-memory", "32MiB", "--speculative-tokens", 0)
    with start(llama, *flags, env=faults.environment) as server:
        yield server


@pytest.fixture
def a(server):
    return server.with_key("a")


@pytest.fixture
def b(server):
    return server.with_key("b")


@contextmanager
def paused(tenant):
    """Yields threads for requests, which wait in the tenant's queues until the block ends."""
    with ThreadPoolExecutor(8) as threads:
        assert tenant.post("/pause").is_success
        try:
            yield threads
        finally:
            assert tenant.post("/resume").is_success


def wait_until_queued(tenant, count):
    def num_queued():
        status = tenant.status()
        entries = [status["base"], *status["adapters"]]
        return sum(entry["queued"] for entry in entries if entry["waiting_for"] == "resume")

    wait_until(lambda: num_queued() == count, f"{count} requests are queued")


def test_a_long_output_is_preempted_for_another_adapter_and_keeps_its_answer(a, b, home, faults):
    options = {"max_new_tokens": 300, "do_sample": True, "seed": 7}
    expected = a.generate("x", home / "first", **options)["details"]["tokens"]
    with ExitStack() as streams:
        with faults.slow_steps():
            events = streams.enter_context(a.stream("x", home / "first", **options))
            b.generate("x", home / "second", max_new_tokens=1)
            entry = a.adapter(home / "first")
            assert entry["queued"] + entry["running"] == 1
        assert [event["token"]["id"] for event in events] == [token["id"] for token in expected]


def num_background_threads(process):
    count = 0
    for thread in process.threads():
        with suppress(ProcessLookupError):
            count += os.getpriority(os.PRIO_PROCESS, thread.id) > process.nice()
    return count


def test_conversions_that_hang_hold_up_only_their_own_tenant(a, b, home, faults):
    copies = [shutil.copytree(home / "first", home / "slow" / str(n)) for n in range(10)]
    with ThreadPoolExecutor(len(copies)) as threads:
        with faults.hung_mount(home / "slow") as num_stuck:
            flood = [threads.submit(a.generate, "x", copy, max_new_tokens=1) for copy in copies]
            wait_until(lambda: num_stuck() == 2, "the flood fills the shard's queue")
            wait_until(lambda: all(map(a.adapter, copies)), "all have come")
            # The eight downloads that have started yield the cores to the steps.
            wait_until(lambda: num_background_threads(a.shard()) == 8, "they have low priority")
            b.generate("x", home / "third")
            assert num_stuck() == 2
        assert all(request.result() for request in flood)


def test_unread_responses_hold_up_only_their_own_tenant(server, b):
    body = json.dumps({"inputs": "a " * 100_000}).encode()
    head = "POST /tokenize HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer a\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with ExitStack() as connections:
        for index in range(11):
            connection = connections.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.connect(("127.0.0.1", server.http.base_url.port))
            connection.sendall(head.encode() + body)
            if index == 0:
                assert connection.recv(12) == b"HTTP/1.1 200"
        # Each of these needs the largest reservation that there is.
        text = "b " * 30_000
        assert b.post("/tokenize", prompt=text).json()["count"] >= 30_000
        assert b.complete(text, max_tokens=1, truncate_prompt_tokens=8)["choices"]


def test_slow_image_urls_hold_up_only_their_own_tenant(launch, home, tmp_path):
    tiny_vision_model(tmp_path, "smolvlm")
    flags = ("--tenants", home / "tenants.json", "--allowed-media-domains", "127.0.0.1")
    env = with_shard_hook({}, "harness.faults:set_image_timeout", TIMEOUT)
    server = launch(tmp_path, *flags, "--admin-key", "admin", env=env)
    a, b = server.with_key("a"), server.with_key("b")
    inline = user_message(png(picture(0)))
    with ThreadPoolExecutor(32) as threads, ExitStack() as sockets:
        host = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        slow = user_message(f"http://127.0.0.1:{host.getsockname()[1]}/")
        flood = [threads.submit(a.post, CHAT, messages=slow) for _ in range(32)]
        for _ in range(8):
            sockets.enter_context(host.accept()[0])
        assert b.chat(inline, max_tokens=1)["choices"]
        assert not any(request.done() for request in flood)


def test_a_tenant_has_no_more_names_than_its_limit(server, home):
    few = server.with_key("few")
    responses = concurrently(lambda name: few.upload(name, home / "first"), "vwxyz")
    assert sorted(response.is_success for response in responses) == [False] * 3 + [True] * 2
    kept, deleted = few.names()
    for refused in (few.upload("new", home / "first"), few.load("new", home / "first")):
        assert refused.status_code == 413 and "`max_adapter_names` is 2" in refused.text
    assert few.upload(kept, home / "second").json()["version"] == 2
    assert few.http.delete(route(deleted)).is_success
    assert few.load("new", home / "first").is_success
    assert sorted(few.names()) == ["new", kept]


def test_a_tenants_requests_run_in_the_order_of_their_priority(a, home):
    # The log tells the requests apart by their lengths.
    requests = {11: ("first", 5), 12: ("second", -1), 13: ("third", None)}
    start = len(a.log)
    with paused(a) as threads:
        for count, (length, (name, priority)) in enumerate(requests.items(), 1):
            threads.submit(a.complete, [1], home / name, priority=priority, **fixed(length))
            wait_until_queued(a, count)

    def finished():
        return re.findall(r"generated_tokens=(1[123])\b", a.log[start:])

    wait_until(lambda: len(finished()) == 3, "all are logged")
    assert finished() == ["12", "13", "11"]


def fixed(length):
    return {"max_tokens": length, "ignore_eos": True}


def test_background_requests_of_every_api_leave_a_slot_to_live_ones(server, tmp_path):
    small = server.with_key("small")
    bodies = {
        "/v1/completions": {"prompt": "x"},
        CHAT: {"messages": MESSAGES},
        "/v1/responses": {"input": "x"},
        "/v1/messages": {"messages": MESSAGES},
        "/inference/v1/generate": {"token_ids": [1]},
        "/generate": {"inputs": "x"},
        "/embed": {"inputs": "x"},
        "/v1/embeddings": {"input": "x"},
        "/classify": {"input": "x"},
        "/score": {"text_1": "x", "text_2": "x"},
        "/v1/rerank": {"query": "x", "documents": ["x"]},
    }
    line = {"body": {"prompt": "x", "max_tokens": 1}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    batch = ("batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--url", server.url)
    batch += ("--api-key", "small", "--max-retries", 1)
    with paused(small) as threads:
        threads.submit(small.complete, "x", priority=1)
        wait_until_queued(small, 1)
        for path, body in bodies.items():
            by_field = small.post(path, **body, priority=1)
            by_header = small.post(path, {"X-Vllm-Priority": "1"}, **body, priority=0)
            for response in (by_field, by_header):
                assert response.status_code == 429 and "`priority`" in response.text, path
            invalid = small.post(path, **body, priority="high")
            assert invalid.status_code in (400, 422) and "priority" in invalid.text, path
        assert "X-Vllm-Priority" in small.post(CHAT, {"X-Vllm-Priority": "high"}).text
        assert "`priority` is above 0" in lorabay(*batch).stderr

        live = threads.submit(lorabay, *batch, "--priority", 0)
        wait_until_queued(small, 2)
    assert live.result().returncode == 0
