"""The limits on waiting, each just below and far above."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from harness.server import LORABAY, concurrently, wait_until

PROMPT = "the lazy dog"
IN_ALL, PER_ADAPTER, DOWNLOADS = 12, 5, 3
FLOOD = 300


@pytest.fixture(scope="module")
def narrow(start, llama):
    flags = ("--max-concurrent-requests", IN_ALL, "--max-queued-per-adapter", PER_ADAPTER)
    patient = ("--shard-timeout-s", 300)
    with start(llama, *flags, "--max-concurrent-downloads", DOWNLOADS, *patient) as server:
        server.cap_memory_and_time()
        yield server


def held(server):
    return sum(server.metric(f"vllm:num_requests_{kind}") for kind in ("running", "waiting"))


@contextmanager
def stalled(server):
    """Yields a way to add requests that wait. They must all succeed once the shard goes on."""
    shard, replies = server.shard(), []

    def add(*adapters):
        for adapter in adapters:
            replies.append(pool.submit(server.generate, PROMPT, adapter))
            wait_until(lambda: replies[-1].done() or held(server) == len(replies), "it is taken in")

    with ThreadPoolExecutor(IN_ALL) as pool:
        shard.send_signal(signal.SIGSTOP)
        try:
            yield add
        finally:
            shard.send_signal(signal.SIGCONT)
    assert all(reply.result()["details"]["generated_tokens"] == 8 for reply in replies)


def assert_flood_is_refused(server, flag, adapter_of):
    """The shard stands still, so no refusal can have waited for it."""
    router = psutil.Process(server.process.pid)
    before = router.memory_info().rss
    flood = concurrently(lambda n: server.try_generate(PROMPT, adapter_of(n)), range(FLOOD), 4)
    assert all(response.status_code == 429 and flag in response.text for response in flood)
    assert all(response.headers["Retry-After"] == "1" for response in flood)
    assert router.memory_info().rss < before + 16 * 2**20


def test_a_full_queue_refuses_only_its_own_requests(narrow, adapter):
    resident, new = adapter("resident"), adapter("new")
    narrow.generate(PROMPT, resident)
    for full, other in ((resident, None), (new, resident)):
        with stalled(narrow) as add:
            # The first takes the one step that can be sent.
            add(None, *[full] * PER_ADAPTER)
            assert_flood_is_refused(narrow, "--max-queued-per-adapter", lambda _, id=full: id)
            add(other)


def test_all_queues_together_are_bounded(narrow, adapter):
    adapters = [None, adapter("a"), adapter("b")]
    with stalled(narrow) as add:
        add(*adapters * (IN_ALL // 3))
        assert_flood_is_refused(narrow, "--max-concurrent-requests", lambda n: adapters[n % 3])


def test_one_request_of_many_prompts_leaves_places_for_others(narrow, adapter):
    flooded = adapter()
    narrow.generate(PROMPT, flooded)
    with ThreadPoolExecutor() as pool:
        narrow.shard().send_signal(signal.SIGSTOP)
        try:
            flood = pool.submit(narrow.complete, [PROMPT] * IN_ALL, flooded)
            wait_until(lambda: held(narrow) == IN_ALL, "it has every place")
            other = pool.submit(narrow.generate, PROMPT)
            wait_until(lambda: other.done() or held(narrow) > IN_ALL, "the other is taken in")
        finally:
            narrow.shard().send_signal(signal.SIGCONT)
    assert len(flood.result()["choices"]) == IN_ALL and other.result()


def test_downloads_are_bounded(narrow, adapter, hub):
    folder = adapter()
    ids = [hub.publish(f"acme/overload-{index}", folder) for index in range(DOWNLOADS + 1)]
    with stalled(narrow) as add:
        add(*ids[:DOWNLOADS])
        flag = "--max-concurrent-downloads"
        assert_flood_is_refused(narrow, flag, lambda n: f"acme/overload-{DOWNLOADS + n}")
        add(ids[0], None)
    narrow.generate(PROMPT, ids[-1])


def test_time_in_the_queue_is_bounded_but_time_to_run_is_not(launch, llama):
    server = launch(llama, "--queue-timeout-s", 1, "--shard-timeout-s", 300)
    with stalled(server) as add:
        add(None)
        for response in concurrently(lambda _: server.try_generate(PROMPT), range(50)):
            assert response.status_code == 429 and "--queue-timeout-s" in response.text
        assert server.metric("vllm:num_requests_waiting") == 0


def test_a_download_that_does_not_end_fails_alone(launch, llama, hub, adapter):
    server = launch(llama, "--download-timeout-s", 5)
    release = hub.hold(id := hub.publish("acme/endless", adapter()))
    try:
        response = server.try_generate(PROMPT, id)
    finally:
        release.set()
    assert response.status_code == 424 and "--download-timeout-s" in response.text
    wait_until(lambda: server.try_generate(PROMPT, id).is_success, "a retry succeeds")
    assert len(server.status()["adapters"]) == 1
    assert server.metric("lorabay_shard_restarts_total") == 0


def test_the_usual_limit_on_open_files_does_not_limit_connections(launch, llama):
    server = launch(llama, command=["prlimit", "--nofile=64:", *LORABAY])
    address = server.http.base_url.host, server.http.base_url.port
    with ExitStack() as idle:
        for _ in range(200):
            idle.enter_context(socket.create_connection(address))
        assert server.generate(PROMPT)


def test_health_fails_while_a_shard_is_paused_and_comes_back_without_a_restart(narrow):
    with stalled(narrow) as add:
        add(None)
        wait_until(lambda: not narrow.is_healthy(), "/health fails")
    wait_until(narrow.is_healthy, "it is back")
    assert narrow.metric("lorabay_shard_restarts_total") == 0
    assert "/health fails: a shard is silent" in narrow.log
