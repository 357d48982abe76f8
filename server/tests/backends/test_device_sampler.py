"""Tests the Triton and Rust samplers against the PyTorch reference.

`test_sampler.py` compares sampling with transformers."""

from array import array
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.kernels import IS_INTERPRETED
from harness.marks import slow
from lorabay.ops import filters
from lorabay.proto.shard_pb2 import LogprobsParams, SamplingParams
from lorabay.shard.batch import LogitsRequest, RequestState
from lorabay.shard.sampling import LOGIT_BIAS_DTYPE
from lorabay.shard.sampling.device import DeviceSampler
from lorabay.utils.distributed import SINGLE_SHARD
from lorabay.utils.memory import CPU

PADDED_VOCAB_SIZE = 304
STEPS = 3
probabilities = st.floats(0.05, 0.95)
masks = st.binary(min_size=30, max_size=38).map(lambda bits: b"\x03" + bits[1:])
biases = st.dictionaries(st.integers(0, 289), st.floats(-5, 5), min_size=1, max_size=4)
sampling_params = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**64 - 1), "num_prompt_tokens": st.just(4)},
    optional={
        "temperature": st.floats(0.2, 3),
        "top_k": st.integers(1, 400),
        "top_p": probabilities,
        "min_p": probabilities,
        "typical_p": probabilities,
        "repetition_penalty": st.floats(0.5, 2),
        "frequency_penalty": st.floats(-2, 2),
        "presence_penalty": st.floats(-2, 2),
        "penalises_prompt": st.booleans(),
        "logit_bias": biases.map(
            lambda bias: np.array(list(bias.items()), LOGIT_BIAS_DTYPE).tobytes()
        ),
        "allowed_token_bitmask": masks,
        "stop_token_ids": st.lists(st.integers(0, 289), max_size=200, unique=True),
        "suppress_token_ids": st.lists(st.integers(0, 289), max_size=200, unique=True),
        "begin_suppress_token_ids": st.lists(st.integers(0, 289), max_size=200, unique=True),
        "min_tokens": st.integers(0, 3),
    },
).map(lambda fields: SamplingParams(**fields))
logprobs_params = st.builds(
    LogprobsParams, mode=st.integers(0, 2), num_top_logprobs=st.integers(0, 3)
)
logprobs_params |= st.just(
    LogprobsParams(mode=LogprobsParams.PROCESSED, returns_sampling_mask=True)
)


class RequestSpec(NamedTuple):
    vocab_size: int
    sampling_params: SamplingParams
    logprobs_params: LogprobsParams
    grammar_bitmask: bytes


request_specs = st.builds(
    RequestSpec, st.sampled_from([290, 301]), sampling_params, logprobs_params, st.just(b"") | masks
)


def run_steps(sampler, device, specs, logits):
    """Samples with two steps in flight. Each step also asks for the logprob of a prompt token."""
    requests = [
        RequestState(
            token_ids=array("q", [1, 5, 1, 9]),
            vocab_size=spec.vocab_size,
            sampling_params=spec.sampling_params,
            logprobs_params=spec.logprobs_params,
        )
        for spec in specs
    ]
    bitmasks = [spec.grammar_bitmask for spec in specs]
    tokens = []
    in_flight = []

    def finish_oldest_step():
        logits_requests, output = in_flight.pop(0)
        step_tokens = output.wait()
        tokens.extend(step_tokens)
        for entry, token in zip(logits_requests[1:], step_tokens[1:], strict=True):
            entry.request.token_ids[entry.position] = token.id if token else 0

    for step in logits.to(device):
        logits_requests = [LogitsRequest(requests[0], 2, is_sampled=False)]
        for request, bitmask in zip(requests, bitmasks, strict=True):
            position = len(request.token_ids)
            logits_requests.append(LogitsRequest(request, position, True, grammar_bitmask=bitmask))
        chunks = [rows for rows in (slice(2), slice(2, None)) if logits_requests[rows]]
        output = sampler.collect(
            [sampler.sample(step[rows], logits_requests[rows]) for rows in chunks]
        )
        for request, token_id in zip(requests, output.token_ids[1:], strict=True):
            request.token_ids.append(token_id)
        in_flight.append((logits_requests, output))
        if len(in_flight) == 2:
            finish_oldest_step()
    finish_oldest_step()
    return tokens, [request.token_ids for request in requests]


