"""Prometheus metrics, JSON logs and OpenTelemetry traces."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from harness.server import concurrently, lorabay, wait_until

PROMPT = "the quick brown fox"


class LoraInfo(NamedTuple):
    running: set[str]
    waiting: set[str]
    max_lora: int


@pytest.fixture(scope="module")
def server(start, llama):
    """Starts a server with JSON logs and a KV cache of 100 blocks."""
    with start(llama, "--json-output", "--max-batch-total-tokens", 6400) as server:
        yield server
        server.stop()
        # The lines of the shutdown must be JSON too.
        assert all(isinstance(json.loads(line), dict) for line in server.log.splitlines())


def sample_value(metrics, name, **labels):
    [sample] = [sample for sample in metrics[name] if labels.items() <= sample.labels.items()]
    return sample.value


def gateway_view(server):
    """Parses `vllm:lora_requests_info` as the Gateway API Inference Extension does."""
    [series] = server.metrics()["vllm:lora_requests_info"]
    running = series.labels["running_lora_adapters"]
    waiting = series.labels["waiting_lora_adapters"]
    assert (running or waiting) and series.value > 0, "the legacy parser would skip the series"
    view = LoraInfo(
        running=set(running.split(",")) - {""},
        waiting=set(waiting.split(",")) - {""},
        max_lora=int(series.labels["max_lora"]),
    )
    for name in view.running | view.waiting:
        assert name == name.strip(), "the legacy parser does not trim"
    return view


@pytest.mark.slow
def test_lora_requests_info_lists_resident_adapters_even_when_idle(launch, llama, hub, adapter):
    server = launch(llama, "--max-active-adapters", 2)
    assert gateway_view(server) == LoraInfo(running=set(), waiting=set(), max_lora=2)
    escaped_name = 'b"\\ {x}'
    for name in ("a", escaped_name, "c", "d,e"):
        server.load(name, adapter(str(len(name)) + name[0]))
    server.generate(PROMPT, "a")
    server.generate(PROMPT, escaped_name)
    assert gateway_view(server) == LoraInfo(running={"a", escaped_name}, waiting=set(), max_lora=2)
    assert (
        sample_value(server.metrics(), "lorabay_adapter_bytes", adapter="a", state="resident") > 0
    )

    server.generate(PROMPT, "c")
    metrics = server.metrics()
    assert gateway_view(server) == LoraInfo(running={escaped_name, "c"}, waiting=set(), max_lora=2)
    assert (
        sample_value(metrics, "lorabay_adapter_bytes", adapter="a") == server.adapter("a")["bytes"]
    )
    assert sample_value(metrics, "lorabay_adapter_bytes", adapter="a", state="host") > 0
    assert sample_value(metrics, "lorabay_adapter_evictions_total", tier="pool") == 1
    assert (
        sample_value(metrics, "lorabay_tier_used_bytes", tier="pool")
        == server.status()["used_bytes"]
    )
    loads = [
        sample_value(metrics, "lorabay_adapter_load_seconds_count", tier=tier)
        for tier in ("source", "host", "disk")
    ]
    assert loads == [4, 3, 0]
    server.generate(PROMPT, "d,e")
    assert gateway_view(server) == LoraInfo(running={"c"}, waiting=set(), max_lora=1)

    slow_id = hub.publish("acme/awaited", adapter("slow"))
    release = hub.hold(slow_id)
    with ThreadPoolExecutor() as pool:
        response = pool.submit(server.generate, PROMPT, slow_id)
        wait_until(lambda: gateway_view(server).waiting == {slow_id}, "the adapter is awaited")
        metrics = server.metrics()
        held_since = time.monotonic()
        server.generate(PROMPT, max_new_tokens=200)
        held = time.monotonic() - held_since
        release.set()
        response.result()
    wait_metric = "lorabay_adapter_wait_seconds_sum"
    assert server.metric(wait_metric) - sample_value(metrics, wait_metric) > held
    assert sample_value(metrics, "vllm:num_requests_waiting") == 1
    assert sample_value(metrics, "lorabay_adapter_requests_queued", adapter=slow_id) == 1


@pytest.mark.slow
def test_max_lora_is_limited_by_the_size_of_the_adapter_pool(launch, llama, adapter):
    server = launch(llama, "--adapter-memory-fraction", 0, "--max-active-adapters", 6)
    server.generate(PROMPT, adapter(r=32))
    assert gateway_view(server).max_lora == 3


def test_metrics_are_served_while_a_step_is_stalled(server, adapter):
    adapter_dir = adapter()
    with server.stream(PROMPT, adapter_dir, max_new_tokens=4000) as events:
        server.shard().send_signal(signal.SIGSTOP)
        next(events)
        try:
            metrics = server.metrics()
        finally:
            server.shard().send_signal(signal.SIGCONT)
    assert sample_value(metrics, "vllm:num_requests_running") == 1
    assert sample_value(metrics, "lorabay_adapter_requests_running", adapter=str(adapter_dir)) == 1
    usage = sample_value(metrics, "vllm:kv_cache_usage_perc")
    assert 0 < usage == sample_value(metrics, "vllm:gpu_cache_usage_perc") < 1
    assert (
        sample_value(metrics, "vllm:cache_config_info", block_size="64", num_gpu_blocks="100") == 1
    )
    wait_until(
        lambda: sample_value(server.metrics(), "vllm:kv_cache_usage_perc") == 0,
        "the blocks are freed",
    )


def test_counters_count_requests_and_tokens(server, adapter):
    before = server.metrics()
    for _ in range(2):
        server.complete(list(range(1, 131)), max_tokens=5, ignore_eos=True)
    server.generate(PROMPT, adapter(), max_new_tokens=3)
    server.try_generate(PROMPT, "mispelt")
    after = server.metrics()

    def increase(name, **labels):
        # A series may be absent until its first event.
        initial = [
            sample.value for sample in before[name] if labels.items() <= sample.labels.items()
        ]
        return sample_value(after, name, **labels) - sum(initial)

    expected = {
        "queue_wait_seconds_count": 3,
        "adapter_wait_seconds_count": 1,
        "time_to_first_token_seconds_count": 3,
        "time_per_token_seconds_count": 10,
        "generated_tokens_total": 13,
        "prefix_cache_hit_tokens_total": 128,
    }
    assert {name: increase(f"lorabay_{name}") for name in expected} == expected
    assert increase("lorabay_requests_total", route="/generate", status="424") == 1


def test_the_number_of_per_adapter_series_is_bounded(server, adapter):
    adapter_dir = adapter()
    concurrently(lambda index: server.load(f"n{index}", adapter_dir), range(130), 8)
    assert len(server.metrics()["lorabay_adapter_bytes"]) == 100


def test_json_logs_have_the_request_id_but_no_secrets_or_prompts(server, adapter):
    adapter_dir = str(adapter())
    # Its error message quotes the prompt.
    server.post("/generate", inputs="x", parameters={"top_k": PROMPT})
    headers = {"X-Request-Id": "trace-1", "Authorization": "Bearer hf_made_up"}
    response = server.post("/v1/completions", headers, prompt=PROMPT, model=adapter_dir)
    assert (response.headers["x-request-id"], response.json()["id"]) == ("trace-1", "cmpl-trace-1")
    failed = server.post(
        "/generate", {"X-Request-Id": '"} x'}, inputs=PROMPT, parameters={"adapter_id": "mispelt"}
    )
    failed_id = failed.headers["x-request-id"]
    assert failed_id.isalnum()

    def last_line_by_request_id():
        *complete_lines, _ = server.log.split("\n")
        lines = [json.loads(line) for line in complete_lines]
        return {line["spans"][0]["request_id"]: line for line in lines if "spans" in line}

    wait_until(
        lambda: "cause" in last_line_by_request_id().get(failed_id, {}), "the failure is logged"
    )
    lines = last_line_by_request_id()
    assert lines["trace-1"]["message"] == "Generation finished"
    assert lines["trace-1"]["adapter"] == adapter_dir
    assert "mispelt" in lines[failed_id]["cause"]
    assert "hf_made_up" not in server.log and PROMPT not in server.log


def test_a_startup_error_is_logged_as_json(llama):
    flags = ("--model-id", llama, "--json-output", "--tokenizer-config-path", "8")
    result = lorabay("serve", *flags, env={"LOG_LEVEL": "WARNING"})
    assert "--tokenizer-config-path" in json.loads(result.stderr)["message"]


@pytest.fixture
def collector():
    """Runs an OTLP collector. Yields its address and the list of spans that it has received."""
    spans = []

    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, _context):
            for resource in request.resource_spans:
                for scope in resource.scope_spans:
                    spans.extend(scope.spans)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}", spans
    server.stop(None)


@pytest.mark.slow
def test_spans_continue_the_callers_trace_and_are_flushed_at_shutdown(launch, llama, collector):
    address, spans = collector
    trace_id = "ab" * 16
    parent_span_id = "cd" * 8
    server = launch(llama, env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}"})
    headers = {"traceparent": f"00-{trace_id}-{parent_span_id}-01"}
    response = server.post(
        "/generate_stream", headers, inputs=PROMPT, parameters={"max_new_tokens": 3}
    )
    server.metrics()
    assert server.stop() == 0
    by_name = {span.name: span for span in spans}
    root = by_name.pop("request")
    assert set(by_name) == {"adapter", "tokenize", "first_token", "decode"}
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (trace_id, parent_span_id)
    assert {span.parent_span_id for span in by_name.values()} == {root.span_id}
    attributes = {item.key: item.value.ListFields()[0][1] for item in root.attributes}
    expected = {
        "request_id": response.headers["x-request-id"],
        "http.request.method": "POST",
        "http.route": "/generate_stream",
        "http.response.status_code": 200,
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": str(llama),
        "gen_ai.request.max_tokens": 3,
        "gen_ai.usage.output_tokens": 3,
    }
    assert root.kind == root.SPAN_KIND_SERVER and expected.items() <= attributes.items()


@pytest.mark.slow
def test_an_unreachable_otlp_collector_does_not_affect_serving(launch, llama):
    server = launch(llama, "--otlp-endpoint", "127.0.0.1:9", env={"OTEL_BSP_SCHEDULE_DELAY": "10"})
    server.generate(PROMPT)
    wait_until(lambda: "Export" in server.log, "the failure is logged")
    server.generate(PROMPT)
    assert server.stop() == 0 and "panicked" not in server.log
