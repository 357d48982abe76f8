"""However a trainer spells an adapter's keys, it is the adapter that `save_pretrained` writes.

Equal digests mean equal arithmetic, and test_forms.py compares that with PEFT's."""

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

V = "model.layers.1.self_attn.v_proj"


@pytest.fixture(scope="module")
def clean(llama, tmp_path_factory):
    targets = ["q_proj", "v_proj", "lm_head", "embed_tokens"]
    folder = tmp_path_factory.mktemp("clean")
    return make_adapter(llama, folder, target_modules=targets, alpha_pattern={V: 20})


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "adapter")


SPELLINGS = {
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


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_changes_nothing(load, clean, folder, name):
    assert load(rename_tensors(folder, SPELLINGS[name])).digest == load(clean).digest


def test_a_pattern_may_name_a_trainers_wrapper(load, clean, folder):
    rename_tensors(folder, SPELLINGS["compiled inside"])
    edit_config(folder, alpha_pattern={f"_orig_mod.{V}": 20})
    assert load(folder).digest == load(clean).digest


@pytest.mark.parametrize(
    "form",
    [
        *("dora-embedding-and-head", "lora-bias", "parameters", "tokens"),
        *("saved-head", "saved-tied", "saved-mlp"),
    ],
)
def test_a_whole_state_dict_is_the_adapter_in_it(load, llama, tmp_path, form):
    saved, raw = (
        make_adapter(llama, tmp_path / str(is_raw), seed=1, is_raw=is_raw, **LLAMA[form])
        for is_raw in (False, True)
    )
    assert load(raw).digest == load(saved).digest


@pytest.mark.parametrize(
    "key", ["v_head.summary.weight", f"{PREFIX}model.layers.0.self_attn.rotary_emb.inv_freq"]
)
@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_tensor_without_effect_earns_a_warning(load, clean, folder, logged, key, is_pickled):
    with edit_tensors(folder) as tensors:
        tensors[key] = torch.ones(6)
    if is_pickled:
        torch.save(tensors, folder / "adapter_model.bin")
        (folder / "adapter_model.safetensors").unlink()
    assert load(folder).digest == load(clean).digest
    assert any(key in message for message in logged)


def test_a_merge_of_other_spellings_is_a_folder_that_peft_loads(llama, clean, folder, tmp_path):
    for name in ("named", "tinker", "no head", "compiled outside"):
        rename_tensors(folder, SPELLINGS[name])
    recipe = Recipe.checked(2, [0.25, 0.75], "cat", None, "total")
    merge_directories([("a", clean), ("b", folder)], recipe, out := tmp_path / "merged")
    file = "adapter_model.safetensors"
    assert load_file(out / file).keys() == load_file(clean / file).keys()
    merged, whole = (all_logprobs(load_peft(llama, each), [1, 2, 3]) for each in (out, clean))
    assert (merged - whole).abs().max() < TOLERANCE
