"""Tests how `lorabay batch` retries and resumes, against a fake server."""

import asyncio
import json
import resource
import shutil
import subprocess
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from typer.testing import CliRunner

from harness.hub import LocalServer
from harness.server import LORABAY, TIMEOUT, isolated_environment
from lorabay.cli import app

# The first release wrote these files, whose records name no base model. Never regenerate them.
FORMAT_1 = Path(__file__).parent / "data" / "batch-format-1"
EXIT_FAILED_LINES = 3


class FakeServer(LocalServer):
    def __init__(self):
        super().__init__(Handler)
        self.info = {"model_id": "acme/modèle", "model_sha": "1a"}
        self.prompts = []
        self.digests = {}  # Extra response headers.
        # The faults of each prompt's next requests: a status, a (status, Retry-After) pair, "lost"
        # for no response, "cut" for a truncated one, or a function that returns one of those.
        self.faults = defaultdict(deque)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        info = self.server.owner.info
        self.respond(200 if info else 404, info or {})

    def do_POST(self):
        owner = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body.get("prompt")
        owner.prompts.append(prompt)
        fault = owner.faults[prompt].popleft() if owner.faults[prompt] else None
        match fault() if callable(fault) else fault:
            case None:
                model_id = owner.info.get("model_id", "").replace("è", "%C3%A8")
                self.respond(200, {"echo": prompt}, {"x-model-id": model_id} | owner.digests)
            case "cut":
                self.respond(200, {}, {"Content-Length": 100})
            case int(status):
                self.respond(status, {"error": {"message": f"fault {status}"}})
            case (status, retry_after):
                self.respond(status, {}, {"Retry-After": retry_after})

    def respond(self, status, body, headers=None):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):  # A job that stops abandons its other requests.
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class BatchJob:
    """Runs `lorabay batch` in this process. Its input starts as the prompts a, b and c."""

    def __init__(self, directory, server):
        self.requests = directory / "in.jsonl"
        self.output = directory / "out.jsonl"
        self.arguments = ["batch", str(self.requests), "-o", str(self.output), "--url", server.url]
        self._server = server
        self.write(*"abc")

    def write(self, *prompts):
        self.requests.write_text(
            "\n".join(json.dumps({"body": {"prompt": prompt}}) for prompt in prompts)
        )

    def run(self, *flags, status=0):
        self._server.prompts.clear()
        result = CliRunner().invoke(app, [*self.arguments, *flags], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    def records(self):
        return [json.loads(text) for text in self.output.read_text().splitlines()]

    def results(self):
        """Returns each line's echoed prompt, or the status that it failed with."""
        responses = [record["response"] for record in self.records()]
        return [response["body"].get("echo", response["status_code"]) for response in responses]


@pytest.fixture
def fake_server():
    with FakeServer() as server:
        yield server


@pytest.fixture
def batch(tmp_path, fake_server):
    return BatchJob(tmp_path, fake_server)


@pytest.fixture(autouse=True)
def backoffs(monkeypatch):
    """Records how long the job would sleep before each retry, and skips the wait."""

    async def sleep(seconds):
        backoffs.append(seconds)
        await asyncio.sleep(0.001)

    backoffs = []
    monkeypatch.setattr("lorabay.client.batch.server.sleep", sleep)
    return backoffs


def test_transient_errors_are_retried_with_exponential_backoff(batch, fake_server, backoffs):
    fake_server.faults["b"] += [503, "lost", "cut", 429, 502, 504, 408, 503]
    assert batch.run("--max-retries", "8", "--concurrency", "1").count("retrying: fault 503") == 1
    assert batch.results() == ["a", "b", "c"]
    assert backoffs == [0.5, 1, 2, 4, 8, 16, 30, 30]


def test_a_longer_retry_after_is_honoured(batch, fake_server, backoffs):
    tomorrow = formatdate(time.time() + 86400, usegmt=True)
    fake_server.faults["a"] += [(503, 120), (429, 0), (503, "soon"), (503, tomorrow)]
    batch.run("--concurrency", "1")
    assert backoffs[:3] == [120, 1, 2]
    assert 86400 - TIMEOUT < backoffs[3] <= 86400


@pytest.mark.parametrize(
    ("fault", "tries"), [(503, 7), (429, 7), ("lost", 7), (401, 1), (500, 1), (507, 1)]
)
def test_a_persistent_error_stops_the_job_and_a_rerun_resumes_it(batch, fake_server, fault, tries):
    fake_server.faults["b"] += [fault] * tries
    message = batch.run("--concurrency", "1", status=1)
    assert "error: line 2: " in message
    assert message.count("run the same command again") == 1
    assert batch.results() == ["a"]
    assert fake_server.prompts.count("b") == tries
    assert "3 succeeded and 0 failed" in batch.run()
    assert batch.results() == ["a", "b", "c"]
    assert "a" not in fake_server.prompts


def test_constant_429s_stop_the_job(batch, fake_server):
    for prompt in "abc":
        fake_server.faults[prompt] += [429] * 1000
    assert "fault 429" in batch.run("--max-retries", "2", status=1)
    assert batch.results() == []


def test_a_429_uses_no_retry_while_the_jobs_other_requests_are_running(batch, fake_server):
    has_waited = threading.Event()
    fake_server.faults["a"].append(lambda: None if has_waited.wait(TIMEOUT) else 500)
    fake_server.faults["b"] += [*[429] * 20, has_waited.set]
    batch.run("--max-retries", "1")
    assert batch.results() == ["a", "b", "c"]


def test_a_full_disk_leaves_whole_records_and_loses_none(batch, fake_server):
    def run(*flags):
        return subprocess.run(
            [*LORABAY, *batch.arguments, *flags],
            env=isolated_environment(PYTHONDONTWRITEBYTECODE="1"),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400, 400)),
            capture_output=True,
            text=True,
        )

    batch.write(*"ab")
    full = run()
    assert full.returncode == 1
    assert f"cannot write {batch.output}: File too large" in full.stderr
    assert batch.results() == ["a"]
    batch.write(*"abc")
    fake_server.faults["c"].append(404)
    batch.run(status=EXIT_FAILED_LINES)
    assert "cannot write" in run("--retry-failed").stderr
    assert batch.results() == ["a", "b", 404]
    batch.run("--retry-failed")
    assert batch.results() == ["a", "b", "c"]


