"""Lists the parts of each stage. A stage needs nothing from another, so each can run alone."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.gpu.report import Report

# The entries of table.py, without their "gpu-". Those after the first run while time is left.
SERVER_BENCHMARKS = ("dense", "4-bit", "fp8", "experts", "catalog", "peft", "small")
_MIN_GIB_FOR_8B = 70  # which holds two servers
_GIB_PER_TEST_PROCESS = 4
_WHOLE_CARD_TEST = "test_default_flags"
_TEST_PATHS = ("integration-tests/test_gpu.py", "server/tests/backends")


@dataclass(frozen=True, kw_only=True)
class Context:
    """Holds the command line's choices, and the report of the parts that have run."""

    report: Report
    is_tiny: bool
    tests: str | None
    models: Sequence[str] | None
    benchmark_arguments: Sequence[str]

    @property
    def tiny_flag(self) -> list[str]:
        return ["--tiny"] if self.is_tiny else []


def _read_json(file: Path) -> Any:
    return json.loads(file.read_text())


@dataclass(frozen=True)
class Part:
    """One Python process. The file for its results follows its arguments."""

    name: str
    arguments: Sequence[str]
    read_results: Callable[[Path], Any] = _read_json
    # It gets at most this share of its stage's time, and is skipped unless that much is left.
    max_share: float = 1
    min_share: float = 0
    is_optional: bool = False  # whether the stage passes although this has run out of time


def machine_part(context: Context) -> Part:
    arguments = ["-m", "benchmarks.gpu.machine", *context.tiny_flag, "--json"]
    return Part("machine", arguments, max_share=1 / 4)


def _correctness(context: Context) -> Iterator[Part]:
    yield _tests("default flags", ["-k", _WHOLE_CARD_TEST, _TEST_PATHS[0]], max_share=2 / 5)

    machine = context.report.machine
    workers = min(machine.get("cores", 1), machine.get("memory GiB", 0) // _GIB_PER_TEST_PROCESS)
    selection = f"not {_WHOLE_CARD_TEST}" + (f" and ({context.tests})" if context.tests else "")
    in_parallel = ["--numprocesses", str(workers), "--dist", "worksteal"]
    yield _tests("tests", [*in_parallel, "-k", selection, *_TEST_PATHS])


def _kernels(context: Context) -> Iterator[Part]:
    command = ["-m", "benchmarks.gpu.kernels", *context.tiny_flag]
    yield Part("kernel checks", [*command, "check", "--json"], max_share=3 / 5)

    checks = context.report.results("kernel checks") or {}
    right = [name for name, check in checks.items() if check["verdict"] == "right"]
    yield Part("kernel timings", [*command, "time", *right, "--json"])


def _server(context: Context) -> Iterator[Part]:
    arguments = list(context.benchmark_arguments)
    if context.is_tiny:
        arguments += ["--interpret", "--rounds", "1"]

    is_small = context.report.machine.get("memory GiB", _MIN_GIB_FOR_8B) < _MIN_GIB_FOR_8B
    first, *others = context.models or (["small"] if is_small else SERVER_BENCHMARKS[:-1])
    yield Part(first, ["-m", "benchmarks", f"gpu-{first}", *arguments, "--json"])
    for name in others:
        command = ["-m", "benchmarks", f"gpu-{name}", *arguments, "--json"]
        yield Part(name, command, min_share=1 / 3, is_optional=not context.models)


def _tests(name: str, arguments: Sequence[str], max_share: float = 1) -> Part:
    pytest = ["-m", "pytest", "-m", "gpu", "--verbose", "-p", "no:cacheprovider", "--tb", "short"]
    return Part(name, [*pytest, *arguments, "--junit-xml"], _read_junit, max_share)


def _read_junit(file: Path) -> dict[str, Any]:
    """Counts the tests that passed, and gives the reason of each that failed or was skipped."""
    results: dict[str, Any] = {"passed": 0, "failed": {}, "skipped": {}}
    for case in ElementTree.parse(file).iter("testcase"):
        if "name" not in case.attrib:  # it was interrupted
            continue
        name = f"{case.attrib['classname'].rpartition('.')[2]}::{case.attrib['name']}"
        problems = [child for child in case if child.tag in ("failure", "error", "skipped")]
        for problem in problems:
            kind = "skipped" if problem.tag == "skipped" else "failed"
            results[kind][name] = problem.get("message", "")
        results["passed"] += not problems
    return results


# Each yields a part only once the one before it has been reported.
STAGES: dict[int, Callable[[Context], Iterator[Part]]] = {1: _correctness, 2: _kernels, 3: _server}
