"""Runs the HAProxy part of the guide to replicas, on a host of its own for the fixed ports."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.adapters import make_adapter
from harness.docs import assert_output_matches, blocks_of_section
from harness.hosts import hosts
from harness.models import SMOL
from harness.programs import installed, require_hosts
from harness.remote import Remote, replica_of, steady_traffic
from harness.server import has_ended, wait_until

pytestmark = pytest.mark.slow

BUFFER_BYTES = 262144
PADDING = "x" * 4 * BUFFER_BYTES


@pytest.fixture(scope="module")
def host(llama):
    installed("haproxy")
    require_hosts()
    start_replicas, config, use, expected = blocks_of_section("guides/replicas.md", "HAProxy")
    assert f"tune.bufsize {BUFFER_BYTES}" in config
    # With more threads, one may still count a finished request when the next arrives. That load
    # would send the next one to the other replica.
    config += "global\n    nbthread 1\n"
    with hosts("127.0.0.1") as [host]:
        shutil.copytree(llama, host.disk / SMOL)
        make_adapter(llama, host.disk / "sql")
        (host.disk / "haproxy.cfg").write_text(config)
        host.run(["bash", "-ec", start_replicas])
        assert_output_matches(expected, host.run(["bash", "-ec", use]))
        yield host


@pytest.fixture(scope="module")
def proxy(host):
    proxy = Remote(host, "127.0.0.1:8000")
    proxy.wait_for_replicas(2)
    return proxy


def test_each_adapter_stays_on_one_replica_and_both_get_some(host, proxy):
    used = set()
    for name in "abcdefgh":
        assert proxy.upload(name, host.disk / "sql").is_success
        responses = [proxy.try_generate("a fox", name) for _ in range(3)]
        responses.append(proxy.post("/v1/completions", model=name, prompt="a fox"))
        [replica] = set(map(replica_of, responses))
        used.add(replica)
    assert used == {"gpu0", "gpu1"}
    with proxy.stream("a fox", "a") as events:
        assert len(list(events)) == 8


def test_bodies_beyond_the_buffer_arrive_whole(host, proxy, adapter):
    body = {"model": "sql", "prompt": "a fox", "temperature": 0}
    small = proxy.post("/v1/completions", **body)
    name_first = [proxy.post("/v1/completions", **body, padding=PADDING) for _ in range(3)]
    name_last = [proxy.post("/v1/completions", padding=PADDING, **body) for _ in range(2)]
    assert set(map(replica_of, name_first)) == {replica_of(small)}
    for response in name_first + name_last:
        assert response.json()["choices"] == small.json()["choices"]
    too_large = proxy.post("/v1/completions", **body, padding=PADDING * 3)
    assert "--max-body-size" in too_large.text

    large = adapter(r=256)
    assert (large / "adapter_model.safetensors").stat().st_size > 2 * BUFFER_BYTES
    direct = Remote(host, "127.0.0.1:3000").upload("direct", large).json()
    assert proxy.upload("proxied", large).json()["digest"] == direct["digest"]


def test_a_client_that_leaves_cancels_its_request(host, proxy):
    replicas = [Remote(host, f"127.0.0.1:{port}") for port in (3000, 3001)]
    with proxy.paused():
        with proxy.open_request("/v1/completions", json.dumps({"prompt": "a fox"})):
            wait_until(lambda: any(each.open_requests() for each in replicas), "it has arrived")
        wait_until(lambda: not any(each.open_requests() for each in replicas), "it is cancelled")


def test_no_request_fails_while_a_replica_stops(host, proxy):
    port = {"gpu0": 3000, "gpu1": 3001}[replica_of(proxy.try_generate("a fox", "sql"))]
    [server] = host.processes(f"--port {port}")
    with steady_traffic(proxy, "sql") as responses, ThreadPoolExecutor(8) as pool:
        # The replica then closes its port while connections wait there, which it has not read.
        server.suspend()
        server.terminate()
        futures = [pool.submit(proxy.try_generate, "a fox", "sql") for _ in range(8)]
        wait_until(lambda: any(future.done() for future in futures), "some have overflowed")
        server.resume()
        wait_until(lambda: has_ended(server), "the replica has stopped")
    responses += [future.result() for future in futures]
    assert set(map(replica_of, responses)) == {"gpu0", "gpu1"}
