"""Tenants: what each can reach, see and use up."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import httpx
import pytest

from harness.adapters import make_adapter
from harness.reference import assert_same_output
from harness.server import route, wait_until

PROMPT = "the quick brown fox jumps over the lazy dog, " * 20  # long enough for the prefix cache
SERVER_TOKEN, OWN_TOKEN = "hf_made_up_server_token", "hf_made_up_own_token"
# The second looks like a Hub token, and still must not go there.
ACME_KEY, BETA_KEY, SMALL_KEY = "made-up-acme-key", "hf_made_up_beta_key", "made-up-small-key"


@pytest.fixture(scope="module")
def home(tmp_path_factory, llama):
    home = tmp_path_factory.mktemp("tenants")
    for name in ("acme/own", "beta/own", "shared", "unnamed"):
        make_adapter(llama, home / name, seed=len(name) + ord(name[0]))
    size = sum(path.stat().st_size for path in home.glob("shared/adapter_*"))
    acme = {"name": "acme", "key": ACME_KEY, "weight": 2, "adapter_dir": str(home / "acme")}
    beta = {"name": "beta", "key_sha256": sha256(BETA_KEY.encode()).hexdigest()}
    small = {"name": "small", "key": SMALL_KEY, "max_concurrent_requests": 2}
    (home / "tenants.json").write_text(
        json.dumps([acme, beta, small | {"max_stored_size": 2 * size}])
    )
    return home


@pytest.fixture(scope="module")
def shared(start, llama, home):
    flags = ("--tenants", home / "tenants.json", "--adapter-registry", home / "registry")
    flags += ("--api-key", "user", "--admin-key", "admin", "--max-adapter-versions", 2)
    env = {"HF_TOKEN": SERVER_TOKEN, "LORAX_USE_GLOBAL_HF_TOKEN": "1", "LOG_LEVEL": "debug"}
    flags += ("--lora-modules", f"shared={home / 'shared'}", f"common={home / 'shared'}")
    with start(llama, *flags, env=env) as server:
        yield server
        assert not any(key in server.log for key in (ACME_KEY, BETA_KEY, OWN_TOKEN))


@pytest.fixture
def callers(shared):
    return [shared.with_key(key) for key in (ACME_KEY, BETA_KEY, "admin")]


def test_a_key_is_a_bearer_value_or_the_password_in_a_url(shared):
    def status(password):
        url = shared.url.replace("//", f"//anyone:{password}@")
        return httpx.get(f"{url}/v1/models", trust_env=False).status_code

    assert [status(key) for key in (ACME_KEY, BETA_KEY, "wrong", "")] == [200, 200, 401, 401]
    assert shared.try_generate("x").status_code == shared.post("/pause").status_code == 401
    assert shared.with_key("user").post("/pause").status_code == 403


def test_each_tenant_has_its_own_names_beside_the_operators(callers, home, adapter):
    (acme, beta, admin), folders = callers, [adapter("one"), adapter("two")]
    for tenant, folder in zip((acme, beta), folders, strict=True):
        assert tenant.upload("sql", folder).json()["version"] == 1
    for tenant, folder in zip((acme, beta), folders, strict=True):
        assert_same_output(tenant.generate(PROMPT, "sql"), admin.generate(PROMPT, folder))
        assert_same_output(tenant.generate("x", "shared"), admin.generate("x", home / "shared"))
        assert {"sql", "shared"} <= set(tenant.names())
    assert "sql" not in admin.names() and str(home) not in beta.http.get("/v1/models").text
    assert beta.unload("shared").status_code == beta.http.delete(route("shared")).status_code == 404
    assert beta.upload("common", folders[0]).is_success and beta.names().count("common") == 1
    assert "adapter_version" in beta.generate("x", "common").keys() - acme.generate("x", "common")
    assert all(beta.http.delete(route(name)).is_success for name in ("sql", "common"))
    # The operator's weights must not answer for an upload that is gone.
    assert beta.try_generate("x", "common").status_code == 424 and "common" not in beta.names()
    assert acme.versions("sql") == (1, [1])


def test_the_admin_acts_as_a_tenant_and_nobody_else_does(shared, callers, adapter):
    acme, beta, admin = callers
    as_acme = shared.with_key("admin")
    as_acme.http.headers["X-Lorabay-Tenant"] = "acme"
    folder = adapter()
    assert as_acme.upload("delegated", folder).is_success
    assert "delegated" in acme.names() and "delegated" not in admin.names()
    assert_same_output(as_acme.generate("x", "delegated"), admin.generate("x", folder))
    assert as_acme.try_generate("x", folder).status_code == 424  # the tenant's rights only
    assert as_acme.http.delete(route("delegated")).is_success

    def answer(caller, tenant, path):
        reply = caller.http.get(path, headers={"X-Lorabay-Tenant": tenant})
        return reply.status_code, reply.text

    assert answer(acme, "acme", "/v1/models")[0] == 200
    for caller in (beta, shared.with_key("user"), shared):
        for path in ("/v1/models", "/metrics"):
            assert answer(caller, "acme", path)[0] in (401, 403)
            assert answer(caller, "acme", path) == answer(caller, "absent", path)
    assert [answer(admin, name, "/v1/models")[0] for name in ("absent", "", "%FF")] == [400] * 3
    twice = [("X-Lorabay-Tenant", "acme"), ("X-Lorabay-Tenant", "beta")]
    assert admin.http.get("/v1/models", headers=twice).status_code == 400


def test_nothing_shows_a_tenant_what_another_has(shared, callers, home, adapter):
    acme, beta, admin = callers

    def probes(name):
        responses = [beta.try_generate("x", id) for id in (name, f"{name}@1", home / "acme" / name)]
        responses += [beta.http.get(f"/{at}/{name}") for at in ("adapters", "v1/models")]
        responses += [beta.activate(name, 1), beta.http.delete(route(name)), beta.unload(name)]
        responses += [beta.post("/tokenize", model=name, prompt="x")]
        responses += [beta.try_generate("x", merged_adapters={"ids": ["shared", name]})]
        return [(each.status_code, each.text.replace(name, "NAME")) for each in responses]

    digest = acme.upload("secret", adapter()).json()["digest"]
    shutil.copytree(home / "acme/own", home / "acme/secret")
    acme.generate("x", merged_adapters={"ids": ["secret", "./secret"]})
    acme.try_generate("x", "secret-typo")
    admin.generate("x", home / "unnamed")
    views = ("/adapters", "/v1/models", "/metrics", "/info", "/server_info")
    for caller in (beta, shared):
        seen = "".join(caller.http.get(path).text for path in views)
        assert not any(text in seen for text in ("secret", "acme", digest, "unnamed"))
    assert "shared" not in shared.http.get("/metrics").text
    for caller in (acme, admin):
        assert all("secret" in caller.http.get(path).text for path in ("/adapters", "/metrics"))
    assert "secret" not in shared.with_key("user").http.get("/adapters").text
    assert admin.adapter("secret")["tenant"] == "acme"
    assert probes("secret") == probes("absent")
    assert {status for status, _ in probes("secret")} == {404, 424}


def test_a_tenant_reaches_only_its_folder_and_the_hub_with_its_token(callers, home, hub):
    acme, beta, admin = callers
    assert acme.load("loaded", "own").is_success
    assert admin.try_generate("x", home / "acme/own").status_code == 424
    expected = admin.generate("x", shutil.copytree(home / "acme/own", home / "copy"))
    for id in ("loaded", "own", home / "acme/own"):
        assert_same_output(acme.generate("x", id), expected)
    (home / "acme/link").symlink_to(home / "beta/own")
    ours = hub.publish("operator/private", home / "shared", token=SERVER_TOKEN)
    theirs = hub.publish("acme/private", home / "shared", token=OWN_TOKEN)
    admin.generate("x", ours)
    acme.generate("x", theirs, api_token=OWN_TOKEN)
    requests, [upload, *_] = hub.requests.total(), [*home.glob("registry/uploads/*"), home]
    outside = ("../beta/own", "link", home / "shared", upload, "s3://bucket/prefix", ours, theirs)
    for tenant, id in [*((acme, id) for id in outside), (beta, home / "beta/own"), (beta, theirs)]:
        for source in (None, "local", "s3", "hub"):
            refusal = tenant.try_generate("x", id, adapter_source=source)
            assert "no name that this tenant can use" in refusal.json()["error"]
        assert tenant.load("stolen", id).status_code == 404
    assert hub.requests.total() == requests
    assert acme.try_generate("x", ours, api_token=OWN_TOKEN).status_code == 424
    assert BETA_KEY not in hub.seen_tokens


def test_the_bill_has_each_tenants_usage_and_no_cache_is_shared(callers, adapter):
    acme, beta, admin = callers
    folder, prompt = adapter(), PROMPT[::-1]
    for model in (None, "shared"):
        usages = [each.complete(prompt, model)["usage"] for each in (acme, beta, acme)]
        assert [bool(each["prompt_tokens_details"]["cached_tokens"]) for each in usages] == [
            0,
            0,
            1,
        ]
    assert all(tenant.upload("billed", folder).is_success for tenant in (acme, beta))
    usages = [acme.complete(prompt, id, n=3)["usage"] for id in ("billed", "billed@1")]
    beta.complete("x", "billed")
    expected = {
        "prompt": sum(each["prompt_tokens"] for each in usages),
        "cached": sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages),
        "generated": sum(each["completion_tokens"] for each in usages),
    }
    for kind, count in expected.items():
        name = f"lorabay_tenant_{kind}_tokens_total"
        assert admin.metric(name, tenant="acme", adapter="billed") == count > 0
        assert acme.metric(name, adapter="billed") == count


def test_quotas_bound_the_stored_bytes_and_the_open_requests(shared, home):
    small, folder = shared.with_key(SMALL_KEY), home / "shared"
    # The third fits since it pushes out the first.
    assert all(small.upload("a", folder).is_success for _ in range(3))
    refusal = small.upload("b", folder)
    assert refusal.status_code == 413 and "max_stored_size" in refusal.text
    assert small.http.delete(route("a@2")).is_success and small.upload("b", folder).is_success

    assert small.post("/v1/completions", prompt="x", n=3).status_code == 400
    assert small.post("/pause").is_success
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(small.generate, "x") for _ in range(2)]
        wait_until(lambda: small.status()["base"]["queued"] == 2, "both wait")
        refusal = small.try_generate("x", "a")
        assert small.post("/resume").is_success and all(each.result() for each in held)
    assert refusal.status_code == 429 and "max_concurrent_requests" in refusal.text


def test_a_tenant_pauses_only_itself_and_the_admin_everyone(callers):
    acme, beta, admin = callers

    def paused():
        return [each.http.get("/is_paused").json()["is_paused"] for each in callers]

    with ThreadPoolExecutor() as pool:
        assert acme.post("/pause").is_success and paused() == [True, False, False]
        held = pool.submit(acme.generate, "x", "shared")
        wait_until(lambda: acme.adapter("shared")["waiting_for"] == "resume", "it waits")
        assert beta.generate("x", "shared") and beta.adapter("shared")["queued"] == 0
        assert beta.post("/resume").is_success and admin.post("/pause").is_success
        assert acme.post("/resume").is_success and paused() == [True] * 3 and not held.done()
        assert admin.post("/resume").is_success and held.result()


def test_the_file_is_read_again_and_a_bad_one_changes_nothing(shared, home):
    file, late = home / "tenants.json", shared.with_key("made-up-late-key")
    tenants = json.loads(file.read_text())
    file.write_text(json.dumps([*tenants, {"name": "late", "key": "made-up-late-key"}]))
    wait_until(lambda: late.try_generate("x").is_success, "the new tenant is let in")
    file.write_text(json.dumps([{"name": "late", "key": "made-up-late-key", "wieght": 2}]))
    wait_until(lambda: '"wieght" is not a field' in shared.log, "the mistake is logged")
    assert late.generate("x") and shared.with_key(ACME_KEY).generate("x")
    assert late.post("/pause").is_success
    with ThreadPoolExecutor() as pool:
        held = pool.submit(late.generate, "x")
        wait_until(lambda: late.status()["base"]["queued"], "it waits")
        file.write_text(json.dumps(tenants))
        assert held.result() and late.try_generate("x").status_code == 401
