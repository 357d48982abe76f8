"""Output tokens per second on the three main workloads, in turns with the peers."""

from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

from benchmarks import peers
from benchmarks.llama_cpp import llama_cpp
from benchmarks.machine import Machine
from benchmarks.shared import (
    MB,
    Requests,
    Setup,
    Speed,
    in_turns,
    load,
    make_adapters,
    memory,
    ratio,
    serve,
    speed,
    warm,
)
from lorabay import _native


def run(setup: Setup) -> None:
    model, adapters = setup.model, make_adapters(setup.model, setup.folder, 32)
    workloads: dict[str, tuple[Requests, int]] = {
        "many": (adapters, 16),
        "base": ([None] * 32, 16),
        "single": ([adapters[1]] * 3, 1),
    }
    with ExitStack() as running:

        def start(**env: str) -> Any:
            server = running.enter_context(serve(model, "--adapter-dir", setup.folder, env=env))
            warm(server, adapters)
            return server

        server = start()
        info = server.http.get("/info").json()
        print(f"kernels: {info['kernels']}, {info['threads']} threads")
        load(server, *workloads["many"])
        print(f"memory after many: {memory(server) / MB:.0f} MB")
        contenders: dict[str, Speed] = {"lorabay": partial(speed, server)}
        if "avx2" in _native.instruction_sets()[1:]:
            contenders["lorabay, AVX2"] = partial(speed, start(LORABAY_KERNELS="avx2"))
        if setup.llama_server:
            peer = llama_cpp(setup.llama_server, model, adapters, info["threads"])
            contenders["llama.cpp"] = running.enter_context(peer).speed
        if setup.with_peft:
            contenders["PEFT"] = running.enter_context(peers.peft(model, adapters))

        machine = Machine()
        runs = {
            (name, contender): partial(measure, *workload)
            for name, workload in workloads.items()
            for contender, measure in contenders.items()
        }
        speeds = in_turns(setup.rounds, runs, machine.probe)

    print(machine)
    print(f"{'':<24}{'tokens/s':>10}{'lorabay is':>12}{'of limit':>10}  rounds")
    for (name, contender), figures in speeds.items():
        share = median(figures) / machine.limit(model, *workloads[name])
        print(
            f"{name:<8}{contender:<16}{median(figures):>10.1f}"
            f"{ratio(speeds[name, 'lorabay'], figures):>11.2f}x{share:>10.0%}  "
            + " ".join(f"{figure:.1f}" for figure in figures)
        )
    print(f"many keeps {ratio(speeds['many', 'lorabay'], speeds['base', 'lorabay']):.0%} of base")
