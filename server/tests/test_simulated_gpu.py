"""Starts shards on a simulated GPU with default flags, and runs steps in its graphs."""

import pytest
import torch
from transformers import AutoConfig, AutoModel

from harness.adapters import make_adapter
from harness.architectures import shrunk_model
from harness.driver import Driver, Request
from harness.families import MODELS, RAW_LOGPROBS, family_model, random_prompt
from harness.marks import slow_except
from harness.models import tiny_model
from harness.pooling import SIZES, run_pooling, save_model
from harness.quantized import FORMATS, quantize
from harness.reference import TOLERANCE, driven_difference, load_peft
from harness.vision import data_url, picture, png, tiny_vision_model
from lorabay.models.loader import open_checkpoint
from lorabay.proto import shard_pb2 as pb

pytest.importorskip("triton", reason="Triton is not installed")

from harness.simulated_gpu import simulated_gpu
from lorabay.ops.gpu import comparison, filters, matmul
from lorabay.ops.gpu.filters import checked_filter_and_sample

CARD_BYTES = 48 << 20
MARGIN_BYTES = 64 << 10
BUDGET = 4
# The others differ from one of these only in their rotary embedding.
FAMILIES = [name for name in MODELS if not name.endswith(("-yarn", "-linear", "-dynamic"))]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("lorabay.shard.profiling.MARGIN_BYTES", MARGIN_BYTES)
    monkeypatch.setattr("lorabay.adapters.pool.pool_memory.CHUNK_BYTES", 4096)
    # No kernel runs at startup, so the sampler's check would fail, and choose PyTorch's fallback.
    monkeypatch.setattr(filters, "checked_filter_and_sample", lambda _: filters.filter_and_sample)
    # For the same reason, the model's check can only show that it moves its tensors correctly.
    # test_gpu_startup.py tests its comparisons.
    monkeypatch.setattr(comparison, "STEPS", [(3, 1, 2), (1, 2, 1), (1,)])
    monkeypatch.setattr(comparison, "_TOLERANCE", torch.inf)
    with simulated_gpu(CARD_BYTES) as gpu:
        yield gpu
    matmul._table_on_device.cache_clear()


@pytest.fixture
def start(gpu, tmp_path_factory):
    """Returns a function that starts a shard. The test fails if anything is captured later."""
    captures_at_start = []

    def start(model, model_impl="auto", **settings):
        defaults = {"device": "cuda", "dtype": "auto", "max_batch_prefill_tokens": BUDGET}
        defaults |= {"max_active_adapters": 4, "model_id": str(model)}
        checkpoint = open_checkpoint(str(model), model_impl=model_impl)
        driver = Driver(checkpoint, tmp_path_factory.mktemp("shard"), **defaults | settings)
        assert (driver.info.device, driver.info.kernels) == ("cuda", "triton")
        captures_at_start.append(gpu.num_captures)
        return driver

    yield start
    assert all(count == gpu.num_captures for count in captures_at_start)


def assert_serves_a_full_step(driver, adapter):
    options = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2}
    handles = driver.download_all([adapter, None])
    requests = [
        Request(random_prompt(length), 2, handles[length % 2], options, RAW_LOGPROBS)
        for length in (1, 2, 2 * BUDGET + 1)
    ]
    assert [len(request.output) for request in driver.run(requests)] == [2, 2, 2]


@pytest.mark.parametrize("name", slow_except(FAMILIES, "llama-3"))
def test_a_family_keeps_its_tensors_on_one_device(start, tmp_path, name):
    model = family_model(tmp_path / "model", name)
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=".*(o_proj|attn.c_proj)")
    assert_serves_a_full_step(start(model), adapter)


@pytest.mark.parametrize("name", slow_except(["unsloth", "nvfp4"], "unsloth"))
def test_a_quantised_checkpoint_keeps_its_tensors_on_one_device(start, tmp_path, name):
    """Unsloth's leaves `k_proj` unquantised, within the fused layer of q, k and v."""
    original = tiny_model(tmp_path / "model", hidden_size=96, intermediate_size=160, head_dim=16)
    adapter = make_adapter(original, tmp_path / "adapter", use_dora=True)
    assert_serves_a_full_step(start(quantize(FORMATS[name], original, tmp_path).quantized), adapter)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bloom", "deepseek_v3", "nemotron_h", "xglm"])
