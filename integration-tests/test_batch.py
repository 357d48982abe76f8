"""Tests `lorabay batch` against a real server."""

import json
import shutil
import signal
import subprocess

import pytest
from typer.testing import CliRunner

from harness.server import LORABAY, isolated_environment, lorabay, route, wait_until
from lorabay.cli import app
from lorabay.shard.model_digest import model_digest


def request_line(custom_id, **body):
    body = {"prompt": f"fox {custom_id}", "temperature": 0, "ignore_eos": True} | body
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}
    return json.dumps(request)


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def completion_text(record):
    return record["response"]["body"]["choices"][0]["text"]


@pytest.fixture
def files(tmp_path):
    """The paths of a job's input and output."""
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


@pytest.mark.slow
def test_a_job_starts_its_own_server_and_bad_lines_fail_alone(server, llama, adapter, files):
    requests, output = files
    lines = [
        request_line("slow", model=str(adapter("a")), max_tokens=300),
        "{broken",
        "",
        request_line("quick", model=str(adapter("b"))),
        request_line("unknown", model="mispelt"),
        "[]",
        request_line("streamed", stream=True),
        request_line("base"),
    ]
    requests.write_bytes("\n".join(lines).encode() + b"\n\xff\n")
    scratch = output.parent / "tmp"
    scratch.mkdir()
    flags = ("--model-id", llama, "--adapter-dir", output.parent, "--max-concurrent-requests", 2)
    result = lorabay("batch", requests, "-o", output, *flags, env={"TMPDIR": str(scratch)})
    assert result.returncode == 3
    assert "3 succeeded and 5 failed" in result.stderr
    assert "8/8" in result.stderr
    assert not list(scratch.glob("lorabay-*"))

    records = read_records(output)
    assert {record["base_model"] for record in records} == {str(llama)}
    error_lines = [record["error"] and record["error"]["line"] for record in records]
    assert error_lines == [None, 2, None, 5, 6, 7, None, 9]
    assert records[3]["custom_id"] == "unknown"
    assert records[3]["response"]["status_code"] == 404
    for record, line in ((records[0], lines[0]), (records[2], lines[3]), (records[6], lines[7])):
        direct = server.complete(**json.loads(line)["body"])
        assert completion_text(record) == direct["choices"][0]["text"]


def test_chat_lines_go_to_the_chat_route(server, adapter, files):
    requests, output = files
    messages = [{"role": "user", "content": "fox"}]
    body = {"model": str(adapter()), "messages": messages, "temperature": 0, "max_tokens": 8}
    routes = [{"url": "/v1/chat/completions"}, {}, {"url": "/v1/moderations"}]
    lines = [json.dumps({"body": body} | url_field) for url_field in routes]
    requests.write_text("\n".join([*lines, request_line("a")]))
    assert lorabay("batch", requests, "-o", output, "--url", server.url).returncode == 3
    *chats, other, completion = read_records(output)
    expected = server.chat(**body)["choices"]
    assert [record["response"]["body"]["choices"] for record in chats] == [expected] * 2
    assert other["error"]["code"] == "invalid_line"
    assert completion_text(completion)


def test_a_bom_crlf_and_key_order_in_the_input_do_not_change_the_results(server, files):
    requests, output = files
    lines = [request_line(custom_id) for custom_id in "abc"]
    results = []
    reordered = [json.dumps(json.loads(line), sort_keys=True) for line in lines]
    for content in ("\n".join(lines), "\ufeff" + "\r\n \r\n".join(reordered) + "\r\n\r\n"):
        requests.write_bytes(content.encode())
        output.unlink(missing_ok=True)
        assert lorabay("batch", requests, "-o", output, "--url", server.url).returncode == 0
        results.append([(record["id"], completion_text(record)) for record in read_records(output)])
    assert results[0] == results[1]
    assert len(results[0]) == 3
    requests.write_text(lines[0], encoding="utf-16")
    assert "UTF-16" in lorabay("batch", requests, "-o", output, "--url", server.url).stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_job_resumes(server, hub, adapter, files, signal_number):
    requests, output = files
    ids = [f"line-{index}" for index in range(40)]
    held = hub.publish(f"acme/batch-{signal_number.name}", adapter())
    release = hub.hold(held)
    lines = [request_line(custom_id, model=None) for custom_id in ids]
    lines[20] = request_line(ids[20], model=held)
    requests.write_text("\n".join(lines))
    arguments = ["batch", requests, "-o", output, "--url", server.url]
    with subprocess.Popen([*LORABAY, *arguments], env=isolated_environment()) as job:
        wait_until(lambda: output.exists() and output.read_text().count("\n") == 20, "it is held")
        assert "another job" in lorabay(*arguments).stderr
        job.send_signal(signal_number)
    release.set()
    before = read_records(output)
    output.write_bytes(output.read_bytes()[:-30])  # As if killed in the middle of a write.

    assert lorabay(*arguments).returncode == 0
    after = read_records(output)
    assert [record["custom_id"] for record in after] == ids
    assert after[:19] == before[:19]
    assert not any(record["error"] for record in after)


