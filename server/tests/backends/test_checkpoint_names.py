"""Tests checkpoints whose text model is inside a multimodal one, or has older tensor names."""

import json
import re
import shutil

import pytest
import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from harness.adapters import edit_tensors, make_adapter, rename_tensors
from harness.families import ALTERNATING, GEMMA, MODELS, assert_matches_peft, make_family_adapters
from harness.marks import slow
from harness.models import PLACEHOLDERS, WRAPPERS, tiny_config, tiny_model, with_vision
from harness.reference import auto_class
from lorabay.models.registry import MODEL_REGISTRY
from lorabay.utils.module_names import canonical_name


def multimodal_model(directory, name):
    family, changes = MODELS[name]
    text = tiny_config(family, **{key: changes[key] for key in changes.keys() - {"file_size"}})
    return tiny_model(directory, config=with_vision(text))


def digest(driver, directory):
    return driver.shard.store.read(driver.download(directory))[0].digest


@pytest.mark.parametrize(
    "name",
    [
        "ministral3",
        slow("mistral"),
        slow("qwen3.5"),
        slow("qwen3.5-moe"),
        "gemma4-e2b",
        "gemma4-unified",
    ],
)
def test_a_multimodal_checkpoint_matches_peft_on_text(make_driver, tmp_path, name):
    model = multimodal_model(tmp_path / "model", name)
    prompt_suffix = [*PLACEHOLDERS.values(), 1]
    assert_matches_peft(
        make_driver(model, "rust"),
        model,
        make_family_adapters(model, tmp_path),
        70,
        4,
        prompt_suffix,
    )


def test_gemma_3_adapters_load_with_each_module_prefix(make_driver, tmp_path):
    text = tiny_config("gemma3_text", final_logit_softcapping=3.0, **GEMMA | ALTERNATING)
    model = tiny_model(tmp_path / "model", config=with_vision(text))
    pattern = {"model.language_model.layers.1.mlp.up_proj": 30}
    new = make_adapter(model, tmp_path / "new", alpha_pattern=pattern)
    driver = make_driver(model, "rust")
    assert_matches_peft(driver, model, [None, new], 70, 4)

    def with_prefix(prefix):
        def rename(key):
            key = key.replace("model.model.language_model.", f"model.{prefix}.")
            return key.replace("model.model.vision_tower", "model.vision_tower.vision_model")

        return rename_tensors(shutil.copytree(new, tmp_path / f"as-{prefix}"), rename)

    # As transformers 4 named them, and as the text model alone does.
    for prefix in ("language_model.model", "model"):
        assert digest(driver, with_prefix(prefix)) == digest(driver, new)


def test_the_first_published_gemma_4_layout_loads(make_driver, tmp_path):
    """Its config had no `per_layer_config`, and layers that share keys had their own weights."""
    model = multimodal_model(tmp_path / "model", "gemma4-e2b")
    layer = "model.language_model.layers.3"
    path = model / "config.json"
    config = json.loads(path.read_text())
    del config["text_config"]["per_layer_config"]
    config["text_config"]["global_head_dim"] = 16
    path.write_text(json.dumps(config))
    with edit_tensors(model, "model.safetensors") as tensors:
        tensors[f"{layer}.self_attn.k_proj.weight"] = torch.ones(32, 72)
    new = make_adapter(model, tmp_path / "new")
    old = shutil.copytree(new, tmp_path / "old")
    with edit_tensors(old) as tensors:
        for name, shape in (("A", (8, 72)), ("B", (32, 8))):
            key = f"base_model.model.{layer}.self_attn.v_proj.lora_{name}.weight"
            tensors[key] = torch.ones(shape)
    driver = make_driver(model, "rust")
    assert_matches_peft(driver, model, [new], 20, 2)
    assert digest(driver, old) == digest(driver, new)


# The other families' names are tested in test_multimodal.py and test_pooling_models.py.
_COVERED = {kind for kind, _ in (*MODELS.values(), *WRAPPERS.values())}


@pytest.mark.parametrize("family", sorted(MODEL_REGISTRY.keys() & _COVERED))
def test_transformers_renamings_keep_the_canonical_names(family):
    text_types = {wrapper: text_type for text_type, (wrapper, _) in WRAPPERS.items()}
    text_type = text_types.get(family, family)
    fields = next(fields for model_type, fields in MODELS.values() if model_type == text_type)
    config = tiny_config(text_type, **fields)
    if family in text_types:
        config = with_vision(config)
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    names = [name for name in model.state_dict() if not re.search("vision|visual", name)]
    old_names = names
    for conversion in reversed(get_model_conversion_mapping(model)):
        if isinstance(conversion, WeightRenaming):
            undo = conversion.reverse_transform()
            old_names = [undo.rename_source_key(name)[0] for name in old_names]

    canonical_names = [canonical_name(name) for name in names]
    assert [canonical_name(name) for name in old_names] == canonical_names
    assert len(set(canonical_names)) == len(names)
    if family in ("gemma3", "mistral3", "mixtral"):
        assert old_names != names
