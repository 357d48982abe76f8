"""Tests whole steps on the GPU backend, with padding, graphs and two steps in flight."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from loguru import logger

from harness.adapters import make_adapter
from harness.driver import Request
from harness.families import RAW_LOGPROBS, family_model
from harness.forms import LLAMA, TRAINED_TOKENS
from harness.kernels import IS_INTERPRETED
from harness.marks import slow
from harness.models import VOCABULARY_SIZE, tiny_model
from harness.reference import TOLERANCE, driven_difference, errors, load_peft
from lorabay.adapters.pool import adapter_pool, pool_memory
from lorabay.ops import TokenChunk
from lorabay.proto.shard_pb2 import Step, StepMessage
from lorabay.utils.memory import CPU

# Between them these have every tensor of a patch. The interpreter is too slow for more.
FORMS = ["dora-embedding-and-head", "larger-tokens", "lora-bias"] if IS_INTERPRETED else LLAMA


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(
        tmp_path_factory.mktemp("model"), num_hidden_layers=1 if IS_INTERPRETED else 2
    )


@pytest.mark.slow
@pytest.mark.gpu
def test_each_adapter_form_matches_peft_in_one_batch(make_driver, model, tmp_path):
    driver = make_driver(model, "triton", steps_in_flight=2)
    directories = [make_adapter(model, tmp_path / name, **LLAMA[name]) for name in FORMS]
    requests = [
        Request(TRAINED_TOKENS, 3, driver.download(f), scoring=RAW_LOGPROBS) for f in directories
    ]
    for name, directory, request in zip(FORMS, directories, driver.run(requests), strict=True):
        reference = load_peft(model, directory, LLAMA[name].get("vocabulary"))
        assert driven_difference(request, reference) < TOLERANCE, name


@pytest.mark.slow
def test_padded_overlapped_steps_match_the_reference_across_evictions(
    make_driver, triton_device, model, tmp_path, monkeypatch
):
    """Three decodes are padded to four, on tables that an earlier mix of ranks was captured on."""
    monkeypatch.setattr(pool_memory, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(adapter_pool, "COMPACTION_BYTES", 4096)
    ranks = [2, 5, 3, 6]
    directories = [make_adapter(model, tmp_path / str(r), r=r) for r in ranks]
    sampled = {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 5}

    def outputs(kernels, steps_in_flight, pool):
        driver = make_driver(
            model, kernels, steps_in_flight, adapter_memory_fraction=pool / (2 << 30)
        )
        a, b, c, d = map(driver.download, directories)
        work = [(a, 2), (b, 3), (None, 6), (c, 4), (d, 3), (a, 2)]
        requests = [
            Request([7, 8 + index], count, handle, sampled if index % 2 else {}, RAW_LOGPROBS)
            for index, (handle, count) in enumerate(work)
        ]
        return driver, [request.output for request in driver.run(requests, max_num_seqs=3)]

    reference_driver, expected = outputs("reference", 1, 1 << 20)
    # The third and fourth adapters fit together only if the pool is compacted.
    driver, actual = outputs(
        "triton", 2, (reference_driver.size(2) + reference_driver.size(3)) * 1.12
    )
    assert driver.evictions >= 2
    for tokens, expected_tokens in zip(actual, expected, strict=True):
        assert [token.id for token in tokens] == [token.id for token in expected_tokens]
        for token, expected_token in zip(tokens, expected_tokens, strict=True):
            assert abs(token.logprob - expected_token.logprob) < TOLERANCE


IN_16_BITS = [("float16", "llama-3")]
if not IS_INTERPRETED:
    # Between them these have each kernel that uses tensor cores, with each of its features.
    IN_16_BITS += [("bfloat16", name) for name in ("llama-3", "gemma2", "gpt-oss", "qwen3.5-moe")]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "name"), IN_16_BITS)
@pytest.mark.gpu
def test_half_precision_is_about_as_accurate_as_peft(make_driver, tmp_path, dtype, name):
    sizes = {"num_hidden_layers": 1} if IS_INTERPRETED else {"head_dim": 128}
    model = family_model(tmp_path / "model", name, **sizes)
    directory = make_adapter(model, tmp_path / "adapter", target_modules=["q_proj", "o_proj"])
    driver = make_driver(model, "triton", dtype=dtype)
    prompt = torch.randint(VOCABULARY_SIZE, (200,)).tolist()
    (request,) = driver.run([Request(prompt, 3, driver.download(directory), scoring=RAW_LOGPROBS)])
    error, peft_error = errors(request, model, directory, getattr(torch, dtype))
    assert error.mean() < 1.25 * peft_error.mean()


# Each chunk has a length and a first position: decodes, drafts, and prompts.
CHUNKS = st.tuples(st.sampled_from([1, 2, 3, 17, 18, 100]), st.sampled_from([0, 63, 500]))


@pytest.mark.parametrize("max_num_tokens", [5, 48, 300, 4096])
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(CHUNKS, st.integers(1, 300)), min_size=1, max_size=3))
@example([((1, 500), 257)])
@example([((1, 500), 1024)])
@example([((2, 0), 512)])
@example([((17, 500), 16)])
@example([((18, 0), 17)])
def test_a_graph_holds_every_step_of_up_to_1024_tokens(max_num_tokens, groups):
    pytest.importorskip("triton", reason="Triton is not installed")
    from lorabay.ops.gpu.batch import BatchBuffer, BatchShape
    from lorabay.ops.gpu.graphs import capture_shapes

    chunks = []
    room = min(max_num_tokens, 1024)
    for (length, start), count in groups:
        for _ in range(min(count, room // length)):
            chunks.append(TokenChunk([0] * length, start, len(chunks), [range(10)]))
            room -= length
    needed = BatchShape.of(chunks)
    shape = next(shape for shape in capture_shapes(max_num_tokens) if shape.holds(needed))
    assert shape.num_tokens <= max(2 * needed.num_tokens, 64)
    batch = BatchBuffer(max_num_tokens, 640, CPU).fill(chunks, shape)
    assert batch.segments[:, 1].sum() == needed.num_tokens


@pytest.mark.parametrize(
    "modules", [["k_proj"], slow(["o_proj"]), slow(["down_proj"]), slow(["lm_head"])], ids=str
)
@pytest.mark.gpu
def test_lora_kernels_run_only_for_active_modules(
    make_driver, model, tmp_path, monkeypatch, modules
):
    from lorabay.ops.gpu import lora
    from lorabay.ops.gpu.kernels.lora_shrink import sum_splits

    driver = make_driver(model, "triton")
    launches = []

    def counting_launch(kernel, *arguments, launch=lora.launch, **options):
        if kernel is not sum_splits:  # which runs only for some batches
            launches.append(kernel)
        return launch(kernel, *arguments, **options)

    directory = make_adapter(model, tmp_path, target_modules=modules)
    handles = driver.download_all([directory, None])
    requests = [Request([7, 8], 1, handle, scoring=RAW_LOGPROBS) for handle in handles]
    monkeypatch.setattr(lora, "launch", counting_launch)
    driver.run(requests)
    assert driven_difference(requests[0], load_peft(model, directory)) < TOLERANCE
    if IS_INTERPRETED:  # a graph's launches cannot be counted
        assert len(launches) == 2 * {"o_proj": 2, "down_proj": 4}.get(modules[0], 1)


def test_the_order_of_requests_does_not_depend_on_adapter_slots(
    make_driver, model, tmp_path, monkeypatch
):
    """All-reduce needs the same order on each shard, and their slots differ after a failed load."""
    directories = [make_adapter(model, tmp_path / name) for name in "ab"]

    def first_step(load_order):
        driver = make_driver(model, "reference")
        handles = driver.download_all(directories)
        driver.run([Request([1], 1, handles[index]) for index in load_order], max_num_seqs=1)
        served_model = driver.shard.model_runner.model
        steps = []

        def recording_forward(chunks, forward=served_model.forward):
            steps.append(chunks)
            return forward(chunks)

        monkeypatch.setattr(served_model, "forward", recording_forward)
        driver.run([Request([token], 1, handles[token % 2]) for token in range(4)])
        return [chunk.tokens for chunk in steps[0]]

    assert first_step([0, 1]) == first_step([1, 0]) == [[0], [2], [1], [3]]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_failed_step_is_logged_with_its_traceback(make_driver, model, steps_in_flight):
    driver = make_driver(model, "reference", steps_in_flight)
    lines = []
    handler = logger.add(lines.append)
    with pytest.raises(KeyError):
        list(driver.shard.execute_steps(iter([StepMessage(step=Step(finished_request_ids=[7]))])))
    logger.remove(handler)
    [line] = lines
    assert "A step failed" in line and "_update_requests" in line
