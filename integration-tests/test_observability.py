"""Metrics, logs and traces."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from harness.server import concurrently, lorabay, wait_until

PROMPT = "the quick brown fox"


def value(metrics, name, **labels):
    [sample] = [sample for sample in metrics[name] if labels.items() <= sample.labels.items()]
    return sample.value


def picked(server):
    """The running and waiting adapters and `max_lora`, by the rules of the Gateway's parsers."""
    [series] = server.metrics()["vllm:lora_requests_info"]
    lists = [series.labels[f"{kind}_lora_adapters"] for kind in ("running", "waiting")]
    assert any(lists) and series.value > 0, "the legacy parser would skip the series"
    names = [set(text.split(",")) - {""} for text in lists]
    assert all(name == name.strip() for name in set.union(*names)), (
        "the legacy parser does not trim"
    )
    return (*names, int(series.labels["max_lora"]))


def test_the_gateway_sees_what_is_resident_even_when_idle(launch, llama, hub, adapter):
    server = launch(llama, "--max-active-adapters", 2)
    assert picked(server) == (set(), set(), 2)
    odd = 'b"\\ {x}'
    for name in ("a", odd, "c", "d,e"):
        server.load(name, adapter(str(len(name)) + name[0]))
    server.generate(PROMPT, "a")
    server.generate(PROMPT, odd)
    assert picked(server) == ({"a", odd}, set(), 2)
    assert value(server.metrics(), "lorabay_adapter_bytes", adapter="a", state="resident") > 0

    server.generate(PROMPT, "c")
    metrics = server.metrics()
    assert picked(server) == ({odd, "c"}, set(), 2)
    assert value(metrics, "lorabay_adapter_bytes", adapter="a") == server.adapter("a")["bytes"]
    assert value(metrics, "lorabay_adapter_bytes", adapter="a", state="host") > 0
    assert value(metrics, "lorabay_adapter_evictions_total", tier="pool") == 1
    assert value(metrics, "lorabay_tier_used_bytes", tier="pool") == server.status()["used_bytes"]
    loads = [
        value(metrics, "lorabay_adapter_load_seconds_count", tier=tier)
        for tier in ("source", "host", "disk")
    ]
    assert loads == [4, 3, 0]
    server.generate(PROMPT, "d,e")
    assert picked(server) == ({"c"}, set(), 1)

    release = hub.hold(slow := hub.publish("acme/awaited", adapter("slow")))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.generate, PROMPT, slow)
        wait_until(lambda: picked(server)[1] == {slow}, "the adapter is awaited")
        metrics, held_since = server.metrics(), time.monotonic()
        server.generate(PROMPT, max_new_tokens=200)
        held = time.monotonic() - held_since
        release.set()
        reply.result()
    wait = "lorabay_adapter_wait_seconds_sum"
    assert server.metric(wait) - value(metrics, wait) > held
    assert value(metrics, "vllm:num_requests_waiting") == 1
    assert value(metrics, "lorabay_adapter_requests_queued", adapter=slow) == 1


def test_max_lora_follows_the_bytes(launch, llama, adapter):
    server = launch(llama, "--adapter-memory-fraction", 0, "--max-active-adapters", 6)
    server.generate(PROMPT, adapter(r=32))
    assert picked(server)[2] == 3


def test_a_scrape_does_not_wait_for_a_step(launch, llama, adapter):
    server, folder = launch(llama, "--max-batch-total-tokens", 6400), adapter()
    with server.stream(PROMPT, folder, max_new_tokens=4000) as events:
        server.shard().send_signal(signal.SIGSTOP)
        next(events)
        try:
            metrics = server.metrics()
        finally:
            server.shard().send_signal(signal.SIGCONT)
    assert value(metrics, "vllm:num_requests_running") == 1
    assert value(metrics, "lorabay_adapter_requests_running", adapter=str(folder)) == 1
    usage = value(metrics, "vllm:kv_cache_usage_perc")
    assert 0 < usage == value(metrics, "vllm:gpu_cache_usage_perc") < 1
    assert value(metrics, "vllm:cache_config_info", block_size="64", num_gpu_blocks="100") == 1
    wait_until(
        lambda: value(server.metrics(), "vllm:kv_cache_usage_perc") == 0, "the blocks are back"
    )


