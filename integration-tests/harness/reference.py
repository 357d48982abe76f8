"""What transformers and PEFT compute."""

import re

import torch
from peft import PeftModel, load_peft_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TOLERANCE = 2e-3
_WRAPPERS = {"mistral3", "qwen3_5", "qwen3_5_moe", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"}
_WRAPPERS |= {"idefics3", "smolvlm"}


def auto_class(config):
    return AutoModelForImageTextToText if config.model_type in _WRAPPERS else AutoModelForCausalLM


def load_base(model, vocabulary=None, dtype=torch.float32, **options):
    base = auto_class(AutoConfig.from_pretrained(model)).from_pretrained(
        model, dtype=dtype, **options
    )
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    return base.eval()


def load_peft(model, adapter=None, vocabulary=None, dtype=torch.float32, **options):
    """On a fresh base, since loading an adapter may overwrite it."""
    base = load_base(model, vocabulary, dtype, **options)
    if adapter is None:
        return base
    # After a resize, PEFT saves duplicates that its own strict check refuses.
    check = {} if vocabulary else {"strict_adapter_check": "error"}
    return PeftModel.from_pretrained(base, adapter, **check).eval()


@torch.no_grad()
def all_logprobs(reference, ids, **inputs):
    return (
        reference(input_ids=torch.tensor([ids]), use_cache=False, **inputs)
        .logits[0]
        .float()
        .log_softmax(dim=-1)
    )


def logprobs(reference, ids, **inputs):
    """Of each token but the first, given those before it."""
    return all_logprobs(reference, ids, **inputs)[range(len(ids) - 1), ids[1:]]


def scored(reply):
    """The ids and log-probabilities, of prompt and output, in a reply of /generate."""
    tokens = reply["details"]["prefill"] + reply["details"]["tokens"]
    return [token["id"] for token in tokens], torch.tensor([t["logprob"] for t in tokens[1:]])


def difference(reply, reference):
    """For a greedy request with `decoder_input_details`."""
    ids, served = scored(reply)
    return float((served - logprobs(reference, ids)).abs().max())


def assert_same_output(reply, other):
    ours, theirs = reply["details"]["tokens"], other["details"]["tokens"]
    assert [token["id"] for token in ours] == [token["id"] for token in theirs]
    for a, b in zip(ours, theirs, strict=True):
        assert abs(a["logprob"] - b["logprob"]) < TOLERANCE


def saved_vocabulary(adapter):
    """The rows of the embedding or head that an adapter saved, if any. PEFT needs them first."""
    tensors = load_peft_weights(str(adapter), device="cpu")
    whole = re.compile(r"(embed_tokens|wte|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$")
    return next((len(tensor) for key, tensor in tensors.items() if whole.search(key)), None)


def driven_difference(request, reference, **inputs):
    """For a `Request` of harness/driver.py that scores its prompt and its output."""
    ids = request.prompt + [token.id for token in request.output]
    served = torch.tensor([token.logprob for token in request.scored_prompt + request.output])
    return float((served - logprobs(reference, ids, **inputs)).abs().max())


def errors(request, model, adapter, dtype, device="cpu"):
    """Of each log-probability against PEFT in float32: the request's, and PEFT's in `dtype`."""
    ids = torch.tensor([request.prompt + [token.id for token in request.output]], device=device)
    served = torch.tensor([token.logprob for token in request.scored_prompt + request.output])

    @torch.no_grad()
    def scores(dtype):
        reference = load_peft(model, adapter, dtype=dtype, attn_implementation="eager").to(device)
        logits = reference(input_ids=ids[:, :-1], use_cache=False).logits[0]
        return logits.log_softmax(-1, torch.float32).gather(1, ids[0, 1:, None])[:, 0].cpu()

    exact = scores(torch.float32)
    return (served - exact).abs(), (scores(dtype) - exact).abs()
