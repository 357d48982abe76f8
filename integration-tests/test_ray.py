"""Tests `lorabay.ray` on one cluster of two nodes with separate disks, and a registry in S3.

The cluster is that of the guide to replicas. The tests run in order: the first needs one replica,
and the last kills a node."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from harness.adapters import make_adapter
from harness.docs import assert_output_matches, blocks_of_section
from harness.hosts import ADMIN_KEY, API_KEY
from harness.models import SMOL
from harness.programs import require_hosts
from harness.ray_cluster import HEAD_IP, START_HEAD, ray_cluster
from harness.reference import TOLERANCE, difference, load_peft
from harness.remote import replica_of, steady_traffic
from harness.seaweedfs import SeaweedFS
from harness.server import concurrently, has_ended, wait_until

pytestmark = pytest.mark.slow

TENANT_KEYS = {"acme": "key-of-acme", "beta": "key-of-beta"}
MIB = 1 << 20
AUTOSCALING = {
    "min_replicas": 1,
    "max_replicas": 2,
    "target_ongoing_requests": 4,
    "upscale_delay_s": 0,
    "downscale_delay_s": 0,
    "metrics_interval_s": 0.5,
    "look_back_period_s": 1,
}


@pytest.fixture(scope="module")
def nodes():
    require_hosts()
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def s3(nodes):
    with SeaweedFS(HEAD_IP, prefix=nodes.head.enter()) as s3:
        yield s3


@pytest.fixture(scope="module")
def cluster(nodes, s3, llama):
    """Follows the guide, with tenants and quicker autoscaling added to its file."""
    start_head, _, config, use, expected = blocks_of_section("guides/replicas.md", "Ray Serve")
    assert start_head.strip() == START_HEAD
    tenants = [{"name": name, "key": key} for name, key in TENANT_KEYS.items()]
    for node in nodes.nodes:
        shutil.copytree(llama, node.disk / SMOL)
        (node.disk / "tenants.json").write_text(json.dumps(tenants))
    make_adapter(llama, nodes.head.disk / "sql")
    config = yaml.safe_load(config)
    [application] = config["applications"]
    application["args"]["tenants"] = "tenants.json"
    application["deployments"][0]["autoscaling_config"] |= AUTOSCALING
    (nodes.head.disk / "serve.yaml").write_text(yaml.safe_dump(config))
    nodes.variables = s3.environment
    nodes.start()
    assert_output_matches(expected, nodes.run(["bash", "-ec", use]))
    return nodes


@pytest.fixture(scope="module")
def two_replicas(cluster):
    config = yaml.safe_load((cluster.head.disk / "serve.yaml").read_text())
    config["applications"][0]["deployments"][0]["autoscaling_config"]["min_replicas"] = 2
    cluster.deploy(config)
    cluster.ingress.wait_for_replicas(2)


@pytest.fixture
def ingress(cluster, two_replicas):
    return cluster.ingress


@pytest.fixture
def servers(cluster, two_replicas):
    """Direct clients of the servers on the head and on the worker."""
    return [cluster.server(node) for node in cluster.nodes]


@pytest.fixture
def threads():
    with ThreadPoolExecutor(64) as pool:
        yield pool


@contextmanager
def paused_on_all(client, servers):
    """Pauses a client's key, and waits for every server. `/pause` gives them only a second."""

    def is_paused(server):
        return server.http.get("/is_paused", headers=client.http.headers).json()["is_paused"]

    with client.paused():
        wait_until(lambda: all(map(is_paused, servers)), "every server is paused")
        yield


def hold(client, adapter, servers, threads):
    """Sends a request of a paused caller. Returns its future, and the server at which it waits."""
    before = [server.open_requests() for server in servers]
    future = threads.submit(client.try_generate, "a fox", adapter)

    def its_server():
        assert not future.done(), future.result().text
        counts = zip(servers, before, strict=True)
        return next((server for server, count in counts if server.open_requests() > count), None)

    return future, wait_until(its_server, "the request has arrived")


def test_ray_scales_to_two_replicas_and_back_and_no_request_fails(cluster, threads):
    ingress = cluster.ingress
    acme, beta = map(ingress.with_key, TENANT_KEYS.values())
    with steady_traffic(ingress, "sql") as responses, acme.paused():
        [first] = filter(None, map(cluster.server, cluster.nodes))
        slow = [threads.submit(acme.try_generate, "a fox")]
        with beta.paused():
            load = [threads.submit(beta.try_generate, "a fox") for _ in range(6)]
            ingress.wait_for_replicas(2)
            servers = [cluster.server(node) for node in cluster.nodes]
            [second] = [server for server in servers if server.url != first.url]
            slow.append(threads.submit(acme.try_generate, "a fox"))
            wait_until(lambda: acme_requests(second), "the new replica has a slow request")
        responses += [future.result() for future in load]
        # Whichever replica Ray removes must wait for one of the slow requests.
        wait_until(lambda: "Stopping Replica" in cluster.logs(), "Ray scales down", interval=0.5)
    assert len({replica_of(future.result()) for future in slow}) == 2
    with steady_traffic(ingress, "sql") as later:
        wait_until(lambda: not all(map(cluster.server_process, cluster.nodes)), "one ends", 0.5)
    assert {response.status_code for response in responses + later} == {200}


