"""Why queues wait, and the pages that people open, in headless Chromium."""

import json
import re
import socket
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.adapters import make_adapter
from harness.programs import installed
from harness.server import TIMEOUT, wait_until

PROMPT = "seven wizards pack boxes"
MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>&amp;\"'"
REBOUND_HOST = "rebound.test"
CONTEXT, BLOCK, STEP = 8192, 64, 64


@pytest.fixture(scope="module")
def server(start, llama, tmp_path_factory):
    """The pool holds one of `first` and `second`, and the KV cache one longest request."""
    folder = tmp_path_factory.mktemp("dashboard")
    names = [f"{name}={make_adapter(llama, folder / name)}" for name in ("first", "second")]
    with start(
        llama,
        *("--device-memory", "100MB", "--adapter-memory-fraction", 0.001),
        *("--max-total-tokens", CONTEXT, "--max-batch-total-tokens", CONTEXT),
        *("--max-batch-prefill-tokens", STEP, "--adapter-cycle-time-s", 0),
        *("--lora-modules", *names),
    ) as server:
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
    faults = []
    with browser.new_context(base_url=server.url) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


@pytest.fixture
def dashboard(page):
    page.goto("/dashboard")
    expect(page.locator("#health")).to_have_text("live")
    return page


@contextmanager
def pending(server, model, **body):
    """A request that lasts for thousands of steps, or until the context ends."""
    defaults = {"model": model, "prompt": PROMPT, "max_tokens": 8000, "ignore_eos": True}
    request = server.http.build_request("POST", "/v1/completions", json=defaults | body)
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(("127.0.0.1", request.url.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n".encode())
        connection.sendall(request.content)
        yield


def row(page, name):
    return page.locator("tbody tr").filter(has=page.get_by_text(name, exact=True))


def names(page):
    return page.locator("#rows .name")


def add(page, *adapters):
    for adapter in adapters:
        page.fill("#choice", adapter)
        page.click("#add")


def run(page, tokens):
    page.fill("#prompt", PROMPT)
    page.fill("#tokens", str(tokens))
    page.click("#run")


def outputs(page):
    expect(page.locator("#run")).to_be_enabled()
    return page.locator("#answers pre").all_text_contents()


def test_a_queue_waits_for_the_pool_while_another_adapter_drains(server):
    def waits(adapter, reason):
        wait_until(lambda: server.adapter(adapter)["waiting_for"] == reason, f"it is {reason}")

    with pending(server, "first"):
        wait_until(lambda: server.adapter("first")["running"], "it runs")
        assert server.adapter("first")["waiting_for"] is None
        with pending(server, "second"):
            waits("second", "pool")
            with pending(server, "first"):
                waits("first", "drain")
    waits("second", None)


@pytest.mark.parametrize(
    ("reason", "body"),
    [
        ("batch", {"n": STEP + 1, "max_tokens": BLOCK - 2, "prompt": [[1]] * 4}),
        ("kv_blocks", {"max_tokens": 3000, "prompt": [[token] * 5000 for token in (1, 2)]}),
    ],
)
def test_the_base_models_queue_says_why_it_waits(server, reason, body):
    idle = {"queued": 0, "running": 0, "waiting_for": None}
    wait_until(lambda: server.status()["base"] == idle, "nothing runs")

    def is_held_up():
        base = server.status()["base"]
        return base["running"] and base["queued"] and base["waiting_for"] == reason

    def is_seen():
        with pending(server, "", **body):
            return any(is_held_up() for _ in range(50))

    wait_until(is_seen, f"it waits for {reason}")


def test_the_page_follows_an_adapter_from_its_download_to_the_pool(dashboard, server, hub, adapter):
    id = hub.publish("acme/watched", adapter())
    download = hub.hold(id)
    with pending(server, id, max_tokens=200):
        try:
            expect(row(dashboard, id)).to_contain_text(
                re.compile("downloading.*1Its download", re.S)
            )
            expect(dashboard.locator("#chart-requests b")).to_have_text(["0", "1"])
        finally:
            download.set()
        expect(row(dashboard, id)).to_contain_text("resident")
        for chart in ("tokens", "firstToken", "perToken"):
            expect(dashboard.locator(f"#chart-{chart} b.first")).to_have_text(re.compile("[1-9]"))
            expect(dashboard.locator(f"#chart-{chart} path.first")).to_have_attribute(
                "d", re.compile(r"L[\d.]+ [\d.]+$")
            )
    segment = dashboard.locator("#residents span")
    expect(segment).to_have_text("watched")
    share = (
        segment.bounding_box()["width"] / dashboard.locator("#residents").bounding_box()["width"]
    )
    assert share == pytest.approx(server.adapter(id)["memory_fraction"], abs=0.005)


def test_percentiles_and_rates_cover_only_the_time_between_scrapes(page, server):
    def scrape(route):
        count = len(scrapes)
        scrapes.append(route)
        # Besides 1,000 slow tokens of long ago, half take up to 0.1 s and half up to 0.3 s.
        buckets = {"0.1": count, "0.3": 2 * count, "+Inf": 2 * count + 1000}
        name = "lorabay_time_per_token_seconds_bucket"
        lines = [line for line in real.splitlines() if not line.startswith((name, "vllm:kv"))]
        lines += [f'{name}{{le="{bound}"}} {total}' for bound, total in buckets.items()]
        route.fulfill(body="\n".join([*lines, 'vllm:kv_cache_usage_perc{model_name="a} 9"} 0.25']))

    server.generate(PROMPT)
    scrapes, real = [], server.http.get("/metrics").text
    page.route("**/metrics", scrape)
    page.goto("/dashboard")
    expect(page.locator("#chart-perToken b")).to_have_text(["100 ms", "280 ms"])
    expect(page.locator("#chart-tokens b")).to_have_text(["0", "0"])
    expect(page.locator("#chart-drafts b")).to_have_text(["0", "0"])
    expect(page.locator("#chart-kv b")).to_have_text("25%")


def test_one_prompt_runs_on_several_adapters(dashboard, server):
    models = [None, "first", "second"]
    row(dashboard, "first").get_by_text("Try").click()
    add(dashboard, "second", "./nowhere")
    run(dashboard, 12)
    messages = [{"role": "user", "content": PROMPT}]
    replies = [server.chat(messages, model, max_tokens=12)["choices"][0] for model in models]
    expected = [reply["message"]["content"] for reply in replies]
    assert outputs(dashboard) == [*expected, ""] and len(set(expected)) == 3
    expect(dashboard.locator("[data-outcome=failed]")).to_contain_text("No adapter found")

    dashboard.uncheck("#chat")
    run(dashboard, 12)
    replies = [server.complete(PROMPT, model, max_tokens=12)["choices"][0] for model in models]
    assert outputs(dashboard)[:3] == [reply["text"] for reply in replies]


def test_try_runs_the_tenant_and_version_of_its_row(page, launch, llama, adapter, tmp_path):
    tenant = "Müller & Söhne 100%"
    (tenants := tmp_path / "tenants.json").write_text(json.dumps([{"name": tenant, "key": "own"}]))
    server = launch(llama, "--tenants", tenants, "--admin-key", "admin")
    messages, expected = [{"role": "user", "content": PROMPT}], {}
    rows = [("admin", "sql@1"), ("admin", "sql@2"), ("own", f"sql@1 ({tenant})")]
    for seed, (key, name) in enumerate(rows):
        caller = server.with_key(key)
        assert caller.upload("sql", adapter(str(seed), seed=seed)).is_success
        reply = caller.chat(messages, "sql", max_tokens=12)
        expected[name] = reply["choices"][0]["message"]["content"]
    server.with_key("admin").generate("x", "sql@1")

    def try_rows(key, names):
        page.goto(f"{server.url}/dashboard")
        page.fill("#key", key)
        page.press("#key", "Enter")
        for name in names:
            row(page, name).get_by_text("Try").click()
        run(page, 12)
        assert outputs(page)[1:] == [expected[name] for name in names]
        expect(page.locator("#answers h3")).to_have_text(["Base model", *names])

    assert len(set(expected.values())) == 3
    try_rows("admin", list(expected))
    try_rows("own", list(expected)[2:])


def test_try_fails_once_the_rows_name_has_other_weights(dashboard, server, adapter):
    assert server.load("swapped", adapter("old", seed=1)).is_success
    row(dashboard, "swapped").get_by_text("Try").click()
    assert server.load("swapped", adapter("new", seed=2), load_inplace=True).is_success
    run(dashboard, 4)
    assert outputs(dashboard)[1] == ""
    expect(dashboard.locator("[data-outcome=failed]")).to_contain_text("now names other weights")


def test_a_page_whose_host_name_points_at_the_server_gets_nothing(page, server):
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


def test_an_answer_streams_and_can_be_stopped(dashboard, server):
    def endless(route):
        # Outputs that take turns with the KV cache last far longer than the test.
        extra = {"ignore_eos": True, "n": 16}
        route.continue_(post_data=json.dumps(route.request.post_data_json | extra))

    dashboard.route("**/v1/chat/completions", endless)
    run(dashboard, 8000)
    expect(dashboard.locator("[data-outcome=streaming] pre")).not_to_be_empty()
    dashboard.click("#stop")
    expect(dashboard.locator("#answers footer")).to_have_text("Stopped")
    wait_until(lambda: server.status()["base"]["running"] == 0, "the server has stopped too")


def test_names_errors_and_outputs_stay_text(dashboard, server, adapter):
    def dictate(route):
        extra = {"structured_outputs": {"choice": [MARKUP]}}
        route.continue_(post_data=json.dumps(route.request.post_data_json | extra))

    assert server.load(MARKUP, adapter()).is_success
    dashboard.route("**/v1/chat/completions", dictate)
    row(dashboard, MARKUP).get_by_text("Try").click()
    missing = f"./{MARKUP}"
    add(dashboard, missing)
    run(dashboard, 200)
    assert outputs(dashboard) == [MARKUP, MARKUP, ""]
    expect(dashboard.locator("#answers h3")).to_have_text(["Base model", MARKUP, missing])
    expect(dashboard.locator("[data-outcome=failed] footer")).to_contain_text(missing)
    expect(dashboard.locator("#residents span")).to_have_attribute("title", re.compile("^<img"))

    def fail_again(route):
        server.try_generate(PROMPT, missing)  # a failure is listed only for a moment
        route.continue_()

    dashboard.route("**/adapters", fail_again)
    expect(row(dashboard, missing)).to_contain_text(f"No adapter found for '{missing}'")
    assert [dashboard.locator(tag).count() for tag in ("img", "script")] == [0, 1]
    with pytest.raises(Exception, match="TrustedHTML"):
        dashboard.evaluate("document.body.innerHTML = '<p>'")


def test_two_thousand_adapters_make_a_small_page(page, server):
    server.generate(PROMPT, "first")
    status, real = server.status(), server.adapter("first")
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
    prefix, asked = f"{server.url}/teams/a/", set()

    def proxy(route):
        asked.add(route.request.url.removeprefix(prefix))
        route.continue_(url=route.request.url.replace(prefix, f"{server.url}/"))

    page.route(f"{prefix}**", proxy)
    page.on("request", lambda request: asked.add(request.url.removeprefix(prefix)))
    policy = page.goto(f"{prefix}dashboard").headers["content-security-policy"]
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy
    expect(page.locator("#health")).to_have_text("live")
    run(page, 4)
    assert all(outputs(page))
    assert asked == {"dashboard", "health", "metrics", "info", "adapters", "v1/chat/completions"}


def test_the_page_says_when_the_server_is_away_and_recovers(dashboard):
    health, trouble = dashboard.locator("#health"), dashboard.get_by_role("alert")
    dashboard.route("**/health", lambda route: route.abort())
    expect(health).to_have_text("unreachable")
    expect(trouble).to_contain_text(re.compile("cannot be reached.*What you see is from"))
    dashboard.route("**/health", lambda route: route.fulfill(status=503))
    expect(health).to_have_text("unhealthy")
    expect(trouble).to_contain_text("unhealthy")
    dashboard.unroute("**/health")
    expect(health).to_have_text("live")
    expect(trouble).to_be_hidden()


def test_the_page_asks_for_the_key_and_stores_it_nowhere(page, launch, llama):
    locked = launch(llama, "--api-key", "open-sesame")
    page.goto(f"{locked.url}/dashboard")
    for prompt, key in [("needs its API key", "wrong"), ("was refused", "open-sesame")]:
        expect(page.locator("#login-reason")).to_contain_text(prompt)
        page.fill("#key", key)
        page.press("#key", "Enter")
    expect(page.locator("#health")).to_have_text("live")
    run(page, 4)
    assert all(outputs(page))
    assert "open-sesame" not in f"{page.url} {page.context.storage_state()} {locked.log}"


def test_the_api_reference_lists_the_routes(page):
    page.goto("/docs")
    page.locator("[data-path='/v1/completions']").click()
    expect(page.get_by_role("button", name="Try it out")).to_be_visible()
    expect(page.locator(".errors-wrapper")).to_have_count(0)
