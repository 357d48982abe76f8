"""The error of bfloat16 log-probabilities against float32 PEFT, ours and PEFT's own."""

import torch

from benchmarks.shared import RANKS, Setup, make_adapters
from harness.reference import load_peft, logprobs, scored
from harness.server import Server, concurrently

TEXT = "A lighthouse keeper kept a diary of every ship that passed. On the last page she wrote:"


def run(setup: Setup) -> None:
    adapters = make_adapters(setup.model, setup.folder, len(RANKS))
    with Server(setup.model, "--adapter-dir", setup.folder) as server:
        replies = concurrently(
            lambda adapter: server.generate(
                TEXT, adapter, max_new_tokens=100, decoder_input_details=True
            ),
            adapters,
        )
    errors = []
    for adapter, (ids, served) in zip(adapters, map(scored, replies), strict=True):
        exact = logprobs(load_peft(setup.model, adapter), ids)
        pefts = logprobs(load_peft(setup.model, adapter, dtype=torch.bfloat16), ids)
        errors.append(torch.stack([served - exact, pefts - exact]).abs())
    ours, theirs = torch.cat(errors, dim=1).mean(dim=1)
    print(f"mean absolute error {ours:.4f}, PEFT's {theirs:.4f}: {ours / theirs:.2f} times")