def acme_requests(server):
    return server.with_key(TENANT_KEYS["acme"]).open_requests()


def test_an_upload_through_one_replica_gives_pefts_answer_on_the_other(
    ingress, servers, llama, adapter
):
    directory = adapter()
    assert servers[0].upload("one", directory).is_success
    for client in (servers[1], ingress):
        response = client.generate("a fox", "one", decoder_input_details=True)
        assert difference(response, load_peft(llama, directory)) < TOLERANCE


def test_concurrent_uploads_get_distinct_versions_and_a_rollback_reaches_both(
    ingress, servers, adapter
):
    uploads = [(client, adapter(f"a{i}")) for i, client in enumerate([*servers, ingress] * 2)]
    responses = concurrently(lambda each: each[0].upload("raced", each[1]).json(), uploads)
    digests = {response["version"]: response["digest"] for response in responses}
    assert sorted(digests) == [1, 2, 3, 4, 5, 6]
    assert ingress.activate("raced", 2).is_success
    for server in servers:
        assert server.versions("raced") == (2, [1, 2, 3, 4, 5, 6])
        assert server.generate("a fox", "raced")["adapter_digest"] == digests[2]


def test_a_pause_through_one_replica_ends_through_the_other(servers, threads):
    assert servers[0].http.post("/pause").is_success
    wait_until(lambda: servers[1].http.get("/is_paused").json()["is_paused"], "both are paused")
    held = [hold(server, "sql", servers, threads)[0] for server in servers]
    assert servers[1].http.post("/resume").is_success
    assert [future.result().status_code for future in held] == [200, 200]


def test_each_adapter_stays_on_one_replica_and_both_get_some(ingress, adapter):
    names = [f"team/sticky {index}" for index in range(8)]
    directory = adapter()
    assert all(concurrently(lambda name: ingress.upload(name, directory).is_success, names))
    for name in names:
        chat = [{"role": "user", "content": 'Say "model": "other".'}]
        responses = [
            *(ingress.try_generate("a fox", name) for _ in range(4)),
            ingress.post("/v1/chat/completions", messages=chat, model=name, max_tokens=1),
            ingress.post("/v1/completions", prompt="a fox", model=f"{name}@1", max_tokens=1),
        ]
        assert len(set(map(replica_of, responses))) == 1

    def new_name_goes_to():
        names.append(f"unknown-{len(names)}")
        return ingress.try_generate("a fox", names[-1]).headers["x-lorabay-replica"]

    used = set()
    wait_until(lambda: used.add(new_name_goes_to()) or len(used) == 2, "both get a new name")


def test_a_popular_adapter_spreads_to_the_other_replica(ingress, servers, threads):
    with paused_on_all(ingress, servers):
        held = [hold(ingress, "sql", servers, threads) for _ in range(32)]
    arrivals = [server for _, server in held]
    assert min(map(arrivals.count, servers)) >= 4
    assert len({replica_of(future.result()) for future, _ in held}) == 2


def test_every_route_answers_as_a_server_does(ingress, servers):
    paths = ingress.http.get("/openapi.json").json()["paths"]
    calls = [(method, path) for path in paths for method in paths[path] if path != "/pause"]
    calls += [("get", "/dashboard"), ("get", "/docs"), ("get", "/none"), ("head", "/health")]
    for method, path in calls:
        path = re.sub(r"\{.*?\}", "a%2Fb%20%C3%A4%3F", path)
        body = {} if method == "post" else None
        proxied, direct = (
            client.http.request(method, path, json=body) for client in (ingress, servers[0])
        )
        assert proxied.status_code == direct.status_code, (method, path, proxied.text)
        assert proxied.headers.get("content-type") == direct.headers.get("content-type")
        if direct.is_error or path == "/dashboard":
            assert proxied.content == direct.content

    response = ingress.http.get("/adapters/sql?x%26y=1", headers={"X-Request-Id": "mine"})
    assert "x&y" in response.text
    assert response.headers.get_list("x-request-id") == ["mine"]
    # The dashboard's rates would be wrong if it saw several replicas.
    polls = concurrently(ingress.http.get, ["/metrics", "/adapters"] * 8)
    assert len(set(map(replica_of, polls))) == 1


def test_a_stream_has_the_servers_events(ingress, servers):
    def tokens(client):
        with client.stream("a fox", "sql", max_new_tokens=300) as events:
            return [event["token"]["id"] for event in events]

    assert tokens(ingress) == tokens(servers[0])


