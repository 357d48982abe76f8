"""Prints a Markdown table of what each server does with each adapter form.

Each adapter's verdict or error goes to standard error."""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

from transformers.utils import logging as transformers_logging

from benchmarks.compatibility.forms import ROWS, Adapter, make_adapters, prompts
from benchmarks.compatibility.servers import Contender, Crashed, LlamaCpp, Lorabay, Refused, Vllm
from lorabay.client.endpoint import Endpoint
from lorabay.client.verification.completions import Refusal, ServedModel
from lorabay.client.verification.reference import Reference, ReferenceOptions
from lorabay.client.verification.verify import Target, verify


def main() -> None:
    all_forms = [name for names in ROWS.values() for name in names]
    parser = argparse.ArgumentParser("python -m benchmarks.compatibility", description=__doc__)
    parser.add_argument("--llama-server", type=Path, help="build/bin/llama-server in its source")
    parser.add_argument("--vllm", type=Path, help="the vllm command, in its own environment")
    parser.add_argument("--forms", nargs="+", choices=all_forms, default=all_forms, metavar="FORM")
    parser.add_argument("--keep", type=Path, help="a new directory for the adapters and the logs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()

    contenders: list[Contender] = [Lorabay()]
    if arguments.llama_server:
        contenders.append(LlamaCpp(arguments.llama_server))
    if arguments.vllm:
        contenders.append(Vllm(arguments.vllm))
    with tempfile.TemporaryDirectory() as temporary:
        adapters = make_adapters((arguments.keep or Path(temporary)).absolute(), arguments.forms)
        columns = {contender.version(): _run(contender, adapters) for contender in contenders}
    print(_table(columns))


def _run(contender: Contender, adapters_by_model: dict[Path, list[Adapter]]) -> dict[str, str]:
    results = {}
    for model, adapters in adapters_by_model.items():
        try:
            with contender.serving(model):
                for adapter in adapters:
                    result, details = _check(contender, model, adapter)
                    results[adapter.name] = result
                    _log(contender, f"{adapter.name}: {result} ({details})")
        except (Refused, Crashed) as error:
            _log(contender, f"cannot go on with the model {model.name}: {error}")
            for adapter in adapters:
                results.setdefault(adapter.name, "not run")
    return results


def _check(contender: Contender, model: Path, adapter: Adapter) -> tuple[str, str]:
    """Returns an adapter's cell, and the figures or the error behind it."""
    reference = Reference(str(adapter.reference), str(model), ReferenceOptions())
    try:
        with contender.loaded(adapter) as url:
            target = Target(Endpoint(url), ServedModel(adapter.name), str(model))
            report = verify(reference, target, prompts(model))
    except Refused as refusal:
        return "refused", str(refusal)
    except Refusal as refusal:
        return "refused", f"at the request: {refusal}"
    figures = ("error", "tolerance", "effect", "applied_share")
    details = ", ".join(f"{name} {report[name] or 0:.3g}" for name in figures)
    return "too weak" if report["too_weak"] else report["verdict"], details


def _log(contender: Contender, text: str) -> None:
    print(f"{type(contender).__name__}: {text}", file=sys.stderr, flush=True)


def _table(columns: dict[str, dict[str, str]]) -> str:
    """Makes the table. A cell lists each result that any of its row's forms got."""
    lines = [["Form", *columns], ["---"] * (len(columns) + 1)]
    for title, names in ROWS.items():
        cells = [
            ", ".join(sorted({results[name] for name in names if name in results}))
            for results in columns.values()
        ]
        if any(cells):
            lines.append([title, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    main()
