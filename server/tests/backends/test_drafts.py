"""A row with a draft gets the tokens and scores that it would get one step at a time."""

import pytest
import torch

from harness.adapters import make_adapter
from harness.families import MODELS, ONLY_ON_A_GPU
from harness.models import VOCABULARY_SIZE, tiny_model
from harness.reference import TOLERANCE
from lorabay.proto import shard_pb2 as pb

COUNT = 24
SCORED = pb.Scoring(output=pb.Scoring.SAMPLED, alternatives=2)
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "seed": 3, "ending_ids": [*range(99)], "min_tokens": 9}
SAMPLED |= {"repetition_penalty": 1.4, "frequency_penalty": 0.5}


def generate(driver, adapter, prompt, sampling, guesses=()):
    """Gives the tokens, and the steps that it took. Every third token has a mask."""

    def mask(position):
        return b"" if position % 3 else bytes([position]) * 38

    def step(**fields):
        return driver.shard.engine.launch(pb.Step(**fields))().rows

    own = pb.Sampling(prompt_length=len(prompt), **sampling)
    step(started=[pb.NewRow(adapter=adapter, tokens=prompt, sampling=own, scoring=SCORED)])
    blocks = [pb.BlockIds(ids=range(9))] * len(driver.info.cache_groups)
    [first] = step(work=[pb.Work(count=len(prompt), new_blocks=blocks)])
    output, steps = [first.sampled], 1
    while (made := len(output)) < COUNT:
        draft = guesses[made : min(made + 6, COUNT - 1)]
        masks = [mask(made + n) for n in range(len(draft) + 1)]
        [row] = step(
            work=[pb.Work(count=1, draft=draft, allowed=masks[0], allowed_after=masks[1:])]
        )
        output, steps = [*output, *row.accepted, row.sampled], steps + 1
    step(released=[0])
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
    assert driver.info.fixed_cost
    for sampling in ({}, SAMPLED):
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
    assert not drive(tiny_model(tmp_path, family, **changes), "rust").info.HasField("fixed_cost")