def test_a_client_that_leaves_cancels_its_request(ingress, servers):
    def open_requests():
        return sum(server.open_requests() for server in servers)

    body = {"prompt": "a fox", "max_tokens": 8000, "ignore_eos": True, "n": 16, "stream": True}
    with ingress.http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data:")
        # From here on, a request can only end by being cancelled.
        with paused_on_all(ingress, servers):
            assert open_requests()
            response.close()
            wait_until(lambda: not open_requests(), "the stream is cancelled")
            with ingress.open_request("/v1/completions", json.dumps({"prompt": "a fox"})):
                wait_until(open_requests, "the request has arrived")
            wait_until(lambda: not open_requests(), "the request is cancelled")


def test_keys_and_tenants_apply(ingress, adapter):
    acme, beta = map(ingress.with_key, TENANT_KEYS.values())
    digest = acme.upload("own", adapter()).json()["digest"]
    assert acme.generate("a fox", "own")["adapter_digest"] == digest
    assert beta.post("/v1/completions", model="own", prompt="a fox").status_code == 404
    as_acme = {"X-Lorabay-Tenant": "acme"}
    assert ingress.post("/v1/completions", as_acme, model="own", prompt="a fox").is_success
    assert ingress.with_key(API_KEY).http.post("/pause").status_code == 403
    assert ingress.with_key("wrong").try_generate("a fox").status_code == 401


def test_a_large_upload_arrives_whole(ingress, servers, adapter):
    large = adapter(r=2048)
    assert (large / "adapter_model.safetensors").stat().st_size > 12 * MIB
    digests = [client.upload("large", large).json()["digest"] for client in (ingress, servers[0])]
    assert digests[0] == digests[1]


def test_a_body_past_the_limits_gets_the_servers_refusal(ingress):
    def send(client, method, path):
        chunks = (b" " * MIB for _ in range(64))
        headers = {"Content-Type": "application/json"}
        return client.http.request(method, path, content=chunks, headers=headers)

    assert "--max-body-size" in send(ingress, "POST", "/v1/completions").text
    assert send(ingress.with_key("wrong"), "PUT", "/adapters/huge").status_code == 401
    assert ingress.try_generate("a fox").is_success


def test_while_s3_is_down_adapters_answer_and_changes_are_refused(ingress, servers, s3, adapter):
    expected = [server.generate("a fox", "sql")["generated_text"] for server in servers]
    s3.stop()
    try:
        assert ingress.upload("lost", adapter()).status_code == 503
        for server in servers:
            wait_until(lambda server=server: not server.metric("lorabay_registry_up"), "it knows")
        for client in (*servers, ingress):
            assert client.generate("a fox", "sql")["generated_text"] in expected
    finally:
        s3.start()
    wait_until(lambda: ingress.upload("later", adapter()).is_success, "uploads work again")
    assert ingress.versions("sql") == (1, [1])


@pytest.mark.parametrize("victim", ["lorabay:Replica", "lorabay.client.embedded"])
def test_a_killed_replica_or_server_is_replaced_and_leaves_no_process(cluster, ingress, victim):
    server = cluster.server_process(cluster.worker)
    old_processes = [server.parent(), server, *server.children(recursive=True)]
    [process] = cluster.worker.processes(victim)
    process.kill()
    wait_until(lambda: all(map(has_ended, old_processes[1:])), "the server's processes have ended")
    assert all(ingress.try_generate("a fox").is_success for _ in range(8))
    wait_until(lambda: has_ended(old_processes[0]), "the replica has ended")
    ingress.wait_for_replicas(2)


def test_no_key_reaches_rays_logs(cluster, ingress):
    logs = cluster.logs()
    assert "Ready at http://" in logs and "Deploying new app" in logs
    assert not [key for key in (ADMIN_KEY, API_KEY, *TENANT_KEYS.values()) if key in logs]


def test_a_killed_node_fails_only_its_own_requests_and_loses_no_upload(
    cluster, ingress, servers, threads, adapter
):
    on_head, on_worker = servers
    acme = ingress.with_key(TENANT_KEYS["acme"])
    directory = adapter()
    acknowledged = []

    def upload_until_the_node_dies(name):
        with suppress(httpx.TransportError):
            while True:
                acknowledged.append(on_worker.upload(name, directory).raise_for_status().json())

    with paused_on_all(acme, servers):
        held = [hold(acme, None, servers, threads) for _ in range(6)]
        assert {server for _, server in held} == set(servers)
        uploaders = [threads.submit(upload_until_the_node_dies, name) for name in "abc"]
        wait_until(lambda: len(acknowledged) >= 4, "some uploads are acknowledged")
        cluster.worker.power_off()
        for name in ["sql", None] * 4:
            assert ingress.try_generate("a fox", name).is_success
    for future, server in held:
        assert future.result().status_code == (200 if server is on_head else 503)
    for uploader in uploaders:
        uploader.result()
    for upload in acknowledged:
        response = ingress.generate("a fox", "{name}@{version}".format(**upload))
        assert response["adapter_digest"] == upload["digest"]