@pytest.mark.slow
def test_a_job_stops_while_the_hub_is_down_and_then_resumes(server, hub, adapter, files):
    requests, output = files
    remote = hub.publish("acme/batch-outage", adapter())
    hub.faults[remote] += [503] * 100
    requests.write_text(
        "\n".join(
            [request_line("base"), request_line("remote", model=remote), request_line("last")]
        )
    )
    arguments = ["batch", requests, "-o", output, "--url", server.url]
    stopped = lorabay(*arguments, "--max-retries", 1)
    assert stopped.returncode == 1
    assert "retrying: " in stopped.stderr
    assert "error: line 2: " in stopped.stderr
    assert len(read_records(output)) == 1
    hub.faults[remote].clear()
    assert "3 succeeded and 0 failed" in lorabay(*arguments).stderr


def test_the_output_of_another_job_is_not_overwritten(server, files):
    requests, output = files
    requests.write_text(request_line("first"))
    lorabay("batch", requests, "-o", output, "--url", server.url)
    finished = output.read_text()
    requests.write_text(request_line("changed"))
    for target in (output, requests):
        result = lorabay("batch", requests, "-o", target, "--url", server.url)
        assert result.returncode == 1
        assert "not a result of this job" in result.stderr
    assert (output.read_text(), requests.read_text()) == (finished, request_line("changed"))


def test_lora_adapters_applies_one_merge_to_every_line(server, adapter, files):
    requests, output = files
    ids = [str(adapter("a")), str(adapter("b"))]
    requests.write_text(request_line("merged"))
    command = ("batch", requests, "-o", output, "--url", server.url, "--lora-adapters")
    unequal = lorabay(*command, ids[0], adapter("c", r=4))
    assert unequal.returncode == 1
    assert "has rank 4" in unequal.stderr
    assert not read_records(output)
    assert lorabay(*command, *ids).returncode == 0
    direct = server.complete("fox merged", lora_adapters=ids, ignore_eos=True)
    assert completion_text(read_records(output)[0]) == direct["choices"][0]["text"]


def run_in_process(server, files):
    requests, output = map(str, files)
    arguments = ["batch", requests, "-o", output, "--url", server.url]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_job_resumes_only_with_the_adapter_version_that_it_started_with(server, adapter, files):
    requests, output = files
    assert server.upload("nightly", adapter("first", seed=1)).is_success
    requests.write_text(request_line("a", model="nightly"))
    assert run_in_process(server, files).exit_code == 0
    before = output.read_text()

    version = server.upload("nightly", adapter("second", seed=2)).json()["version"]
    requests.write_text(
        "\n".join(
            [
                request_line("a", model="nightly"),
                request_line("b"),
                request_line("c", model="nightly"),
            ]
        )
    )
    refused = run_in_process(server, files)
    assert refused.exit_code == 1
    assert "adapter 'nightly' has changed" in refused.output
    assert output.read_text() == before

    assert server.activate("nightly", version - 1).is_success
    assert run_in_process(server, files).exit_code == 0
    assert len(read_records(output)) == 3
    assert server.http.delete(route("nightly")).is_success
    assert run_in_process(server, files).exit_code == 0


@pytest.mark.parametrize("change", ["weights", "template", "member of a merge"])
def test_a_job_does_not_resume_after_an_adapters_files_change(server, adapter, files, change):
    requests, _ = files
    adapter_dir = adapter("changed", seed=1)
    other = adapter("other", seed=2)
    is_merge = change == "member of a merge"
    body = (
        {"lora_adapters": [str(adapter_dir), str(other)]}
        if is_merge
        else {"model": str(adapter_dir)}
    )
    requests.write_text(request_line("a", **body))
    assert [run_in_process(server, files).exit_code for _ in range(2)] == [0, 0]
    if change == "template":
        (adapter_dir / "chat_template.jinja").write_text("{{ messages[0].content }}")
    else:
        shutil.copy(other / "adapter_model.safetensors", adapter_dir)
    refused = run_in_process(server, files)
    assert refused.exit_code == 1
    assert "has changed" in refused.output


def test_a_record_has_the_digest_of_the_base_models_files(server, llama, files, tmp_path):
    requests, output = files
    requests.write_text(request_line("a"))
    assert run_in_process(server, files).exit_code == 0
    recorded = read_records(output)[0]["response"]["digests"]["model"]
    copy = shutil.copytree(llama, tmp_path / "copy")
    weights = copy / "model.safetensors"
    assert model_digest(copy, [weights]) == recorded

    content = weights.read_bytes()
    weights.write_bytes(content[:-8192] + bytes(8192))
    assert model_digest(copy, [weights]) != recorded
