"""The GPU's sampler and the CPU's beside the reference. `test_sampler.py` has transformers'."""

from array import array

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.kernels import IS_INTERPRETED
from lorabay.ops import filters
from lorabay.proto.shard_pb2 import LogprobsParams, SamplingParams
from lorabay.shard.batch import LogitsRequest, RequestState
from lorabay.shard.sampling import LOGIT_BIAS_DTYPE
from lorabay.shard.sampling.device import DeviceSampler
from lorabay.utils.distributed import SINGLE_SHARD
from lorabay.utils.memory import CPU

WIDTH, STEPS = 304, 3
shares = st.floats(0.05, 0.95)
masks = st.binary(min_size=30, max_size=38).map(lambda bits: b"\x03" + bits[1:])
biases = st.dictionaries(st.integers(0, 289), st.floats(-5, 5), min_size=1, max_size=4)
sampling_params = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**64 - 1), "num_prompt_tokens": st.just(4)},
    optional={
        "temperature": st.floats(0.2, 3),
        "top_k": st.integers(1, 400),
        "top_p": shares,
        "min_p": shares,
        "typical_p": shares,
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
rows = st.tuples(
    st.sampled_from([290, 301]), sampling_params, logprobs_params, st.just(b"") | masks
)


def results(sampler, device, kinds, logits):
    """Samples with two steps in flight. Each step also asks for the logprob of a prompt token."""
    requests = [
        RequestState(
            token_ids=array("q", [1, 5, 1, 9]),
            vocab_size=vocab_size,
            sampling_params=sampling,
            logprobs_params=logprobs,
        )
        for vocab_size, sampling, logprobs, _ in kinds
    ]
    bitmasks = [bitmask for *_, bitmask in kinds]
    tokens = []
    in_flight = []

    def finish_oldest_step():
        wanted, output = in_flight.pop(0)
        step_tokens = output.wait()
        tokens.extend(step_tokens)
        for row, token in zip(wanted[1:], step_tokens[1:], strict=True):
            row.request.token_ids[row.position] = token.id if token else 0

    for step in logits.to(device):
        wanted = [LogitsRequest(requests[0], 2, is_sampled=False)]
        for request, bitmask in zip(requests, bitmasks, strict=True):
            position = len(request.token_ids)
            wanted.append(LogitsRequest(request, position, True, grammar_bitmask=bitmask))
        chunks = [rows for rows in (slice(2), slice(2, None)) if wanted[rows]]
        output = sampler.collect([sampler.sample(step[rows], wanted[rows]) for rows in chunks])
        for request, token_id in zip(requests, output.token_ids[1:], strict=True):
            request.token_ids.append(token_id)
        in_flight.append((wanted, output))
        if len(in_flight) == 2:
            finish_oldest_step()
    finish_oldest_step()
    return tokens, [request.token_ids for request in requests]


@pytest.fixture(scope="module", params=["rust", "triton"])
def sampler(request):
    if request.param == "rust":
        native = pytest.importorskip("lorabay._native", reason="the extension module is not built")
        from lorabay.shard.sampling.host import HostSampler

        return HostSampler(native.Cpu(native.instruction_sets()[0], 1)), CPU
    device = request.getfixturevalue("triton_device")
    from lorabay.ops.gpu.filters import filter_and_sample

    samples = torch.zeros(8, dtype=torch.int64, device=device)
    return DeviceSampler(samples, SINGLE_SHARD, filter_and_sample), device


def both(sampler, kinds, logits):
    reference = DeviceSampler(torch.zeros(8, dtype=torch.int64), SINGLE_SHARD)
    return results(*sampler, kinds, logits), results(reference, CPU, kinds, logits)


def all_logprobs(token):
    return [token.logprob, *(logprob for _, logprob in token.top_logprobs)]


def test_each_row_of_a_mixed_batch_gets_what_it_would_alone(sampler):
    count = 8 if IS_INTERPRETED and isinstance(sampler[0], DeviceSampler) else 150

    @settings(max_examples=count, derandomize=True, deadline=None, database=None)
    @given(st.lists(rows, min_size=1, max_size=4), st.integers(0, 1000))
    def check(kinds, seed):
        logits = 3 * torch.randn(STEPS, len(kinds) + 1, WIDTH, generator=torch.manual_seed(seed))
        (ours, tokens), (theirs, expected) = both(sampler, kinds, logits)
        assert tokens == expected
        for a, b in zip(ours, theirs, strict=True):
            assert (a is None) == (b is None)
            if a is not None:
                assert (a.id, a.rank, a.sampling_mask) == (b.id, b.rank, b.sampling_mask)
                assert all_logprobs(a) == pytest.approx(all_logprobs(b), abs=1e-4)

    check()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logits_fail_only_their_row(sampler, value):
    logits = torch.randn(STEPS, 3, WIDTH, generator=torch.manual_seed(0))
    logits[1, 1, 7] = value
    kinds = [(301, SamplingParams(temperature=1, top_p=0.5), LogprobsParams(), b"")] * 2
    (ours, tokens), (_, expected) = both(sampler, kinds, logits)
    assert [index for index, token in enumerate(ours) if token is None] == [4]
    assert tokens == expected


@pytest.mark.parametrize("spacing", [2**-20, 0.5], ids=["distinct", "ties"])
def test_the_filters_of_a_real_vocabulary(triton_device, spacing):
    from lorabay.ops.gpu.filters import filter_and_sample

    options = [{}, {"top_k": 1}, {"top_k": 50, "top_p": 0.8}, {"top_p": 0.9}, {"typical_p": 0.5}]
    rows = [
        filters.SamplingFilters(0.9, draw=(n + 1) / 6, **each) for n, each in enumerate(options)
    ]
    width = 20_003 if IS_INTERPRETED else 151_669
    logits = (3 / spacing * torch.randn(len(rows), width, generator=torch.manual_seed(0))).round()
    logits *= spacing
    inputs = logits, logits.amax(1, keepdim=True), torch.tensor(rows, dtype=torch.float64)
    actual = filter_and_sample(*(each.to(triton_device) for each in inputs))
    torch.testing.assert_close(actual, filters.filter_and_sample(*inputs), check_device=False)
