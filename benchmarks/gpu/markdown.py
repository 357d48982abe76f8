"""Renders the content of report.json as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.report import Result, format_results, median_ratio

# For an 8B model on an H100 or an H200, in percent.
_TARGET_OF_LIMIT = 85
_TARGETS_OF_BASE = {"uniform: 8": 94, "uniform: 32": 90}
_MAX_MESSAGE = 200


def render(report: dict[str, Any]) -> str:
    parts = report["parts"]
    summary = [[part["stage"], part["part"], part["status"], part["seconds"]] for part in parts]
    blocks = [
        "# lorabay on a GPU",
        _table(["Commit", report["commit"]], report["machine"].items()),
        _table(["Stage", "Part", "Status", "Seconds"], summary),
    ]
    for part in parts:
        details = _results(part["part"], part["results"]) if part["results"] else []
        if part["reason"]:
            details.append(_verbatim(part["reason"]))
        if details:
            blocks += [f"## Stage {part['stage']}, {part['part']}: {part['status']}", *details]
    return "\n\n".join(blocks) + "\n"


def _results(part: str, results: Any) -> list[str]:
    match part:
        case "machine":
            return []
        case "default flags" | "tests":
            return _tests(results)
        case "kernel checks":
            header = ["Kernels", "Verdict", "Error against float64", "Detail"]
            rows = [[name, *check.values()] for name, check in results.items()]
            return [_table(header, rows)]
        case "kernel timings":
            return _timings(results)
    figures = [Result(**result) for result in results]
    targets = [_targets(figures)] if part == "dense" else []
    return [*targets, _verbatim(format_results(figures))]


def _tests(results: dict[str, Any]) -> list[str]:
    failed = results["failed"]
    skipped = results["skipped"]
    blocks = [f"{results['passed']} passed, {len(failed)} failed and {len(skipped)} were skipped."]
    for title, tests in {"Failed": failed, "Skipped": skipped}.items():
        if tests:
            blocks.append(_table([title, "Reason"], tests.items()))
    return blocks


def _timings(results: dict[str, Any]) -> list[str]:
    by_case = results["µs"]
    names = list(dict.fromkeys(name for timings in by_case.values() for name in timings))
    rows = []
    for case, timings in by_case.items():
        cells = {name: "{median:.1f} ± {spread:.1f}".format(**x) for name, x in timings.items()}
        rows.append([case, *(cells.get(name, "") for name in names)])
    blocks = [
        "Each figure is the median µs of one layer, and half the range of its repeats.",
        _table(["Batch", *names], rows),
    ]
    if failed := results.get("failed"):
        blocks.append(_table(["Could not be timed", "Reason"], failed.items()))
    return blocks


def _targets(figures: Sequence[Result]) -> str:
    by_workload = {result.workload: result for result in figures}
    rows: list[tuple[str, float, int]] = []
    if base := by_workload.get("uniform: base"):
        rows.append(("base, of the card's limit", base.summary("% of limit"), _TARGET_OF_LIMIT))
        for workload, target in _TARGETS_OF_BASE.items():
            if result := by_workload.get(workload):
                name = f"{workload.split()[-1]} adapters, of base"
                rows.append((name, 100 * median_ratio(result, base), target))
    judged = [
        [name, f"{share:.1f}%", f"{target}%", "met" if share >= target else "missed"]
        for name, share, target in rows
    ]
    return _table(["Throughput", "Measured", "Target on Hopper", ""], judged)


def _table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = [" ".join(str(cell).split())[:_MAX_MESSAGE].replace("|", "\\|") for cell in cells]
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def _verbatim(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())
