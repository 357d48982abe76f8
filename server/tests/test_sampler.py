"""The sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lorabay.proto.shard_pb2 import Sampling, Scoring
from lorabay.shard import sampler

SIZE = 50
EVERYTHING = Scoring(output=Scoring.SAMPLED, alternatives=SIZE)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 1000),
    st.floats(0.1, 3),
    st.none() | st.integers(1, 60),
    st.none() | st.floats(0.01, 0.99),
    st.none() | st.floats(0.5, 2),
)
def test_the_distribution_is_that_of_transformers(seed, temperature, top_k, top_p, penalty):
    torch.manual_seed(seed)
    logits, tokens = 3 * torch.randn(1, SIZE), torch.randint(SIZE, (1, 12))
    sampling = Sampling(
        temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=penalty
    )
    token = sampler.sample(logits[0].numpy(), tokens[0].tolist(), sampling, EVERYTHING)

    for processor, value in [
        (RepetitionPenaltyLogitsProcessor, penalty),
        (TemperatureLogitsWarper, temperature),
        (TopKLogitsWarper, top_k),
        (TopPLogitsWarper, top_p),
    ]:
        logits = logits if value is None else processor(value)(tokens, logits)
    expected = logits[0].log_softmax(dim=0)
    actual = torch.tensor([t.logprob for t in sorted(token.alternatives, key=lambda t: t.id)])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    assert expected[token.id].isfinite()


def test_draws_follow_the_distribution():
    chances = np.array([0.1, 0.6, 0.3], np.float32)
    draws = [
        sampler.sample(np.log(chances), [0] * length, Sampling(temperature=1, seed=seed), Scoring())
        for seed in range(100)
        for length in range(50)
    ]
    assert np.bincount([draw.id for draw in draws]) / 5000 == pytest.approx(chances, abs=0.02)


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 1e-44}, {"top_p": 1e-30}, {"top_k": 1}, {"repetition_penalty": 1e-44}],
)
def test_extreme_settings_pick_the_likeliest(extreme):
    sampling = Sampling(**{"temperature": 1} | extreme)
    token = sampler.sample(np.array([1, 9, -4], np.float32), [1, 2], sampling, EVERYTHING)
    assert (token.id, token.logprob) == (1, 0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_logits_are_an_error(value):
    with pytest.raises(sampler.NonFiniteLogits):
        sampler.sample(np.array([1, value, 2], np.float32), [0], Sampling(), Scoring())