def test_counts_add_up_and_series_stay_bounded(launch, llama, adapter):
    server, folder = launch(llama), adapter()
    for _ in range(2):
        server.complete(list(range(1, 131)), max_tokens=5, ignore_eos=True)
    server.generate(PROMPT, folder, max_new_tokens=3)
    server.try_generate(PROMPT, "mispelt")
    metrics = server.metrics()
    expected = {
        "queue_wait_seconds_count": 3,
        "adapter_wait_seconds_count": 1,
        "time_to_first_token_seconds_count": 3,
        "time_per_token_seconds_count": 10,
        "generated_tokens_total": 13,
        "prefix_cache_hit_tokens_total": 128,
    }
    assert {name: value(metrics, f"lorabay_{name}") for name in expected} == expected
    assert value(metrics, "lorabay_requests_total", route="/generate", status="424") == 1

    concurrently(lambda index: server.load(f"n{index}", folder), range(130), 8)
    assert len(server.metrics()["lorabay_adapter_bytes"]) == 100


def test_logs_are_json_with_the_request_id_and_without_secrets(launch, llama, adapter):
    server, folder = launch(llama, "--json-output"), str(adapter())
    headers = {"X-Request-Id": "trace-1", "Authorization": "Bearer hf_made_up"}
    reply = server.post("/v1/completions", headers, prompt=PROMPT, model=folder)
    assert (reply.headers["x-request-id"], reply.json()["id"]) == ("trace-1", "cmpl-trace-1")
    failed = server.post(
        "/generate", {"X-Request-Id": '"} x'}, inputs=PROMPT, parameters={"adapter_id": "mispelt"}
    )
    server.post("/generate", inputs="x", parameters={"top_k": PROMPT})
    server.stop()
    lines = [json.loads(line) for line in server.log.splitlines()]
    by_id = {line["spans"][0]["request_id"]: line for line in lines if "spans" in line}
    assert (by_id["trace-1"]["message"], by_id["trace-1"]["adapter"]) == (
        "Generation finished",
        folder,
    )
    assert failed.headers["x-request-id"].isalnum()
    assert "mispelt" in by_id[failed.headers["x-request-id"]]["cause"]
    assert "hf_made_up" not in server.log and PROMPT not in server.log

    refused = lorabay(
        "serve",
        "--model-id",
        llama,
        "--json-output",
        "--tokenizer-config-path",
        "8",
        env={"LOG_LEVEL": "WARNING"},
    )
    assert "--tokenizer-config-path" in json.loads(refused.stderr)["message"]


@pytest.fixture
def collector():
    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, _context):
            spans.extend(s for r in request.resource_spans for c in r.scope_spans for s in c.spans)
            return otlp.ExportTraceServiceResponse()

    spans, server = [], grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}", spans
    server.stop(None)


def test_a_trace_continues_the_callers_and_is_sent_before_the_exit(launch, llama, collector):
    (address, spans), trace, parent = collector, "ab" * 16, "cd" * 8
    server = launch(llama, env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}"})
    headers = {"traceparent": f"00-{trace}-{parent}-01"}
    reply = server.post(
        "/generate_stream", headers, inputs=PROMPT, parameters={"max_new_tokens": 3}
    )
    server.metrics()
    assert server.stop() == 0
    by_name = {span.name: span for span in spans}
    root = by_name.pop("request")
    assert set(by_name) == {"adapter", "tokenize", "first_token", "decode"}
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (trace, parent)
    assert {span.parent_span_id for span in by_name.values()} == {root.span_id}
    attributes = {item.key: item.value.ListFields()[0][1] for item in root.attributes}
    expected = {
        "request_id": reply.headers["x-request-id"],
        "http.request.method": "POST",
        "http.route": "/generate_stream",
        "http.response.status_code": 200,
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": str(llama),
        "gen_ai.request.max_tokens": 3,
        "gen_ai.usage.output_tokens": 3,
    }
    assert root.kind == root.SPAN_KIND_SERVER and expected.items() <= attributes.items()


def test_a_collector_that_is_down_harms_nothing(launch, llama):
    server = launch(llama, "--otlp-endpoint", "127.0.0.1:9", env={"OTEL_BSP_SCHEDULE_DELAY": "10"})
    server.generate(PROMPT)
    wait_until(lambda: "Export" in server.log, "the failure is logged")
    server.generate(PROMPT)
    assert server.stop() == 0 and "panicked" not in server.log
