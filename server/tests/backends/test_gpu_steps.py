"""A GPU's way of stepping gives what the plain step does."""

import pytest
import torch

from harness.adapters import make_adapter
from harness.driver import Request
from harness.families import MODELS
from harness.forms import LLAMA, TRAINED_TOKENS
from harness.kernels import IS_INTERPRETED
from harness.models import VOCABULARY_SIZE, tiny_model
from harness.reference import TOLERANCE, driven_difference, errors, load_peft
from lorabay.adapters.pool import adapter_pool, pool_memory
from lorabay.proto.shard_pb2 import LogprobsParams

SCORED = LogprobsParams(mode=LogprobsParams.RAW, prompt_logprobs=True)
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
    monkeypatch.setattr(pool_memory, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(adapter_pool, "COMPACTION_BYTES", 4096)
    ranks = [2, 5, 3, 6]
    folders = [make_adapter(model, tmp_path / str(r), r=r) for r in ranks]
    sampled = {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 5}

    def outputs(kernels, steps_in_flight, pool):
        driver = drive(model, kernels, steps_in_flight, adapter_memory_fraction=pool / (2 << 30))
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


IN_16_BITS = [("float16", "llama-3")]
if not IS_INTERPRETED:
    # Between them these have each kernel that uses tensor cores, with each of its features.
    IN_16_BITS += [("bfloat16", name) for name in ("llama-3", "gemma2", "gpt-oss", "qwen3.5-moe")]


@pytest.mark.parametrize(("dtype", "name"), IN_16_BITS)
def test_16_bits_are_about_as_accurate_as_pefts(drive, tmp_path, dtype, name):
    family, changes = MODELS[name]
    sizes = {"num_hidden_layers": 1} if IS_INTERPRETED else {"head_dim": 128}
    model = tiny_model(tmp_path / "model", family, **changes | sizes)
    folder = make_adapter(model, tmp_path / "adapter", target_modules=["q_proj", "o_proj"])
    driver = drive(model, "triton", dtype=dtype)
    prompt = torch.randint(VOCABULARY_SIZE, (200,)).tolist()
    (request,) = driver.run([Request(prompt, 3, driver.download(folder), scoring=SCORED)])
    ours, theirs = errors(request, model, folder, getattr(torch, dtype))
    assert ours.mean() < 1.25 * theirs.mean()


@pytest.mark.parametrize("modules", [["k_proj"], ["o_proj"], ["down_proj"], ["lm_head"]], ids=str)
def test_a_step_skips_only_the_projections_that_no_adapter_changes(
    drive, model, tmp_path, monkeypatch, modules
):
    from lorabay.ops.gpu import lora

    driver, launches, launch = drive(model, "triton"), [], lora.launch
    folder = make_adapter(model, tmp_path, target_modules=modules)
    requests = [Request([7, 8], 1, id, scoring=SCORED) for id in (driver.download(folder), None)]
    monkeypatch.setattr(lora, "launch", lambda *a, **k: launches.append(a) or launch(*a, **k))
    driver.run(requests)
    assert driven_difference(requests[0], load_peft(model, folder)) < TOLERANCE
    if IS_INTERPRETED:  # a graph's launches cannot be counted
        assert len(launches) == 2 * {"o_proj": 2, "down_proj": 4}.get(modules[0], 1)


def test_the_order_of_a_steps_rows_does_not_depend_on_slots(drive, model, tmp_path, monkeypatch):
    """Shards sum their rows by position, and a failed move leaves them with different slots."""
    folders = [make_adapter(model, tmp_path / name) for name in "ab"]

    def first_step(load_order):
        driver, steps = drive(model, "reference"), []
        handles = [driver.download(folder) for folder in folders]
        driver.run([Request([1], 1, handles[index]) for index in load_order], at_once=1)
        forward = (runner := driver.shard.model_runner.model).forward
        monkeypatch.setattr(runner, "forward", lambda spans: steps.append(spans) or forward(spans))
        driver.run([Request([token], 1, handles[token % 2]) for token in range(4)])
        return [span.tokens for span in steps[0]]

    assert first_step([0, 1]) == first_step([1, 0]) == [[0], [2], [1], [3]]
