"""`lorabay batch` through outages and reruns, against a stand-in for the server."""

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

# Written by the first release, whose records name no base model. Never write them anew.
RELEASED = Path(__file__).parent / "data" / "batch-format-1"
FAILED_LINES = 3


class StandIn(LocalServer):
    def __init__(self):
        super().__init__(Handler)
        self.info = {"model_id": "acme/modèle", "model_sha": "1a"}
        self.prompts = []
        self.digests = {}  # more headers of its answers
        # By prompt, what its next requests meet: a status, one with its Retry-After, "lost", "cut",
        # or a function, which is called and gives one of those.
        self.faults = defaultdict(deque)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        info = self.server.owner.info
        self.reply(200 if info else 404, info or {})

    def do_POST(self):
        owner = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        owner.prompts.append(prompt := body.get("prompt"))
        fault = owner.faults[prompt].popleft() if owner.faults[prompt] else None
        match fault() if callable(fault) else fault:
            case None:
                model_id = owner.info.get("model_id", "").replace("è", "%C3%A8")
                self.reply(200, {"echo": prompt}, {"x-model-id": model_id} | owner.digests)
            case "cut":
                self.reply(200, {}, {"Content-Length": 100})
            case int(status):
                self.reply(status, {"error": {"message": f"fault {status}"}})
            case (status, retry_after):
                self.reply(status, {}, {"Retry-After": retry_after})

    def reply(self, status, body, headers=None):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):  # a job that stops abandons its other requests
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Batch:
    def __init__(self, folder, server):
        self.requests, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.arguments = ["batch", str(self.requests), "-o", str(self.output), "--url", server.url]
        self._server = server
        self.write(*"abc")

    def write(self, *prompts):
        self.requests.write_text("\n".join(json.dumps({"body": {"prompt": p}}) for p in prompts))

    def run(self, *flags, status=0):
        self._server.prompts.clear()
        result = CliRunner().invoke(app, [*self.arguments, *flags], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    def records(self):
        return [json.loads(text) for text in self.output.read_text().splitlines()]

    def results(self):
        """Each line's answer, or the status that it failed with."""
        responses = [record["response"] for record in self.records()]
        return [each["body"].get("echo", each["status_code"]) for each in responses]


@pytest.fixture
def stand_in():
    with StandIn() as server:
        yield server


@pytest.fixture
def batch(tmp_path, stand_in):
    return Batch(tmp_path, stand_in)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Lists the job's pauses, and cuts them short."""

    async def sleep(seconds):
        pauses.append(seconds)
        await asyncio.sleep(0.001)

    pauses = []
    monkeypatch.setattr("lorabay.client.batch.server.sleep", sleep)
    return pauses


def test_passing_failures_are_retried_after_growing_pauses(batch, stand_in, pauses):
    stand_in.faults["b"] += [503, "lost", "cut", 429, 502, 504, 408, 503]
    assert batch.run("--max-retries", "8", "--concurrency", "1").count("retrying: fault 503") == 1
    assert batch.results() == ["a", "b", "c"]
    assert pauses == [0.5, 1, 2, 4, 8, 16, 30, 30]


def test_a_longer_retry_after_is_honoured(batch, stand_in, pauses):
    tomorrow = formatdate(time.time() + 86400, usegmt=True)
    stand_in.faults["a"] += [(503, 120), (429, 0), (503, "soon"), (503, tomorrow)]
    batch.run("--concurrency", "1")
    assert pauses[:3] == [120, 1, 2] and 86400 - TIMEOUT < pauses[3] <= 86400


@pytest.mark.parametrize(
    ("fault", "tries"), [(503, 7), (429, 7), ("lost", 7), (401, 1), (500, 1), (507, 1)]
)
def test_a_lasting_failure_stops_the_job_which_then_resumes(batch, stand_in, fault, tries):
    stand_in.faults["b"] += [fault] * tries
    message = batch.run("--concurrency", "1", status=1)
    assert "error: line 2: " in message and message.count("run the same command again") == 1
    assert batch.results() == ["a"] and stand_in.prompts.count("b") == tries
    assert "3 succeeded and 0 failed" in batch.run()
    assert batch.results() == ["a", "b", "c"] and "a" not in stand_in.prompts


def test_a_flood_of_refusals_stops_the_job_too(batch, stand_in):
    for prompt in "abc":
        stand_in.faults[prompt] += [429] * 1000
    assert "fault 429" in batch.run("--max-retries", "2", status=1)
    assert batch.results() == []


def test_a_line_waits_for_as_long_as_the_jobs_other_requests_fill_the_server(batch, stand_in):
    has_waited = threading.Event()
    stand_in.faults["a"].append(lambda: None if has_waited.wait(TIMEOUT) else 500)
    stand_in.faults["b"] += [*[429] * 20, has_waited.set]
    batch.run("--max-retries", "1")
    assert batch.results() == ["a", "b", "c"]


def test_a_full_disk_leaves_whole_records_and_loses_none(batch, stand_in):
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
    assert full.returncode == 1 and f"cannot write {batch.output}: File too large" in full.stderr
    assert batch.results() == ["a"]
    batch.write(*"abc")
    stand_in.faults["c"].append(404)
    batch.run(status=FAILED_LINES)
    assert "cannot write" in run("--retry-failed").stderr and batch.results() == ["a", "b", 404]
    batch.run("--retry-failed")
    assert batch.results() == ["a", "b", "c"]


def test_only_failed_and_missing_lines_are_run_again(batch, stand_in, tmp_path):
    batch.write("a", "b", "misspelt", "d")
    stand_in.faults.update(a=deque([404]), misspelt=deque([400]), d=deque([400, 400]))
    (target := tmp_path / "target").touch(0o600)
    batch.output.symlink_to(target)
    batch.run(status=FAILED_LINES)
    before = batch.records()
    assert "1 succeeded and 3 failed" in batch.run(status=FAILED_LINES) and not stand_in.prompts

    batch.write(*"abcde")
    assert "not a result of this job" in batch.run(status=1)
    assert "4 succeeded and 1 failed" in batch.run("--retry-failed", status=FAILED_LINES)
    assert batch.results() == ["a", "b", "c", 400, "e"] and batch.records()[1] == before[1]
    assert sorted(stand_in.prompts) == ["a", "c", "d", "e"]
    assert batch.output.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert not list(tmp_path.glob("*.retrying"))

    batch.write(*"aBcde")
    assert "line 2 of" in batch.run("--retry-failed", status=1)


@pytest.mark.parametrize("starts_afresh", [False, True])
def test_a_stopped_retry_resumes_unless_the_output_is_removed(batch, stand_in, starts_afresh):
    stand_in.faults.update(a=deque([404]), c=deque([404, 500]))
    batch.run(status=FAILED_LINES)
    batch.run("--retry-failed", status=1)
    assert batch.results() == [404, "b", 404]
    if starts_afresh:
        batch.output.unlink()
        stand_in.faults["a"].append(404)
        batch.run(status=FAILED_LINES)
    batch.run("--retry-failed")
    assert batch.results() == ["a", "b", "c"]
    assert stand_in.prompts == ["a" if starts_afresh else "c"]


@pytest.mark.parametrize("prompts", ["abc", "abcd"], ids=["finished", "unfinished"])
def test_the_results_of_another_model_are_left_alone(batch, stand_in, prompts):
    batch.run()
    assert {record["base_model"] for record in batch.records()} == {"acme/modèle@1a"}
    written, info = batch.output.read_bytes(), stand_in.info
    batch.write(*prompts)
    for stand_in.info in (info | {"model_id": "acme/other"}, info | {"model_sha": "2b"}, {}):
        assert "has results of acme/modèle@1a, but the server has" in batch.run(status=1)
        assert batch.output.read_bytes() == written and not stand_in.prompts
    stand_in.info = info
    batch.run()
    assert batch.results() == list(prompts)


def test_a_job_stops_if_its_server_comes_back_with_another_model(batch, stand_in):
    stand_in.faults["b"] += ["lost", lambda: stand_in.info.update(model_id="acme/other")]
    assert "changed from acme/modèle to acme/other" in batch.run("--concurrency", "1", status=1)
    assert batch.results() == ["a"]


@pytest.mark.parametrize(
    ("change", "subject"),
    [
        ({"x-model-digest": "2"}, "the base model"),
        ({"x-adapter-digest": "1"}, "the adapter of line 2"),  # as with a new --adapter-id
    ],
)
def test_a_job_stops_if_the_weights_change_while_it_runs(batch, stand_in, change, subject):
    stand_in.digests = {"x-model-digest": "1"}
    stand_in.faults["b"].append(lambda: stand_in.digests.update(change))
    assert f"{subject} has changed" in batch.run("--concurrency", "1", status=1)
    assert batch.results() == ["a"]


def test_an_older_record_of_an_upload_is_checked_by_the_digest_in_its_body(batch, stand_in):
    batch.write("a")
    batch.run()
    [record] = batch.records()
    del record["response"]["digests"]
    record["response"]["body"]["adapter_digest"] = "first"
    batch.output.write_text(json.dumps(record) + "\n")
    batch.write(*"ab")
    stand_in.digests = {"x-model-digest": "1", "x-adapter-digest": "second"}
    assert "has changed" in batch.run(status=1)
    stand_in.digests["x-adapter-digest"] = "first"
    batch.run()
    assert batch.results() == ["a", "b"]


def test_a_server_need_not_name_its_model(batch, stand_in):
    stand_in.info = {}
    batch.run()
    assert [record["base_model"] for record in batch.records()] == [None] * 3


def test_a_finished_job_needs_no_server(tmp_path, pauses):
    with StandIn() as server:
        (batch := Batch(tmp_path, server)).run()
    assert "3 succeeded" in batch.run() and not pauses


@pytest.mark.parametrize(("name", "flags"), [("plain", ()), ("merged", ("--lora-adapters", *"ab"))])
def test_an_output_of_the_first_release_resumes_whole(batch, name, flags):
    shutil.copy(RELEASED / f"{name}.in.jsonl", batch.requests)
    released = (RELEASED / f"{name}.out.jsonl").read_bytes()
    batch.output.write_bytes(released)
    before = batch.records()
    with batch.requests.open("a") as file:
        file.write(json.dumps({"body": {"prompt": "new"}}))
    batch.run(*flags, status=FAILED_LINES if any(each["error"] for each in before) else 0)
    assert batch.output.read_bytes().startswith(released)
    [added] = batch.records()[len(before) :]
    assert added["response"]["body"] == {"echo": "new"} and added["format_version"] == 1
    assert list(added) == [*before[0], "base_model"]


def test_an_outage_that_the_first_release_recorded_can_be_retried(batch, stand_in):
    shutil.copy(RELEASED / "plain.in.jsonl", batch.requests)
    shutil.copy(RELEASED / "plain.out.jsonl", batch.output)
    before = batch.records()
    assert before[2]["response"]["status_code"] == 503
    assert "4 succeeded and 1 failed" in batch.run("--retry-failed", status=FAILED_LINES)
    assert batch.records()[:2] == before[:2]
    assert sorted(stand_in.prompts) == ["outage", "unknown"]
