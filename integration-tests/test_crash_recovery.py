"""Tests that no token is lost when a shard crashes or hangs, or the server shuts down."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import anthropic
import pytest

from harness.adapters import make_adapter
from harness.faults import POISON_SEED, Faults
from harness.reference import assert_same_output
from harness.server import concurrently, has_ended, response_of_stream, wait_until

PROMPT = "seven wizards pack boxes"
DIGITS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 400}
TOKENS = 400


@pytest.fixture(scope="module")
def adapter_dirs(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    names = ("pinned", "named", "loaded", "plain")
    return {name: make_adapter(llama, root / name) for name in names}


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


@pytest.fixture
def serve(launch, llama, faults):
    """`serve(*flags)` starts a server with `faults`. Short drafts keep its slow steps short."""

    def serve(*flags, **env):
        return launch(llama, "--speculative-tokens", 2, *flags, env=faults.environment | env)

    return serve


@pytest.fixture
def named_adapters(adapter_dirs):
    """The flags that name two adapters, and pin one of them."""
    names = (f"{name}={adapter_dirs[name]}" for name in ("pinned", "named"))
    return "--lora-modules", *names, "--preloaded-adapter-ids", "pinned"


@contextmanager
def surviving_streams(server, faults, requests):
    """Runs the block while the requests stream, then compares them with undisturbed runs."""
    requests = [{"max_new_tokens": TOKENS} | request for request in requests]
    expected = concurrently(lambda request: server.generate(PROMPT, **request), requests)
    with ExitStack() as connections:
        with faults.slow_steps():
            streams = [
                connections.enter_context(server.stream(PROMPT, **request)) for request in requests
            ]
            assert server.metric("vllm:num_requests_running") == len(requests)
            yield
        for stream, undisturbed in zip(streams, expected, strict=True):
            events = list(stream)
            assert_same_output(response_of_stream(events), undisturbed)
            assert events[-1]["generated_text"] == undisturbed["generated_text"]


def num_restarts(server):
    return server.metric("lorabay_shard_restarts_total")


def assert_cleaned_up(server, shards):
    assert all(map(has_ended, shards))
    assert not list(server.scratch.glob("lorabay-*"))


def test_a_shard_crash_loses_no_token(serve, faults, named_adapters, adapter_dirs):
    server = serve(*named_adapters)
    assert server.load("loaded", adapter_dirs["loaded"]).is_success
    plain = str(adapter_dirs["plain"])
    requests = [
        {},
        {"adapter": plain},
        {"adapter": "loaded", "do_sample": True, "seed": 1, "repetition_penalty": 1.3},
        {"merged_adapters": {"ids": [plain, "loaded"], "weights": [0.5, -1]}},
        {"response_format": {"type": "json_object", "schema": DIGITS}},
    ]
    with surviving_streams(server, faults, requests):
        server.shard().kill()
        wait_until(lambda: not server.is_healthy(), "/health fails")
        assert server.http.get("/live").status_code == 200
        # A request that arrives during the restart waits for it.
        late = server.generate(PROMPT, plain, decoder_input_details=True)
    assert_same_output(late, server.generate(PROMPT, plain))
    assert server.is_healthy()
    assert num_restarts(server) == 1

    def idle_states():
        return [server.adapter(name)["state"] for name in ("pinned", "named")]

    wait_until(lambda: idle_states() == ["resident", "host"], "the idle adapters are reloaded")
    assert len(list(server.scratch.glob("lorabay-*"))) == 1


@pytest.mark.slow
def test_a_request_that_keeps_crashing_the_shard_fails_alone(serve, faults, named_adapters):
    server = serve(*named_adapters, "--shard-timeout-s", 4, "--step-timeout-s", 6)
    faults.on_poison_request("hang", "stop", "raise")
    first = server.shard()
    with ThreadPoolExecutor() as pool:
        with surviving_streams(server, faults, [{}, {"adapter": "named"}]):
            poisoned = pool.submit(server.try_generate, PROMPT, do_sample=True, seed=POISON_SEED)
            wait_until(lambda: not server.is_healthy(), "/health fails")
        response = poisoned.result()
    assert response.status_code == 500
    assert "shards died" in response.json()["error"]
    assert num_restarts(server) == 3
    assert has_ended(first)
    assert "--step-timeout-s" in server.log
    assert "--shard-timeout-s" in server.log


@pytest.mark.slow
def test_a_crash_of_one_of_two_shards_restarts_both(serve, adapter_dirs, faults):
    two_shards = serve("--num-shard", 2, "--threads", 1, LORABAY_STEPS_IN_FLIGHT="2")
    first, second = two_shards.shards()
    requests = [
        {"adapter": adapter_id, "max_new_tokens": 150}
        for adapter_id in (None, adapter_dirs["plain"])
    ]
    with surviving_streams(two_shards, faults, requests):
        second.kill()
    assert has_ended(first)
    assert len(two_shards.shards()) == 2
    assert num_restarts(two_shards) == 1


@pytest.mark.slow
def test_restarts_back_off_and_are_bounded(serve, faults):
    server = serve("--max-restarts", 2)
    with faults.slow_steps(), server.stream(PROMPT, max_new_tokens=4000) as events:
        faults.prevent_starts()
        shard = server.shard()
        shard.kill()
        *_, last = events
    assert last["error"] == "the server is stopping"
    assert server.process.wait(60) == 1
    backoffs = re.findall(r"Restarting the shards in (\d+ s)", server.log)
    assert backoffs == ["0 s", "1 s"]
    assert "error: giving up, as --max-restarts is 2" in server.log
    assert_cleaned_up(server, [shard])


@pytest.mark.slow
def test_sigterm_refuses_new_requests_and_lets_open_ones_finish(serve, faults):
    server = serve("--shutdown-timeout-s", 300)
    shard = server.shard()
    with surviving_streams(server, faults, [{}]):
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not server.is_healthy(), "/health fails")
        for response in (server.try_generate(PROMPT), server.post("/v1/completions", prompt="x")):
            assert response.status_code == 503
            assert "stopping" in response.text
    assert server.process.wait(60) == 0
    assert_cleaned_up(server, [shard])


@pytest.mark.slow
def test_a_request_that_outlasts_the_shutdown_timeout_gets_an_error(serve, faults):
    server = serve("--shutdown-timeout-s", 0.5, "--max-total-tokens", 8192)
    shard = server.shard()
    messages = [{"role": "user", "content": PROMPT}]
    request = {"messages": messages, "max_tokens": 8000, "extra_body": {"ignore_eos": True}}
    with (
        faults.slow_steps(),
        server.anthropic.messages.stream(model="", **request) as message,
        server.stream(PROMPT, max_new_tokens=8000) as events,
    ):
        shard.suspend()
        server.process.send_signal(signal.SIGTERM)
        *_, last = events
        with pytest.raises(anthropic.APIStatusError, match=r"is stopping.*overloaded_error"):
            message.until_done()
    assert last["error"] == "the server is stopping"
    assert server.process.wait(60) == 0
    assert_cleaned_up(server, [shard])
