"""Defines the workloads that compare a contender's outputs with PEFT's."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks.contenders import MB, Contender, Lorabay, Request
from benchmarks.loads import TOP_P, Load
from benchmarks.models import Adapters
from benchmarks.peers import load_peft_model, peft_name
from benchmarks.report import Figures
from harness import reference
from harness.server import concurrently

_PROMPT = "A lighthouse keeper kept a diary of every ship that passed. On the last page she wrote:"


def logprob_error(contender: Contender, adapters: Adapters, output_tokens: int) -> Figures:
    """Measures the mean absolute error of logprobs against PEFT in float32.

    The first contender, which must be lorabay, samples the text that all then score.
    """
    setup = contender.setup
    errors = []
    for adapter in setup.adapter_paths(adapters):
        if adapter not in setup.shared:
            assert isinstance(contender, Lorabay)
            options = {"decoder_input_details": True, "do_sample": True, "seed": 0}
            length = setup.size(output_tokens, tiny=8)
            response = contender.server.generate(_PROMPT, adapter, max_new_tokens=length, **options)
            token_ids, _ = reference.scored(response)
            exact = reference.logprobs(reference.load_peft(setup.model_path(), adapter), token_ids)
            setup.shared[adapter] = (token_ids, exact)
        token_ids, exact = setup.shared[adapter]
        errors.append((torch.tensor(contender.logprobs(adapter, token_ids)) - exact).abs())
    figures = {"mean error": float(torch.cat(errors).mean())}
    if contender.weight_bytes:
        figures["weights MB"] = contender.weight_bytes / MB
    return figures


def peft_agreement(lorabay: Lorabay, load: Load, checked_requests: int) -> Figures:
    """Has PEFT read the outputs of a load, and fails if they are not its own.

    The adapters must alternate between two sets of weights. PEFT also reads each output with the
    neighbouring adapter, which shows what a wrong answer scores. It stops the server, so it must be
    the last workload.
    """
    assert load.adapters
    setup = lorabay.setup

    def generate(request: Request) -> list[int]:
        response = lorabay.server.post("/v1/completions", **request.body(), return_token_ids=True)
        return list(response.raise_for_status().json()["choices"][0]["token_ids"])

    requests = load.make_requests(setup)
    outputs = concurrently(generate, requests, load.concurrency)[-checked_requests:]
    requests = requests[-checked_requests:]
    adapters = list({request.adapter for request in requests if request.adapter})
    # Consecutive requests have different weights, so each takes the adapter of the one before it.
    swapped = [
        replace(request, adapter=requests[index - 1].adapter)
        for index, request in enumerate(requests)
    ]
    lorabay.stop()  # the card may not hold the model twice
    model = load_peft_model(setup, adapters)
    if setup.is_tiny:  # among so few tokens, one near tie that bfloat16 flips would dominate
        model.float()
    figures = _score(model, requests, outputs)
    wrong_deficit = _score(model, swapped, outputs)["logit deficit"]
    del model
    gc.collect()
    torch.cuda.empty_cache()
    figures["logit deficit with the wrong adapter"] = wrong_deficit
    assert wrong_deficit > 0, "these outputs do not tell the adapters apart"
    assert figures["logit deficit"] <= wrong_deficit / 5, f"the tokens are not PEFT's: {figures}"
    return figures


@torch.no_grad()
def _score(model: Any, requests: Sequence[Request], outputs: Sequence[list[int]]) -> Figures:
    deficits = []  # how far the logit of each greedy token lies below PEFT's highest
    masses = []  # the probability of the tokens that PEFT prefers to each sampled token
    for request, output in zip(requests, outputs, strict=True):
        token_ids = torch.tensor([request.prompt + output], device=model.device)
        options = {"adapter_names": [peft_name(request.adapter)], "logits_to_keep": len(output)}
        logits = model(input_ids=token_ids[:, :-1], **options).logits[0].float()
        chosen = logits.gather(1, token_ids[0, -len(output) :, None])
        if "top_p" in request.fields:
            masses.append((logits.softmax(1) * (logits > chosen)).sum(1))
        else:
            deficits.append((logits - chosen).amax(1))
    return {
        "% of greedy tokens equal": 100 * float((torch.cat(deficits) == 0).float().mean()),
        "% of sampled tokens in top-p": 100 * float((torch.cat(masses) < TOP_P).float().mean()),
        "logit deficit": float(torch.cat(deficits).mean()),
    }
