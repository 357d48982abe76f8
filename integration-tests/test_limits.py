"""Limits on requests and adapter files, each tested at, just past and far past the limit."""

import http.client
import json
import os
import shutil
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from harness.adapters import make_adapter
from harness.server import TIMEOUT, concurrently, lorabay, wait_until

pytestmark = pytest.mark.slow

MIB = 1 << 20
JSON_HEADERS = {"Content-Type": "application/json"}
MESSAGES = [{"role": "user", "content": "x"}]


@pytest.fixture(scope="module")
def server(start, llama):
    """Starts a server with rlimits, which kill it if a rejection takes much memory or CPU time."""
    sizes = ("--max-adapter-size", "1MiB", "--max-adapter-config-size", "1MiB")
    with start(llama, *sizes, "--max-unread-size", "64KiB", "--max-total-tokens", 4096) as server:
        server.cap_memory_and_time()
        shard = server.shard()
        yield server
        assert server.generate("x") and server.shard() == shard


@pytest.fixture(scope="module")
def small_adapter(llama, tmp_path_factory):
    return str(make_adapter(llama, tmp_path_factory.mktemp("small"), r=1))


def nested_arrays(depth):
    return "[" * depth + "]" * depth


def padded_body(size):
    return json.dumps({"prompt": "x", "max_tokens": 1}).ljust(size).encode()


def nested_schema(depth):
    return '{"type": "array", "items": ' * (depth - 1) + "{}" + "}" * (depth - 1)


COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
MINIMAL_BODIES = {
    COMPLETIONS: {"prompt": "x", "max_tokens": 1},
    CHAT: {"messages": MESSAGES, "max_tokens": 1, "tool_choice": "none"},
    "/generate": {"inputs": "x"},
}
# The only allowed token is a stop token, so a request takes one step whatever its max_tokens.
STOP_AT_ONCE = {"allowed_token_ids": [1], "stop_token_ids": [1]}
# LiteLLM and LangChain recognize the error by these words.
CONTEXT_ERROR = "This model's maximum context length is 4096 tokens"


@dataclass
class RequestLimit:
    error: str  # part of the error message
    limit: int
    far_past: int
    fields: Callable[[int], dict]  # builds the request's fields for an amount
    route: str = COMPLETIONS


