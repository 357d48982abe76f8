"""Tests stored usage, and the rate limits that draw on it. Each test has a tenant of its own."""

import csv
import io
import json
import re
import shutil
import signal
import socket
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, date, datetime
from pathlib import Path

import anthropic
import pytest
from transformers import AutoModelForSequenceClassification

from harness.adapters import adapt
from harness.faults import Faults
from harness.server import concurrently, lorabay, wait_until
from harness.usage import COUNTS, billed, usage_of, usage_rows
from lorabay import Client

PROMPT = "the quick brown fox jumps over the lazy dog, " * 20  # Long enough to be cached.
STEP_TOKENS = 8
MANY_TOKENS = 8000
FORMULA = "=1+1"
TENANTS = {
    **{name: {} for name in ("every-api", "leaver", "archive", "outage", "stopped", FORMULA)},
    "bystander": {},
    "few-requests": {"requests_per_minute": 2},
    "concurrent": {"tokens_per_minute": 300},
    "large": {"tokens_per_minute": 100},
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("usage")
    shutil.copytree(Path(__file__).parent / "data/usage-format-1", home / "registry")
    entries = [{"name": name, "key": name, **limits} for name, limits in TENANTS.items()]
    (home / "tenants.json").write_text(json.dumps(entries))
    return home


@pytest.fixture(scope="module")
def faults(home):
    return Faults(home)


@pytest.fixture(scope="module")
def flags(home):
    flags = ("--tenants", home / "tenants.json", "--adapter-registry", home / "registry")
    return (*flags, "--admin-key", "admin", "--api-key", "user", "--json-output")


@pytest.fixture(scope="module")
def server(start, llama, flags, faults):
    steps = ("--max-batch-prefill-tokens", STEP_TOKENS)
    with start(llama, *flags, *steps, env=faults.environment) as server:
        yield server.with_key("admin")


def test_usage_equals_the_sum_of_the_responses_of_every_api(server, llama, adapter, tmp_path):
    tenant = server.with_key("every-api")
    base = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    adapt(base, tmp_path / "ranker", task_type="SEQ_CLS")
    uploads = [("sql", adapter("1")), ("sql", adapter("2")), ("ranker", tmp_path / "ranker")]
    assert all(tenant.upload(*upload).is_success for upload in uploads)
    messages = [{"role": "user", "content": PROMPT}]
    sampled = {"n": 3, "temperature": 1, "max_tokens": 20, "stop": "e"}
    chunks = tenant.post(
        "/v1/chat/completions",
        **{"model": "sql", "messages": messages, "stream": True, **sampled},
        stream_options={"include_usage": True},
    ).text.split("data: ")
    with tenant.stream("streamed", "sql") as events:
        last_event = list(events)[-1]
    responses = {
        ("__base_model__", None): [
            tenant.complete([PROMPT, "x", PROMPT[::-1]], **sampled),
            tenant.complete(PROMPT, best_of=4, **sampled),
            tenant.complete(PROMPT, echo=True, logprobs=1, max_tokens=0),
            tenant.pool("/v1/embeddings", input=[PROMPT, "x"]),
            tenant.pool("/score", text_1="a fox", text_2=["a dog", "wizards"]),
            tenant.post("/inference/v1/generate", token_ids=[5, 6], sampling_params={}).json(),
        ],
        ("sql", 1): [tenant.chat(messages, "sql@1", **sampled)],
        ("sql", 2): [
            json.loads(chunks[-2]),
            tenant.post("/v1/responses", model="sql", input=PROMPT, max_output_tokens=16).json(),
            tenant.post("/v1/messages", model="sql", messages=messages, max_tokens=16).json(),
            tenant.generate("several", "sql", best_of=2, do_sample=True),
            last_event,
        ],
        ("ranker", 1): [
            tenant.pool("/classify", "ranker", input=["a", PROMPT]),
            tenant.pool("/v1/rerank", "ranker", query="a fox", documents=["a dog", "wizards"]),
        ],
    }
    expected = {key: sum(map(usage_of, bodies), Counter()) for key, bodies in responses.items()}
    embedded = tenant.post("/embed", inputs="a fox").headers["x-prompt-tokens"]
    expected["__base_model__", None].update(requests=1, prompt_tokens=int(embedded))
    # None of these runs the model.
    assert tenant.post("/tokenize", model="sql", prompt=PROMPT).is_success
    assert tenant.post("/v1/messages/count_tokens", model="sql", messages=messages).is_success
    assert tenant.try_generate("x", "absent").status_code == 424
    assert tenant.try_generate("x", "ranker").status_code == 422

    rows = usage_rows(tenant)
    assert {(row["adapter"], row["version"]) for row in rows} == expected.keys()
    assert max(row["day"] for row in rows) == str(datetime.now(UTC).date())
    for (name, version), usage in expected.items():
        assert billed(tenant, adapter=name, version=version) == usage, name
    total = billed(server, tenant="every-api")
    assert total == sum(expected.values(), Counter()) and all(total.values())
    metrics = tenant.metrics()
    for kind, count in zip(("prompt", "cached", "generated"), COUNTS[1:], strict=True):
        samples = metrics[f"lorabay_tenant_{kind}_tokens_total"]
        assert sum(sample.value for sample in samples) == total[count]


@contextmanager
def client_that_leaves(tenant, route, body):
    """Sends a request, and closes its connection when the block ends."""
    request = tenant.http.build_request("POST", route, json=body)
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(("127.0.0.1", request.url.port)) as connection:
        connection.sendall(f"POST {route} HTTP/1.1\r\n{headers}\r\n".encode() + request.content)
        yield


@pytest.mark.parametrize(
    ("route", "body", "leaves_in_prefill"),
    [
        ("/v1/completions", {"prompt": [7] * MANY_TOKENS, "n": 2}, True),
        ("/v1/embeddings", {"input": [8] * MANY_TOKENS}, True),
        (
            "/v1/completions",
            {"prompt": [9] * 5, "max_tokens": MANY_TOKENS, "ignore_eos": True},
            False,
        ),
    ],
)
def test_the_work_for_a_client_that_left_is_billed_and_logged(
    server, faults, route, body, leaves_in_prefill
):
    tenant = server.with_key("leaver")
    prompt = body.get("prompt") or body["input"]
    block_size = int(server.metrics()["vllm:cache_config_info"][0].labels["block_size"])
    tenant.complete(prompt[: block_size + 1], max_tokens=1)  # Caches the first block.
    before = billed(tenant)
    log_start = len(server.log)
    with faults.slow_steps(), client_that_leaves(tenant, route, body):
        wait_until(lambda: tenant.status()["base"]["running"], "it runs")
        if leaves_in_prefill:
            # Each of these tokens takes a step, in which the prefill advances too.
            server.with_key("bystander").generate("x", max_new_tokens=12)
        else:
            wait_until(lambda: (billed(tenant) - before)["completion_tokens"], "it decodes")
    line = wait_until(lambda: re.search(".* cancelled.*", server.log[log_start:]), "it is logged")
    logged = json.loads(line[0])
    usage = billed(tenant) - before
    assert usage["requests"] == 1 and logged["tenant"] == "leaver"
    assert usage["prompt_tokens"] == logged["prompt_tokens"]
    assert usage["completion_tokens"] == logged.get("generated_tokens", 0)
    if not leaves_in_prefill:
        assert usage["prompt_tokens"] == 5 and 0 < usage["completion_tokens"] < MANY_TOKENS
        return
    assert block_size < usage["prompt_tokens"] < MANY_TOKENS and not usage["completion_tokens"]
    assert usage["cached_tokens"] == logged["cached_tokens"] == block_size
    # The prefix cache has the full blocks that were computed before the last step.
    prefix = prompt[: usage["prompt_tokens"] + 2 * block_size]
    cached = usage_of(tenant.complete(prefix, max_tokens=1))["cached_tokens"]
    assert 0 <= usage["prompt_tokens"] - cached < block_size + STEP_TOKENS


def test_records_of_format_1_are_added_up_for_the_days_in_a_range(server):
    def rows(caller, **bounds):
        return [tuple(row.values()) for row in usage_rows(caller, **bounds)]

    operators = ("2025-12-31", None, "__base_model__", None, 2, 30, 0, 16)
    archived = [
        ("2025-12-31", "archive", "sql", 1, 10, 1840, 1024, 312),
        ("2026-01-01", "archive", "résumé", None, 1, 9, 0, 0),
        ("2026-01-01", "archive", "sql", 1, 3, 300, 64, 30),
        ("2026-01-01", "archive", "sql", 2, 5, 5_000_000_100, 128, 57),
    ]
    archive = server.with_key("archive")
    assert list(usage_rows(archive)[0]) == ["day", "tenant", "adapter", "version", *COUNTS]
    assert rows(archive) == rows(archive, start="0001-01-01", end="9999-12-31") == archived
    assert rows(archive, start="2026-01-01") == archived[1:]
    assert rows(server, end="2026-01-01") == [operators, *archived]
    assert rows(server, start="2025-12-31", end="2025-12-31") == [operators, archived[0]]
    assert rows(server.with_key("user"), end="2026-01-01") == [operators]
    assert rows(server.with_key("leaver"), end="2026-01-01") == []
    assert server.with_key("wrong").http.get("/usage").status_code == 401
    for query, cause in [
        ("start=2026-01-01T10:00:00Z", "start"),
        ("end=2026-02-30", "end"),
        ("start=2026-01-02&end=2026-01-01", "`start` is after `end`"),
        ("tenant=archive", "tenant"),
    ]:
        refusal = server.http.get(f"/usage?{query}")
        assert refusal.status_code == 400 and cause in refusal.text


def test_the_command_and_the_client_act_as_a_tenant_and_no_cell_is_a_formula(server, adapter):
    client = Client(server.url, "admin", tenant=FORMULA)
    escaped = {
        "+SUM(A1)": "'+SUM(A1)",
        " -2+3": "' -2+3",
        'a,"b";+cmd': 'a,"b";\'+cmd',
        "'=x": "''=x",
        "[bold]e-mail": "[bold]e-mail",
    }
    adapter_dir = adapter()
    for name in escaped:
        client.push(name, adapter_dir)
        client.generate("x", name, max_tokens=2)
    rows = usage_rows(server.with_key(FORMULA))
    assert client.usage() == rows and client.usage(end=date(2026, 1, 1)) == []

    def run(*flags):
        env = {"LORABAY_URL": server.url, "LORABAY_ADMIN_KEY": "admin"}
        return lorabay("usage", "--tenant", FORMULA, *flags, env=env)

    table, as_json, as_csv, unknown = concurrently(
        lambda flags: run(*flags), [[], ["--json"], ["--csv"], ["--tenant", ""]]
    )
    assert json.loads(as_json.stdout) == {"usage": rows}
    assert list(csv.DictReader(io.StringIO(as_csv.stdout))) == [
        {column: str(value) for column, value in row.items()}
        | {"tenant": f"'{FORMULA}", "adapter": escaped[row["adapter"]]}
        for row in rows
    ]
    assert all(name in table.stdout for name in escaped)
    assert table.stdout.splitlines()[-1].split()[:2] == ["total", "5"]
    assert unknown.returncode == 1 and "there is no tenant" in unknown.stderr


def test_a_batch_job_for_an_unknown_tenant_stops_before_its_first_line(server, tmp_path):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "x"}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    flags = ("--url", server.url, "--api-key", "admin", "--tenant", "absent")
    run = lorabay("batch", "in.jsonl", "-o", "out.jsonl", *flags, cwd=tmp_path)
    assert run.returncode == 1 and "there is no tenant" in run.stderr


