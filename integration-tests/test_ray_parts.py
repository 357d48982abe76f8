"""Tests the parts of `lorabay.ray` and of its fixture that need no Ray process.

Ray is imported within the tests, since that is slow and changes `sys.path`."""

import asyncio
import tracemalloc
from unittest.mock import AsyncMock, Mock

import pytest

from harness.programs import require_hosts
from harness.ray_cluster import ray_cluster
from lorabay.client.embedded import to_arguments
from lorabay.utils.errors import UserError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

ARGS = {"model_id": "base", "adapter_registry": "s3://bucket/prefix"}
MIB = 1 << 20


def request_of(path="/v1/completions", key="key", receive=None):
    from starlette.requests import Request

    headers = [(b"authorization", f"Bearer {key}".encode())]
    return Request({"type": "http", "path": path, "headers": headers}, receive)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model_id": "base"}, "set `adapter_registry`"),
        (ARGS | {"admin-key": "secret"}, "set LORABAY_ADMIN_KEY"),
        (ARGS | {"api_key": "secret"}, "set LORABAY_API_KEY"),
        (ARGS | {"hostname": "0.0.0.0"}, "http_options.host"),
        (ARGS | {"adapters_per_replica": 0}, "at least 1"),
        (ARGS | {"stream_interval_ms": "soon"}, "whole number"),
    ],
)
def test_bad_args_are_refused_by_name(args, message):
    from lorabay.ray import build_app

    with pytest.raises(UserError, match=message) as error:
        build_app(args)
    assert "secret" not in str(error.value)


def test_a_replica_needs_an_admin_key_that_ray_has_not_logged(monkeypatch):
    from lorabay.ray.replica import check_keys

    monkeypatch.delenv("LORABAY_ADMIN_KEY", raising=False)
    with pytest.raises(UserError, match="set LORABAY_ADMIN_KEY"):
        check_keys({})
    monkeypatch.setenv("LORABAY_ADMIN_KEY", "secret")
    check_keys({"LOG_LEVEL": "debug"})
    with pytest.raises(UserError, match="Ray logs runtime_env"):
        check_keys({"LORABAY_ADMIN_KEY": "secret"})


def test_a_server_keeps_to_the_resources_that_ray_assigned():
    from lorabay.ray.replica import flags_for_resources

    assert flags_for_resources({"CPU": 8}, {"num_shard": 2}) == {"device": "cpu", "threads": 4}
    assert flags_for_resources({"CPU": 0.5}, {}) == {"device": "cpu", "threads": 1}
    assert flags_for_resources({"CPU": 1, "GPU": 2}, {}) == {"device": "cuda", "num_shard": 2}
    assert flags_for_resources({"GPU": 0.5}, {}) == {"device": "cuda", "num_shard": 1}


def test_a_server_on_a_loopback_node_takes_its_callers_to_be_remote(launch, llama):
    from lorabay.ray.replica import flags_for_node

    server = launch(llama, *to_arguments(flags_for_node("127.0.0.1")))
    assert "that --adapter-dir lists" in server.try_generate("x", "s3://bucket/adapter").text


@pytest.mark.parametrize(("method", "num_sent"), [("PUT", 1), ("DELETE", 1), ("GET", 2)])
def test_a_change_whose_answer_is_lost_is_not_sent_again(method, num_sent):
    from lorabay.ray.ingress import Ingress
    from lorabay.ray.replica import Target

    received = []
    send = AsyncMock()

    async def hang_up(reader, writer):
        received.append(await reader.readuntil(b"\r\n\r\n"))
        writer.close()

    async def forward():
        path = "/adapters/sql"
        scope = {"type": "http", "method": method, "headers": [], "query_string": b""}
        scope |= {"path": path, "raw_path": path.encode(), "root_path": ""}
        async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as server:
            target = Target(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", "id", 0)
            ingress = Ingress(Mock(), "base", 0)
            ingress._replicas.lease = AsyncMock(return_value=target)
            async with ingress._session:
                receive = AsyncMock(return_value={"type": "http.request", "body": b"files"})
                await ingress._forward(scope, receive, send)

    asyncio.run(forward())
    assert len(received) == num_sent
    assert send.call_args_list[0].args[0]["status"] == 503


def test_the_routing_id_depends_on_the_adapter_and_the_key():
    from lorabay.ray.routing import routing_id

    def id_of(body, **options):
        return routing_id(request_of(**options), body.encode(), "base")

    sql = id_of('{"model": "sql"}')
    assert id_of('{"prompt": "\\"model\\": \\"x\\"", "model"\n:"sql@2", "cut off') == sql
    assert id_of('{"model": "base", "parameters": {"adapter_id": "sql"}}') == sql
    assert id_of("", path="/adapters/sql/activate") == sql
    # Without a match, the search would start again at each of these, and take quadratic time.
    assert id_of("", path="/adapters/" * 100 + "\nx")
    merge = id_of('{"model": "base", "merged_adapters": {"ids": ["sql", "chat"]}}')
    of_another_key = id_of('{"model": "sql"}', key="other")
    assert len({"", sql, merge, of_another_key, id_of('{"model": "chat"}')}) == 5
    for body in ('{"model": "base"}', '{"adapter_id": "__base_model__"}', '{"model": null}', "["):
        assert id_of(body) == ""


def test_a_body_that_no_server_reads_waits_on_disk_and_is_dropped_at_a_bound():
    from lorabay.ray.body import receive_body

    num_received = 0

    async def receive():
        nonlocal num_received
        num_received += 1
        await asyncio.sleep(0)
        return {"type": "http.request", "body": bytes(MIB), "more_body": num_received < 512}

    async def wait_for_no_server():
        async with receive_body(request_of(receive=receive)) as body:
            while not body.error and num_received < 512:
                await asyncio.sleep(0)
            return str(body.error)

    tracemalloc.start()
    try:
        error = asyncio.run(wait_for_no_server())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "waited for a replica" in error
    assert 256 < num_received < 270
    assert peak_bytes < 32 * MIB


@pytest.mark.parametrize("change", ["route add default dev lo", "address add 10.88.0.1 dev lo"])
def test_the_fixture_runs_nothing_on_a_node_that_is_not_isolated(change):
    require_hosts()
    with ray_cluster() as cluster:
        cluster.run(["true"])
        cluster.head.ip(change)
        with pytest.raises(AssertionError, match="it has"):
            cluster.run(["true"])