REQUEST_LIMITS = {
    "JSON depth": RequestLimit(
        "--max-json-depth", limit=64, far_past=1_000_000, fields=lambda _: {"deep": "<deep>"}
    ),
    "schema depth": RequestLimit(
        "--max-json-depth",
        limit=64,
        far_past=50_000,
        fields=lambda n: {"guided_json": nested_schema(n)},
    ),
    "prompt text": RequestLimit(
        CONTEXT_ERROR, limit=4095, far_past=2_000_000, fields=lambda n: {"prompt": "~" * n}
    ),
    "prompt token ids": RequestLimit(
        CONTEXT_ERROR, limit=4095, far_past=600_000, fields=lambda n: {"prompt": [1] * n}
    ),
    "max_tokens": RequestLimit(
        CONTEXT_ERROR, limit=4095, far_past=2**63, fields=lambda n: STOP_AT_ONCE | {"max_tokens": n}
    ),
    "cache_salt": RequestLimit(
        "cache_salt", limit=1024, far_past=2_000_000, fields=lambda n: {"cache_salt": "x" * n}
    ),
    "n": RequestLimit("--max-n", limit=128, far_past=2**63, fields=lambda n: {"n": n}),
    "best_of": RequestLimit("--max-n", limit=128, far_past=2**63, fields=lambda n: {"best_of": n}),
    "prompts": RequestLimit(
        "--max-concurrent-requests",
        limit=1024,
        far_past=400_000,
        fields=lambda n: {"prompt": ["x"] * n},
    ),
    "stop strings": RequestLimit(
        "--max-stop-sequences", limit=256, far_past=400_000, fields=lambda n: {"stop": ["x"] * n}
    ),
    "stop length": RequestLimit(
        "1024 bytes", limit=1024, far_past=2_000_000, fields=lambda n: {"stop": "x" * n}
    ),
    "/generate stop strings": RequestLimit(
        "--max-stop-sequences",
        limit=4,
        far_past=400_000,
        fields=lambda n: {"parameters": {"max_new_tokens": 1, "stop": ["x"] * n}},
        route="/generate",
    ),
    "/generate best_of": RequestLimit(
        "--max-best-of",
        limit=2,
        far_past=2**63,
        fields=lambda n: {"parameters": {"max_new_tokens": 1, "do_sample": True, "best_of": n}},
        route="/generate",
    ),
    "merged_adapters": RequestLimit(
        "--max-merged-adapters",
        limit=32,
        far_past=400_000,
        fields=lambda n: {"merged_adapters": {"ids": ["a"] * n}},
    ),
    "lora_adapters": RequestLimit(
        "--max-merged-adapters",
        limit=32,
        far_past=400_000,
        fields=lambda n: {"lora_adapters": ["a"] * n},
    ),
    "stop_token_ids": RequestLimit(
        "256 ids", limit=256, far_past=600_000, fields=lambda n: {"stop_token_ids": [1] * n}
    ),
    "allowed_token_ids": RequestLimit(
        "1048576 ids",
        limit=2**20 // 128,
        far_past=600_000,
        fields=lambda n: {"n": 128, "allowed_token_ids": [1] * n},
    ),
    "buffered top logprobs": RequestLimit(
        "unless it is streamed",
        limit=2**20 // (128 * 20),
        far_past=4000,
        fields=lambda n: STOP_AT_ONCE | {"n": 128, "logprobs": 20, "max_tokens": n},
    ),
    "adapter id": RequestLimit(
        "1024 bytes", limit=1024, far_past=2_000_000, fields=lambda n: {"model": "a" * n}
    ),
    "tools": RequestLimit(
        "512",
        limit=512,
        far_past=50_000,
        fields=lambda n: {"tools": [{"function": {"name": f"f{i}"}} for i in range(n)]},
        route=CHAT,
    ),
}


@pytest.mark.parametrize("name", REQUEST_LIMITS)
def test_a_request_is_served_at_the_limit_and_rejected_past_it(server, small_adapter, name):
    case = REQUEST_LIMITS[name]
    for adapter_name in ("a", "a" * 1024):
        server.load(adapter_name, small_adapter, load_inplace=True)

    def send(amount):
        body = json.dumps(MINIMAL_BODIES[case.route] | case.fields(amount))
        if name == "JSON depth":  # json.dumps cannot nest this deeply
            body = body.replace('"<deep>"', nested_arrays(amount - 1))
        return server.http.post(case.route, content=body, headers=JSON_HEADERS)

    assert send(case.limit).status_code == 200
    for amount in (case.limit + 1, case.far_past):
        response = send(amount)
        assert response.status_code in (400, 422)
        assert case.error in response.text and len(response.text) < 500