def test_a_transformers_model_keeps_its_tensors_on_one_device(start, tmp_path, model_type):
    model = shrunk_model(tmp_path / "model", model_type)
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=".*(dense|q_proj|q_b_proj)")
    driver = start(model, model_impl="transformers", max_total_tokens=64)
    assert driver.info.has_per_request_caches == (model_type == "xglm")
    assert_serves_a_full_step(driver, adapter)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("ministral3", {"use_dora": True}),  # which has an op that calls back into Python
        ("qwen3.5-moe", {"target_modules": ["o_proj"], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_replayed_graphs_match_peft(start, gpu, tmp_path, name, targets):
    """The graphs were captured on padding alone, and their new tensors are full of NaN."""
    model = family_model(tmp_path / "model", name)
    adapters = [make_adapter(model, tmp_path / "adapter", **targets), None]
    driver = start(model, dtype="float32")
    assert gpu.num_captures > 0
    handles = driver.download_all(adapters)
    driver.preload(handles)
    gpu.runs_kernels = True
    requests = [Request(random_prompt(5), 2, handle, scoring=RAW_LOGPROBS) for handle in handles]
    for request, directory in zip(driver.run(requests), adapters, strict=True):
        assert driven_difference(request, load_peft(model, directory)) < TOLERANCE


@pytest.mark.parametrize("model_type", slow_except(["bert", "mpnet"], "bert"))
def test_an_encoder_fits_its_memory(start, gpu, tmp_path, model_type):
    save_model(AutoModel, AutoConfig.for_model(model_type, **SIZES), tmp_path)
    driver = start(tmp_path, max_total_tokens=40)
    assert (gpu.num_captures > 0) == (driver.info.model_impl == "native")
    # The longest text ends a step that was full before it.
    for length in (3, BUDGET - 1, 40):
        outputs = run_pooling(driver, [None] * 3, ids=random_prompt(length))
        assert [len(output) for output in outputs] == [72] * 3


@pytest.mark.parametrize("family", slow_except(["qwen3_vl", "gemma3", "smolvlm"], "qwen3_vl"))
def test_the_largest_image_fits_beside_a_full_step(start, gpu, tmp_path, family):
    model = tmp_path / "model"
    tiny_vision_model(model, family)
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=".*(qkv|q_proj|fc1)")
    driver = start(model, max_image_pixels=128 * 128)
    assert_serves_a_full_step(driver, adapter)
    for size in ((128, 128), (256, 64)):
        url = data_url(png(picture(0, *size)))
        request = pb.ImageRequest(url=url, adapter=driver.download(adapter), max_tokens=999)
        response = driver.shard.encode_image(request, lambda: True)
        assert response.HasField("encoded"), response
    assert_serves_a_full_step(driver, adapter)
    assert gpu.allocator.reserved > 0.98 * CARD_BYTES


@pytest.mark.slow
def test_an_adapters_larger_images_are_refused(start, tmp_path):
    model = tmp_path / "model"
    _, processor = tiny_vision_model(model, "qwen2_vl")
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=["q_proj"])
    processor.size["longest_edge"] = 4 * 4096
    processor.save_pretrained(adapter)
    driver = start(model, max_image_pixels=128 * 128)
    url = data_url(png(picture(0, 128, 128)))
    request = pb.ImageRequest(url=url, adapter=driver.download(adapter), max_tokens=999)
    refusal = driver.shard.encode_image(request, lambda: True).invalid
    assert "takes 256 tokens" in refusal and "--mm-processor-kwargs" in refusal


def test_the_sampling_kernel_passes_its_check(gpu, monkeypatch):
    monkeypatch.setattr(filters, "_CHECKED_VOCAB_SIZE", 400)
    gpu.runs_kernels = True
    assert checked_filter_and_sample(torch.device("cuda", 0)) is filters.filter_and_sample


def test_a_shard_stays_within_device_memory(start, gpu, llama, adapter):
    limit = CARD_BYTES // 2
    assert_serves_a_full_step(start(llama, device_memory=limit), adapter())
    assert 0.98 * limit < gpu.allocator.max_reserved <= limit


@pytest.mark.slow
def test_a_candidate_is_checked_and_timed_in_graphs(gpu, monkeypatch):
    """These parts of `make verify-gpu` run only on CUDA, so its rehearsal leaves them out."""
    from benchmarks.gpu import kernels, machine

    monkeypatch.setattr(kernels, "_REPEATS", 1)
    monkeypatch.setattr(kernels, "_LAYER_BYTES", CARD_BYTES // 3)
    monkeypatch.setattr(machine, "_COPIED_BYTES", 64)
    monkeypatch.setattr(machine, "_MATMUL_SIZE", 4)
    format = kernels.TINY.format._replace(device=torch.device("cuda", 0))
    plan = kernels.Plan(kernels.TINY.shapes, format, [kernels.Case(1, 1, 1, rank=19)])
    gpu.runs_kernels = True
    assert kernels.check(plan, "today").verdict == "right"
    assert gpu.num_captures == 1

    gpu.runs_kernels = False
    saved = []
    kernels.time_all(plan, ["today", "today-fp8"], saved.append)
    [timings] = saved[-1]["µs"].values()
    assert {timing["median"] for timing in timings.values()} == {500}  # 2 layers in 1 ms
    assert len(timings) == 2
    assert machine.gpu_rates() == (2 * 64 * 1000, 2 * 4**3 * 1000)


def test_the_simulation_refuses_what_a_gpu_would(gpu):
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="two devices"):
        torch.cat([x, torch.ones(3)])
    with pytest.raises(torch.OutOfMemoryError):
        x.new_empty(CARD_BYTES)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = x * 2
        unwritten = torch.empty_like(x)
        for read in (x.sum().item, x.tolist, x.nonzero):
            with pytest.raises(RuntimeError, match="involves the host"):
                read()
    gpu.runs_kernels = True
    x += 1
    graph.replay()
    assert doubled.tolist() == [4, 4, 4]
    assert unwritten.isnan().all()
