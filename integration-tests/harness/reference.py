"""Computes reference outputs with transformers and PEFT, and compares served ones with them."""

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
    """Loads an adapter on a fresh base model, since loading may overwrite the base's weights."""
    base = load_base(model, vocabulary, dtype, **options)
    if adapter is None:
        return base
    # After a resize, PEFT saves duplicates that its own strict check refuses.
    check = {} if vocabulary else {"strict_adapter_check": "error"}
    return PeftModel.from_pretrained(base, adapter, **check).eval()


@torch.no_grad()
def all_logprobs(reference, ids, **inputs):
    """Returns the logprobs of the whole vocabulary at each position."""
    logits = reference(input_ids=torch.tensor([ids]), use_cache=False, **inputs).logits[0]
    return logits.float().log_softmax(dim=-1)


def logprobs(reference, ids, **inputs):
    """Returns the logprob of each token but the first, given the tokens before it."""
    return all_logprobs(reference, ids, **inputs)[range(len(ids) - 1), ids[1:]]


def scored(response):
    """Returns the token ids and logprobs of the prompt and output in a /generate response."""
    tokens = response["details"]["prefill"] + response["details"]["tokens"]
    return [token["id"] for token in tokens], torch.tensor(
        [token["logprob"] for token in tokens[1:]]
    )


def difference(response, reference):
    """Returns the largest logprob error of a greedy request with `decoder_input_details`."""
    ids, served = scored(response)
    return float((served - logprobs(reference, ids)).abs().max())


def assert_same_output(response, other):
    """Asserts that two /generate responses have equal tokens and close logprobs."""
    tokens = response["details"]["tokens"]
    other_tokens = other["details"]["tokens"]
    assert [token["id"] for token in tokens] == [token["id"] for token in other_tokens]
    for token, other_token in zip(tokens, other_tokens, strict=True):
        assert abs(token["logprob"] - other_token["logprob"]) < TOLERANCE


def saved_vocabulary(adapter):
    """Returns the vocabulary size of a saved embedding or head, to which PEFT's base is resized."""
    tensors = load_peft_weights(str(adapter), device="cpu")
    full_weight = re.compile(
        r"(embed_tokens|wte|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
    )
    return next((len(tensor) for key, tensor in tensors.items() if full_weight.search(key)), None)


def driven_difference(request, reference, **inputs):
    """Returns the largest logprob error of a driver `Request` that has prompt logprobs."""
    ids = request.prompt + [token.id for token in request.output]
    served = torch.tensor([token.logprob for token in request.scored_prompt + request.output])
    return float((served - logprobs(reference, ids, **inputs)).abs().max())


def errors(request, model, adapter, dtype):
    """Returns `logprob_errors` for a driver `Request` that has prompt logprobs."""
    ids = request.prompt + [token.id for token in request.output]
    served = torch.tensor([token.logprob for token in request.scored_prompt + request.output])
    return logprob_errors(ids, served, model, adapter, dtype)


def logprob_errors(ids, served, model, adapter, dtype, device="cpu"):
    """Returns the errors of served logprobs and of PEFT in `dtype`, against PEFT in float32."""
    ids = torch.tensor([ids], device=device)

    @torch.no_grad()
    def reference_logprobs(dtype):
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        reference = load_peft(model, adapter, dtype=dtype, **options).to(device)
        logits = reference(input_ids=ids[:, :-1], use_cache=False).logits[0]
        return logits.log_softmax(-1, torch.float32).gather(1, ids[0, 1:, None])[:, 0].cpu()

    exact = reference_logprobs(torch.float32)
    return (served - exact).abs(), (reference_logprobs(dtype) - exact).abs()
