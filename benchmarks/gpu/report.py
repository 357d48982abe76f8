"""Keeps the outcome of each part, and rewrites the report's files whenever one is added."""

import json
import tarfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from benchmarks.gpu.markdown import render

_LOGS = "logs.tar.gz"


@dataclass
class Outcome:
    stage: int
    part: str
    status: Literal["passed", "failed", "timed out", "skipped"]
    seconds: int = 0
    reason: str = ""  # why it was skipped, or the end of its log
    results: Any = None
    is_optional: bool = False


class Report:
    """The files report.json, report.md and logs.tar.gz of one directory.

    It keeps the stages of earlier runs, but only those of the same commit on the same card."""

    def __init__(self, directory: Path, log_directory: Path, commit: str) -> None:
        self.log_directory = log_directory
        self.machine: dict[str, Any] = {}
        self._directory = directory
        self._commit = commit
        self._outcomes: list[Outcome] = []

    def __enter__(self) -> Self:
        self._directory.mkdir(parents=True, exist_ok=True)
        self.log_directory.mkdir()
        file = self._directory / "report.json"
        earlier = json.loads(file.read_text()) if file.exists() else {}
        if earlier.get("commit") == self._commit:
            self.machine = earlier["machine"]
            self._outcomes = [Outcome(**outcome) for outcome in earlier["parts"]]
            with tarfile.open(self._directory / _LOGS) as archive:
                archive.extractall(self.log_directory, filter="data")
        return self

    def __exit__(self, *_: object) -> None:
        self._write()  # after an interrupt, this saves the log of the part that was running

    def forget(self, stage: int) -> None:
        self._outcomes = [outcome for outcome in self._outcomes if outcome.stage != stage]
        for file in self.log_directory.glob(f"{stage}-*"):
            file.unlink()

    def add(self, outcome: Outcome) -> None:
        if outcome.part == "machine" and outcome.results:
            if outcome.results["card"] != self.machine.get("card"):
                for stage in {other.stage for other in self._outcomes} - {outcome.stage}:
                    self.forget(stage)
            self.machine = outcome.results
        self._outcomes.append(outcome)
        self._outcomes.sort(key=lambda outcome: outcome.stage)
        self._write()

    def results(self, part: str) -> Any:
        return next((outcome.results for outcome in self._outcomes if outcome.part == part), None)

    def has_passed(self, stages: Sequence[int]) -> bool:
        return all(
            outcome.status == "passed" or (outcome.is_optional and outcome.status != "failed")
            for outcome in self._outcomes
            if outcome.stage in stages
        )

    def _write(self) -> None:
        parts = [asdict(outcome) for outcome in self._outcomes]
        content = {"commit": self._commit, "machine": self.machine, "parts": parts}
        with tarfile.open(self._directory / _LOGS, "w:gz") as archive:
            for log in sorted(self.log_directory.glob("*.log")):
                archive.add(log, log.name)
        (self._directory / "report.json").write_text(json.dumps(content, indent=1))
        (self._directory / "report.md").write_text(render(content))