def test_retry_failed_reruns_only_failed_and_missing_lines(batch, fake_server, tmp_path):
    batch.write("a", "b", "misspelt", "d")
    fake_server.faults.update(a=deque([404]), misspelt=deque([400]), d=deque([400, 400]))
    target = tmp_path / "target"
    target.touch(0o600)
    batch.output.symlink_to(target)
    batch.run(status=EXIT_FAILED_LINES)
    before = batch.records()
    assert "1 succeeded and 3 failed" in batch.run(status=EXIT_FAILED_LINES)
    assert not fake_server.prompts

    batch.write(*"abcde")
    assert "not a result of this job" in batch.run(status=1)
    assert "4 succeeded and 1 failed" in batch.run("--retry-failed", status=EXIT_FAILED_LINES)
    assert batch.results() == ["a", "b", "c", 400, "e"]
    assert batch.records()[1] == before[1]
    assert sorted(fake_server.prompts) == ["a", "c", "d", "e"]
    assert batch.output.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert not list(tmp_path.glob("*.retrying"))

    batch.write(*"aBcde")
    assert "line 2 of" in batch.run("--retry-failed", status=1)


@pytest.mark.parametrize("starts_afresh", [False, True])
def test_a_stopped_retry_resumes_unless_the_output_is_removed(batch, fake_server, starts_afresh):
    fake_server.faults.update(a=deque([404]), c=deque([404, 500]))
    batch.run(status=EXIT_FAILED_LINES)
    batch.run("--retry-failed", status=1)
    assert batch.results() == [404, "b", 404]
    if starts_afresh:
        batch.output.unlink()
        fake_server.faults["a"].append(404)
        batch.run(status=EXIT_FAILED_LINES)
    batch.run("--retry-failed")
    assert batch.results() == ["a", "b", "c"]
    assert fake_server.prompts == ["a" if starts_afresh else "c"]


