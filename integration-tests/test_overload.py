"""Tests the limits on queued requests, downloads and waiting time under overload."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from harness.server import LORABAY, concurrently, wait_until

pytestmark = pytest.mark.slow

PROMPT = "the lazy dog"
MAX_REQUESTS = 12
MAX_QUEUED = 5
MAX_DOWNLOADS = 3
FLOOD_SIZE = 300


@pytest.fixture(scope="module")
def limited(start, llama):
    flags = ("--max-concurrent-requests", MAX_REQUESTS, "--max-queued-per-adapter", MAX_QUEUED)
    timeout = ("--shard-timeout-s", 300)
    with start(llama, *flags, "--max-concurrent-downloads", MAX_DOWNLOADS, *timeout) as server:
        server.cap_memory_and_time()
        yield server


def num_open_requests(server):
    return sum(server.metric(f"vllm:num_requests_{kind}") for kind in ("running", "waiting"))


def suspend(process):
    """Returns once it has stopped. Its threads keep running until one of them takes the signal."""
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "it has stopped")


@contextmanager
def suspended_shard(server):
    """Suspends the shard, and yields a function that submits one request per adapter.

    All of those requests must succeed once the shard resumes.
    """
    shard = server.shard()
    futures = []

    def submit(*adapters):
        for adapter in adapters:
            futures.append(pool.submit(server.generate, PROMPT, adapter))
            wait_until(
                lambda: futures[-1].done() or num_open_requests(server) == len(futures),
                "it is queued",
            )

    with ThreadPoolExecutor(MAX_REQUESTS) as pool:
        suspend(shard)
        try:
            yield submit
        finally:
            shard.send_signal(signal.SIGCONT)
    assert all(future.result()["details"]["generated_tokens"] == 8 for future in futures)


def assert_flood_gets_429(server, flag, adapter_of):
    """Floods a server whose shard is suspended, so the router alone must reject the requests."""
    router = psutil.Process(server.process.pid)
    before = router.memory_info().rss
    flood = concurrently(lambda n: server.try_generate(PROMPT, adapter_of(n)), range(FLOOD_SIZE), 4)
    assert all(response.status_code == 429 and flag in response.text for response in flood)
    assert all(response.headers["Retry-After"] == "1" for response in flood)
    assert router.memory_info().rss < before + 16 * 2**20


def test_a_full_adapter_queue_rejects_only_that_adapters_requests(limited, adapter):
    resident = adapter("resident")
    new = adapter("new")
    limited.generate(PROMPT, resident)
    for full, other in ((resident, None), (new, resident)):
        with suspended_shard(limited) as submit:
            # The first request fills the only step in flight, so the others stay queued.
            submit(None, *[full] * MAX_QUEUED)
            assert_flood_gets_429(
                limited, "--max-queued-per-adapter", lambda _, adapter_id=full: adapter_id
            )
            submit(other)


def test_max_concurrent_requests_bounds_all_queues_together(limited, adapter):
    adapters = [None, adapter("a"), adapter("b")]
    with suspended_shard(limited) as submit:
        submit(*adapters * (MAX_REQUESTS // 3))
        assert_flood_gets_429(limited, "--max-concurrent-requests", lambda n: adapters[n % 3])


def test_one_request_with_many_prompts_leaves_slots_for_others(limited, adapter):
    flooded = adapter()
    limited.generate(PROMPT, flooded)
    with ThreadPoolExecutor() as pool:
        suspend(limited.shard())
        try:
            flood = pool.submit(limited.complete, [PROMPT] * MAX_REQUESTS, flooded)
            wait_until(lambda: num_open_requests(limited) == MAX_REQUESTS, "it has every slot")
            other = pool.submit(limited.generate, PROMPT)
            wait_until(
                lambda: other.done() or num_open_requests(limited) > MAX_REQUESTS,
                "the other is queued",
            )
        finally:
            limited.shard().send_signal(signal.SIGCONT)
    assert len(flood.result()["choices"]) == MAX_REQUESTS
    assert other.result()


def test_concurrent_downloads_are_bounded(limited, adapter, hub):
    adapter_dir = adapter()
    ids = [hub.publish(f"acme/overload-{index}", adapter_dir) for index in range(MAX_DOWNLOADS + 1)]
    with suspended_shard(limited) as submit:
        submit(*ids[:MAX_DOWNLOADS])
        flag = "--max-concurrent-downloads"
        assert_flood_gets_429(limited, flag, lambda n: f"acme/overload-{MAX_DOWNLOADS + n}")
        submit(ids[0], None)
    limited.generate(PROMPT, ids[-1])


def test_the_queue_timeout_does_not_apply_to_running_requests(launch, llama):
    server = launch(llama, "--queue-timeout-s", 1, "--shard-timeout-s", 300)
    with suspended_shard(server) as submit:
        submit(None)
        for response in concurrently(lambda _: server.try_generate(PROMPT), range(50)):
            assert response.status_code == 429
            assert "--queue-timeout-s" in response.text
        assert server.metric("vllm:num_requests_waiting") == 0


@pytest.fixture(scope="module")
def constrained(start, llama):
    """A server with 32 slots, a short download timeout and a soft limit of 64 open files."""
    command = ["prlimit", "--nofile=64:", *LORABAY]
    flags = ("--max-concurrent-requests", 32, "--download-timeout-s", 5)
    with start(llama, *flags, command=command) as server:
        yield server


def test_a_hung_download_times_out_without_a_shard_restart(constrained, hub, adapter):
    adapter_id = hub.publish("acme/endless", adapter())
    release = hub.hold(adapter_id)
    try:
        response = constrained.try_generate(PROMPT, adapter_id)
    finally:
        release.set()
    assert response.status_code == 424
    assert "--download-timeout-s" in response.text
    wait_until(lambda: constrained.try_generate(PROMPT, adapter_id).is_success, "a retry succeeds")
    assert len(constrained.status()["adapters"]) == 1
    assert constrained.metric("lorabay_shard_restarts_total") == 0


def test_a_body_that_is_large_once_parsed_takes_several_slots(constrained):
    """Each of these takes over 8 MiB, and so 4 of the 32 slots."""

    def chat():
        messages = [{"role": "user", "content": PROMPT}]
        fields = {"max_tokens": 1, "chat_template_kwargs": {"unused": [0] * 120_000}}
        return constrained.post("/v1/chat/completions", messages=messages, **fields)

    constrained.post("/pause?mode=keep").raise_for_status()
    with ThreadPoolExecutor(9) as pool:
        try:
            futures = [pool.submit(chat) for _ in range(9)]
            wait_until(
                lambda: num_open_requests(constrained) + sum(f.done() for f in futures) == 9,
                "each is queued or refused",
            )
        finally:
            constrained.post("/resume")
    responses = sorted((future.result() for future in futures), key=lambda r: r.status_code)
    assert [response.status_code for response in responses] == [200] * 8 + [429]
    assert "--max-concurrent-requests" in responses[-1].text


def test_the_soft_limit_on_open_files_does_not_limit_connections(constrained):
    url = constrained.http.base_url
    with ExitStack() as idle_connections:
        for _ in range(200):
            idle_connections.enter_context(socket.create_connection((url.host, url.port)))
        assert constrained.generate(PROMPT)


def test_health_fails_while_a_shard_is_suspended_and_recovers_without_a_restart(limited):
    with suspended_shard(limited) as submit:
        submit(None)
        wait_until(lambda: not limited.is_healthy(), "/health fails")
    wait_until(limited.is_healthy, "it is back")
    assert limited.metric("lorabay_shard_restarts_total") == 0
    wait_until(lambda: "/health fails: a shard is silent" in limited.log, "the log says why")
