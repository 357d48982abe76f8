"""Runs the stages of `make verify-gpu`, and exits with 1 unless every required part has passed."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import bundle, process
from benchmarks.gpu.bundle import ROOT
from benchmarks.gpu.report import Outcome, Report
from benchmarks.gpu.stages import SERVER_BENCHMARKS, STAGES, Context, Part, machine_part


def main() -> int:
    arguments, extra_arguments = parse_arguments()
    # In a script's background job SIGINT is ignored, and each part would inherit that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="verify-gpu-") as directory:
        scratch = Path(directory)
        with Report(arguments.report, scratch / "logs", bundle.commit()) as report:
            context = Context(
                report=report,
                is_tiny=arguments.tiny,
                tests=arguments.tests,
                models=arguments.models,
                benchmark_arguments=extra_arguments,
            )
            environment = _environment(arguments.tiny, scratch)
            try:
                if arguments.bundle:
                    environment |= bundle.unpack(arguments.bundle, scratch, environment)
            except bundle.BundleError as error:
                report.add(Outcome(arguments.stages[0], "bundle", "failed", reason=str(error)))
            else:
                for stage in arguments.stages:
                    run_stage(stage, context, environment, 60 * arguments.minutes)
    print(f"\n{(arguments.report / 'report.md').read_text()}")
    return 0 if report.has_passed(arguments.stages) else 1


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="make verify-gpu ARGS=",
        epilog="Other arguments, such as --rounds, go to the benchmarks of stage 3.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--stages", nargs="+", type=int, choices=STAGES, default=list(STAGES))
    add("--report", type=Path, default=Path("gpu-report"), help="the directory for the report")
    add("--bundle", type=Path, help="takes packages and checkpoints from this directory")
    add("--minutes", type=float, default=8, help="the time limit of each stage")
    add("--tiny", action="store_true", help="rehearses without a GPU, in Triton's interpreter")
    add("-k", "--tests", help="selects the tests of stage 1, as pytest's -k does")
    add("--models", nargs="+", choices=SERVER_BENCHMARKS, help="the benchmarks of stage 3")
    arguments, others = parser.parse_known_args()
    if arguments.tests and 1 not in arguments.stages:
        parser.error("-k needs stage 1")
    if 3 not in arguments.stages and (others or arguments.models):
        parser.error(f"{' '.join(others) or '--models'} needs stage 3")
    return arguments, others


def run_stage(stage: int, context: Context, environment: dict[str, str], seconds: float) -> None:
    """Checks the machine, and then runs the stage's parts in turn, within `seconds` in all."""
    deadline = time.monotonic() + seconds - process.GRACE_SECONDS
    report = context.report
    report.forget(stage)

    def run(part: Part) -> Outcome:
        seconds_left = deadline - time.monotonic()
        if seconds_left <= part.min_share * seconds:
            outcome = Outcome(stage, part.name, "skipped", reason="the stage has too little time")
        else:
            print(f"Stage {stage}: {part.name}", flush=True)
            limit = min(part.max_share * seconds, seconds_left)
            outcome = process.run_part(stage, part, environment, report.log_directory, limit)
        outcome.is_optional = part.is_optional
        report.add(outcome)
        return outcome

    is_usable = run(machine_part(context)).status == "passed"
    for part in STAGES[stage](context):
        if is_usable:
            run(part)
        else:
            report.add(Outcome(stage, part.name, "skipped", reason="the machine's check failed"))


def _environment(is_tiny: bool, scratch: Path) -> dict[str, str]:
    paths = [ROOT, ROOT / "integration-tests", ROOT / "server", os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "TRITON_INTERPRET": "1" if is_tiny else "0",
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(scratch),  # so that a part which is killed leaves no checkpoint behind
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles the bundle again
    return environment


if __name__ == "__main__":
    sys.exit(main())
