"""A row with a draft gets the tokens and scores that it would get one step at a time."""

import pytest
import torch

from harness.adapters import make_adapter
from harness.families import MODELS, ONLY_ON_A_GPU
from harness.models import VOCABULARY_SIZE, tiny_model
from harness.reference import TOLERANCE
from lorabay.proto import shard_pb2 as pb

COUNT = 24
SCORED = pb.LogprobsParams(mode=pb.LogprobsParams.PROCESSED, num_top_logprobs=2)
PROCESSED = {
    "temperature": 0.9,
    "top_p": 0.9,
    "seed": 3,
    "stop_token_ids": [*range(99)],
    "min_tokens": 9,
}
PROCESSED |= {"repetition_penalty": 1.4, "frequency_penalty": 0.5}


def generate(driver, adapter, prompt, sampling, guesses=()):
    """Gives the tokens, and the steps that it took. Every third token has a mask."""

    def mask(position):
        return b"" if position % 3 else bytes([position]) * 38

    def step(**fields):
        return driver.shard.model_runner.launch(pb.Step(**fields))().outputs

    own = pb.SamplingParams(num_prompt_tokens=len(prompt), **sampling)
    step(
        new_requests=[
            pb.NewRequest(
                adapter=adapter, token_ids=prompt, sampling_params=own, logprobs_params=SCORED
            )
        ]
    )
    blocks = [pb.BlockIds(ids=range(9))] * len(driver.info.cache_groups)
    [first] = step(
        scheduled_requests=[pb.ScheduledRequest(num_tokens=len(prompt), new_block_ids=blocks)]
    )
    output, steps = [first.sampled], 1
    while (made := len(output)) < COUNT:
        draft = guesses[made : min(made + 6, COUNT - 1)]
        masks = [mask(made + n) for n in range(len(draft) + 1)]
        [row] = step(
            scheduled_requests=[
                pb.ScheduledRequest(
                    num_tokens=1,
                    draft_token_ids=draft,
                    grammar_bitmask=masks[0],
                    draft_grammar_bitmasks=masks[1:],
                )
            ]
        )
        output, steps = [*output, *row.accepted, row.sampled], steps + 1
    step(finished_request_ids=[0])
    return output, steps


@pytest.mark.parametrize(
    ("name", "kernels", "settings"),
    [
        ("gemma3", "rust", {}),
        ("llama-3", "rust", {"dtype": "bfloat16"}),
        ("gpt-oss", "rust", {"dtype": "bfloat16", "quantize": "int4"}),
        ("llama-3", "rust", {"model_impl": "transformers"}),
        ("gemma3", "reference", {}),
        pytest.param("gemma3", "triton", {}, marks=ONLY_ON_A_GPU),
    ],
    ids=str,
)
def test_drafts_change_no_token_and_no_score(drive, tmp_path, name, kernels, settings):
    """The output crosses position 512, where a CPU divides a decode's attention."""
    family, changes = MODELS[name]
    model = tiny_model(tmp_path / "model", family, **changes)
    driver = drive(model, kernels, max_batch_prefill_tokens=512, **settings)
    driver.preload([adapter := driver.download(make_adapter(model, tmp_path / "adapter"))])
    prompt = torch.randint(VOCABULARY_SIZE, (500,)).tolist()
    assert driver.info.step_overhead_tokens
    for sampling in ({}, PROCESSED):
        expected, _ = generate(driver, adapter, prompt, sampling)
        guesses = [token.id ^ (at in (1, 5, 6, 20)) for at, token in enumerate(expected)]
        actual, steps = generate(driver, adapter, prompt, sampling, guesses)
        assert [token.id for token in actual] == [token.id for token in expected]
        assert steps == 7
        if kernels == "rust" and "model_impl" not in settings:
            assert actual == expected
        for ours, theirs in zip(actual, expected, strict=True):
            assert abs(ours.logprob - theirs.logprob) < TOLERANCE


def test_a_model_with_a_recurrent_state_verifies_none(drive, tmp_path):
    family, changes = MODELS["qwen3.5"]
    assert not drive(tiny_model(tmp_path, family, **changes), "rust").info.HasField(
        "step_overhead_tokens"
    )
