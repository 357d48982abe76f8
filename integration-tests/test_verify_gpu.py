"""Rehearses `make verify-gpu` in Triton's interpreter, and tests that it reports every failure."""

import json
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import psutil
import pytest
from benchmarks.gpu import bundle, process
from benchmarks.gpu.report import Outcome, Report
from benchmarks.gpu.stages import Part

from harness.gpu import assert_on_triton
from harness.server import isolated_environment, wait_until

ROOT = Path(__file__).parents[1]


def verify(directory, *arguments):
    """Runs the command, and returns its exit code, its parts by name and its Markdown."""
    flags = " ".join(map(str, ["--report", directory, *arguments]))
    command = ["make", "verify-gpu", f"ARGS={flags}"]
    code = subprocess.run(command, cwd=ROOT, env=isolated_environment(), check=False).returncode
    parts = json.loads((directory / "report.json").read_text())["parts"]
    return code, {part["part"]: part for part in parts}, (directory / "report.md").read_text()


@pytest.mark.slow
def test_every_stage_passes_in_the_interpreter(tmp_path):
    """The tests that stage 1 leaves out here run in `make test-all` by themselves."""
    pytest.importorskip("triton", reason="Triton is not installed")
    from benchmarks.gpu.candidates import CANDIDATES

    flags = ["--tiny", "--minutes", 30, "-k", "non_finite_router", "--models", "dense"]
    code, parts, markdown = verify(tmp_path, *flags)
    assert code == 0, markdown
    assert {part["status"] for part in parts.values()} == {"passed"}

    assert parts["default flags"]["results"]["passed"] == 1
    tests = parts["tests"]["results"]
    assert (tests["passed"], len(tests["skipped"])) == (4, 2)
    assert "Triton's interpreter cannot multiply bfloat16" in markdown

    verdicts = {name: check["verdict"] for name, check in parts["kernel checks"]["results"].items()}
    assert verdicts == dict.fromkeys(CANDIDATES, "right") | {"vllm": "unsupported"}
    *_, large_batch = parts["kernel timings"]["results"]["µs"].values()
    assert large_batch.keys() == {"today", "today-fp8", "scaled-mm"}

    figures = {result["workload"]: result["rounds"][0] for result in parts["dense"]["results"]}
    assert figures["uniform: 32"]["output tokens"] == 9
    assert figures["agreement"]["% of greedy tokens equal"] == 100
    assert "| 32 adapters, of base |" in markdown
    assert figures["grammar: one request"]["output tokens"] == 9
    assert figures["load from host"]["from host ms"] > 0
    with tarfile.open(tmp_path / "logs.tar.gz") as archive:
        assert b"kernels triton" in archive.extractfile("3-dense.log").read()


@pytest.mark.slow
def test_a_machine_without_a_gpu_fails_with_a_report(tmp_path):
    code, parts, markdown = verify(tmp_path, "--stages", 2)
    assert code != 0
    assert [part["status"] for part in parts.values()] == ["failed", "skipped", "skipped"]
    assert "sees no GPU" in markdown


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--stages 1 --exitfirst", "--exitfirst needs stage 3"),
        ("--stages 2 -k dense", "-k needs stage 1"),
        ("--stages 2 --models fp8", "--models needs stage 3"),
    ],
)
def test_an_argument_that_no_chosen_stage_reads_is_refused(flags, cause):
    command = [sys.executable, "-m", "benchmarks.gpu", *flags.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and cause in result.stderr


def test_a_server_on_the_cpu_is_noticed(server):
    for is_interpreted in (False, True):
        with pytest.raises(AssertionError, match="the server's device and kernels are"):
            assert_on_triton(server, is_interpreted)


@pytest.mark.slow
def test_a_wrong_kernel_fails_its_check(monkeypatch):
    pytest.importorskip("triton", reason="Triton is not installed")
    from benchmarks.gpu import kernels

    from lorabay.ops.gpu.lora import LoraLauncher

    monkeypatch.setattr(LoraLauncher, "expand", lambda self, out: None)
    assert kernels.check(kernels.TINY, "today").verdict == "wrong"


def test_a_part_past_its_limit_keeps_its_results_and_leaves_no_process(tmp_path, monkeypatch):
    script = (
        "import signal, subprocess, sys, time\n"
        "signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        "child = subprocess.Popen(['sleep', '600'])\n"
        "with open(sys.argv[1], 'w') as file: file.write(str(child.pid))\n"
        "print('still running', flush=True)\n"
        "time.sleep(600)"
    )

    def wait_for_output(child, timeout=None, wait=subprocess.Popen.wait):
        wait_until((tmp_path / "1-hang.log").read_text, "the part runs")
        return wait(child, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_for_output)
    monkeypatch.setattr(process, "GRACE_SECONDS", 0)
    outcome = process.run_part(1, Part("hang", ["-c", script]), {}, tmp_path, seconds=0)
    assert (outcome.status, outcome.reason) == ("timed out", "still running")

    def has_ended():
        try:
            return psutil.Process(outcome.results).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, "its child has ended")


def test_a_report_keeps_earlier_stages_only_of_the_same_commit_and_card(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")

    def stages_after(stage, commit, card):
        with Report(directory, tmp_path_factory.mktemp("run") / "logs", commit) as report:
            report.forget(stage)
            report.add(Outcome(stage, "machine", "passed", results={"card": card}))
        parts = json.loads((directory / "report.json").read_text())["parts"]
        return [part["stage"] for part in parts]

    assert stages_after(2, "a", "H100") == [2]
    assert stages_after(1, "a", "H100") == stages_after(1, "a", "H100") == [1, 2]
    assert stages_after(3, "a", "H200") == [3]
    assert stages_after(1, "b", "H200") == [1]


def test_a_bundle_that_is_cut_off_or_for_another_python_is_refused(tmp_path):
    def unpack(python):
        manifest = {"python": python, "wheels": ["a.whl"]}
        (tmp_path / bundle.MANIFEST).write_text(json.dumps(manifest))
        bundle.unpack(tmp_path, tmp_path / "scratch", {"PYTHONPATH": ""})

    with pytest.raises(bundle.BundleError, match=r"for Python 2\.7.*--python-version 3"):
        unpack("2.7")
    wheel = tmp_path / bundle.WHEELS / "a.whl"
    wheel.parent.mkdir()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("a.py", "a = 1")
    wheel.write_bytes(wheel.read_bytes()[:-20])
    with pytest.raises(bundle.BundleError, match="no whole bundle"):
        unpack(f"3.{sys.version_info.minor}")