def test_the_number_of_prompt_logprobs_is_limited(server):
    def send(tokens):
        params = {"echo": True, "logprobs": 15, "n": 16, "max_tokens": 1}
        return server.post(COMPLETIONS, prompt=[1] * tokens, **params)

    assert send(2**19 // (16 * 16)).status_code == 200
    assert all("limit is 524288" in send(tokens).text for tokens in (2049, 4000))


def test_default_max_tokens_stays_within_the_top_logprobs_limit(server):
    params = {"n": 128, "logprobs": True, "top_logprobs": 20}
    assert len(server.chat(MESSAGES, **params, **STOP_AT_ONCE)["choices"]) == 128


def test_max_reply_memory_rejects_large_responses_and_leaves_room_for_small_ones(launch, llama):
    server = launch(llama, "--max-reply-memory", "4MiB", "--max-input-length", 2000)
    with_logprobs = {"prompt": "x", "logprobs": 20, "ignore_eos": True}
    too_large = server.post(COMPLETIONS, max_tokens=2000, **with_logprobs)
    assert too_large.status_code == 400 and "--max-reply-memory" in too_large.text
    chat = server.chat(MESSAGES, logprobs=True, top_logprobs=20, ignore_eos=True)
    max_tokens = chat["usage"]["completion_tokens"]
    assert chat["choices"][0]["finish_reason"] == "length" and 100 < max_tokens < 2000

    def post(request):
        route, body = request
        return server.post(route, **body)

    large = (COMPLETIONS, with_logprobs | {"max_tokens": max_tokens})
    ordinary = (COMPLETIONS, {"prompt": "x", "max_tokens": 50, "ignore_eos": True})
    requests = [large, ordinary] * 8
    # The pause makes them start together. Otherwise one could end before the next arrives.
    assert server.post("/pause").is_success
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(concurrently, post, requests)
        wait_until(lambda: server.status()["base"]["queued"] == len(requests), "all are queued")
        assert server.post("/resume").is_success
    responses = pending.result()
    rejected = [response for response in responses[::2] if response.status_code != 200]
    assert rejected
    for response in rejected:
        assert response.status_code == 429 and "--max-reply-memory" in response.text
    assert all(response.status_code == 200 for response in responses[1::2])

    # Requests of a known size queue for memory, and all of it has been released by now.
    echo = (COMPLETIONS, {"prompt": [1] * 200, "echo": True, "logprobs": 20, "max_tokens": 1})
    tokenize = ("/tokenize", {"prompt": "x " * 5000})
    assert all(response.is_success for response in concurrently(post, [echo, tokenize] * 4))
    assert post(large).status_code == 200
    assert "--max-input-length" in server.post(COMPLETIONS, prompt=[1] * 2001).text


def looping_template(count):
    return (
        f"{{% for _ in range({count}) %}}{{% for _ in range(1000) %}}{{% endfor %}}{{% endfor %}}x"
    )


def tokenizer_with_long_token(size):
    return json.dumps({"model": {"type": "BPE", "vocab": {"x": 0, "a" * size: 1}, "merges": []}})


@dataclass
class FileLimit:
    file: str
    error: str  # part of the error message
    within: int
    past: tuple[int, int]
    content: Callable[[int], str]  # builds the file for an amount


FILE_LIMITS = {
    "template size": FileLimit(
        file="chat_template.jinja",
        error="262144 bytes",
        within=256 << 10,
        past=((256 << 10) + 1, MIB),
        content=lambda size: "x{#".ljust(size - 2) + "#}",
    ),
    "template instructions": FileLimit(
        file="chat_template.jinja",
        error="fuel",
        within=1500,
        past=(2600, 100_000),
        content=looping_template,
    ),
    "token length": FileLimit(
        file="tokenizer.json",
        error="limit is 4096",
        within=4096,
        past=(4097, MIB - 100),
        content=tokenizer_with_long_token,
    ),
}


@pytest.mark.parametrize("name", FILE_LIMITS)
def test_an_adapters_template_and_tokenizer_are_limited(server, small_adapter, tmp_path, name):
    case = FILE_LIMITS[name]

    def send(amount):
        adapter_dir = shutil.copytree(small_adapter, tmp_path / str(amount))
        (adapter_dir / case.file).write_text(case.content(amount))
        return server.post(CHAT, model=str(adapter_dir), messages=MESSAGES, max_tokens=1)

    assert send(case.within).status_code == 200
    for amount in case.past:
        response = send(amount)
        assert response.status_code == 400 and case.error in response.text


@pytest.mark.parametrize("has_length", [True, False])
def test_the_body_size_is_limited(server, has_length):
    def send(size):
        content = padded_body(size) if has_length else iter([padded_body(size)])
        return server.http.post(COMPLETIONS, content=content, headers=JSON_HEADERS)

    assert send(2 * MIB).status_code == 200
    rejected = send(2 * MIB + 1)
    assert rejected.status_code == 413 and "--max-body-size" in rejected.text


def connect(server):
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=TIMEOUT)


