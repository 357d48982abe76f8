"""`lorabay batch`."""

import json
import shutil
import signal
import subprocess

import pytest
from typer.testing import CliRunner

from harness.server import LORABAY, isolated_environment, lorabay, route, wait_until
from lorabay.cli import app


def line(id, **body):
    body = {"prompt": f"fox {id}", "temperature": 0, "ignore_eos": True} | body
    return json.dumps({"custom_id": id, "method": "POST", "url": "/v1/completions", "body": body})


def records(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def text(record):
    return record["response"]["body"]["choices"][0]["text"]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def test_a_job_starts_its_own_server_and_bad_lines_fail_alone(server, llama, adapter, files):
    (requests, output), a, b = files, str(adapter("a")), str(adapter("b"))
    lines = [line("slow", model=a, max_tokens=300), "{broken", "", line("quick", model=b)]
    lines += [line("unknown", model="mispelt"), "[]", line("streamed", stream=True), line("base")]
    requests.write_bytes("\n".join(lines).encode() + b"\n\xff\n")
    (scratch := output.parent / "tmp").mkdir()
    flags = ("--model-id", llama, "--adapter-dir", output.parent, "--max-concurrent-requests", 2)
    result = lorabay("batch", requests, "-o", output, *flags, env={"TMPDIR": str(scratch)})
    assert result.returncode == 3 and "3 succeeded and 5 failed" in result.stderr
    assert "8/8" in result.stderr and not list(scratch.glob("lorabay-*"))

    found = records(output)
    assert {record["base_model"] for record in found} == {str(llama)}
    assert [r["error"] and r["error"]["line"] for r in found] == [None, 2, None, 5, 6, 7, None, 9]
    assert (found[3]["custom_id"], found[3]["response"]["status_code"]) == ("unknown", 404)
    for record, request in ((found[0], lines[0]), (found[2], lines[3]), (found[6], lines[7])):
        assert text(record) == server.complete(**json.loads(request)["body"])["choices"][0]["text"]


def test_chat_lines_go_to_the_chat_route(server, adapter, files):
    (requests, output), messages = files, [{"role": "user", "content": "fox"}]
    body = {"model": str(adapter()), "messages": messages, "temperature": 0, "max_tokens": 8}
    routes = [{"url": "/v1/chat/completions"}, {}, {"url": "/v1/moderations"}]
    requests.write_text("\n".join([*(json.dumps({"body": body} | r) for r in routes), line("a")]))
    assert lorabay("batch", requests, "-o", output, "--url", server.url).returncode == 3
    *chats, other, completion = records(output)
    expected = server.chat(**body)["choices"]
    assert [record["response"]["body"]["choices"] for record in chats] == [expected] * 2
    assert other["error"]["code"] == "invalid_line" and text(completion)


def test_a_file_as_people_save_it_gives_the_same_results(server, files):
    (requests, output), lines, results = files, [line(id) for id in "abc"], []
    reordered = [json.dumps(json.loads(line), sort_keys=True) for line in lines]
    for content in ("\n".join(lines), "\ufeff" + "\r\n \r\n".join(reordered) + "\r\n\r\n"):
        requests.write_bytes(content.encode())
        output.unlink(missing_ok=True)
        assert lorabay("batch", requests, "-o", output, "--url", server.url).returncode == 0
        results.append([(record["id"], text(record)) for record in records(output)])
    assert results[0] == results[1] and len(results[0]) == 3
    requests.write_text(lines[0], encoding="utf-16")
    assert "UTF-16" in lorabay("batch", requests, "-o", output, "--url", server.url).stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_job_resumes(server, hub, adapter, files, how):
    (requests, output), ids = files, [f"line-{index}" for index in range(40)]
    release = hub.hold(held := hub.publish(f"acme/batch-{how.name}", adapter()))
    requests.write_text("\n".join(line(id, model=held if id == ids[20] else None) for id in ids))
    arguments = ["batch", requests, "-o", output, "--url", server.url]
    with subprocess.Popen([*LORABAY, *arguments], env=isolated_environment()) as job:
        wait_until(lambda: output.exists() and output.read_text().count("\n") == 20, "it is held")
        assert "another job" in lorabay(*arguments).stderr
        job.send_signal(how)
    release.set()
    before = records(output)
    output.write_bytes(output.read_bytes()[:-30])  # as a kill in mid-write would

    assert lorabay(*arguments).returncode == 0
    after = records(output)
    assert [record["custom_id"] for record in after] == ids and after[:19] == before[:19]
    assert not any(record["error"] for record in after)


def test_a_job_stops_while_the_hub_is_down_and_then_resumes(server, hub, adapter, files):
    (requests, output), remote = files, hub.publish("acme/batch-outage", adapter())
    hub.faults[remote] += [503] * 100
    requests.write_text("\n".join([line("base"), line("remote", model=remote), line("last")]))
    arguments = ["batch", requests, "-o", output, "--url", server.url]
    stopped = lorabay(*arguments, "--max-retries", 1)
    assert stopped.returncode == 1 and "retrying: " in stopped.stderr
    assert "error: line 2: " in stopped.stderr and len(records(output)) == 1
    hub.faults[remote].clear()
    assert "3 succeeded and 0 failed" in lorabay(*arguments).stderr


def test_another_jobs_output_is_left_alone(server, files):
    requests, output = files
    requests.write_text(line("first"))
    lorabay("batch", requests, "-o", output, "--url", server.url)
    finished = output.read_text()
    requests.write_text(line("changed"))
    for target in (output, requests):
        result = lorabay("batch", requests, "-o", target, "--url", server.url)
        assert result.returncode == 1 and "not a result of this job" in result.stderr
    assert (output.read_text(), requests.read_text()) == (finished, line("changed"))


def test_one_merge_serves_the_whole_job(server, adapter, files):
    (requests, output), ids = files, [str(adapter("a")), str(adapter("b"))]
    requests.write_text(line("merged"))
    command = ("batch", requests, "-o", output, "--url", server.url, "--lora-adapters")
    unequal = lorabay(*command, ids[0], adapter("c", r=4))
    assert unequal.returncode == 1 and "has rank 4" in unequal.stderr and not records(output)
    assert lorabay(*command, *ids).returncode == 0
    direct = server.complete("fox merged", lora_adapters=ids, ignore_eos=True)
    assert text(records(output)[0]) == direct["choices"][0]["text"]


def run_in_process(server, files):
    requests, output = map(str, files)
    arguments = ["batch", requests, "-o", output, "--url", server.url]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_job_resumes_only_on_the_version_that_it_began_with(server, adapter, files):
    requests, output = files
    assert server.upload("nightly", adapter("first", seed=1)).is_success
    requests.write_text(line("a", model="nightly"))
    assert run_in_process(server, files).exit_code == 0
    before = output.read_text()

    version = server.upload("nightly", adapter("second", seed=2)).json()["version"]
    requests.write_text(
        "\n".join([line("a", model="nightly"), line("b"), line("c", model="nightly")])
    )
    refused = run_in_process(server, files)
    assert refused.exit_code == 1 and "adapter 'nightly' has changed" in refused.output
    assert output.read_text() == before

    assert server.activate("nightly", version - 1).is_success
    assert run_in_process(server, files).exit_code == 0 and len(records(output)) == 3
    assert server.http.delete(route("nightly")).is_success
    assert run_in_process(server, files).exit_code == 0


@pytest.mark.parametrize("change", ["weights", "template", "member of a merge"])
def test_new_files_under_an_adapters_path_are_noticed(server, adapter, files, change):
    requests, _ = files
    folder, other = adapter("own", seed=1), adapter("other", seed=2)
    is_merge = change == "member of a merge"
    body = {"lora_adapters": [str(folder), str(other)]} if is_merge else {"model": str(folder)}
    requests.write_text(line("a", **body))
    assert [run_in_process(server, files).exit_code for _ in range(2)] == [0, 0]
    if change == "template":
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    else:
        shutil.copy(other / "adapter_model.safetensors", folder)
    refused = run_in_process(server, files)
    assert refused.exit_code == 1 and "has changed" in refused.output


def test_a_record_has_the_digest_of_the_base_models_files(server, llama, files, tmp_path):
    from lorabay.shard.model_digest import model_digest

    requests, output = files
    requests.write_text(line("a"))
    assert run_in_process(server, files).exit_code == 0
    recorded = records(output)[0]["response"]["digests"]["model"]
    copy = shutil.copytree(llama, tmp_path / "copy")
    weights = copy / "model.safetensors"
    assert model_digest(copy, [weights]) == recorded

    content = weights.read_bytes()
    weights.write_bytes(content[:-8192] + bytes(8192))
    assert model_digest(copy, [weights]) != recorded
