"""A GPU's way of stepping gives what the plain step does."""

import os

import pytest
import torch

from harness.adapters import make_adapter
from harness.driver import Request
from harness.forms import LLAMA, TRAINED_TOKENS
from harness.models import tiny_model
from harness.reference import TOLERANCE, driven_difference, load_peft
from lorabay.adapters import arena, spaces
from lorabay.proto.shard_pb2 import Scoring

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
SCORED = Scoring(output=Scoring.RAW, prompt=True)
# Between them these have every tensor of a patch. The interpreter is too slow for more.
FORMS = ["dora-embedding-and-head", "larger-tokens", "lora-bias"] if IS_INTERPRETED else LLAMA


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(
        tmp_path_factory.mktemp("model"), num_hidden_layers=1 if IS_INTERPRETED else 2
    )


def test_each_form_in_one_batch_matches_peft(drive, model, tmp_path):
    driver = drive(model, "triton", steps_in_flight=2)
    folders = [make_adapter(model, tmp_path / name, **LLAMA[name]) for name in FORMS]
    requests = [Request(TRAINED_TOKENS, 3, driver.download(f), scoring=SCORED) for f in folders]
    for name, folder, request in zip(FORMS, folders, driver.run(requests), strict=True):
        reference = load_peft(model, folder, LLAMA[name].get("vocabulary"))
        assert driven_difference(request, reference) < TOLERANCE, name


def test_padded_steps_two_at_a_time_give_the_plain_tokens_across_evictions(
    drive, triton_device, model, tmp_path, monkeypatch
):
    """Three decodes are padded to four, on tables that an earlier mix of ranks was captured on."""
    monkeypatch.setattr(spaces, "CHUNK_BYTES", 4096)
    monkeypatch.setattr("lorabay.ops.gpu.SEGMENT_COUNTS", (1, 3, 256))
    monkeypatch.setattr(arena, "COMPACTION_BYTES", 4096)
    ranks = [2, 5, 3, 6]
    folders = [make_adapter(model, tmp_path / str(r), r=r) for r in ranks]
    sampled = {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 5}

    def outputs(kernels, steps_in_flight, pool):
        driver = drive(model, kernels, steps_in_flight, adapter_memory_fraction=pool / (4 << 30))
        a, b, c, d = map(driver.download, folders)
        work = [(a, 2), (b, 3), (None, 6), (c, 4), (d, 3), (a, 2)]
        requests = [
            Request([7, 8 + index], count, id, sampled if index % 2 else {}, SCORED)
            for index, (id, count) in enumerate(work)
        ]
        return driver, [request.output for request in driver.run(requests, at_once=3)]

    plain, expected = outputs("reference", 1, 1 << 20)
    # The third and fourth adapters fit together only if the pool is compacted.
    driver, actual = outputs("triton", 2, (plain.size(2) + plain.size(3)) * 1.12)
    assert driver.evictions >= 2
    for ours, theirs in zip(actual, expected, strict=True):
        assert [token.id for token in ours] == [token.id for token in theirs]
        assert (
            max(abs(a.logprob - b.logprob) for a, b in zip(ours, theirs, strict=True)) < TOLERANCE
        )


@pytest.mark.parametrize("dtype", ["float16"] if IS_INTERPRETED else ["float16", "bfloat16"])
def test_16_bits_are_about_as_accurate_as_pefts(drive, model, tmp_path, dtype):
    driver, folder = drive(model, "triton", dtype=dtype), make_adapter(model, tmp_path)
    (request,) = driver.run([Request([*range(9, 21)], 3, driver.download(folder), scoring=SCORED)])
    ids = torch.tensor([request.prompt + [token.id for token in request.output]])
    exact, narrow = load_peft(model, folder), load_peft(model, folder, dtype=getattr(torch, dtype))
    with torch.no_grad():
        exact_all, narrow_all = (m(ids).logits.float().log_softmax(-1) for m in (exact, narrow))
    assert driven_difference(request, exact) < (exact_all - narrow_all).abs().max()


def test_the_order_of_a_steps_rows_does_not_depend_on_slots(drive, model, tmp_path, monkeypatch):
    """Shards sum their rows by position, and a failed move leaves them with different slots."""
    folders = [make_adapter(model, tmp_path / name) for name in "ab"]

    def first_step(load_order):
        driver, steps = drive(model, "reference"), []
        handles = [driver.download(folder) for folder in folders]
        driver.run([Request([1], 1, handles[index]) for index in load_order], at_once=1)
        forward = (runner := driver.shard.engine._runner).forward
        monkeypatch.setattr(runner, "forward", lambda spans: steps.append(spans) or forward(spans))
        driver.run([Request([token], 1, handles[token % 2]) for token in range(4)])
        return [span.tokens for span in steps[0]]

    assert first_step([0, 1]) == first_step([1, 0]) == [[0], [2], [1], [3]]
