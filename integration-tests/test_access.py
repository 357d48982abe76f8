"""Keys, and pages of other origins."""

import json
import re
from contextlib import closing
from http.client import HTTPConnection

import openai
import psutil
import pytest

from harness.server import lorabay

# The first looks like a Hub token, and still must not go there.
API_KEY, ADMIN_KEY = "hf_made_up_api_key", "made-up-admin-key"
SERVER_TOKEN, CALLER_TOKEN = "hf_made_up_server_token", "hf_made_up_caller_token"
KEYS = {"LORABAY_API_KEY": API_KEY, "LORABAY_ADMIN_KEY": f"{ADMIN_KEY}\n"}
ORIGIN = "https://app.example"
OPEN = ["/", "/health", "/ping", "/metrics", "/dashboard", "/docs/", "/api-doc/openapi.json"]
MANAGEMENT = ["/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/pause", "/resume"]
MANAGEMENT += ["/adapters/{name}", "/adapters/{name}/activate"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


@pytest.fixture(scope="module")
def guarded(start, llama):
    flags = ("--cors-allow-origin", ORIGIN, "--cors-expose-header", "x-request-id")
    with start(
        llama, *flags, env=KEYS | {"HF_TOKEN": SERVER_TOKEN, "LOG_LEVEL": "debug"}
    ) as server:
        yield server


def test_every_route_but_probes_and_pages_needs_a_key(guarded):
    assert all(guarded.http.get(path).status_code == 200 for path in OPEN)
    paths = guarded.http.get("/api-doc/openapi.json").json()["paths"]
    assert {"/generate", "/adapters", *MANAGEMENT} < paths.keys()
    for path, methods in paths.items():
        for method, operation in methods.items():
            refusals = [
                guarded.http.request(method, path, json={}, headers=bearer(key)).status_code
                for key in (None, API_KEY[:-1], API_KEY, ADMIN_KEY)
            ]
            guarded.post("/resume", bearer(ADMIN_KEY))
            refusals = [status if status in (401, 403) else None for status in refusals]
            if method == "get" and path in OPEN:
                assert refusals == [None] * 4 and "security" not in operation, path
            else:
                assert refusals == [401, 401, 403 if path in MANAGEMENT else None, None], path
                assert operation["security"]
    for path in ("/no-such-route", "/docs/%2e%2e/adapters", "//adapters", "/health/%2e%2e/info"):
        assert guarded.http.get(guarded.url + path).status_code in (401, 404)


def test_a_refusal_is_in_the_routes_dialect(guarded):
    native = guarded.try_generate("x")
    assert native.json()["error_type"] == "unauthorized" and "--api-key" in native.text
    assert native.headers["WWW-Authenticate"] == "Bearer"
    with pytest.raises(openai.AuthenticationError, match="--api-key"):
        guarded.openai.completions.create(model="", prompt="x")
    assert guarded.openai.copy(api_key=API_KEY).completions.create(model="", prompt="x").choices


def test_no_key_or_token_is_shown_or_passed_on(guarded, hub, adapter):
    ((folder := adapter()) / "chat_template.jinja").write_text("{{ messages[0].content }}")
    private = hub.publish("acme/keyed", folder, token=CALLER_TOKEN)
    request = {"model": private, "messages": [{"role": "user", "content": "x"}], "max_tokens": 1}
    replies = [
        guarded.post("/v1/chat/completions", bearer(key), api_token=token, **request)
        for key, token in [
            (API_KEY, CALLER_TOKEN),
            (API_KEY, None),
            (API_KEY, ADMIN_KEY),
            (CALLER_TOKEN, None),
            (API_KEY + "x", None),
        ]
    ]
    assert [reply.status_code for reply in replies] == [200, 404, 404, 401, 401]
    assert not {API_KEY, ADMIN_KEY} & hub.seen_tokens

    for path in ("/metrics", "/info", "/adapters", "/v1/models"):
        replies.append(guarded.http.get(path, headers=bearer(API_KEY)))
    children = psutil.Process(guarded.process.pid).children(recursive=True)
    shown = [guarded.log, lorabay("serve", "--help", env=KEYS).stdout]
    shown += [f"{reply.headers} {reply.text}" for reply in replies]
    shown += [str(child.cmdline()) for child in children]
    for secret in (API_KEY, ADMIN_KEY, SERVER_TOKEN, CALLER_TOKEN):
        assert secret not in "".join(shown)
    assert children and not any(KEYS.keys() & child.environ().keys() for child in children)


def test_the_commands_send_a_key(guarded, adapter, tmp_path):
    def run(*arguments, **env):
        return lorabay(*arguments, "--url", guarded.url, env=env)

    folder = adapter()
    assert "--admin-key" in run("adapters", "load", "sql", folder, "--api-key", API_KEY).stderr
    assert run("adapters", "load", "sql", folder, **KEYS).returncode == 0
    assert "sql" in run("adapters", "list", LORABAY_API_KEY=API_KEY).stdout
    assert run("bench", "--requests", 1, "--output-tokens", 1, **KEYS).returncode == 0

    requests, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text(json.dumps({"body": {"model": "sql", "prompt": "x"}}))
    refused = run("batch", requests, "-o", output)
    assert refused.returncode == 1 and "--api-key" in refused.stderr and not output.read_text()
    assert "1 succeeded" in run("batch", requests, "-o", output, "--api-key", API_KEY).stderr
    assert run("adapters", "unload", "sql", "--admin-key", ADMIN_KEY).returncode == 0


def test_vllms_variable_sets_the_key_which_alone_also_guards_loads(launch, llama, adapter):
    server = launch(llama, env={"VLLM_API_KEY": API_KEY, "LORABAY_ADMIN_KEY": ""})
    folder = adapter()
    assert server.load("sql", folder).status_code == server.try_generate("x").status_code == 401
    assert server.load("sql", folder, headers=bearer(API_KEY)).is_success


def test_every_key_that_a_flag_gives_works_and_replaces_the_variables(launch, llama):
    server = launch(llama, "--api-key", "a", "--api_key=b", env={"LORABAY_API_KEY": "c"})
    replies = [server.http.get("/info", headers=bearer(key)) for key in "abc"]
    assert [reply.status_code for reply in replies] == [200, 200, 401]


def test_without_a_key_a_foreign_page_is_refused_but_a_proxy_is_not(server, adapter):
    folder, host = adapter(), {"Host": "rebound.example"}
    page = host | {"Origin": "http://rebound.example"}
    for refusal in (
        server.load("paged", folder, headers=page),
        server.post("/v1/completions", page, prompt="x"),
        server.http.get("/adapters", headers=host | {"User-Agent": "Mozilla/5.0"}),
    ):
        assert refusal.status_code == 403 and "--cors-allow-origin" in refusal.text
    assert server.http.get("/adapters", headers=host).is_success
    assert server.load("paged", folder, headers=host).is_success
    assert server.post(MANAGEMENT[1], {"Origin": server.url}, lora_name="paged").is_success


def test_without_a_key_a_listed_page_is_served_and_grpc_refuses_the_others(launch, llama):
    server = launch(llama, "--cors-allow-origin", ORIGIN, "--grpc-port", 0)
    assert server.post("/v1/completions", {"Origin": ORIGIN}, prompt="x").is_success
    own_get = {"Host": "app.example", "User-Agent": "Mozilla/5.0"}
    assert server.http.get("/adapters", headers=own_get).is_success

    # A page can reach the gRPC port over HTTP/1.1. The body is one empty message.
    address = re.search(r"gRPC services are at (\S+:\d+)", server.log)[1]

    def grpc_status(origin):
        headers = {"Content-Type": "application/grpc", "Origin": origin}
        reply = server.http.post(f"http://{address}/v1/models", content=bytes(5), headers=headers)
        return reply.headers.get("grpc-status")

    assert grpc_status("http://rebound.example") == "7"  # PERMISSION_DENIED
    assert grpc_status(ORIGIN) is None  # a success has it in the trailers


def test_a_scrape_without_a_key_has_only_totals(guarded, adapter):
    admin, folder = guarded.with_key(ADMIN_KEY), adapter("unnamed-secret")
    assert admin.load("named-secret", folder).is_success
    for id in ("named-secret", folder):
        admin.generate("x", id)
    for caller in (guarded, guarded.with_key("wrong")):
        assert not any("secret" in caller.http.get(path).text for path in ("/metrics", "/health"))
        assert caller.metric("lorabay_tier_used_bytes", tier="pool") > 0
        assert caller.metric("lorabay_generated_tokens_total") > 0
    samples = guarded.with_key(API_KEY).metrics()["lorabay_adapter_bytes"]
    assert {"named-secret", str(folder)} <= {sample.labels["adapter"] for sample in samples}
    assert admin.unload("named-secret").is_success


def test_only_the_admin_key_lists_a_callers_private_hub_adapter(guarded, server, hub, adapter):
    ids = [hub.publish(f"acme/stealth-{n}", adapter(str(n)), token=CALLER_TOKEN) for n in (1, 2)]
    for caller in (server, guarded.with_key(API_KEY)):
        caller.generate("x", ids[0], api_token=CALLER_TOKEN)
        caller.generate("x", merged_adapters={"ids": ids}, api_token=CALLER_TOKEN)
        for path in ("/adapters", "/metrics", "/v1/models"):
            assert "stealth" not in caller.http.get(path).text, path
    listed = guarded.with_key(ADMIN_KEY).status()["adapters"]
    assert set(ids) <= {each["id"] for each in listed if each["digest"]}


def test_the_tenant_header_is_never_ignored(guarded, server):
    header = {"X-Lorabay-Tenant": "acme"}
    assert server.post("/v1/completions", header, prompt="x").status_code == 403
    refusal = guarded.post("/v1/completions", header | bearer(ADMIN_KEY), prompt="x")
    assert refusal.status_code == 400 and "there is no tenant" in refusal.text


def test_only_listed_origins_may_call(guarded, server):
    def preflight(server, origin):
        asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return server.http.options("/generate", headers=asked).headers

    allowed = preflight(guarded, ORIGIN)
    assert allowed["Access-Control-Allow-Origin"] == ORIGIN
    assert allowed["Access-Control-Allow-Methods"] == "GET,POST"
    assert allowed["Access-Control-Allow-Headers"] == "content-type,authorization"
    for headers in (preflight(guarded, "https://other.example"), preflight(server, ORIGIN)):
        assert "Access-Control-Allow-Origin" not in headers
    refusal = guarded.post("/generate", {"Origin": ORIGIN}, inputs="x")
    assert (refusal.status_code, refusal.headers["Access-Control-Allow-Origin"]) == (401, ORIGIN)
    assert refusal.headers["Access-Control-Expose-Headers"] == "x-request-id"


@pytest.mark.parametrize(
    ("route", "status"),
    [
        ("POST /generate", 401),
        ("GET /health", 200),
        ("POST /v1/moderations", 404),
        ("PUT /generate", 405),
        ("POST /tokenize", 422),
    ],
)
def test_a_connection_outlives_a_body_that_nobody_reads(guarded, route, status):
    headers = {"Content-Length": "100000"} | bearer(None if status == 401 else API_KEY)
    with closing(HTTPConnection(guarded.url.removeprefix("http://"))) as connection:
        for _ in range(2):
            connection.request(*route.split(), headers=headers)
            with connection.getresponse() as response:
                response.read()
            assert response.status == status
            connection.send(b" " * 100_000)
