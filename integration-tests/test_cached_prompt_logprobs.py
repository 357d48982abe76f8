"""Tests that scored prompts use the prefix cache, and get the logprobs of an uncached pass."""

from uuid import uuid4

import pytest
import torch

from harness.models import VOCABULARY_SIZE
from harness.reference import TOLERANCE, all_logprobs, load_peft
from harness.server import concurrently

BLOCK_SIZE = 64
ECHO = {"echo": True, "logprobs": 2}


def choices(context_length):
    """Returns four prompts that differ only after a shared context."""
    generator = torch.Generator().manual_seed(context_length)
    context = torch.randint(1, VOCABULARY_SIZE, (context_length,), generator=generator).tolist()
    return [[*context, first_token, 5, 6] for first_token in (10, 11, 12, 13)]


def score(server, prompt, adapter=None, *, salt=None, fields=ECHO):
    """Returns the choices of a completion, and its number of cached tokens."""
    response = server.complete(
        prompt, adapter, max_tokens=1, cache_salt=salt or uuid4().hex, **fields
    )
    scored = [(choice["logprobs"], choice.get("prompt_logprobs")) for choice in response["choices"]]
    return scored, response["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("fields", [ECHO, {"prompt_logprobs": 1}], ids=["echo", "prompt_logprobs"])
@pytest.mark.parametrize("arrival", ["one request", "concurrent", "successive"])
def test_four_choices_compute_their_context_once(server, arrival, fields):
    prompts = choices(2 * BLOCK_SIZE + 20)
    salt = uuid4().hex

    def send(prompt):
        return score(server, prompt, salt=salt, fields=fields)

    if arrival == "one request":
        responses = [send(prompts)]
    elif arrival == "concurrent":
        responses = list(concurrently(send, prompts))
    else:
        responses = [send(prompt) for prompt in prompts]

    uncached = [score(server, prompt, fields=fields)[0][0] for prompt in prompts]
    assert [choice for scored, _ in responses for choice in scored] == uncached
    assert sum(num_cached for _, num_cached in responses) == 3 * 2 * BLOCK_SIZE


def test_choices_that_start_at_a_block_boundary_get_pefts_logprobs(server, llama, adapter):
    adapter_dir = adapter()
    reference = load_peft(llama, adapter_dir)
    prompts = choices(2 * BLOCK_SIZE)
    salt = uuid4().hex
    num_blocks = [0, 1, 1, 1, 2]
    for prompt, num_cached_blocks in zip([*prompts, prompts[1]], num_blocks, strict=True):
        [(logprobs, _)], num_cached = score(server, prompt, adapter_dir, salt=salt)
        assert num_cached == num_cached_blocks * BLOCK_SIZE
        expected = all_logprobs(reference, prompt)[range(len(prompt) - 1), prompt[1:]]
        served = torch.tensor(logprobs["token_logprobs"][1 : len(prompt)])
        assert (served - expected).abs().max() < TOLERANCE


@pytest.mark.parametrize("earlier", [{}, {"echo": True, "logprobs": 1}], ids=["unscored", "top 1"])
def test_blocks_without_the_wanted_logprobs_are_computed_again(server, earlier):
    prompt = choices(BLOCK_SIZE + 5)[0]
    salt = uuid4().hex
    score(server, prompt, salt=salt, fields=earlier)
    uncached, _ = score(server, prompt)
    assert score(server, prompt, salt=salt) == (uncached, 0)
    assert score(server, prompt, salt=salt) == (uncached, BLOCK_SIZE)


def test_decoder_input_details_are_the_same_from_the_cache(server):
    text = f"{uuid4().hex} " + "the quick brown fox " * 20
    first, second = (
        server.generate(text, max_new_tokens=1, decoder_input_details=True)["details"]["prefill"]
        for _ in range(2)
    )
    assert len(first) > BLOCK_SIZE
    assert first == second
