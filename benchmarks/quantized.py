"""A 1B model with integer weights beside llama.cpp's, and published formats beside `int4`."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.checkpoints import large_adapters, random_gptq, random_nvfp4
from benchmarks.llama_cpp import llama_cpp
from benchmarks.plot import draw
from benchmarks.shared import (
    PEER_WEIGHTS,
    VOCABULARY,
    Requests,
    Setup,
    Speed,
    in_turns,
    llama_1b,
    random_model,
    ratio,
    serve,
    speed,
    warm,
)


def run(setup: Setup) -> None:
    model, adapters = _model_and_adapters(setup)
    contenders: dict[str, Speed] = {}
    against: dict[str, str] = {}
    with ExitStack() as running:
        for scheme, weights in PEER_WEIGHTS.items():
            server = _start(running, adapters, model, "--quantize", scheme)
            contenders[ours := f"lorabay, {scheme}"] = partial(speed, server)
            if setup.llama_server:
                threads = server.http.get("/info").json()["threads"]
                peer = llama_cpp(setup.llama_server, model, adapters, threads, weights)
                contenders[theirs := f"llama.cpp, {weights}"] = running.enter_context(peer).speed
                against[ours] = theirs
        medians = _compare(setup, adapters, contenders, against)
    if setup.plot:
        draw(medians, setup.plot)


def run_formats(setup: Setup) -> None:
    model, adapters = _model_and_adapters(setup)
    arguments = {
        "int4": (model, "--quantize", "int4"),
        "NF4": (model, "--quantize", "nf4"),  # which lies in memory as bitsandbytes' own files do
        "GPTQ": (random_gptq(model, setup.folder / "gptq"),),
        "NVFP4": (random_nvfp4(model, setup.folder / "nvfp4"),),
    }
    with ExitStack() as running:
        servers = {name: _start(running, adapters, *each) for name, each in arguments.items()}
        contenders: dict[str, Speed] = {n: partial(speed, each) for n, each in servers.items()}
        _compare(setup, adapters, contenders, dict.fromkeys(contenders, "int4"))


def _model_and_adapters(setup: Setup) -> tuple[Path, list[Path]]:
    model = random_model(config := llama_1b(VOCABULARY), setup.model, setup.folder / "model")
    return model, large_adapters(config, setup.folder / "adapters")


def _start(running: ExitStack, adapters: Sequence[Path], *arguments: Any) -> Any:
    server = running.enter_context(serve(*arguments, "--adapter-dir", adapters[0].parent))
    warm(server, adapters)
    return server


def _compare(
    setup: Setup,
    adapters: Sequence[Path],
    contenders: Mapping[str, Speed],
    against: Mapping[str, str],
) -> dict[tuple[str, str], float]:
    workloads: dict[str, tuple[Requests, int]] = {
        "many": (adapters, len(adapters)),
        "base": ([None] * len(adapters), len(adapters)),
        "single": ([adapters[1]], 1),
    }
    runs = {
        (name, contender): partial(measure, *workload)
        for name, workload in workloads.items()
        for contender, measure in contenders.items()
    }
    speeds = in_turns(setup.rounds, runs)
    print(f"{'':<26}{'tokens/s':>10}{'ratio':>8}  rounds")
    for (name, contender), figures in speeds.items():
        other = against.get(contender)
        times = f"{ratio(figures, speeds[name, other]):.2f}x" if other else ""
        rounds = " ".join(f"{figure:.1f}" for figure in figures)
        print(f"{name:<8}{contender:<18}{median(figures):>10.1f}{times:>8}  {rounds}")
    return {key: median(figures) for key, figures in speeds.items()}
