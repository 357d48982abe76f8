"""Each limit on a request or a file: at it, just past it and far past it."""

import http.client
import json
import os
import shutil
import socket

import pytest

from harness.adapters import make_adapter
from harness.server import TIMEOUT, concurrently, lorabay, wait_until

MIB = 1 << 20
JSON = {"Content-Type": "application/json"}
MESSAGES = [{"role": "user", "content": "x"}]


@pytest.fixture(scope="module")
def server(start, llama):
    """It dies if refusing takes the memory or the time that serving would."""
    sizes = ("--max-adapter-size", "1MiB", "--max-adapter-config-size", "1MiB")
    with start(llama, *sizes, "--max-unread-size", "64KiB", "--max-total-tokens", 4096) as server:
        server.cap_memory_and_time()
        shard = server.shard()
        yield server
        assert server.generate("x") and server.shard() == shard


@pytest.fixture(scope="module")
def small(llama, tmp_path_factory):
    return str(make_adapter(llama, tmp_path_factory.mktemp("small"), r=1))


def nested(depth):
    return "[" * depth + "]" * depth


def padded(size):
    return json.dumps({"prompt": "x", "max_tokens": 1}).ljust(size).encode()


def schema(depth):
    return '{"type": "array", "items": ' * (depth - 1) + "{}" + "}" * (depth - 1)


COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SMALLEST_BODIES = {
    COMPLETIONS: {"prompt": "x", "max_tokens": 1},
    CHAT: {"messages": MESSAGES, "max_tokens": 1, "tool_choice": "none"},
    "/generate": {"inputs": "x"},
}
# Any token ends the output, so that the longest takes one step.
AT_ONCE = {"allowed_token_ids": [1], "stop_token_ids": [1]}
# The words by which LiteLLM and LangChain know the error.
CONTEXT = "This model's maximum context length is 4096 tokens"
# The flag, the limit, far past it, and the route and body for an amount.
LIMITS = {
    "depth": ("--max-json-depth", 64, 1_000_000, COMPLETIONS, lambda _: {"deep": "<deep>"}),
    "schema": ("--max-json-depth", 64, 50_000, COMPLETIONS, lambda n: {"guided_json": schema(n)}),
    "text": (CONTEXT, 4095, 2_000_000, COMPLETIONS, lambda n: {"prompt": "~" * n}),
    "ids": (CONTEXT, 4095, 600_000, COMPLETIONS, lambda n: {"prompt": [1] * n}),
    "output": (CONTEXT, 4095, 2**63, COMPLETIONS, lambda n: AT_ONCE | {"max_tokens": n}),
    "salt": ("cache_salt", 1024, 2_000_000, COMPLETIONS, lambda n: {"cache_salt": "x" * n}),
    "n": ("--max-n", 128, 2**63, COMPLETIONS, lambda n: {"n": n}),
    "best_of": ("--max-n", 128, 2**63, COMPLETIONS, lambda n: {"best_of": n}),
    "prompts": (
        *("--max-concurrent-requests", 1024, 400_000, COMPLETIONS),
        lambda n: {"prompt": ["x"] * n},
    ),
    "stops": ("--max-stop-sequences", 256, 400_000, COMPLETIONS, lambda n: {"stop": ["x"] * n}),
    "stop length": ("1024 bytes", 1024, 2_000_000, COMPLETIONS, lambda n: {"stop": "x" * n}),
    "native stops": (
        *("--max-stop-sequences", 4, 400_000, "/generate"),
        lambda n: {"parameters": {"max_new_tokens": 1, "stop": ["x"] * n}},
    ),
    "native best_of": (
        *("--max-best-of", 2, 2**63, "/generate"),
        lambda n: {"parameters": {"max_new_tokens": 1, "do_sample": True, "best_of": n}},
    ),
    "merge": (
        *("--max-merged-adapters", 32, 400_000, COMPLETIONS),
        lambda n: {"merged_adapters": {"ids": ["a"] * n}},
    ),
    "short merge": (
        *("--max-merged-adapters", 32, 400_000, COMPLETIONS),
        lambda n: {"lora_adapters": ["a"] * n},
    ),
    "stop ids": ("256 ids", 256, 600_000, COMPLETIONS, lambda n: {"stop_token_ids": [1] * n}),
    "listed ids": (
        *("1048576 ids", 2**20 // 128, 600_000, COMPLETIONS),
        lambda n: {"n": 128, "allowed_token_ids": [1] * n},
    ),
    "held alternatives": (
        *("unless it is streamed", 2**20 // (128 * 20), 4000, COMPLETIONS),
        lambda n: AT_ONCE | {"n": 128, "logprobs": 20, "max_tokens": n},
    ),
    "id": ("1024 bytes", 1024, 2_000_000, COMPLETIONS, lambda n: {"model": "a" * n}),
    "tools": (
        *("512", 512, 50_000, CHAT),
        lambda n: {"tools": [{"function": {"name": f"f{i}"}} for i in range(n)]},
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_request_is_served_up_to_the_limit_and_then_refused_by_name(server, small, name):
    flag, limit, far, route, fields = LIMITS[name]
    for id in ("a", "a" * 1024):
        server.load(id, small, load_inplace=True)

    def send(amount):
        body = SMALLEST_BODIES[route] | fields(amount)
        # Python cannot write JSON this deep.
        text = json.dumps(body).replace('"<deep>"', nested(amount - 1) if name == "depth" else "")
        return server.http.post(route, content=text, headers=JSON)

    assert send(limit).status_code == 200
    for reply in map(send, (limit + 1, far)):
        assert reply.status_code in (400, 422) and flag in reply.text and len(reply.text) < 500


def test_the_scores_of_a_prompt(server):
    def send(tokens):
        scored = {"echo": True, "logprobs": 15, "n": 16, "max_tokens": 1}
        return server.post(COMPLETIONS, prompt=[1] * tokens, **scored)

    assert send(2**19 // (16 * 16)).status_code == 200
    assert all("limit is 524288" in send(tokens).text for tokens in (2049, 4000))


def test_without_max_tokens_a_reply_keeps_to_the_alternatives_that_may_be_held(server):
    scored = {"n": 128, "logprobs": True, "top_logprobs": 20}
    assert len(server.chat(MESSAGES, **scored, **AT_ONCE)["choices"]) == 128


def test_replies_and_tokenising_share_a_budget_that_leaves_room_for_others(launch, llama):
    server = launch(llama, "--max-reply-memory", "4MiB", "--max-input-length", 2000)
    endless = {"logprobs": 20, "ignore_eos": True}
    alone = server.post(COMPLETIONS, prompt="x", max_tokens=2000, **endless)
    assert alone.status_code == 400 and "--max-reply-memory" in alone.text
    chat = server.chat(MESSAGES, **endless | {"logprobs": True, "top_logprobs": 20})
    fitting = chat["usage"]["completion_tokens"]
    assert chat["choices"][0]["finish_reason"] == "length" and 100 < fitting < 2000

    large = (COMPLETIONS, endless | {"prompt": "x", "max_tokens": fitting})
    ordinary = (COMPLETIONS, {"prompt": "x", "max_tokens": 50, "ignore_eos": True})
    replies = concurrently(lambda job: server.post(job[0], **job[1]), [large, ordinary] * 8)
    refused = [reply for reply in replies[::2] if reply.status_code != 200]
    assert refused and all(r.status_code == 429 and "--max-reply-memory" in r.text for r in refused)
    assert all(reply.status_code == 200 for reply in replies[1::2])

    # What has a known size waits its turn, and all has been given back.
    scored = (COMPLETIONS, {"prompt": [1] * 200, "echo": True, "logprobs": 20, "max_tokens": 1})
    jobs = [scored, ("/tokenize", {"prompt": "x " * 5000})] * 4
    assert all(concurrently(lambda job: server.post(job[0], **job[1]).is_success, jobs))
    assert server.post(large[0], **large[1]).status_code == 200
    assert "--max-input-length" in server.post(COMPLETIONS, prompt=[1] * 2001).text


def loop(count):
    return (
        f"{{% for _ in range({count}) %}}{{% for _ in range(1000) %}}{{% endfor %}}{{% endfor %}}x"
    )


def one_token(size):
    return json.dumps({"model": {"type": "BPE", "vocab": {"x": 0, "a" * size: 1}, "merges": []}})


# The file, the refusal, an amount within the limit and two past it, and the content for an amount.
FILES = {
    "template": (
        *("chat_template.jinja", "262144 bytes", (256 << 10, (256 << 10) + 1, MIB)),
        lambda n: "x{#".ljust(n - 2) + "#}",
    ),
    "instructions": ("chat_template.jinja", "fuel", (1500, 2600, 100_000), loop),
    "token": ("tokenizer.json", "limit is 4096", (4096, 4097, MIB - 100), one_token),
}


@pytest.mark.parametrize("name", FILES)
def test_what_an_adapters_file_may_hold(server, small, tmp_path, name):
    file, cause, amounts, content = FILES[name]

    def send(amount):
        folder = shutil.copytree(small, tmp_path / str(amount))
        (folder / file).write_text(content(amount))
        return server.post(CHAT, model=str(folder), messages=MESSAGES, max_tokens=1)

    within, *past = map(send, amounts)
    assert within.status_code == 200
    assert all(reply.status_code == 400 and cause in reply.text for reply in past)


@pytest.mark.parametrize("has_length", [True, False])
def test_the_size_of_a_body(server, has_length):
    def send(size):
        content = padded(size) if has_length else iter([padded(size)])
        return server.http.post(COMPLETIONS, content=content, headers=JSON)

    assert send(2 * MIB).status_code == 200
    refused = send(2 * MIB + 1)
    assert refused.status_code == 413 and "--max-body-size" in refused.text


def connect(server):
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=TIMEOUT)


def test_a_huge_body_is_refused_before_it_is_sent_and_may_still_be_sent(server):
    connection = connect(server)
    connection.request("POST", COMPLETIONS, headers=JSON | {"Content-Length": 1 << 40})
    assert connection.getresponse().status == 413
    connection = connect(server)
    connection.request("POST", COMPLETIONS, (b" " * MIB for _ in range(64)), JSON)
    assert connection.getresponse().status == 413


def test_a_batch_line_past_the_limit_fails_alone(server, tmp_path):
    requests, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [json.dumps({"body": {"prompt": "x" * size}}) for size in (1, 20 * MIB, 1)]
    requests.write_text("\n".join(lines))
    assert lorabay("batch", requests, "-o", output, "--url", server.url).returncode == 3
    records = map(json.loads, output.read_text().splitlines())
    assert [record["response"]["status_code"] for record in records] == [200, 413, 200]


def test_a_huge_prompt_can_be_truncated(server):
    def prompt(text):
        reply = server.complete(text, truncate_prompt_tokens=50, return_token_ids=True)
        return reply["choices"][0]["prompt_token_ids"]

    assert prompt("the lazy dog " * 150_000) == prompt("the lazy dog " * 100)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("adapter_model.safetensors", "--max-adapter-size"),
        ("adapter_config.json", "--max-adapter-config-size"),
    ],
)
def test_the_size_of_an_adapters_file(server, hub, adapter, name, flag):
    path = (folder := adapter()) / name
    content = path.read_bytes()
    if name.endswith(".json"):
        path.write_bytes(content.ljust(MIB))
    else:  # whose header may end in spaces
        end = 8 + int.from_bytes(content[:8], "little")
        header = content[8:end] + b" " * (MIB - len(content))
        path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    assert server.load(f"largest {name}", folder).is_success

    os.truncate(path, MIB + 1)
    id = hub.publish(f"acme/large-{name}", folder)
    replies = [server.load("large", id), server.load("large", folder)]
    os.truncate(path, 100 << 30)  # without blocks
    for reply in (*replies, server.load("large", folder)):
        assert reply.status_code == 400 and flag in reply.text
    assert not hub.downloads[id, name]
    path.unlink()


def test_a_client_that_stops_reading_is_cut_off_and_holds_nothing(server, small):
    body = {"model": small, "prompt": "x", "n": 32, "max_tokens": 4000, "logprobs": 20}
    stalled = connect(server)
    stalled.connect()
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    stalled.request(
        "POST", COMPLETIONS, json.dumps(body | {"stream": True, "ignore_eos": True}), JSON
    )
    response = stalled.getresponse()
    assert server.generate("x", small)
    wait_until(lambda: "--max-unread-size" in server.log, "the stream is given up")
    wait_until(lambda: not server.adapter(small)["running"], "its outputs are released")

    *tokens, error, done = response.read().decode().split("\n\n")[:-1]
    assert 0 < len(tokens) < 32 * 4000 and done == "data: [DONE]"
    assert "--max-unread-size" in json.loads(error.removeprefix("data: "))["error"]["message"]


def test_a_client_that_reads_may_take_more_than_that(server):
    with server.stream("x", max_new_tokens=1000) as events:
        events = list(events)
    assert len(events) == 1000 and len(json.dumps(events)) > 64 << 10
