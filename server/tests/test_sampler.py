"""Tests the CPU sampler against transformers' logits processors."""

from array import array
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from lorabay import _native
from lorabay.proto.shard_pb2 import LogprobsParams, SamplingParams
from lorabay.shard.batch import LogitsRequest, RequestState
from lorabay.shard.sampling.host import HostSampler

VOCAB_SIZE = 2200  # the sampler sums probabilities in blocks, and this makes several
ALL_LOGPROBS = LogprobsParams(mode=LogprobsParams.PROCESSED, num_top_logprobs=VOCAB_SIZE)
SAMPLER = HostSampler(_native.Cpu(_native.instruction_sets()[0], 1))


def try_sample(logits, token_ids, sampling_params, logprobs_params, bitmask=b""):
    request = RequestState(
        token_ids=array("q", token_ids),
        vocab_size=len(logits),
        sampling_params=sampling_params,
        logprobs_params=logprobs_params,
    )
    logits_request = LogitsRequest(
        request, len(token_ids), is_sampled=True, grammar_bitmask=bitmask
    )
    [token] = SAMPLER.sample(torch.from_numpy(logits)[None], [logits_request])
    return token


def sample(*arguments):
    token = try_sample(*arguments)
    assert token is not None
    return token


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 1000),
    st.floats(0.1, 3),
    st.none() | st.integers(1, 60),
    st.none() | st.floats(0.01, 0.99),
    st.none() | st.floats(0.5, 2),
    st.none() | st.floats(0.001, 0.99),
    st.none() | st.floats(0.01, 0.99),
)
def test_the_distribution_matches_transformers(
    seed, temperature, top_k, top_p, penalty, min_p, typical_p
):
    torch.manual_seed(seed)
    logits = 3 * torch.randn(1, VOCAB_SIZE)
    tokens = torch.randint(VOCAB_SIZE, (1, 12))
    sampling = SamplingParams(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=penalty,
        min_p=min_p,
        typical_p=typical_p,
    )
    token = sample(logits[0].numpy(), tokens[0].tolist(), sampling, ALL_LOGPROBS)

    for processor, value in [
        (RepetitionPenaltyLogitsProcessor, penalty),
        (TemperatureLogitsWarper, temperature),
        (MinPLogitsWarper, min_p),
        (TopKLogitsWarper, top_k),
        (TopPLogitsWarper, top_p),
        (TypicalLogitsWarper, typical_p),
    ]:
        logits = logits if value is None else processor(value)(tokens, logits)
    expected = logits[0].log_softmax(dim=0)
    actual = torch.tensor([logprob for _, logprob in sorted(token.top_logprobs)])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    assert expected[token.id].isfinite()


@pytest.mark.parametrize(
    ("penalises_prompt", "expected"), [(False, [0, -2.5, -1.5, 0]), (True, [-0.7, -1.1, -0.7, 0])]
)
def test_openai_penalties_count_output_tokens_and_lorax_penalties_include_the_prompt(
    penalises_prompt, expected
):
    sampling = SamplingParams(
        frequency_penalty=1,
        presence_penalty=0.5,
        num_prompt_tokens=2,
        penalises_prompt=penalises_prompt,
    )
    token = sample(np.zeros(4, np.float32), [0, 1, 1, 2, 1], sampling, ALL_LOGPROBS)
    relative = [logprob - token.logprob for _, logprob in sorted(token.top_logprobs)]
    assert relative == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("mask", "expected"), [(0b011, 0), (0b010, 1)])
def test_min_tokens_yields_to_a_grammar_that_allows_only_eos(mask, expected):
    sampling = SamplingParams(min_tokens=5, stop_token_ids=[1])
    logits = np.array([1, 2, 3], np.float32)
    assert sample(logits, [0], sampling, LogprobsParams(), bytes([mask])).id == expected


def test_samples_follow_the_distribution():
    probabilities = {0: 0.1, 255: 0.4, 256: 0.2, 599: 0.3}
    logits = np.full(VOCAB_SIZE, -np.inf, np.float32)
    logits[list(probabilities)] = np.log(list(probabilities.values()))
    draws = [
        sample(logits, [0] * length, SamplingParams(temperature=1, seed=seed), LogprobsParams())
        for seed in range(100)
        for length in range(50)
    ]
    counts = Counter(draw.id for draw in draws)
    assert {id: count / 5000 for id, count in counts.items()} == pytest.approx(
        probabilities, abs=0.02
    )


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-44},
        {"top_p": 1e-30},
        {"top_k": 1},
        {"min_p": 1},
        {"typical_p": 1e-30},
        {"repetition_penalty": 1e-44},
    ],
)
def test_extreme_settings_sample_the_most_likely_token(extreme):
    sampling = SamplingParams(**{"temperature": 1} | extreme)
    token = sample(np.array([1, 9, -4], np.float32), [1, 2], sampling, ALL_LOGPROBS)
    assert (token.id, token.logprob) == (1, 0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_logits_give_no_token(value):
    logits = np.array([1, value, 2], np.float32)
    assert try_sample(logits, [0], SamplingParams(), LogprobsParams()) is None


def test_top_p_stops_once_the_probability_reaches_it():
    logits = np.log(np.array([1, 0.5, 0.5], np.float32))
    token = sample(logits, [0], SamplingParams(temperature=1, top_p=0.5), ALL_LOGPROBS)
    assert (token.id, token.logprob) == (0, 0)