def test_a_private_repository_is_not_named_to_the_operators_other_callers(server, hub, adapter):
    user = server.with_key("user")
    public = hub.publish("usage/public", adapter("public"))
    private = hub.publish("usage/private", adapter("private"), token="hf_made_up")
    for repo in (public, private):
        user.generate("x", repo, api_token="hf_made_up")
    user.generate("x", merged_adapters={"ids": [public, private]}, api_token="hf_made_up")
    requests = {row["adapter"]: row["requests"] for row in usage_rows(user, start="2026-01-02")}
    assert requests == {public: 1, "__other__": 2}


def test_usage_stays_in_memory_while_the_registry_is_down(server, home):
    tenant = server.with_key("outage")
    registry = home / "registry"
    unmounted = registry.rename(home / "unmounted")
    try:
        usage = usage_of(tenant.complete("x"))
        wait_until(lambda: server.metric("lorabay_usage_writes_failing"), "a write fails", 0.1)
        usage += usage_of(tenant.complete("y"))
        assert tenant.http.get("/usage").status_code == 503
    finally:
        unmounted.rename(registry)
    assert billed(tenant) == usage
    wait_until(lambda: not server.metric("lorabay_usage_writes_failing"), "a write works", 0.1)
    assert any('"outage"' in record.read_text() for record in registry.glob("usage/*/2*.json"))
    assert billed(tenant) == usage


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_usage_outlives_its_replica(server, launch, llama, flags, how):
    survivor = server.with_key("stopped")
    replica = launch(llama, *flags).with_key("stopped")
    expected = billed(survivor) + usage_of(survivor.complete("x")) + usage_of(replica.complete("x"))
    if how == signal.SIGKILL:
        wait_until(lambda: billed(survivor) == expected, "the replica has stored its usage", 0.1)
    if how == signal.SIGTERM:
        with replica.stream("x", max_new_tokens=300) as events:
            replica.process.send_signal(how)
            expected += usage_of(list(events)[-1])
    replica.stop(how)
    assert billed(survivor) == expected


