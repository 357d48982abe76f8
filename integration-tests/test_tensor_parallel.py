"""Tests that two tensor-parallel shards give the outputs of one."""

import pytest

from harness.adapters import make_adapter
from harness.families import MODELS
from harness.models import tiny_model
from harness.quantized import FORMATS, quantize
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft
from harness.server import concurrently, has_ended, wait_until

pytestmark = pytest.mark.slow

PROMPT = "seven wizards pack boxes"


@pytest.fixture(scope="module")
def two_shards(start, llama):
    """A server with two shards, which evicts every idle adapter but one to the disk cache."""
    flags = ("--max-active-adapters", 1, "--adapter-host-memory", 0, "--threads", 1)
    with start(llama, "--num-shard", 2, *flags) as server:
        yield server


def test_two_shards_give_the_outputs_of_one(two_shards, server, adapter):
    adapters = [None, adapter("a"), adapter("b", r=3)]
    responses = concurrently(lambda adapter_id: two_shards.generate(PROMPT, adapter_id), adapters)
    for adapter_id, response in zip(adapters, responses, strict=True):
        assert_same_output(response, server.generate(PROMPT, adapter_id))
    assert len(two_shards.shards()) == 2


def test_each_shard_holds_only_its_slice_of_an_adapter(two_shards, server, adapter):
    """In a column-parallel layer, each shard holds all of A and half of B."""
    adapter_dir = adapter(r=32, target_modules=["up_proj"])
    sizes = []
    for target in (server, two_shards):
        target.generate(PROMPT, adapter_dir)
        sizes.append(target.adapter(adapter_dir)["bytes"])
    # Two layers in float32. B's 100 outputs, or 50, are padded to a multiple of 16.
    assert sizes == [2 * 4 * 32 * (72 + outputs) for outputs in (112, 64)]
    assert two_shards.adapter(adapter_dir)["digest"] == server.adapter(adapter_dir)["digest"]


@pytest.mark.parametrize("strategy", ["cat", "ties", "dare_linear", "svd"])
def test_two_shards_merge_adapters_like_one(two_shards, server, adapter, strategy):
    ids = [str(adapter(name)) for name in ("a", "b")]
    merge = {"ids": ids, "weights": [0.7, -0.4], "merge_strategy": strategy, "density": 0.5}
    expected = server.generate(PROMPT, merged_adapters=merge)
    assert_same_output(two_shards.generate(PROMPT, merged_adapters=merge), expected)


def test_a_hybrid_moe_model_with_lora_on_its_experts_matches_peft(launch, tmp_path):
    family, changes = MODELS["qwen3.5-moe"]
    model = tiny_model(tmp_path / "model", family, **changes)
    adapter_dir = make_adapter(
        model, tmp_path / "a", target_parameters=["gate_up_proj", "down_proj"]
    )
    server = launch(model, "--num-shard", 2, "--threads", 1, "--adapter-dir", tmp_path)
    for adapter_id in (None, adapter_dir):
        response = server.generate(PROMPT, adapter_id, decoder_input_details=True)
        assert difference(response, load_peft(model, adapter_id)) < TOLERANCE


def test_a_shard_crash_during_startup_stops_the_other_shards(launch, llama):
    server = launch(llama, "--num-shard", 2, wait=False)
    wait_until(lambda: len(server.shards()) == 2, "both shards run")
    first, second = server.shards()
    first.suspend()
    second.kill()
    assert server.process.wait(60) == 1
    assert "error: the shard of rank 1" in server.log
    assert has_ended(first)
    assert not list(server.scratch.glob("lorabay-*"))


def test_a_quantised_checkpoint_matches_peft(launch, tmp_path):
    model = tiny_model(tmp_path / "model", hidden_size=96, intermediate_size=160, head_dim=16)
    quantized, dequantized = quantize(FORMATS["awq"], model, tmp_path)
    adapter_dir = tmp_path / "adapter"
    make_adapter(model, adapter_dir, use_dora=True)
    flags = "--num-shard", 2, "--threads", 1, "--dtype", "float32", "--quantization", "awq_marlin"
    server = launch(quantized, *flags)
    response = server.generate(PROMPT, adapter_dir, decoder_input_details=True)
    assert difference(response, load_peft(dequantized, adapter_dir)) < TOLERANCE
    assert server.http.get("/info").json()["quantization"] == "awq"
