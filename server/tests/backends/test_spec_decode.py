"""Tests that speculative decoding gives the tokens and logprobs of plain decoding."""

import pytest
import torch

from harness.adapters import make_adapter
from harness.families import REQUIRES_GPU, family_model
from harness.models import VOCABULARY_SIZE
from harness.reference import TOLERANCE
from lorabay.proto import shard_pb2 as pb

NUM_OUTPUT_TOKENS = 24
TOP_LOGPROBS = pb.LogprobsParams(mode=pb.LogprobsParams.PROCESSED, num_top_logprobs=2)
WITH_LOGITS_PROCESSORS = {
    "temperature": 0.9,
    "top_p": 0.9,
    "seed": 3,
    "stop_token_ids": [*range(99)],
    "min_tokens": 9,
    "repetition_penalty": 1.4,
    "frequency_penalty": 0.5,
}


def generate(driver, adapter, prompt, sampling, draft_token_ids=()):
    """Returns the output tokens and the number of steps. Every third token has a grammar mask."""

    def mask(position):
        return b"" if position % 3 else bytes([position]) * 38

    def step(**fields):
        return driver.shard.model_runner.launch(pb.Step(**fields))().outputs

    new_request = pb.NewRequest(
        adapter=adapter,
        token_ids=prompt,
        sampling_params=pb.SamplingParams(num_prompt_tokens=len(prompt), **sampling),
        logprobs_params=TOP_LOGPROBS,
    )
    step(new_requests=[new_request])
    blocks = [pb.BlockIds(ids=range(9))] * len(driver.info.cache_groups)
    prefill = pb.ScheduledRequest(num_tokens=len(prompt), new_block_ids=blocks)
    [first] = step(scheduled_requests=[prefill])
    tokens = [first.sampled]
    num_steps = 1
    while len(tokens) < NUM_OUTPUT_TOKENS:
        position = len(tokens)
        draft = draft_token_ids[position : min(position + 6, NUM_OUTPUT_TOKENS - 1)]
        decode = pb.ScheduledRequest(
            num_tokens=1,
            draft_token_ids=draft,
            grammar_bitmask=mask(position),
            draft_grammar_bitmasks=[mask(position + 1 + index) for index in range(len(draft))],
        )
        [output] = step(scheduled_requests=[decode])
        tokens += [*output.accepted, output.sampled]
        num_steps += 1
    step(finished_request_ids=[0])
    return tokens, num_steps


@pytest.mark.parametrize(
    ("name", "kernels", "settings"),
    [
        ("gemma3", "rust", {}),
        ("llama-3", "rust", {"dtype": "bfloat16"}),
        ("gpt-oss", "rust", {"dtype": "bfloat16", "quantize": "int4"}),
        ("llama-3", "rust", {"model_impl": "transformers"}),
        ("gemma3", "reference", {}),
        pytest.param("gemma3", "triton", {}, marks=REQUIRES_GPU),
    ],
    ids=str,
)
def test_draft_tokens_change_no_token_and_no_logprob(
    make_driver, tmp_path, name, kernels, settings
):
    """The output crosses position 512, where the CPU's attention starts a new partition."""
    model = family_model(tmp_path / "model", name)
    driver = make_driver(model, kernels, max_batch_prefill_tokens=512, **settings)
    adapter = driver.download(make_adapter(model, tmp_path / "adapter"))
    driver.preload([adapter])
    prompt = torch.randint(VOCABULARY_SIZE, (500,)).tolist()
    assert driver.info.step_overhead_tokens
    for sampling in ({}, WITH_LOGITS_PROCESSORS):
        expected, _ = generate(driver, adapter, prompt, sampling)
        draft_token_ids = [token.id for token in expected]
        for wrong_position in (1, 5, 6, 20):
            draft_token_ids[wrong_position] ^= 1
        actual, num_steps = generate(driver, adapter, prompt, sampling, draft_token_ids)
        assert [token.id for token in actual] == [token.id for token in expected]
        assert num_steps == 7
        if kernels == "rust" and "model_impl" not in settings:
            assert actual == expected
        for token, expected_token in zip(actual, expected, strict=True):
            assert abs(token.logprob - expected_token.logprob) < TOLERANCE


def test_a_model_with_a_recurrent_state_has_no_speculative_decoding(make_driver, tmp_path):
    driver = make_driver(family_model(tmp_path, "qwen3.5"), "rust")
    assert not driver.info.HasField("step_overhead_tokens")