def test_requests_per_minute_outlive_a_reload_and_bind_the_admin_too(server, home):
    tenant = server.with_key("few-requests")
    create_message = server.anthropic.copy(api_key="few-requests").messages.create
    responses = concurrently(lambda _: tenant.post("/v1/completions", prompt="x"), range(8))
    assert Counter(response.status_code for response in responses) == {200: 2, 429: 6}
    assert billed(tenant)["requests"] == 2
    with pytest.raises(anthropic.RateLimitError, match="rate_limit_error") as refusal:
        create_message(model="", messages=[{"role": "user", "content": "x"}], max_tokens=1)
    assert refusal.value.response.headers["retry-after"]

    file = home / "tenants.json"
    file.write_text(file.read_text().replace('"key": "few-requests"', '"key": "rotated"'))
    tenant = server.with_key("rotated")
    wait_until(lambda: tenant.http.get("/usage").is_success, "the file is reloaded")
    as_tenant = {"X-Lorabay-Tenant": "few-requests"}
    for refusal in (tenant.try_generate("x"), server.post("/v1/embeddings", as_tenant, input="x")):
        assert refusal.status_code == 429 and "`requests_per_minute` is 2" in refusal.text
        assert 1 < int(refusal.headers["Retry-After"]) <= 30
    assert server.generate("x")


