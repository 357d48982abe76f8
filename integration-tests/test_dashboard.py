"""Tests the dashboard and the API reference in headless Chromium, and why queues wait."""

import json
import re
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.adapters import make_adapter
from harness.faults import Faults
from harness.programs import installed
from harness.server import TIMEOUT, route, wait_until

pytestmark = pytest.mark.slow

PROMPT = "seven wizards pack boxes"
MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>&amp;\"'"
TENANT = "Müller & Söhne 100%"
REBOUND_HOST = "rebound.test"
MAX_TOKENS = 8192
BLOCK_SIZE = 64
STEP_TOKENS = 64


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def slow_steps(faults):
    with faults.slow_steps():
        yield


@pytest.fixture(scope="module")
def server(start, llama, faults, tmp_path_factory):
    """A server whose pool fits one adapter, and whose KV cache fits one request of full length."""
    root = tmp_path_factory.mktemp("dashboard")
    names = [f"{name}={make_adapter(llama, root / name)}" for name in ("first", "second")]
    with start(
        llama,
        *("--device-memory", "100MB", "--adapter-memory-fraction", 0.001),
        *("--max-total-tokens", MAX_TOKENS, "--max-batch-total-tokens", MAX_TOKENS),
        *("--max-batch-prefill-tokens", STEP_TOKENS, "--adapter-cycle-time-s", 0),
        *("--lora-modules", *names),
        env=faults.environment | {"HF_HUB_DOWNLOAD_TIMEOUT": str(TIMEOUT)},
    ) as server:
        yield server


