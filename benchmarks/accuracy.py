"""The error of log-probabilities against float32 PEFT, for each size of weights."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.llama_cpp import llama_cpp
from benchmarks.shared import MB, PEER_WEIGHTS, RANKS, Setup, make_adapters, serve
from harness.reference import load_peft, logprobs, scored
from harness.server import concurrently

TEXT = "A lighthouse keeper kept a diary of every ship that passed. On the last page she wrote:"


def run(setup: Setup) -> None:
    model, adapters = setup.model, make_adapters(setup.model, setup.folder, len(RANKS))
    options = {"max_new_tokens": 100, "decoder_input_details": True, "do_sample": True, "seed": 0}
    with serve(model, "--adapter-dir", setup.folder) as server:
        replies = concurrently(lambda adapter: server.generate(TEXT, adapter, **options), adapters)
    texts = {adapter: scored(reply)[0] for adapter, reply in zip(adapters, replies, strict=True)}
    exact = torch.cat([logprobs(load_peft(model, each), ids) for each, ids in texts.items()])

    def report(name: str, found: Iterable[Any], size: int | None = None) -> None:
        error = (torch.cat([*map(torch.as_tensor, found)]) - exact).abs().mean()
        print(f"{name:<20}{error:>10.4f}" + (f"{size / MB:>10.1f}" if size else ""), flush=True)

    print(f"{'':<20}{'mean error':>10}{'MB':>10}")
    halves = (load_peft(model, adapter, dtype=torch.bfloat16) for adapter in adapters)
    report("PEFT, bfloat16", map(logprobs, halves, texts.values()))
    for scheme in (None, *PEER_WEIGHTS, "nf4"):
        flags = ("--quantize", scheme) if scheme else ()
        with serve(model, "--adapter-dir", setup.folder, *flags) as server:
            info, found = (
                server.http.get("/info").json(),
                (_score(server, *e) for e in texts.items()),
            )
            report(f"lorabay, {scheme or 'bfloat16'}", found, info["weight_bytes"])
        if setup.llama_server and (weights := PEER_WEIGHTS.get(scheme or "")):
            with llama_cpp(setup.llama_server, model, adapters, info["threads"], weights) as peer:
                theirs = map(peer.logprobs, adapters, texts.values())
                report(f"llama.cpp, {weights}", theirs, peer.file.stat().st_size)


def _score(server: Any, adapter: Path, ids: Sequence[int]) -> Any:
    [choice] = server.complete(ids, adapter, echo=True, logprobs=0, max_tokens=0)["choices"]
    return choice["logprobs"]["token_logprobs"][1:]