@pytest.mark.parametrize("prompts", ["abc", "abcd"], ids=["finished", "unfinished"])
def test_a_job_does_not_resume_on_another_base_model(batch, fake_server, prompts):
    batch.run()
    assert {record["base_model"] for record in batch.records()} == {"acme/modèle@1a"}
    written = batch.output.read_bytes()
    info = fake_server.info
    batch.write(*prompts)
    for other_info in (info | {"model_id": "acme/other"}, info | {"model_sha": "2b"}, {}):
        fake_server.info = other_info
        assert "has results of acme/modèle@1a, but the server has" in batch.run(status=1)
        assert batch.output.read_bytes() == written
        assert not fake_server.prompts
    fake_server.info = info
    batch.run()
    assert batch.results() == list(prompts)


def test_a_job_stops_if_its_server_comes_back_with_another_model(batch, fake_server):
    fake_server.faults["b"] += ["lost", lambda: fake_server.info.update(model_id="acme/other")]
    assert "changed from acme/modèle to acme/other" in batch.run("--concurrency", "1", status=1)
    assert batch.results() == ["a"]


@pytest.mark.parametrize(
    ("change", "subject"),
    [
        ({"x-model-digest": "2"}, "the base model"),
        ({"x-adapter-digest": "1"}, "the adapter of line 2"),  # As with a new --adapter-id.
    ],
)
def test_a_job_stops_if_the_weights_change_while_it_runs(batch, fake_server, change, subject):
    fake_server.digests = {"x-model-digest": "1"}
    fake_server.faults["b"].append(lambda: fake_server.digests.update(change))
    assert f"{subject} has changed" in batch.run("--concurrency", "1", status=1)
    assert batch.results() == ["a"]


def test_an_older_record_of_an_upload_is_checked_by_the_version_in_its_body(batch, fake_server):
    batch.write("a")
    batch.run()
    [record] = batch.records()
    del record["response"]["digests"]
    record["response"]["body"] |= {"adapter_version": 1, "adapter_digest": "of an older release"}
    batch.output.write_text(json.dumps(record) + "\n")
    batch.write(*"ab")
    fake_server.digests = {"x-model-digest": "1", "x-adapter-digest": "2", "x-adapter-version": "2"}
    assert "has changed" in batch.run(status=1)
    fake_server.digests |= {"x-adapter-digest": "1", "x-adapter-version": "1"}
    batch.run()
    assert batch.results() == ["a", "b"]
    assert "adapter_version" not in batch.records()[1]["response"]["digests"]


def test_a_server_need_not_name_its_model(batch, fake_server):
    fake_server.info = {}
    batch.run()
    assert [record["base_model"] for record in batch.records()] == [None] * 3


def test_a_finished_job_needs_no_server(tmp_path, backoffs):
    with FakeServer() as server:
        batch = BatchJob(tmp_path, server)
        batch.run()
    assert "3 succeeded" in batch.run()
    assert not backoffs


@pytest.mark.parametrize(("name", "flags"), [("plain", ()), ("merged", ("--lora-adapters", *"ab"))])
def test_an_output_of_format_1_resumes_unchanged(batch, name, flags):
    shutil.copy(FORMAT_1 / f"{name}.in.jsonl", batch.requests)
    released = (FORMAT_1 / f"{name}.out.jsonl").read_bytes()
    batch.output.write_bytes(released)
    before = batch.records()
    with batch.requests.open("a") as file:
        file.write(json.dumps({"body": {"prompt": "new"}}))
    has_errors = any(record["error"] for record in before)
    batch.run(*flags, status=EXIT_FAILED_LINES if has_errors else 0)
    assert batch.output.read_bytes().startswith(released)
    [added] = batch.records()[len(before) :]
    assert added["response"]["body"] == {"echo": "new"}
    assert added["format_version"] == 1
    assert list(added) == [*before[0], "base_model"]


def test_a_503_recorded_in_format_1_can_be_retried(batch, fake_server):
    shutil.copy(FORMAT_1 / "plain.in.jsonl", batch.requests)
    shutil.copy(FORMAT_1 / "plain.out.jsonl", batch.output)
    before = batch.records()
    assert before[2]["response"]["status_code"] == 503
    assert "4 succeeded and 1 failed" in batch.run("--retry-failed", status=EXIT_FAILED_LINES)
    assert batch.records()[:2] == before[:2]
    assert sorted(fake_server.prompts) == ["outage", "unknown"]
