"""Tests that each trainer's tensor names load as the adapter that `save_pretrained` writes.

Equal digests mean equal arithmetic, and test_peft_variants.py compares that with PEFT's."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from harness.adapters import edit_config, edit_tensors, make_adapter, rename_tensors
from harness.forms import LLAMA
from harness.reference import TOLERANCE, all_logprobs, load_peft
from lorabay.adapters.formats.keys import PREFIX
from lorabay.adapters.merge.directories import merge_directories
from lorabay.adapters.merge.recipe import Recipe

V_PROJ = "model.layers.1.self_attn.v_proj"


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    targets = ["q_proj", "v_proj", "lm_head", "embed_tokens"]
    directory = tmp_path_factory.mktemp("original")
    return make_adapter(llama, directory, target_modules=targets, alpha_pattern={V_PROJ: 20})


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


KEY_RENAMINGS = {
    "named": lambda key: re.sub(r"(lora_(embedding_)?[AB])", r"\1.default", key),
    "named otherwise": lambda key: re.sub(r"(lora_(embedding_)?[AB])", r"\1.policy", key),
    "no prefix": lambda key: key.removeprefix(PREFIX),
    "prefix twice": lambda key: PREFIX + key,
    "no head": lambda key: key.replace(PREFIX + "model.", PREFIX),
    "compiled outside": lambda key: "_orig_mod." + key,
    "compiled inside": lambda key: key.replace(PREFIX, PREFIX + "_orig_mod."),
    "compiled layers": lambda key: key.replace(".self_attn", "._orig_mod.self_attn"),
    "ddp": lambda key: "module." + key,
    "fsdp": lambda key: re.sub(r"(lora_[AB]\.)", r"\1default._fsdp_wrapped_module.", key),
    "checkpointed": lambda key: key.replace(".self_attn", "._checkpoint_wrapped_module.self_attn"),
    "trl": lambda key: "pretrained_model." + key,
    "tinker": lambda key: key.replace("lm_head", "model.unembed_tokens"),
}


@pytest.mark.parametrize("name", KEY_RENAMINGS)
def test_renamed_keys_load_as_the_same_adapter(load, original, directory, name):
    assert load(rename_tensors(directory, KEY_RENAMINGS[name])).digest == load(original).digest


def test_alpha_pattern_may_include_a_wrapper_prefix(load, original, directory):
    rename_tensors(directory, KEY_RENAMINGS["compiled inside"])
    edit_config(directory, alpha_pattern={f"_orig_mod.{V_PROJ}": 20})
    assert load(directory).digest == load(original).digest


@pytest.mark.parametrize(
    "form",
    [
        *("dora-embedding-and-head", "lora-bias", "parameters", "tokens"),
        *("saved-head", "saved-tied", "saved-mlp"),
    ],
)
def test_a_full_state_dict_loads_as_the_saved_adapter(load, llama, tmp_path, form):
    saved = make_adapter(llama, tmp_path / "saved", seed=1, **LLAMA[form])
    raw = make_adapter(llama, tmp_path / "raw", seed=1, is_raw=True, **LLAMA[form])
    assert load(raw).digest == load(saved).digest


@pytest.mark.parametrize(
    "key", ["v_head.summary.weight", f"{PREFIX}model.layers.0.self_attn.rotary_emb.inv_freq"]
)
@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_tensor_without_effect_logs_a_warning(load, original, directory, logged, key, is_pickled):
    with edit_tensors(directory) as tensors:
        tensors[key] = torch.ones(6)
    if is_pickled:
        torch.save(tensors, directory / "adapter_model.bin")
        (directory / "adapter_model.safetensors").unlink()
    assert load(directory).digest == load(original).digest
    assert any(key in message for message in logged)


def test_merging_renamed_keys_gives_an_adapter_that_peft_loads(
    llama, original, directory, tmp_path
):
    for name in ("named", "tinker", "no head", "compiled outside"):
        rename_tensors(directory, KEY_RENAMINGS[name])
    recipe = Recipe(weights=(0.25, 0.75), strategy="cat")
    out = tmp_path / "merged"
    merge_directories([("a", original), ("b", directory)], recipe, out)
    file = "adapter_model.safetensors"
    assert load_file(out / file).keys() == load_file(original / file).keys()
    merged = all_logprobs(load_peft(llama, out), [1, 2, 3])
    expected = all_logprobs(load_peft(llama, original), [1, 2, 3])
    assert (merged - expected).abs().max() < TOLERANCE