def test_an_oversized_body_gets_413_whether_or_not_it_is_sent(server):
    connection = connect(server)
    connection.request("POST", COMPLETIONS, headers=JSON_HEADERS | {"Content-Length": 1 << 40})
    assert connection.getresponse().status == 413
    connection = connect(server)
    connection.request("POST", COMPLETIONS, (b" " * MIB for _ in range(64)), JSON_HEADERS)
    assert connection.getresponse().status == 413


def test_an_oversized_batch_line_fails_without_affecting_the_others(server, tmp_path):
    requests = tmp_path / "in.jsonl"
    output = tmp_path / "out.jsonl"
    lines = [json.dumps({"body": {"prompt": "x" * size}}) for size in (1, 20 * MIB, 1)]
    requests.write_text("\n".join(lines))
    assert lorabay("batch", requests, "-o", output, "--url", server.url).returncode == 3
    records = map(json.loads, output.read_text().splitlines())
    assert [record["response"]["status_code"] for record in records] == [200, 413, 200]


def test_a_huge_prompt_can_be_truncated(server):
    def prompt(text):
        response = server.complete(text, truncate_prompt_tokens=50, return_token_ids=True)
        return response["choices"][0]["prompt_token_ids"]

    assert prompt("the lazy dog " * 150_000) == prompt("the lazy dog " * 100)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("adapter_model.safetensors", "--max-adapter-size"),
        ("adapter_config.json", "--max-adapter-config-size"),
    ],
)
def test_adapter_file_sizes_are_limited(server, hub, adapter, name, flag):
    adapter_dir = adapter()
    path = adapter_dir / name
    content = path.read_bytes()
    if name.endswith(".json"):
        path.write_bytes(content.ljust(MIB))
    else:  # a safetensors header may be padded with spaces
        end = 8 + int.from_bytes(content[:8], "little")
        header = content[8:end] + b" " * (MIB - len(content))
        path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    assert server.load(f"largest {name}", adapter_dir).is_success

    os.truncate(path, MIB + 1)
    hub_id = hub.publish(f"acme/large-{name}", adapter_dir)
    responses = [server.load("large", hub_id), server.load("large", adapter_dir)]
    os.truncate(path, 100 << 30)  # a sparse file
    for response in (*responses, server.load("large", adapter_dir)):
        assert response.status_code == 400 and flag in response.text
    assert not hub.downloads[hub_id, name]
    path.unlink()


def test_a_client_that_stops_reading_is_cut_off_and_its_sequences_are_freed(server, small_adapter):
    body = {"model": small_adapter, "prompt": "x", "n": 32, "max_tokens": 4000, "logprobs": 20}
    stalled = connect(server)
    stalled.connect()
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    stalled.request(
        "POST", COMPLETIONS, json.dumps(body | {"stream": True, "ignore_eos": True}), JSON_HEADERS
    )
    response = stalled.getresponse()
    assert server.generate("x", small_adapter)
    wait_until(lambda: "--max-unread-size" in server.log, "the stream is given up")
    wait_until(lambda: not server.adapter(small_adapter)["running"], "its sequences are freed")

    *tokens, error, done = response.read().decode().split("\n\n")[:-1]
    assert 0 < len(tokens) < 32 * 4000 and done == "data: [DONE]"
    assert "--max-unread-size" in json.loads(error.removeprefix("data: "))["error"]["message"]


def test_a_stream_that_is_read_may_exceed_max_unread_size(server):
    with server.stream("x", max_new_tokens=1000) as events:
        events = list(events)
    assert len(events) == 1000 and len(json.dumps(events)) > 64 << 10
