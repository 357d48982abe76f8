"""Shards die and hang, the server is told to stop, and no token is lost."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from harness.adapters import make_adapter
from harness.faults import DEADLY_SEED, Faults
from harness.reference import assert_same_output
from harness.server import has_ended, wait_until

PROMPT = "seven wizards pack boxes"
DIGITS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 400}
TOKENS = 400


@pytest.fixture(scope="module")
def folders(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    names = ("pinned", "named", "loaded", "plain")
    return {name: make_adapter(llama, root / name) for name in names}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def fragile(start, llama, folders, faults):
    names = ("--lora-modules", *(f"{name}={folders[name]}" for name in ("pinned", "named")))
    flags = ("--preloaded-adapter-ids", "pinned", "--shard-timeout-s", 4, "--step-timeout-s", 6)
    with start(llama, *names, *flags, env=faults.environment) as server:
        yield server


@contextmanager
def undisturbed_streams(server, faults, jobs):
    """They are all running when the block begins, and afterwards must equal calm runs."""
    jobs = [{"max_new_tokens": TOKENS} | job for job in jobs]
    expected = [server.generate(PROMPT, **job) for job in jobs]
    with ExitStack() as connections:
        with faults.slow_steps():
            streams = [connections.enter_context(server.stream(PROMPT, **job)) for job in jobs]
            assert server.metric("vllm:num_requests_running") == len(jobs)
            yield
        for stream, calm in zip(streams, expected, strict=True):
            events = list(stream)
            assert_same_output({"details": {"tokens": [each["token"] for each in events]}}, calm)
            assert events[-1]["generated_text"] == calm["generated_text"]


def restarts(server):
    return server.metric("lorabay_shard_restarts_total")


def assert_nothing_is_left(server, shards):
    assert all(map(has_ended, shards)) and not list(server.scratch.glob("lorabay-*"))


def test_a_death_loses_no_token(fragile, faults, folders):
    assert fragile.load("loaded", folders["loaded"]).is_success
    before, plain = restarts(fragile), str(folders["plain"])
    jobs = [
        {},
        {"adapter": plain},
        {"adapter": "loaded", "do_sample": True, "seed": 1, "repetition_penalty": 1.3},
        {"merged_adapters": {"ids": [plain, "loaded"], "weights": [0.5, -1]}},
        {"response_format": {"type": "json_object", "schema": DIGITS}},
    ]
    with undisturbed_streams(fragile, faults, jobs):
        fragile.shard().kill()
        wait_until(lambda: not fragile.is_healthy(), "/health fails")
        # One that comes meanwhile waits.
        late = fragile.generate(PROMPT, plain, decoder_input_details=True)
    assert_same_output(late, fragile.generate(PROMPT, plain))
    assert fragile.is_healthy() and restarts(fragile) == before + 1
    wait_until(
        lambda: (
            [fragile.adapter(id)["state"] for id in ("pinned", "named")] == ["resident", "host"]
        ),
        "the idle ones are back unasked",
    )
    assert len(list(fragile.scratch.glob("lorabay-*"))) == 1


def test_a_request_that_hangs_stops_and_breaks_the_shard_fails_alone(fragile, faults):
    faults.doom("hang", "stop", "raise")
    before, first = restarts(fragile), fragile.shard()
    with ThreadPoolExecutor() as pool:
        with undisturbed_streams(fragile, faults, [{}, {"adapter": "named"}]):
            deadly = pool.submit(fragile.try_generate, PROMPT, do_sample=True, seed=DEADLY_SEED)
            wait_until(lambda: not fragile.is_healthy(), "/health fails")
        response = deadly.result()
    assert response.status_code == 500 and "shards died" in response.json()["error"]
    assert restarts(fragile) == before + 3 and has_ended(first)
    assert "--step-timeout-s" in fragile.log and "--shard-timeout-s" in fragile.log


def test_the_death_of_one_shard_of_two_hangs_nothing(launch, llama, folders, tmp_path):
    faults = Faults(tmp_path)
    env = faults.environment | {"LORABAY_STEPS_IN_FLIGHT": "2"}
    pair = launch(llama, "--num-shard", 2, "--threads", 1, env=env)
    first, second = pair.shards()
    jobs = [{"adapter": id, "max_new_tokens": 150} for id in (None, folders["plain"])]
    with undisturbed_streams(pair, faults, jobs):
        second.kill()
    assert has_ended(first) and len(pair.shards()) == 2 and restarts(pair) == 1


def test_restarts_back_off_and_are_bounded(launch, llama, tmp_path):
    faults = Faults(tmp_path)
    server = launch(llama, "--max-restarts", 2, env=faults.environment)
    with faults.slow_steps(), server.stream(PROMPT, max_new_tokens=4000) as events:
        faults.prevent_starts()
        (shard := server.shard()).kill()
        *_, last = events
    assert last["error"] == "the server is stopping" and server.process.wait(60) == 1
    pauses = [line.split(" in ")[1][:3] for line in server.log.splitlines() if "Restarting" in line]
    assert pauses == ["0 s", "1 s"] and "error: giving up, as --max-restarts is 2" in server.log
    assert_nothing_is_left(server, [shard])


def test_sigterm_refuses_new_requests_and_lets_open_ones_finish(launch, llama, tmp_path):
    faults = Faults(tmp_path)
    server = launch(llama, "--shutdown-timeout-s", 300, env=faults.environment)
    shard = server.shard()
    with undisturbed_streams(server, faults, [{}]):
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not server.is_healthy(), "/health fails")
        for response in (server.try_generate(PROMPT), server.post("/v1/completions", prompt="x")):
            assert response.status_code == 503 and "stopping" in response.text
    assert server.process.wait(60) == 0
    assert_nothing_is_left(server, [shard])


def test_what_outlasts_the_shutdown_timeout_is_told_so(launch, llama):
    server = launch(llama, "--shutdown-timeout-s", 0.5, "--max-total-tokens", 8192)
    shard = server.shard()
    with server.stream(PROMPT, max_new_tokens=8000) as events:
        shard.suspend()
        server.process.send_signal(signal.SIGTERM)
        *_, last = events
    assert last["error"] == "the server is stopping" and server.process.wait(60) == 0
    assert_nothing_is_left(server, [shard])
