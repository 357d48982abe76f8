"""Rehearses the benchmarks with --tiny, and checks what they served, but never how fast.

A server's start takes most of the time, so the workloads of many entries share one server here.
`make bench ARGS="--tiny --rounds 1"` rehearses every entry on its own servers.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from benchmarks import measures
from benchmarks.contenders import Contender, Lorabay
from benchmarks.report import Result, format_results
from benchmarks.runner import Benchmark, Options, run
from benchmarks.table import TABLE

from harness.models import SMOL

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
TINY = Options(rounds=1, is_tiny=True)
# With --tiny, a load has at most 6 requests of 8 output tokens.
LOAD_TOKENS = 6 * 8
SHARING_A_SERVER = ["variants", "serial", "chat", "judges", "zipf", "many-adapters"]
SHARING_A_SERVER += ["cold-load", "push", "prefix", "scoring", "idle"]


def entry(name):
    return next(benchmark for benchmark in TABLE if benchmark.name == name)


def figures_by_name(progress):
    *_, results = progress
    return {(result.workload, result.contender): result.rounds[0] for result in results}


def prepare_shared_server(lorabay):
    measures.install_probe(lorabay)
    entry("idle").contenders["10 names"].prepare(lorabay)
    measures.use_registry(lorabay)


def test_the_cpu_workloads_serve_what_they_describe(tmp_path):
    workloads = {}
    for benchmark in map(entry, SHARING_A_SERVER):
        for name, workload in (benchmark.workloads | benchmark.once).items():
            workloads[f"{benchmark.name}/{name}"] = workload
    del workloads["idle/crash"]  # it waits for every adapter, but only named ones are restored
    contenders = {"lorabay": Lorabay(prepare=prepare_shared_server)}
    *_, results = run(Benchmark("all", SMOL, workloads, contenders=contenders), TINY, tmp_path)
    figures = {result.workload: result.rounds[0] for result in results}

    for name in entry("variants").workloads:
        assert figures[f"variants/{name}"]["output tokens"] == LOAD_TOKENS
    assert "token gap p50 ms" in figures["variants/streamed"]
    assert 0 < figures["serial/16 at once: greedy"]["% on one thread"] <= 100
    assert figures["serial/1 at once: top_p 0.9"]["output tokens"] == 8
    for name in ("JSON schema", "tool call"):
        assert 6 < figures[f"chat/{name}"]["output tokens"] <= LOAD_TOKENS
    # Only aLoRAs can share the conversation's KV cache.
    assert figures["judges/aLoRA"]["cached tokens"] > 0
    assert figures["judges/plain"]["cached tokens"] == 0
    assert figures["scoring/one request"]["scored s"] > 0
    assert figures["zipf/1,000 adapters"]["output tokens"] == LOAD_TOKENS
    assert figures["many-adapters/up to 2000"]["output tokens"] == 12 * 4
    assert figures["many-adapters/up to 2000"]["resident"] == 4
    assert figures["cold-load/rank 8, torch.float32"]["resident MB"] > 0
    assert 900 < figures["prefix/prefix"]["cached tokens"] <= 1000
    assert figures["idle/step"]["names in memory"] >= 10


def test_drafts_are_counted_only_on_the_server_that_makes_them(tmp_path):
    figures = figures_by_name(run(entry("speculation"), TINY, tmp_path))
    drafted = {"drafts": 0, "no drafts": 0}
    for (_, contender), counts in figures.items():
        assert counts["accepted"] <= counts["draft tokens"]
        drafted[contender] += counts["draft tokens"]
    assert drafted["drafts"] > 0
    assert drafted["no drafts"] == 0


def test_a_gpu_entry_and_its_peer_run_on_the_cpu(tmp_path):
    benchmark = replace(entry("gpu-4-bit"), contenders=entry("gpu-peft").contenders)
    figures = figures_by_name(run(benchmark, TINY, tmp_path))
    for contender in ("lorabay", "PEFT"):
        assert figures["uniform: 32", contender]["output tokens"] == LOAD_TOKENS
    mixed = ("mixed: base", "mixed: 32", "arrivals: base", "arrivals: 32")
    [mixed_tokens] = {figures[name, "lorabay"]["output tokens"] for name in mixed}
    assert mixed_tokens != LOAD_TOKENS
    agreement = figures["agreement", "lorabay"]
    assert agreement["% of greedy tokens equal"] >= 90
    assert agreement["% of sampled tokens in top-p"] >= 90
    assert agreement["logit deficit with the wrong adapter"] > 5 * agreement["logit deficit"]


def test_a_baseline_checkout_takes_turns_with_this_build(tmp_path):
    package = tmp_path / "checkout/server/lorabay"
    package.mkdir(parents=True)
    for source in (ROOT / "server/lorabay").iterdir():
        if source.name not in ("__main__.py", "__pycache__"):
            (package / source.name).symlink_to(source)
    marker = tmp_path / "started"
    main = (ROOT / "server/lorabay/__main__.py").read_text()
    (package / "__main__.py").write_text(f"open({str(marker)!r}, 'a').write('start')\n{main}")

    flags = ["--tiny", "--rounds", "2", "--baseline", "checkout", "--json", "results.json"]
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", "prefix", *flags],
        env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'integration-tests'}"},
        cwd=tmp_path,
        text=True,
    )
    assert marker.read_text() == "start"
    assert " x lorabay, baseline" in output
    results = json.loads((tmp_path / "results.json").read_text())
    rounds = {result["contender"]: len(result["rounds"]) for result in results}
    assert rounds == {"lorabay": 2, "lorabay, baseline": 2}


def test_a_ratio_is_the_median_of_each_rounds_ratio():
    def result(workload, contender, references, speeds):
        return Result("name", workload, contender, references, [{"tokens/s": s} for s in speeds])

    text = format_results(
        [
            result("base", "lorabay", ["peer"], [10, 20, 90]),
            result("base", "peer", [], [5, 20, 10]),
            result("many", "lorabay", ["peer"], [9, 10, 90]),
        ]
    )
    base, _, many = text.splitlines()
    assert "20 tokens/s | 2 x peer |" in base
    assert "10 tokens/s | 0.9 x base |" in many


def test_a_failure_costs_only_its_own_figures(tmp_path):
    class Unstartable(Contender):
        def start(self, adapters):
            raise RuntimeError("no start")

    workloads = {"broken": lambda _: 1 / 0, "later": lambda _: {"tokens/s": 1}}
    contenders = {"first": Contender(), "second": Unstartable(), "third": Contender()}
    progress = []
    with pytest.raises(ExceptionGroup) as failure:
        progress.extend(run(Benchmark("name", SMOL, workloads, {}, contenders), TINY, tmp_path))
    assert figures_by_name(progress).keys() == {("later", "first"), ("later", "third")}
    assert [error.__notes__ for error in failure.value.exceptions] == [
        ["in the start of second"],
        ["in broken on first"],
        ["in broken on third"],
    ]
