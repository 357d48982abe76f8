"""Tests GGUF base models against PEFT, on the weights that the `gguf` package dequantises."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from harness.adapters import make_adapter
from harness.disks import fake_free_space
from harness.driver import Request
from harness.families import RAW_LOGPROBS, assert_matches_peft, make_family_adapters, random_prompt
from harness.gguf_models import MODELS, TYPES, GGUFModel, original_model, quantize
from harness.marks import slow_except
from harness.reference import TOLERANCE, driven_difference, load_base, load_peft, logprobs
from lorabay.model_loader.quantization.gguf import UNPACKERS, unpack_rows
from lorabay.models.loader import check_model, open_checkpoint
from lorabay.models.memory_estimate import estimate_memory
from lorabay.ops.quantized import slice_weight
from lorabay.ops.quantized_matrix import pack_quantized
from lorabay.utils.memory import TensorAllocator


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return original_model(tmp_path_factory.mktemp("original"), "llama-3")


def write(original, name, types, directory):
    """Returns a GGUF file, and a model in transformers' form with the same values."""
    model = GGUFModel(original, name, types)
    return model.save(directory / "model.gguf"), model.save_dequantized(directory / "dequantized")


def serve(driver, adapter=None):
    [handle] = driver.download_all([adapter])
    driver.preload([handle])
    [request] = driver.run([Request(random_prompt(40), 2, handle, scoring=RAW_LOGPROBS)])
    return request


def mean_error(request, model):
    served = torch.tensor([token.logprob for token in request.scored_prompt])
    return float((served - logprobs(load_base(model), request.prompt)).abs().mean())


@pytest.mark.parametrize("block_type", UNPACKERS, ids=lambda block_type: block_type.name)
def test_a_type_is_packed_exactly_and_in_about_its_size(block_type, monkeypatch):
    monkeypatch.setattr("lorabay.model_loader.quantization.gguf._BYTES_PER_RUN", 10_000)
    blocks = quantize(np.random.default_rng(0).normal(size=(64, 768)).astype("f"), block_type)
    expected = torch.from_numpy(gguf.dequantize(blocks, block_type))
    weight = unpack_rows(torch.from_numpy(blocks), block_type)
    packed = pack_quantized(weight, TensorAllocator())
    assert packed.dense().equal(expected)
    assert packed.data.nbytes <= 1.06 * blocks.nbytes
    # A shard's inputs may begin or end within a super-block, or within a group.
    for inputs in (slice(384, 768), slice(16, 600)):
        sliced = pack_quantized(slice_weight(weight, inputs=inputs), TensorAllocator())
        assert sliced.dense().equal(expected[:, inputs])


@pytest.mark.parametrize("name", slow_except(MODELS, "llama-3", "gemma3", "gpt2"))
def test_a_family_matches_peft_with_every_type(make_driver, tmp_path, name):
    original = original_model(tmp_path / "original", name)
    file, dequantized = write(original, name, TYPES, tmp_path)
    adapters = make_family_adapters(original, tmp_path)
    assert_matches_peft(make_driver(file, "rust"), dequantized, adapters, 40, 2)


def test_a_second_start_reads_the_weight_cache(make_driver, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("lorabay.model_loader.weight_cache.MIN_CHECKPOINT_BYTES", 0)
    fake_free_space(1, monkeypatch.setattr)
    file, _ = write(llama, "llama-3", list(UNPACKERS), tmp_path)
    settings = {"weight_cache_dir": str(tmp_path / "cache"), "weight_cache_size": 1 << 30}
    first = serve(make_driver(file, "rust", **settings))
    monkeypatch.delattr("lorabay.ops.matrix.pack_quantized")
    assert serve(make_driver(file, "rust", **settings)).scored_prompt == first.scored_prompt


def test_shards_divide_super_blocks(run_on_two_shards, llama, tmp_path):
    file, dequantized = write(llama, "llama-3", TYPES, tmp_path)
    adapter = make_adapter(llama, tmp_path / "adapter", use_dora=True)
    request, _ = run_on_two_shards(file, lambda driver: serve(driver, adapter))
    assert driven_difference(request, load_peft(dequantized, adapter)) < TOLERANCE


def test_integer_matmuls_add_far_less_error_than_4_bit_rounding(make_driver, llama, tmp_path):
    (tmp_path / "q4_0").mkdir()
    rounded, _ = write(llama, "llama-3", [Type.Q4_0], tmp_path / "q4_0")
    rounding_error = mean_error(serve(make_driver(rounded, "rust")), llama)
    file, dequantized = write(llama, "llama-3", TYPES, tmp_path)
    driver = make_driver(file, "rust", dtype="auto")
    assert (driver.info.dtype, driver.info.quantization) == ("bfloat16", "gguf")
    assert mean_error(serve(driver), dequantized) < rounding_error / 4


def test_the_estimate_and_the_weights_are_about_the_size_of_the_file(make_driver, llama, tmp_path):
    file, _ = write(llama, "llama-3", [Type.Q6_K, Type.Q4_K, Type.Q4_K], tmp_path)
    checkpoint = open_checkpoint(str(file), headers_only=True)
    assert check_model(checkpoint, torch.bfloat16)
    size = pytest.approx(file.stat().st_size, rel=0.1)
    assert estimate_memory(checkpoint, torch.bfloat16).weight_bytes == size
    assert make_driver(file, "rust", dtype="auto").info.weight_bytes == size


def test_a_floating_point_file_keeps_its_dtype_or_is_quantized(make_driver, llama, tmp_path):
    file, dequantized = write(llama, "llama-3", [Type.F16], tmp_path)
    info = make_driver(file, "rust", dtype="auto").info
    assert (info.dtype, info.quantization) == ("float16", "")
    request = serve(make_driver(file, "rust", quantize="int8"))
    expected = serve(make_driver(dequantized, "rust", quantize="int8"))
    assert request.output[0].logprob == pytest.approx(expected.output[0].logprob, abs=TOLERANCE)
