"""API keys, admin keys and CORS."""

import json
import re
from contextlib import closing
from http.client import HTTPConnection

import anthropic
import openai
import psutil
import pytest

from harness.server import lorabay

# The API key looks like a Hub token, but must never be sent to the Hub.
API_KEY = "hf_made_up_api_key"
ADMIN_KEY = "made-up-admin-key"
SERVER_TOKEN = "hf_made_up_server_token"
CALLER_TOKEN = "hf_made_up_caller_token"
KEYS = {"LORABAY_API_KEY": API_KEY, "LORABAY_ADMIN_KEY": f"{ADMIN_KEY}\n"}
ORIGIN = "https://app.example"
PUBLIC_ROUTES = [
    "/",
    "/health",
    "/ping",
    "/live",
    "/metrics",
    "/dashboard",
    "/docs/",
    "/api-doc/openapi.json",
]
ADMIN_ROUTES = ["/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/pause", "/resume"]
ADMIN_ROUTES += ["/adapters/{name}", "/adapters/{name}/activate"]
ADMIN_ROUTES += ["/adapters/{name}/files", "/adapters/{name}/files/{file}"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


@pytest.fixture(scope="module")
def keyed_server(start, llama):
    """Starts a server with an API key, an admin key and one allowed origin."""
    flags = ("--cors-allow-origin", ORIGIN, "--cors-expose-header", "x-request-id")
    env = KEYS | {"HF_TOKEN": SERVER_TOKEN, "LOG_LEVEL": "debug"}
    with start(llama, *flags, env=env) as server:
        yield server


def test_every_route_needs_a_key_except_health_checks_metrics_and_pages(keyed_server):
    assert all(keyed_server.http.get(path).status_code == 200 for path in PUBLIC_ROUTES)
    paths = keyed_server.http.get("/api-doc/openapi.json").json()["paths"]
    assert {"/generate", "/adapters", *ADMIN_ROUTES} < paths.keys()
    for path, methods in paths.items():
        for method, operation in methods.items():
            statuses = [
                keyed_server.http.request(method, path, json={}, headers=bearer(key)).status_code
                for key in (None, API_KEY[:-1], API_KEY, ADMIN_KEY)
            ]
            keyed_server.post("/resume", bearer(ADMIN_KEY))
            auth_errors = [status if status in (401, 403) else None for status in statuses]
            if method == "get" and path in PUBLIC_ROUTES:
                assert auth_errors == [None] * 4 and "security" not in operation, path
            else:
                api_key_error = 403 if path in ADMIN_ROUTES else None
                assert auth_errors == [401, 401, api_key_error, None], path
                assert operation["security"]
    for path in ("/no-such-route", "/docs/%2e%2e/adapters", "//adapters", "/health/%2e%2e/info"):
        assert keyed_server.http.get(keyed_server.url + path).status_code in (401, 404)


def test_auth_errors_use_the_error_format_of_their_route(keyed_server):
    native = keyed_server.try_generate("x")
    assert native.json()["error_type"] == "unauthorized" and "--api-key" in native.text
    assert native.headers["WWW-Authenticate"] == "Bearer"
    with pytest.raises(openai.AuthenticationError, match="--api-key"):
        keyed_server.openai.completions.create(model="", prompt="x")
    assert (
        keyed_server.openai.copy(api_key=API_KEY).completions.create(model="", prompt="x").choices
    )
    request = {"model": "", "messages": [{"role": "user", "content": "x"}], "max_tokens": 1}
    with pytest.raises(anthropic.AuthenticationError, match=r"--api-key.*authentication_error"):
        keyed_server.anthropic.messages.create(**request)
    assert keyed_server.anthropic.copy(api_key=API_KEY).messages.create(**request).stop_reason


def test_a_key_may_come_as_x_api_key_even_beside_another_credential(keyed_server):
    def statuses(key, bearer_token=None):
        headers = {"X-Api-Key": key} | bearer(bearer_token)
        info = keyed_server.http.get("/info", headers=headers)
        return info.status_code, keyed_server.post("/resume", headers).status_code

    assert statuses("wrong") == statuses("wrong", "wrong too") == (401, 401)
    assert statuses(API_KEY) == statuses("for a gateway", API_KEY) == (200, 403)
    assert statuses(ADMIN_KEY) == statuses(ADMIN_KEY, "for a gateway") == (200, 200)
    assert statuses(ADMIN_KEY, API_KEY) == (200, 403)


def test_keys_and_hub_tokens_never_leak(keyed_server, hub, adapter):
    adapter_dir = adapter()
    (adapter_dir / "chat_template.jinja").write_text("{{ messages[0].content }}")
    private_id = hub.publish("acme/keyed", adapter_dir, token=CALLER_TOKEN)
    messages = [{"role": "user", "content": "x"}]
    request = {"model": private_id, "messages": messages, "max_tokens": 1}
    responses = [
        keyed_server.post("/v1/chat/completions", bearer(key), api_token=token, **request)
        for key, token in [
            (API_KEY, CALLER_TOKEN),
            (API_KEY, None),
            (API_KEY, ADMIN_KEY),
            (CALLER_TOKEN, None),
            (API_KEY + "x", None),
        ]
    ]
    for token in (CALLER_TOKEN, None):
        headers = {"X-Api-Key": API_KEY} | bearer(token)
        responses.append(keyed_server.post("/v1/messages", headers, **request))
    headers = {"X-Api-Key": CALLER_TOKEN} | bearer(API_KEY)
    responses.append(keyed_server.post("/v1/messages", headers, **request))
    statuses = [response.status_code for response in responses]
    assert statuses == [200, 404, 404, 401, 401, 200, 404, 200]
    assert not {API_KEY, ADMIN_KEY} & hub.seen_tokens

    for path in ("/metrics", "/info", "/adapters", "/v1/models"):
        responses.append(keyed_server.http.get(path, headers=bearer(API_KEY)))
    children = psutil.Process(keyed_server.process.pid).children(recursive=True)
    outputs = [keyed_server.log, lorabay("serve", "--help", env=KEYS).stdout]
    outputs += [f"{response.headers} {response.text}" for response in responses]
    outputs += [str(child.cmdline()) for child in children]
    for secret in (API_KEY, ADMIN_KEY, SERVER_TOKEN, CALLER_TOKEN):
        assert secret not in "".join(outputs)
    assert children and not any(KEYS.keys() & child.environ().keys() for child in children)


def test_cli_commands_send_their_key(keyed_server, adapter, tmp_path):
    def run(*arguments, **env):
        return lorabay(*arguments, "--url", keyed_server.url, env=env)

    adapter_dir = adapter()
    assert "--admin-key" in run("adapters", "load", "sql", adapter_dir, "--api-key", API_KEY).stderr
    assert run("adapters", "load", "sql", adapter_dir, **KEYS).returncode == 0
    assert "sql" in run("adapters", "list", LORABAY_API_KEY=API_KEY).stdout
    assert run("bench", "--requests", 1, "--output-tokens", 1, **KEYS).returncode == 0

    requests = tmp_path / "in.jsonl"
    output = tmp_path / "out.jsonl"
    requests.write_text(json.dumps({"body": {"model": "sql", "prompt": "x"}}))
    rejected = run("batch", requests, "-o", output)
    assert rejected.returncode == 1 and "--api-key" in rejected.stderr and not output.read_text()
    assert "1 succeeded" in run("batch", requests, "-o", output, "--api-key", API_KEY).stderr
    assert run("adapters", "unload", "sql", "--admin-key", ADMIN_KEY).returncode == 0


@pytest.mark.slow
def test_vllm_api_key_also_guards_loads_when_there_is_no_admin_key(launch, llama, adapter):
    server = launch(llama, env={"VLLM_API_KEY": API_KEY, "LORABAY_ADMIN_KEY": ""})
    adapter_dir = adapter()
    assert (
        server.load("sql", adapter_dir).status_code == server.try_generate("x").status_code == 401
    )
    assert server.load("sql", adapter_dir, headers=bearer(API_KEY)).is_success


@pytest.mark.slow
def test_repeated_api_key_flags_all_work_and_override_the_environment(launch, llama):
    server = launch(llama, "--api-key", "a", "--api_key=b", env={"LORABAY_API_KEY": "c"})
    responses = [server.http.get("/info", headers=bearer(key)) for key in "abc"]
    assert [response.status_code for response in responses] == [200, 200, 401]


def test_a_keyless_server_rejects_cross_origin_browsers_but_not_proxies(server, adapter):
    adapter_dir = adapter()
    proxy = {"Host": "rebound.example"}
    browser = proxy | {"Origin": "http://rebound.example"}
    for response in (
        server.load("paged", adapter_dir, headers=browser),
        server.post("/v1/completions", browser, prompt="x"),
        server.http.get("/adapters", headers=proxy | {"User-Agent": "Mozilla/5.0"}),
    ):
        assert response.status_code == 403 and "--cors-allow-origin" in response.text
    assert server.http.get("/adapters", headers=proxy).is_success
    assert server.load("paged", adapter_dir, headers=proxy).is_success
    same_origin = {"Origin": server.url}
    assert server.post("/v1/unload_lora_adapter", same_origin, lora_name="paged").is_success


@pytest.mark.slow
def test_a_keyless_server_applies_allowed_origins_to_http_and_grpc(launch, llama):
    server = launch(llama, "--cors-allow-origin", ORIGIN, "--grpc-port", 0)
    assert server.post("/v1/completions", {"Origin": ORIGIN}, prompt="x").is_success
    same_origin_get = {"Host": "app.example", "User-Agent": "Mozilla/5.0"}
    assert server.http.get("/adapters", headers=same_origin_get).is_success

    # A web page can reach the gRPC port over HTTP/1.1. The body is one empty message.
    address = re.search(r"gRPC services are at (\S+:\d+)", server.log)[1]

    def grpc_status(origin):
        headers = {"Content-Type": "application/grpc", "Origin": origin}
        response = server.http.post(
            f"http://{address}/v1/models", content=bytes(5), headers=headers
        )
        return response.headers.get("grpc-status")

    assert grpc_status("http://rebound.example") == "7"  # PERMISSION_DENIED
    assert grpc_status(ORIGIN) is None  # on success, the status is in the trailers


def test_metrics_without_a_key_have_totals_but_no_adapter_names(keyed_server, adapter):
    admin = keyed_server.with_key(ADMIN_KEY)
    adapter_dir = adapter("unnamed-secret")
    assert admin.load("named-secret", adapter_dir).is_success
    for adapter_id in ("named-secret", adapter_dir):
        admin.generate("x", adapter_id)
    for caller in (keyed_server, keyed_server.with_key("wrong")):
        assert not any("secret" in caller.http.get(path).text for path in ("/metrics", "/health"))
        assert caller.metric("lorabay_tier_used_bytes", tier="pool") > 0
        assert caller.metric("lorabay_generated_tokens_total") > 0
    samples = keyed_server.with_key(API_KEY).metrics()["lorabay_adapter_bytes"]
    assert {"named-secret", str(adapter_dir)} <= {sample.labels["adapter"] for sample in samples}
    assert admin.unload("named-secret").is_success


def test_only_the_admin_key_lists_a_callers_private_hub_adapter(keyed_server, server, hub, adapter):
    ids = [hub.publish(f"acme/stealth-{n}", adapter(str(n)), token=CALLER_TOKEN) for n in (1, 2)]
    for caller in (server, keyed_server.with_key(API_KEY)):
        caller.generate("x", ids[0], api_token=CALLER_TOKEN)
        caller.generate("x", merged_adapters={"ids": ids}, api_token=CALLER_TOKEN)
        for path in ("/adapters", "/metrics", "/v1/models"):
            assert "stealth" not in caller.http.get(path).text, path
    listed = keyed_server.with_key(ADMIN_KEY).status()["adapters"]
    assert set(ids) <= {entry["id"] for entry in listed if entry["digest"]}


def test_the_tenant_header_is_rejected_without_tenants(keyed_server, server):
    header = {"X-Lorabay-Tenant": "acme"}
    assert server.post("/v1/completions", header, prompt="x").status_code == 403
    rejected = keyed_server.post("/v1/completions", header | bearer(ADMIN_KEY), prompt="x")
    assert rejected.status_code == 400 and "there is no tenant" in rejected.text


def test_cors_headers_are_sent_only_to_allowed_origins(keyed_server, server):
    def preflight(server, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return server.http.options("/generate", headers=headers).headers

    allowed = preflight(keyed_server, ORIGIN)
    assert allowed["Access-Control-Allow-Origin"] == ORIGIN
    assert allowed["Access-Control-Allow-Methods"] == "GET,POST"
    assert (
        allowed["Access-Control-Allow-Headers"]
        == "content-type,authorization,x-api-key,anthropic-version"
    )
    for headers in (preflight(keyed_server, "https://other.example"), preflight(server, ORIGIN)):
        assert "Access-Control-Allow-Origin" not in headers
    rejected = keyed_server.post("/generate", {"Origin": ORIGIN}, inputs="x")
    assert (rejected.status_code, rejected.headers["Access-Control-Allow-Origin"]) == (401, ORIGIN)
    assert rejected.headers["Access-Control-Expose-Headers"] == "x-request-id"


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
def test_keep_alive_survives_a_response_that_precedes_the_request_body(keyed_server, route, status):
    headers = {"Content-Length": "100000"} | bearer(None if status == 401 else API_KEY)
    with closing(HTTPConnection(keyed_server.url.removeprefix("http://"))) as connection:
        for _ in range(2):
            connection.request(*route.split(), headers=headers)
            with connection.getresponse() as response:
                response.read()
            assert response.status == status
            connection.send(b" " * 100_000)
