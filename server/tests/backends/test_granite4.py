"""Tests what only Granite 4 has. test_families.py compares it with PEFT, as it does each family."""

import pytest
import torch
from safetensors.torch import load_file

from harness.adapters import make_adapter
from harness.driver import Request
from harness.families import MODELS, RAW_LOGPROBS, assert_matches_peft, family_model, random_prompt
from harness.models import edit_json, tiny_config
from harness.quantized import FORMATS, quantize
from harness.reference import TOLERANCE, driven_difference, load_peft
from lorabay.adapters.convert.patches import ConvertedAdapter
from lorabay.adapters.convert.tensor_parallel import join_slices, take_slice
from lorabay.models.loader import read_model_config
from lorabay.ops.patch import Patch
from lorabay.utils.errors import StartupError

HYBRID = "granite4-hybrid-moe"


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("hybrid"), HYBRID)


def test_adapters_may_change_the_experts_and_their_router(make_driver, hybrid, tmp_path):
    stored = load_file(hybrid / "model.safetensors")  # with other names than in memory
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in stored
    parameters = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]
    adapters = [
        make_adapter(hybrid, tmp_path / "experts", r=3, target_parameters=parameters),
        make_adapter(hybrid, tmp_path / "whole", modules_to_save=["router"]),
    ]
    assert_matches_peft(make_driver(hybrid, "rust"), hybrid, adapters, 20, 3)


def test_a_quantised_dense_hybrid_matches_peft_on_two_shards(run_on_two_shards, tmp_path):
    pytest.importorskip("bitsandbytes", reason="bitsandbytes is not installed")
    fields = {"num_local_experts": 0, "mamba_conv_bias": False, "mamba_proj_bias": False}
    model = family_model(tmp_path / "model", HYBRID, **fields)
    quantized, dequantized = quantize(FORMATS["nf4"], model, tmp_path)
    adapter = make_adapter(model, tmp_path / "adapter", use_dora=True)

    def serve(driver):
        handle = driver.download(adapter)
        driver.preload([handle])
        return driver.run([Request(random_prompt(60), 3, handle, scoring=RAW_LOGPROBS)])

    [request], _ = run_on_two_shards(quantized, serve, dtype="float32")
    assert driven_difference(request, load_peft(dequantized, adapter)) < TOLERANCE


def test_joining_the_shards_slices_keeps_one_copy_of_b_and_c(run_on_two_shards, hybrid):
    """Each shard has the outputs of `in_proj` that all heads share, and a merge joins them."""
    _, drivers = run_on_two_shards(hybrid, lambda driver: None)
    target_modules = drivers[0].shard.loader.target_modules
    in_proj = next(module for module in target_modules if module.name.endswith("in_proj"))
    outputs, inputs = in_proj.shape
    assert 2 * in_proj.outputs_per_shard == outputs + 2 * MODELS[HYBRID][1]["mamba_d_state"]
    tensors = {
        "a": torch.randn(3, inputs),
        "b": torch.randn(outputs, 3),
        "gain": torch.randn(outputs),
        "row_ids": torch.arange(0, outputs, 2),
        "rows": torch.randn(outputs, inputs)[::2],
    }
    whole = ConvertedAdapter({in_proj.index: Patch(outputs, **tensors)}, 0, {})
    slices = [take_slice(whole, target_modules, rank) for rank in (0, 1)]
    joined = join_slices(slices, target_modules).patches[in_proj.index]
    assert joined.outputs == outputs
    assert all(getattr(joined, name).equal(tensor) for name, tensor in tensors.items())


@pytest.mark.parametrize(
    "fields",
    [
        {"mamba_n_groups": 2},
        {"time_step_limit": [0.0, 0.1]},
        {"mamba_d_conv": 1},
        {"hidden_act": "gelu"},
        {"layer_types": ["linear_attention"] * 3},
    ],
    ids=str,
)
def test_a_variant_that_is_not_native_is_left_to_transformers(tmp_path, fields):
    model_type, changes = MODELS[HYBRID]
    tiny_config(model_type, **changes).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **fields)
    assert read_model_config(str(tmp_path)).model_impl == "transformers"
    with pytest.raises(StartupError, match=next(iter(fields))):
        read_model_config(str(tmp_path), model_impl="native")