@pytest.fixture(scope="module")
def keyed_server(start, llama, tmp_path_factory):
    """A server with an API key, an admin key and one tenant."""
    tenants = tmp_path_factory.mktemp("keyed") / "tenants.json"
    tenants.write_text(json.dumps([{"name": TENANT, "key": "tenant"}]))
    flags = ("--tenants", tenants, "--admin-key", "admin", "--api-key", "open-sesame")
    with start(llama, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    chromium = installed("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=TIMEOUT * 1000 / 5)
    with sync_playwright() as playwright:
        # No other name resolves, so that the browser can reach only loopback.
        rules = f"MAP {REBOUND_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        flags = [f"--host-resolver-rules={rules}", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser, server):
    """Fails the test on an uncaught error, a dialog or anything that the page's policy blocks."""
    problems = []
    with browser.new_context(base_url=server.url) as context:
        context.set_default_timeout(TIMEOUT * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog))
        page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        yield page
    assert not problems


@pytest.fixture
def dashboard(page):
    page.goto("/dashboard")
    expect(page.locator("#health")).to_have_text("live")
    return page


@contextmanager
def running_request(server, model, **body):
    """Keeps a request of thousands of steps open until the block ends."""
    defaults = {"model": model, "prompt": PROMPT, "max_tokens": 8000, "ignore_eos": True}
    request = server.http.build_request("POST", "/v1/completions", json=defaults | body)
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(("127.0.0.1", request.url.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n".encode())
        connection.sendall(request.content)
        yield


def row(page, name):
    return page.locator("#adapters tbody tr").filter(has=page.get_by_text(name, exact=True))


def names(page):
    return page.locator("#rows .name")


def add_adapters(page, *adapters):
    for adapter in adapters:
        page.fill("#choice", adapter)
        page.click("#add")


def run_prompt(page, tokens):
    page.fill("#prompt", PROMPT)
    page.fill("#tokens", str(tokens))
    page.click("#run")


def outputs(page):
    expect(page.locator("#run")).to_be_enabled()
    return page.locator("#answers pre").all_text_contents()


def test_a_queue_waits_for_the_pool_while_another_adapter_drains(server, slow_steps):
    def wait_for_reason(adapter, reason):
        wait_until(lambda: server.adapter(adapter)["waiting_for"] == reason, f"it is {reason}")

    with running_request(server, "first"):
        wait_until(lambda: server.adapter("first")["running"], "it runs")
        assert server.adapter("first")["waiting_for"] is None
        with running_request(server, "second"):
            wait_for_reason("second", "pool")
            with running_request(server, "first"):
                wait_for_reason("first", "drain")
    wait_for_reason("second", None)


@pytest.mark.parametrize(
    ("reason", "body"),
    [
        ("batch", {"n": STEP_TOKENS + 1, "max_tokens": BLOCK_SIZE - 2, "prompt": [[1]] * 4}),
        ("kv_blocks", {"max_tokens": 3000, "prompt": [[token] * 5000 for token in (1, 2)]}),
    ],
)
def test_the_base_models_queue_says_why_it_waits(server, slow_steps, reason, body):
    idle = {"queued": 0, "running": 0, "waiting_for": None}
    wait_until(lambda: server.status()["base"] == idle, "nothing runs")

    def is_blocked():
        base = server.status()["base"]
        return base["running"] and base["queued"] and base["waiting_for"] == reason

    with running_request(server, "", **body):
        wait_until(is_blocked, f"it waits for {reason}")


def test_the_page_follows_an_adapter_from_its_download_to_the_pool(dashboard, server, hub, adapter):
    adapter_id = hub.publish("acme/watched", adapter())
    download = hub.hold(adapter_id)
    with running_request(server, adapter_id, max_tokens=200):
        try:
            expect(row(dashboard, adapter_id)).to_contain_text(
                re.compile("downloading.*1Its download", re.S)
            )
            expect(dashboard.locator("#chart-requests b")).to_have_text(["0", "1"])
        finally:
            download.set()
        expect(row(dashboard, adapter_id)).to_contain_text("resident")
        for chart in ("tokens", "firstToken", "perToken"):
            expect(dashboard.locator(f"#chart-{chart} b.first")).to_have_text(re.compile("[1-9]"))
            expect(dashboard.locator(f"#chart-{chart} path.first")).to_have_attribute(
                "d", re.compile(r"L[\d.]+ [\d.]+$")
            )
    segment = dashboard.locator("#residents span")
    expect(segment).to_have_text("watched")
    pool_width = dashboard.locator("#residents").bounding_box()["width"]
    share = segment.bounding_box()["width"] / pool_width
    assert share == pytest.approx(server.adapter(adapter_id)["memory_fraction"], abs=0.005)


def test_percentiles_and_rates_cover_only_the_time_between_scrapes(page, server):
    def scrape(route):
        count = len(scrapes)
        scrapes.append(route)
        # Apart from 1,000 old slow tokens, half take up to 0.1 s and half up to 0.3 s.
        buckets = {"0.1": count, "0.3": 2 * count, "+Inf": 2 * count + 1000}
        name = "lorabay_time_per_token_seconds_bucket"
        lines = [line for line in real.splitlines() if not line.startswith((name, "vllm:kv"))]
        lines += [f'{name}{{le="{bound}"}} {total}' for bound, total in buckets.items()]
        route.fulfill(body="\n".join([*lines, 'vllm:kv_cache_usage_perc{model_name="a} 9"} 0.25']))

    server.generate(PROMPT)
    scrapes = []
    real = server.http.get("/metrics").text
    page.route("**/metrics", scrape)
    page.goto("/dashboard")
    expect(page.locator("#chart-perToken b")).to_have_text(["100 ms", "280 ms"])
    expect(page.locator("#chart-tokens b")).to_have_text(["0", "0"])
    expect(page.locator("#chart-drafts b")).to_have_text(["0", "0"])
    expect(page.locator("#chart-kv b")).to_have_text("25%")


def test_one_prompt_runs_on_several_adapters(dashboard, server):
    models = [None, "first", "second"]
    row(dashboard, "first").get_by_text("Try").click()
    add_adapters(dashboard, "second", "./nowhere")
    run_prompt(dashboard, 12)
    messages = [{"role": "user", "content": PROMPT}]
    responses = [server.chat(messages, model, max_tokens=12)["choices"][0] for model in models]
    expected = [response["message"]["content"] for response in responses]
    assert outputs(dashboard) == [*expected, ""]
    assert len(set(expected)) == 3
    expect(dashboard.locator("[data-outcome=failed]")).to_contain_text("No adapter found")

    dashboard.uncheck("#chat")
    run_prompt(dashboard, 12)
    responses = [server.complete(PROMPT, model, max_tokens=12)["choices"][0] for model in models]
    assert outputs(dashboard)[:3] == [response["text"] for response in responses]


def test_the_try_button_uses_the_tenant_and_version_of_its_row(page, keyed_server, adapter):
    server = keyed_server
    messages = [{"role": "user", "content": PROMPT}]
    expected = {}
    rows = [("admin", "sql@1"), ("admin", "sql@2"), ("tenant", f"sql@1 ({TENANT})")]
    for seed, (key, name) in enumerate(rows):
        caller = server.with_key(key)
        assert caller.upload("sql", adapter(str(seed), seed=seed)).is_success
        response = caller.chat(messages, "sql", max_tokens=12)
        expected[name] = response["choices"][0]["message"]["content"]
    server.with_key("admin").generate("x", "sql@1")

    def try_rows(key, names):
        page.goto(f"{server.url}/dashboard")
        page.fill("#key", key)
        page.press("#key", "Enter")
        for name in names:
            row(page, name).get_by_text("Try").click()
        run_prompt(page, 12)
        assert outputs(page)[1:] == [expected[name] for name in names]
        expect(page.locator("#answers h3")).to_have_text(["Base model", *names])

    assert len(set(expected.values())) == 3
    try_rows("admin", list(expected))
    try_rows("tenant", list(expected)[2:])


def test_usage_and_a_mistake_in_the_tenants_file_are_shown(page, keyed_server, adapter):
    name = f"billed {MARKUP}"
    callers = [keyed_server.with_key(key) for key in ("tenant", "admin")]
    for max_tokens, caller in zip((9, 4), callers, strict=True):
        assert caller.upload(name, adapter(str(max_tokens))).is_success
        caller.complete([5, 6, 7], name, max_tokens=max_tokens, ignore_eos=True)
        assert caller.http.delete(route(name)).is_success
    rows = [[f"{name}@1", TENANT, "1", "3", "0", "9"], [f"{name}@1", "", "1", "3", "0", "4"]]
    cells = page.locator("#usage td")

    def log_in(key):
        page.goto(f"{keyed_server.url}/dashboard")
        page.fill("#key", key)
        page.press("#key", "Enter")
        page.fill("#usage-filter", "billed")

    log_in("tenant")
    expect(cells).to_have_text([*rows[0], "Total", "", *rows[0][2:]])
    log_in("admin")
    expect(cells).to_have_text([*rows[0], *rows[1], "Total", "", "2", "6", "0", "13"])
    page.fill("#usage-end", "2020-01-31")
    expect(page.locator("#usage-error")).to_have_text("`start` is after `end`")
    page.fill("#usage-start", "2020-01-01")
    expect(cells).to_have_text(["Total", "", "0", "0", "0", "0"])

    arguments = keyed_server.process.args
    file = Path(arguments[arguments.index("--tenants") + 1])
    valid = file.read_text()
    file.write_text(valid.replace("}", ', "<b>": 1}'))
    expect(page.locator("#tenants-error")).to_contain_text('"<b>" is not a field')
    file.write_text(valid)
    expect(page.locator("#tenants-error")).to_be_hidden()


def test_a_release_is_compared_split_promoted_and_rolled_back(page, keyed_server, adapter):
    tenant = keyed_server.with_key("tenant")
    assert keyed_server.with_key("admin").upload(MARKUP, adapter("same-name")).is_success
    assert tenant.upload(MARKUP, adapter("live")).is_success
    assert tenant.upload(MARKUP, adapter("candidate"), activate=False).is_success
    assert tenant.try_generate("~" * 9000, f"{MARKUP}@2").status_code == 422
    messages = [{"role": "user", "content": PROMPT}]
    chats = [tenant.chat(messages, f"{MARKUP}@{number}", max_tokens=12) for number in (1, 2)]

    page.goto(f"{keyed_server.url}/dashboard")
    page.fill("#key", "admin")
    page.press("#key", "Enter")
    page.fill("#release-filter", "onerror")
    expect(page.locator("#uploads .name")).to_have_text([MARKUP, f"{MARKUP} ({TENANT})"])
    page.locator("#uploads button", has_text=TENANT).click()
    rows = page.locator("#versions tr")
    candidate = rows.first
    latency = re.compile(r"^[\d.]+ m?s$")
    cells = [f"{MARKUP}@2", "staged", "0%", "2", "1 (50%)", latency, latency, re.compile("Promote")]
    expect(candidate.locator("td")).to_have_text(cells)
    expect(page.locator("#rollback")).to_be_disabled()

    candidate.get_by_text("Compare").click()
    run_prompt(page, 12)
    assert outputs(page) == [chat["choices"][0]["message"]["content"] for chat in chats]

    def click(button, answer="yes"):
        # Chromium's dialogs fail the test, so this stands in for the confirmation.
        page.evaluate(
            "yes => { confirm = (text) => ((window.asked = text), yes) }", answer == "yes"
        )
        button.click()
        return page.evaluate("asked")

    def expect_traffic(*shares):
        expect(rows.locator("td:nth-child(3)")).to_have_text([f"{share}%" for share in shares])
        stored = tenant.http.get(route(MARKUP)).json()["versions"]
        assert [version["share"] for version in reversed(stored)] == [n / 100 for n in shares]

    click(candidate.get_by_text("Promote"), answer="no")
    page.fill("#share", "25")
    question = click(candidate.get_by_role("button", name="Canary"))
    assert question == f"Send 25% of the traffic of {MARKUP} ({TENANT}) to version 2?"
    expect_traffic(25, 75)
    expect(rows.locator(".badge")).to_have_text(["canary", "current"])
    for button, shares in [
        (page.locator("#rollback"), (0, 100)),
        (candidate.get_by_text("Promote"), (100, 0)),
        (page.locator("#rollback"), (0, 100)),
    ]:
        click(button)
        expect_traffic(*shares)
    assert keyed_server.with_key("admin").versions(MARKUP) == (1, [1])

    refusal = {"error": {"message": MARKUP}}
    page.route("**/activate", lambda request: request.fulfill(status=503, json=refusal))
    click(candidate.get_by_text("Promote"))
    expect(page.locator("#release-refusal")).to_have_text(MARKUP)
    assert page.locator("img").count() == 0


def test_the_try_button_fails_once_its_adapter_has_been_replaced(dashboard, server, adapter):
    assert server.load("swapped", adapter("old", seed=1)).is_success
    row(dashboard, "swapped").get_by_text("Try").click()
    assert server.load("swapped", adapter("new", seed=2), load_inplace=True).is_success
    run_prompt(dashboard, 4)
    assert outputs(dashboard)[1] == ""
    expect(dashboard.locator("[data-outcome=failed]")).to_contain_text("now names other weights")


def test_dns_rebinding_is_blocked(page, server):
    address = server.url.replace("127.0.0.1", REBOUND_HOST)
    script = """async () => {
        const plain = { referrerPolicy: "no-referrer" };
        const headers = { "Content-Type": "application/json" };
        const post = { ...plain, method: "POST", headers, body: '{"prompt": "x"}' };
        const gets = ["/adapters", "/v1/models", "/metrics"].map((path) => fetch(path, plain));
        const replies = await Promise.all([...gets, fetch("/v1/completions", post)]);
        return replies.map((reply) => reply.status);
    }"""
    page.goto(f"{address}/health")
    assert page.evaluate(script) == [403] * 4
    page.goto("/health")
    assert page.evaluate(script) == [200] * 4


def test_a_response_streams_and_can_be_stopped(dashboard, server, slow_steps):
    def endless(route):
        extra = {"ignore_eos": True}
        route.continue_(post_data=json.dumps(route.request.post_data_json | extra))

    dashboard.route("**/v1/chat/completions", endless)
    run_prompt(dashboard, 8000)
    expect(dashboard.locator("[data-outcome=streaming] pre")).not_to_be_empty()
    dashboard.click("#stop")
    expect(dashboard.locator("#answers footer")).to_have_text("Stopped")
    wait_until(lambda: server.status()["base"]["running"] == 0, "the server has stopped too")


def test_markup_in_names_errors_and_outputs_is_escaped(dashboard, server, adapter):
    def force_output(route):
        extra = {"structured_outputs": {"choice": [MARKUP]}}
        route.continue_(post_data=json.dumps(route.request.post_data_json | extra))

    assert server.load(MARKUP, adapter()).is_success
    dashboard.route("**/v1/chat/completions", force_output)
    row(dashboard, MARKUP).get_by_text("Try").click()
    missing = f"./{MARKUP}"
    add_adapters(dashboard, missing)
    run_prompt(dashboard, 200)
    assert outputs(dashboard) == [MARKUP, MARKUP, ""]
    expect(dashboard.locator("#answers h3")).to_have_text(["Base model", MARKUP, missing])
    expect(dashboard.locator("[data-outcome=failed] footer")).to_contain_text(missing)
    expect(dashboard.locator("#residents span")).to_have_attribute("title", re.compile("^<img"))

    def fail_again(route):
        server.try_generate(PROMPT, missing)  # A failed adapter is listed only briefly.
        route.continue_()

    dashboard.route("**/adapters", fail_again)
    expect(row(dashboard, missing)).to_contain_text(f"No adapter found for '{missing}'")
    assert [dashboard.locator(tag).count() for tag in ("img", "script")] == [0, 1]
    with pytest.raises(Exception, match="TrustedHTML"):
        dashboard.evaluate("document.body.innerHTML = '<p>'")


def test_two_thousand_adapters_make_a_small_page(page, server):
    server.generate(PROMPT, "first")
    status = server.status()
    real = server.adapter("first")
    status["budget_bytes"] = 1_000_000
    status["adapters"] = [
        real | {"id": f"tenant-{n:04}", "bytes": n + 1, "state": "resident" if n < 1000 else "disk"}
        for n in range(2000)
    ]
    status["adapters"][1234] |= {"queued": 7, "waiting_for": "pool"}
    page.route("**/adapters", lambda route: route.fulfill(json=status))
    page.goto("/dashboard")
    expect(page.locator("#range")).to_have_text("1\u201310 of 2,000")
    expect(page.locator("#rows tr").first).to_contain_text(re.compile("1234.*7Room in the", re.S))
    expect(page.locator("#residents span").last).to_have_text("940 more")
    page.focus("#choice")
    expect(page.locator("#suggestions option")).to_have_count(20)
    assert page.locator("*").count() < 500

    page.get_by_role("button", name="Size").click()
    expect(names(page).first).to_have_text("tenant-1999")
    page.click("#next")
    expect(names(page).first).to_have_text("tenant-1989")
    page.select_option("#state", "resident")
    expect(names(page).first).to_have_text("tenant-0999")
    page.fill("#filter", "T-004")
    page.get_by_role("button", name="Size").click()
    expect(names(page)).to_have_text([f"tenant-004{n}" for n in range(10)])


def test_the_page_works_under_a_prefix_and_needs_nothing_else(page, server):
    prefix = f"{server.url}/teams/a/"
    requested = set()

    def proxy(route):
        requested.add(route.request.url.removeprefix(prefix))
        route.continue_(url=route.request.url.replace(prefix, f"{server.url}/"))

    page.route(f"{prefix}**", proxy)
    page.on("request", lambda request: requested.add(request.url.removeprefix(prefix)))
    policy = page.goto(f"{prefix}dashboard").headers["content-security-policy"]
    assert policy.startswith("default-src 'none';")
    assert "unsafe" not in policy
    expect(page.locator("#health")).to_have_text("live")
    run_prompt(page, 4)
    assert all(outputs(page))
    assert {path.partition("?")[0] for path in requested} == {
        "dashboard",
        "health",
        "metrics",
        "info",
        "adapters",
        "usage",
        "v1/chat/completions",
    }


def test_the_page_reports_an_unreachable_server_and_recovers(dashboard):
    health = dashboard.locator("#health")
    alert = dashboard.get_by_role("alert")
    dashboard.route("**/health", lambda route: route.abort())
    expect(health).to_have_text("unreachable")
    expect(alert).to_contain_text(re.compile("cannot be reached.*What you see is from"))
    dashboard.route("**/health", lambda route: route.fulfill(status=503))
    expect(health).to_have_text("unhealthy")
    expect(alert).to_contain_text("unhealthy")
    dashboard.unroute("**/health")
    expect(health).to_have_text("live")
    expect(alert).to_be_hidden()


def test_the_page_asks_for_the_key_and_stores_it_nowhere(page, keyed_server):
    page.goto(f"{keyed_server.url}/dashboard")
    for prompt, key in [("needs its API key", "wrong"), ("was refused", "open-sesame")]:
        expect(page.locator("#login-reason")).to_contain_text(prompt)
        page.fill("#key", key)
        page.press("#key", "Enter")
    expect(page.locator("#health")).to_have_text("live")
    run_prompt(page, 4)
    assert all(outputs(page))
    assert "open-sesame" not in f"{page.url} {page.context.storage_state()} {keyed_server.log}"


def test_the_api_reference_lists_the_routes(page):
    page.goto("/docs")
    page.locator("[data-path='/v1/completions']").click()
    expect(page.get_by_role("button", name="Try it out")).to_be_visible()
    expect(page.locator(".errors-wrapper")).to_have_count(0)
