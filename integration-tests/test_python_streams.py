"""Tests the Python API's streams and timeouts."""

import asyncio
import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import lorabay
from harness.reference import TOLERANCE, load_peft, logprobs
from harness.server import TIMEOUT, isolated_environment, wait_until
from harness.weather import HERMES_CALL, QUESTION, TOOLS, script
from lorabay.client.api import responses

pytest_plugins = ["harness.parrot"]

LONG = {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture
def api(server):
    return lorabay.Client(server.url)


@contextmanager
def paused(server):
    assert server.post("/pause").is_success
    try:
        yield
    finally:
        assert server.post("/resume").is_success


def wait_for_requests(server, count):
    def has_count():
        base = server.status()["base"]
        return base["queued"] + base["running"] == count

    wait_until(has_count, f"the server has {count} requests")


@contextmanager
def mock_server(respond):
    """Yields a client of a server that answers with the bytes that `respond(body)` yields."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            for data in respond(body):
                self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield lorabay.Client(f"http://127.0.0.1:{mock.server_port}")
        finally:
            mock.shutdown()


OK = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"


@pytest.fixture(scope="module")
def events(server):
    """The events of a real stream: three tokens, the usage and `[DONE]`."""
    fields = {"max_tokens": 3, "ignore_eos": True, "return_token_ids": True, "stream": True}
    fields["stream_options"] = {"include_usage": True}
    content = server.post("/v1/completions", prompt="one", **fields).content
    return [event + b"\n\n" for event in content.split(b"\n\n") if event]


@pytest.mark.parametrize(("method", "prompt"), [("generate", "one"), ("chat", QUESTION)])
def test_a_stream_adds_up_to_the_whole_output_also_within_an_event_loop(
    api, llama, adapter, method, prompt
):
    path = adapter()
    options = {"n": 2, "seed": 1, "max_tokens": 6, "logprobs": True}

    async def notebook_cell():
        stream = getattr(api, method)(prompt, path, stream=True, **options)
        return [next(stream), *stream], stream.get_final_outputs()

    deltas, outputs = asyncio.run(notebook_cell())
    whole_outputs = getattr(api, method)(prompt, path, **options)
    reference = load_peft(llama, path)
    assert len(outputs) == 2
    for index, (output, whole) in enumerate(zip(outputs, whole_outputs, strict=True)):
        assert replace(output, logprobs=whole.logprobs) == whole
        assert output.usage.total_tokens == whole.usage.total_tokens
        parts = [delta for delta in deltas if delta.index == index]
        assert [delta.token_ids for delta in parts] == [[token] for token in whole.token_ids]
        assert "".join(delta.text for delta in parts) == whole.text
        assert parts[-1].finish_reason == whole.finish_reason
        expected = logprobs(reference, whole.prompt_token_ids + whole.token_ids)[-len(parts) :]
        assert (torch.tensor(output.logprobs) - expected).abs().max() < TOLERANCE


def test_a_chat_streams_its_reasoning_and_tool_calls(parrot, parrot_server):
    calls = HERMES_CALL + "\n" + HERMES_CALL.replace("Rome", "Oslo")
    options = script(parrot, f"<think>\nLet me look it up\n</think>\n\nWait.{calls}")
    options |= {"adapter": options.pop("model"), "tools": TOOLS}
    api = lorabay.Client(parrot_server.url)
    stream = api.chat(QUESTION, stream=True, **options)
    deltas = list(stream)
    assert "".join(delta.reasoning for delta in deltas) == "Let me look it up"
    assert {part["index"] for delta in deltas for part in delta.tool_calls} == {0, 1}
    for output in stream.get_final_outputs() + api.chat(QUESTION, **options):
        assert (output.reasoning, output.text) == ("Let me look it up", "Wait.")
        assert output.finish_reason == "tool_calls"
        assert [(call["type"], call["function"]) for call in output.tool_calls] == [
            ("function", {"name": "weather", "arguments": f'{{"city": "{city}"}}'})
            for city in ("Rome", "Oslo")
        ]


@pytest.mark.parametrize("how", ["break", "close", "with", "drop"])
def test_a_stream_that_is_abandoned_cancels_its_request(api, server, how):
    stream = api.generate("x", stream=True, **LONG)
    with paused(server):
        wait_for_requests(server, 1)
        if how == "break":
            for _ in stream:
                break
        if how == "close":
            stream.close()
        if how == "with":
            with stream:
                pass
        if how == "drop":
            del stream
        wait_for_requests(server, 0)
    if how != "drop":
        with pytest.raises(lorabay.Error, match="closed before its end"):
            stream.get_final_outputs()


def test_an_unread_stream_does_not_keep_the_process_alive(events):
    has_exited = threading.Event()

    def respond(_):
        yield OK + events[0]
        has_exited.wait()

    program = "import lorabay, sys; s = lorabay.Client(sys.argv[1]).generate('x', stream=True)"
    with mock_server(respond) as api:
        try:
            run = subprocess.run(
                [sys.executable, "-c", program, api.url],
                env=isolated_environment(),
                capture_output=True,
                timeout=TIMEOUT,
            )
        finally:
            has_exited.set()
    assert (run.returncode, run.stderr) == (0, b"")


def test_a_stream_is_retried_and_yields_each_token_before_the_next_is_sent(events):
    has_yielded = threading.Semaphore(0)
    attempts = []
    first = json.loads(events[0].removeprefix(b"data:"))
    long_prompt = first["choices"][0]["prompt_token_ids"] = list(range(300_000))

    def respond(body):
        attempts.append(body)
        if len(attempts) == 1:
            yield b"HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\n\r\n"
            return
        yield OK + b": keep-alive\r\n\r\n"
        for event in [f"data: {json.dumps(first)}\r\n\r\n".encode(), *events[1:3]]:
            yield event
            assert has_yielded.acquire(timeout=TIMEOUT)
        yield from events[3:]

    with mock_server(respond) as api:
        stream = api.generate("x", stream=True)
        for _ in stream:
            has_yielded.release()
    [output] = stream.get_final_outputs()
    assert (output.prompt_token_ids, len(output.token_ids)) == (long_prompt, 3)


@pytest.mark.parametrize(
    ("head", "tail", "message"),
    [
        (OK, b'data: {"error": {"message": "it crashed"}}\n\ndata: [DONE]\n\n', "^it crashed$"),
        (OK, b"", "connection closed before"),
        (OK, b'data: {"id": "cmpl', "connection closed before"),
        (OK, b"data: <html>\n\n", "invalid chunk: <html>"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nfffff\r\n", b"", "no answer from"),
    ],
)
def test_a_stream_that_fails_midway_raises(events, head, tail, message):
    has_begun = threading.Event()

    def respond(_):
        yield head + events[0]
        has_begun.wait(TIMEOUT)
        yield tail

    with mock_server(respond) as api:
        stream = api.generate("x", stream=True)
        has_begun.set()
        assert next(stream).token_ids
        for finish in (list, lorabay.Stream.get_final_outputs):
            with pytest.raises(lorabay.Error, match=message):
                finish(stream)


def test_a_timeout_cancels_the_requests_of_a_call(api, server):
    impatient = lorabay.Client(server.url, timeout=0.1)
    with paused(server):
        for call in (
            lambda: impatient.generate(["x", "y"]),
            lambda: impatient.chat(QUESTION, stream=True),
            lambda: api.embed("x", timeout=0.1),
        ):
            with pytest.raises(TimeoutError, match=r"timed out after 0\.1 s") as caught:
                call()
            assert isinstance(caught.value, lorabay.Error)
            wait_for_requests(server, 0)
    instant = lorabay.Client(server.url, timeout=1e-9)
    with pytest.raises(TimeoutError):
        instant.usage()
    assert instant.generate("x", timeout=float("inf"))


@pytest.fixture
def expire(monkeypatch):
    """Returns a function that makes a running call's timeout of 1,000 s expire now."""
    expirations = []

    def timeout(seconds, original=asyncio.timeout):
        scope = original(seconds)
        if seconds and seconds > 100:  # aiohttp has shorter ones, for connecting.
            loop = asyncio.get_running_loop()
            expirations.append(lambda: loop.call_soon_threadsafe(scope.reschedule, 0))
        return scope

    monkeypatch.setattr(asyncio, "timeout", timeout)
    return lambda: expirations.pop()()


def test_a_timeout_cancels_a_stream_that_nobody_reads(api, server, expire):
    stream = api.generate("x", stream=True, timeout=1000, **LONG)
    with paused(server):
        wait_for_requests(server, 1)
        expire()
        wait_for_requests(server, 0)
    with pytest.raises(TimeoutError, match="after 1000 s"):
        list(stream)


def test_a_timeout_keeps_the_finished_outputs_with_return_exceptions(server, expire, monkeypatch):
    has_returned = threading.Event()

    def respond(body):
        if body["prompt"] == "slow":
            has_returned.wait(TIMEOUT)
        else:
            yield OK + server.post("/v1/completions", **body).content

    def read_and_expire(*arguments, original=responses.read_outputs):
        expire()
        return original(*arguments)

    monkeypatch.setattr(responses, "read_outputs", read_and_expire)
    with mock_server(respond) as api:
        results = api.generate(["slow", "fast"], n=2, timeout=1000, return_exceptions=True)
        has_returned.set()
    assert [isinstance(result, TimeoutError) for result in results] == [True, True, False, False]
    assert results[3].token_ids


def test_bad_timeouts_and_stream_options_raise_clear_errors(api):
    for timeout in (0, -1, float("nan"), "5", True, (3, 30)):
        for call in (lorabay.Client, lorabay.LLM, api.generate, api.embed):
            with pytest.raises((TypeError, ValueError), match="`timeout` must be"):
                call("x", timeout=timeout)
    with pytest.raises(ValueError, match="one prompt, not 2"):
        api.generate(["x", "y"], stream=True)
    with pytest.raises(ValueError, match="takes no `return_exceptions`"):
        api.generate("x", stream=True, return_exceptions=True)
    with pytest.raises(lorabay.Error, match="`prompt_logprobs` is not supported when streaming"):
        api.generate("x", stream=True, prompt_logprobs=True)
    with pytest.raises(lorabay.Error, match=r"^No adapter found for 'missing'"):
        api.generate("x", "missing", stream=True)