@pytest.fixture(scope="module", params=["rust", slow("triton")])
def sampler(request):
    if request.param == "rust":
        native = pytest.importorskip("lorabay._native", reason="the extension module is not built")
        from lorabay.shard.sampling.host import HostSampler

        return HostSampler(native.Cpu(native.instruction_sets()[0], 1)), CPU
    device = request.getfixturevalue("triton_device")
    from lorabay.ops.gpu.filters import filter_and_sample

    samples = torch.zeros(8, dtype=torch.int64, device=device)
    return DeviceSampler(samples, SINGLE_SHARD, filter_and_sample), device


def run_with_reference(sampler, specs, logits):
    reference = DeviceSampler(torch.zeros(8, dtype=torch.int64), SINGLE_SHARD)
    return run_steps(*sampler, specs, logits), run_steps(reference, CPU, specs, logits)


def all_logprobs(token):
    return [token.logprob, *(logprob for _, logprob in token.top_logprobs)]


def test_a_batch_of_mixed_sampling_params_matches_the_reference(sampler):
    count = 8 if IS_INTERPRETED and isinstance(sampler[0], DeviceSampler) else 150

    @settings(max_examples=count, derandomize=True, deadline=None, database=None)
    @given(st.lists(request_specs, min_size=1, max_size=4), st.integers(0, 1000))
    def check(specs, seed):
        logits = 3 * torch.randn(
            STEPS, len(specs) + 1, PADDED_VOCAB_SIZE, generator=torch.manual_seed(seed)
        )
        (tokens, ids), (expected_tokens, expected_ids) = run_with_reference(sampler, specs, logits)
        assert ids == expected_ids
        for token, expected in zip(tokens, expected_tokens, strict=True):
            assert (token is None) == (expected is None)
            if token is not None:
                assert (token.id, token.rank) == (expected.id, expected.rank)
                assert token.sampling_mask == expected.sampling_mask
                assert all_logprobs(token) == pytest.approx(all_logprobs(expected), abs=1e-4)

    check()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logits_fail_only_their_request(sampler, value):
    logits = torch.randn(STEPS, 3, PADDED_VOCAB_SIZE, generator=torch.manual_seed(0))
    logits[1, 1, 7] = value
    specs = [RequestSpec(301, SamplingParams(temperature=1, top_p=0.5), LogprobsParams(), b"")] * 2
    (tokens, ids), (_, expected_ids) = run_with_reference(sampler, specs, logits)
    assert [index for index, token in enumerate(tokens) if token is None] == [4]
    assert ids == expected_ids


@pytest.mark.parametrize("spacing", [slow(2**-20, id="distinct"), pytest.param(0.5, id="ties")])
def test_filters_at_a_real_vocabulary_size(triton_device, spacing):
    from lorabay.ops.gpu.filters import filter_and_sample

    options = [{}, {"top_k": 1}, {"top_k": 50, "top_p": 0.8}, {"top_p": 0.9}, {"typical_p": 0.5}]
    rows = [
        filters.SamplingFilters(0.9, draw=(n + 1) / 6, **fields) for n, fields in enumerate(options)
    ]
    width = 20_003 if IS_INTERPRETED else 151_669
    logits = (3 / spacing * torch.randn(len(rows), width, generator=torch.manual_seed(0))).round()
    logits *= spacing
    inputs = logits, logits.amax(1, keepdim=True), torch.tensor(rows, dtype=torch.float64)
    actual = filter_and_sample(*(tensor.to(triton_device) for tensor in inputs))
    torch.testing.assert_close(actual, filters.filter_and_sample(*inputs), check_device=False)
