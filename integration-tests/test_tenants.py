"""Tests the isolation of tenants, their keys, their usage metrics and their quotas."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import httpx
import pytest

from harness.adapters import make_adapter
from harness.reference import assert_same_output
from harness.server import route, wait_until

PROMPT = "the quick brown fox jumps over the lazy dog, " * 20  # Long enough to be cached.
SERVER_TOKEN = "hf_made_up_server_token"
TENANT_TOKEN = "hf_made_up_own_token"
ACME_KEY = "made-up-acme-key"
BETA_KEY = "hf_made_up_beta_key"  # Looks like a Hub token, but must never be sent to the Hub.
INFERENCE_KEY = "made-up-inference-key"
SMALL_KEY = "made-up-small-key"


@pytest.fixture(scope="module")
def home(tmp_path_factory, llama):
    home = tmp_path_factory.mktemp("tenants")
    for name in ("acme/own", "beta/own", "shared", "unnamed"):
        make_adapter(llama, home / name, seed=len(name) + ord(name[0]))
    size = sum(path.stat().st_size for path in home.glob("shared/adapter_*"))
    acme = {"name": "acme", "key": ACME_KEY, "weight": 2, "adapter_dir": str(home / "acme")}
    acme["keys"] = [{"key": INFERENCE_KEY, "scope": "inference"}]
    beta = {"name": "beta", "key_sha256": sha256(BETA_KEY.encode()).hexdigest()}
    small = {"name": "small", "key": SMALL_KEY, "max_concurrent_requests": 2}
    (home / "tenants.json").write_text(
        json.dumps([acme, beta, small | {"max_stored_size": 2 * size}])
    )
    return home


@pytest.fixture(scope="module")
def server(start, llama, home):
    flags = ("--tenants", home / "tenants.json", "--adapter-registry", home / "registry")
    flags += ("--api-key", "user", "--admin-key", "admin", "--max-adapter-versions", 2)
    env = {"HF_TOKEN": SERVER_TOKEN, "LORAX_USE_GLOBAL_HF_TOKEN": "1", "LOG_LEVEL": "debug"}
    flags += ("--lora-modules", f"shared={home / 'shared'}", f"common={home / 'shared'}")
    with start(llama, *flags, env=env) as server:
        yield server
        assert not any(
            key in server.log for key in (ACME_KEY, BETA_KEY, INFERENCE_KEY, TENANT_TOKEN)
        )


@pytest.fixture
def callers(server):
    """Clients of the tenants acme and beta, and of the admin."""
    return [server.with_key(key) for key in (ACME_KEY, BETA_KEY, "admin")]


def test_a_key_is_sent_as_a_bearer_token_or_as_the_password_in_a_url(server):
    def status(password):
        url = server.url.replace("//", f"//anyone:{password}@")
        return httpx.get(f"{url}/v1/models", trust_env=False).status_code

    assert [status(key) for key in (ACME_KEY, BETA_KEY, "wrong", "")] == [200, 200, 401, 401]
    assert server.try_generate("x").status_code == server.post("/pause").status_code == 401
    assert server.with_key("user").post("/pause").status_code == 403


def test_each_tenant_has_its_own_namespace_and_sees_the_operators_adapters(callers, home, adapter):
    acme, beta, admin = callers
    adapter_dirs = [adapter("one"), adapter("two")]
    for tenant, adapter_dir in zip((acme, beta), adapter_dirs, strict=True):
        assert tenant.upload("sql", adapter_dir).json()["version"] == 1
    for tenant, adapter_dir in zip((acme, beta), adapter_dirs, strict=True):
        assert_same_output(tenant.generate(PROMPT, "sql"), admin.generate(PROMPT, adapter_dir))
        assert_same_output(tenant.generate("x", "shared"), admin.generate("x", home / "shared"))
        assert {"sql", "shared"} <= set(tenant.names())
    assert "sql" not in admin.names()
    assert str(home) not in beta.http.get("/v1/models").text
    assert beta.unload("shared").status_code == beta.http.delete(route("shared")).status_code == 404
    assert beta.upload("common", adapter_dirs[0]).is_success
    assert beta.names().count("common") == 1
    assert "adapter_version" in beta.generate("x", "common")
    assert "adapter_version" not in acme.generate("x", "common")
    assert all(beta.http.delete(route(name)).is_success for name in ("sql", "common"))
    # A deleted upload must not fall back to the operator's adapter of the same name.
    assert beta.try_generate("x", "common").status_code == 424
    assert "common" not in beta.names()
    assert acme.versions("sql") == (1, [1])


def test_only_the_admin_can_act_as_a_tenant(server, callers, adapter):
    acme, beta, admin = callers
    as_acme = server.with_key("admin")
    as_acme.http.headers["X-Lorabay-Tenant"] = "acme"
    adapter_dir = adapter()
    assert as_acme.upload("delegated", adapter_dir).is_success
    assert "delegated" in acme.names()
    assert "delegated" not in admin.names()
    assert_same_output(as_acme.generate("x", "delegated"), admin.generate("x", adapter_dir))
    assert (
        as_acme.try_generate("x", adapter_dir).status_code == 424
    )  # Has only the tenant's access.
    assert as_acme.http.delete(route("delegated")).is_success

    def get_as(caller, tenant, path):
        response = caller.http.get(path, headers={"X-Lorabay-Tenant": tenant})
        return response.status_code, response.text

    assert get_as(acme, "acme", "/v1/models")[0] == 200
    for caller in (beta, server.with_key("user"), server):
        for path in ("/v1/models", "/metrics"):
            assert get_as(caller, "acme", path)[0] in (401, 403)
            assert get_as(caller, "acme", path) == get_as(caller, "absent", path)
    assert [get_as(admin, name, "/v1/models")[0] for name in ("absent", "", "%FF")] == [400] * 3
    twice = [("X-Lorabay-Tenant", "acme"), ("X-Lorabay-Tenant", "beta")]
    assert admin.http.get("/v1/models", headers=twice).status_code == 400


def test_no_route_reveals_another_tenants_adapters(server, callers, home, adapter):
    acme, beta, admin = callers

    def probes(name):
        responses = [
            beta.try_generate("x", adapter_id)
            for adapter_id in (name, f"{name}@1", home / "acme" / name)
        ]
        responses += [beta.http.get(f"/{prefix}/{name}") for prefix in ("adapters", "v1/models")]
        responses += [beta.activate(name, 1), beta.http.delete(route(name)), beta.unload(name)]
        responses += [beta.post("/tokenize", model=name, prompt="x")]
        responses += [beta.try_generate("x", merged_adapters={"ids": ["shared", name]})]
        return [
            (response.status_code, response.text.replace(name, "NAME")) for response in responses
        ]

    digest = acme.upload("secret", adapter()).json()["digest"]
    shutil.copytree(home / "acme/own", home / "acme/secret")
    acme.generate("x", merged_adapters={"ids": ["secret", "./secret"]})
    acme.try_generate("x", "secret-typo")
    admin.generate("x", home / "unnamed")
    views = ("/adapters", "/usage", "/v1/models", "/metrics", "/info", "/server_info")
    for caller in (beta, server):
        seen = "".join(caller.http.get(path).text for path in views)
        assert not any(text in seen for text in ("secret", "acme", digest, "unnamed"))
    assert "shared" not in server.http.get("/metrics").text
    for caller in (acme, admin):
        assert all("secret" in caller.http.get(path).text for path in ("/adapters", "/metrics"))
    assert "secret" not in server.with_key("user").http.get("/adapters").text
    assert admin.adapter("secret")["tenant"] == "acme"
    assert probes("secret") == probes("absent")
    assert {status for status, _ in probes("secret")} == {404, 424}


def test_a_tenant_reads_only_its_directory_and_the_hub_with_its_own_token(callers, home, hub):
    acme, beta, admin = callers
    assert acme.load("loaded", "own").is_success
    assert admin.try_generate("x", home / "acme/own").status_code == 424
    expected = admin.generate("x", shutil.copytree(home / "acme/own", home / "copy"))
    for adapter_id in ("loaded", "own", home / "acme/own"):
        assert_same_output(acme.generate("x", adapter_id), expected)
    (home / "acme/link").symlink_to(home / "beta/own")
    operators_repo = hub.publish("operator/private", home / "shared", token=SERVER_TOKEN)
    tenants_repo = hub.publish("acme/tenant-private", home / "shared", token=TENANT_TOKEN)
    admin.generate("x", operators_repo)
    acme.generate("x", tenants_repo, api_token=TENANT_TOKEN)
    requests = hub.requests.total()
    upload = next(home.glob("registry/uploads/*"), home)
    outside = (
        "../beta/own",
        "link",
        home / "shared",
        upload,
        "s3://bucket/prefix",
        operators_repo,
        tenants_repo,
    )
    forbidden = [(acme, adapter_id) for adapter_id in outside]
    forbidden += [(beta, home / "beta/own"), (beta, tenants_repo)]
    for tenant, adapter_id in forbidden:
        for source in (None, "local", "s3", "hub"):
            rejection = tenant.try_generate("x", adapter_id, adapter_source=source)
            assert "no name that this tenant can use" in rejection.json()["error"]
        assert tenant.load("stolen", adapter_id).status_code == 404
    assert hub.requests.total() == requests
    assert acme.try_generate("x", operators_repo, api_token=TENANT_TOKEN).status_code == 424
    assert BETA_KEY not in hub.seen_tokens


def test_usage_is_counted_per_tenant_and_the_prefix_cache_is_not_shared(callers, adapter):
    acme, beta, admin = callers
    adapter_dir = adapter()
    prompt = PROMPT[::-1]
    for model in (None, "shared"):
        usages = [tenant.complete(prompt, model)["usage"] for tenant in (acme, beta, acme)]
        cache_hits = [bool(usage["prompt_tokens_details"]["cached_tokens"]) for usage in usages]
        assert cache_hits == [False, False, True]
    assert all(tenant.upload("billed", adapter_dir).is_success for tenant in (acme, beta))
    usages = [
        acme.complete(prompt, adapter_id, n=3)["usage"] for adapter_id in ("billed", "billed@1")
    ]
    beta.complete("x", "billed")
    expected = {
        "prompt": sum(usage["prompt_tokens"] for usage in usages),
        "cached": sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages),
        "generated": sum(usage["completion_tokens"] for usage in usages),
    }
    for kind, count in expected.items():
        name = f"lorabay_tenant_{kind}_tokens_total"
        assert admin.metric(name, tenant="acme", adapter="billed") == count > 0
        assert acme.metric(name, adapter="billed") == count


def test_quotas_bound_the_stored_bytes_and_the_open_requests(server, home):
    small = server.with_key(SMALL_KEY)
    adapter_dir = home / "shared"
    # The third version fits because it replaces the first.
    assert all(small.upload("a", adapter_dir).is_success for _ in range(3))
    rejection = small.upload("b", adapter_dir)
    assert rejection.status_code == 413
    assert "max_stored_size" in rejection.text
    assert small.http.delete(route("a@2")).is_success
    assert small.upload("b", adapter_dir).is_success

    assert small.post("/v1/completions", prompt="x", n=3).status_code == 400
    assert small.post("/pause").is_success
    with ThreadPoolExecutor() as pool:
        pending = [pool.submit(small.generate, "x") for _ in range(2)]
        wait_until(lambda: small.status()["base"]["queued"] == 2, "both wait")
        rejection = small.try_generate("x", "a")
        assert small.post("/resume").is_success
        assert all(future.result() for future in pending)
    assert rejection.status_code == 429
    assert "max_concurrent_requests" in rejection.text


def test_a_tenant_pauses_only_itself_and_the_admin_everyone(callers):
    acme, beta, admin = callers

    def paused():
        return [caller.http.get("/is_paused").json()["is_paused"] for caller in callers]

    with ThreadPoolExecutor() as pool:
        assert acme.post("/pause").is_success
        assert paused() == [True, False, False]
        pending = pool.submit(acme.generate, "x", "shared")
        wait_until(lambda: acme.adapter("shared")["waiting_for"] == "resume", "it waits")
        assert beta.generate("x", "shared")
        assert beta.adapter("shared")["queued"] == 0
        assert beta.post("/resume").is_success
        assert admin.post("/pause").is_success
        assert acme.post("/resume").is_success
        assert paused() == [True] * 3
        assert not pending.done()
        assert admin.post("/resume").is_success
        assert pending.result()


def test_an_inference_key_is_refused_on_every_route_that_changes_something(server, adapter):
    acme = server.with_key(ACME_KEY)
    app = server.with_key(INFERENCE_KEY)
    assert acme.upload("scoped", adapter()).is_success
    assert_same_output(app.generate("x", "scoped"), acme.generate("x", "scoped"))
    refused = set()
    for path, operations in server.http.get("/openapi.json").json()["paths"].items():
        for method in operations:
            url = path.replace("{name}", "scoped")
            response = app.http.request(method, url, headers={"X-Lorabay-Tenant": "acme"})
            if response.status_code == 403 and "scope is `inference`" in response.text:
                refused.add(f"{method} {path}")
            else:
                assert method == "get" or (method == "post" and response.is_client_error), path
    assert refused == {
        *(f"{method} /adapters/{{name}}" for method in ("get", "put", "delete")),
        "post /adapters/{name}/activate",
        "get /adapters/{name}/files",
        "get /adapters/{name}/files/{file}",
        *(f"post /v1/{verb}_lora_adapter" for verb in ("load", "unload")),
        *("post /pause", "post /resume"),
    }
    assert acme.http.delete(route("scoped")).is_success


def test_an_edit_with_a_mistake_only_takes_access_away(server, home):
    file = home / "tenants.json"
    admin = server.with_key("admin")
    late, new = (server.with_key(f"made-up-{name}-key") for name in ("late", "new"))
    original = file.read_text()
    tenants = json.loads(original)
    file.write_text(json.dumps([*tenants, {"name": "late", "key": "made-up-late-key"}]))
    wait_until(lambda: late.try_generate("x").is_success, "the new tenant is let in")
    assert late.post("/pause").is_success
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(late.generate, "x")
        wait_until(lambda: late.status()["base"]["queued"], "it waits")
        file.write_text(
            json.dumps([*tenants, {"name": "new", "key": "made-up-new-key"}])[:-1] + ",]"
        )
        assert pending.result()  # Its removal has ended its pause.
    assert late.try_generate("x").status_code == new.try_generate("x").status_code == 401
    assert all(server.with_key(key).generate("x") for key in (ACME_KEY, BETA_KEY, INFERENCE_KEY))
    assert server.metric("lorabay_tenants_file_invalid") == 1
    assert "trailing comma" in admin.http.get("/info").json()["tenants_file_error"]
    assert "tenants_file_error" not in server.with_key(ACME_KEY).http.get("/info").json()
    wait_until(lambda: "trailing comma" in server.log, "the mistake is logged")
    file.write_text(original)
    wait_until(lambda: not server.metric("lorabay_tenants_file_invalid"), "it is valid again")