def test_concurrent_requests_cannot_overrun_tokens_per_minute(server):
    tenant = server.with_key("concurrent")
    body = {"prompt": [5] * 20, "n": 2, "max_tokens": 40, "ignore_eos": True}
    responses = concurrently(lambda _: tenant.post("/v1/completions", **body), range(12))
    assert Counter(response.status_code for response in responses) == {200: 3, 429: 9}
    assert billed(tenant) == Counter(requests=3, prompt_tokens=60, completion_tokens=240)
    refusal = tenant.post("/v1/embeddings", input=[5] * 200)
    assert refusal.status_code == 429 and "`tokens_per_minute` is 300" in refusal.text
    assert 1 < int(refusal.headers["Retry-After"]) <= 40


def test_a_large_request_cannot_overrun_tokens_per_minute(server):
    tenant = server.with_key("large")
    refusal = tenant.post("/v1/completions", prompt=[[5] * 60] * 2)
    assert refusal.status_code == 400 and "the input has 120 tokens" in refusal.text
    # Whatever a request has reserved and not used is free again.
    assert tenant.chat([{"role": "user", "content": "x"}], stop_token_ids=list(range(256)))
    cut_short = tenant.post(
        "/v1/chat/completions", messages=[{"role": "user", "content": "x"}], ignore_eos=True
    )
    assert cut_short.status_code == 429 and "Retry-After" in cut_short.headers
    usage = billed(tenant)
    assert usage["requests"] == 2
    assert 125 < usage["prompt_tokens"] + usage["completion_tokens"] < 200
