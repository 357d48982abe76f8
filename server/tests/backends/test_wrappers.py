"""Checkpoints as they are published: inside a model with vision, and under older names."""

import json
import re
import shutil

import pytest
import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from harness.adapters import edit_tensors, make_adapter, rename_tensors
from harness.families import ALTERNATING, GEMMA, MODELS, adapters_of, assert_matches
from harness.models import PLACEHOLDERS, WRAPPERS, tiny_config, tiny_model, with_vision
from harness.reference import auto_class
from lorabay.models.registry import MODEL_REGISTRY
from lorabay.utils.module_names import canonical_name


def wrapped(folder, name):
    family, changes = MODELS[name]
    text = tiny_config(family, **{key: changes[key] for key in changes.keys() - {"file_size"}})
    return tiny_model(folder, config=with_vision(text))


def digest(driver, folder):
    return driver.shard.store.read(driver.download(folder))[0].digest


@pytest.mark.parametrize(
    "name", ["ministral3", "mistral", "qwen3.5", "qwen3.5-moe", "gemma4-e2b", "gemma4-unified"]
)
def test_a_model_with_vision_serves_its_text(drive, tmp_path, name):
    model = wrapped(tmp_path / "model", name)
    ending = [*PLACEHOLDERS.values(), 1]
    assert_matches(drive(model, "rust"), model, adapters_of(model, tmp_path), 70, 4, ending)


def test_gemma_3_with_vision_serves_its_text_in_every_spelling(drive, tmp_path):
    text = tiny_config("gemma3_text", final_logit_softcapping=3.0, **GEMMA | ALTERNATING)
    model = tiny_model(tmp_path / "model", config=with_vision(text))
    pattern = {"model.language_model.layers.1.mlp.up_proj": 30}
    new = make_adapter(model, tmp_path / "new", alpha_pattern=pattern)
    assert_matches(driver := drive(model, "rust"), model, [None, new], 70, 4)

    def respelt(prefix):
        def rename(key):
            key = key.replace("model.model.language_model.", f"model.{prefix}.")
            return key.replace("model.model.vision_tower", "model.vision_tower.vision_model")

        return rename_tensors(shutil.copytree(new, tmp_path / f"as-{prefix}"), rename)

    # As transformers 4 named them, and as the text model alone does.
    for prefix in ("language_model.model", "model"):
        assert digest(driver, respelt(prefix)) == digest(driver, new)


def test_gemma_4_as_first_published(drive, tmp_path):
    """Its config had no `per_layer_config`, and layers that share keys had their own weights."""
    model, layer = wrapped(tmp_path / "model", "gemma4-e2b"), "model.language_model.layers.3"
    config = json.loads((path := model / "config.json").read_text())
    del config["text_config"]["per_layer_config"]
    config["text_config"]["global_head_dim"] = 16
    path.write_text(json.dumps(config))
    with edit_tensors(model, "model.safetensors") as tensors:
        tensors[f"{layer}.self_attn.k_proj.weight"] = torch.ones(32, 72)
    new = make_adapter(model, tmp_path / "new")
    with edit_tensors(old := shutil.copytree(new, tmp_path / "old")) as tensors:
        for name, shape in (("A", (8, 72)), ("B", (32, 8))):
            key = f"base_model.model.{layer}.self_attn.v_proj.lora_{name}.weight"
            tensors[key] = torch.ones(shape)
    assert_matches(driver := drive(model, "rust"), model, [new], 20, 2)
    assert digest(driver, old) == digest(driver, new)


# The others are loaded under their published names in test_towers.py and test_encoders.py.
_COVERED = {kind for kind, _ in (*MODELS.values(), *WRAPPERS.values())}


@pytest.mark.parametrize("family", sorted(MODEL_REGISTRY.keys() & _COVERED))
def test_transformers_renamings_keep_each_stem(family):
    texts = {wrapper: text for text, (wrapper, _) in WRAPPERS.items()}
    text = texts.get(family, family)
    changes = next(changes for kind, changes in MODELS.values() if kind == text)
    config = (
        with_vision(tiny_config(text, **changes))
        if family in texts
        else tiny_config(text, **changes)
    )
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    renamings = [e for e in get_model_conversion_mapping(model) if isinstance(e, WeightRenaming)]
    names = olds = [name for name in model.state_dict() if not re.search("vision|visual", name)]
    for renaming in reversed(renamings):
        olds = [renaming.reverse_transform().rename_source_key(name)[0] for name in olds]
    assert [*map(canonical_name, olds)] == [*map(canonical_name, names)] and len(
        {*map(canonical_name, names)}
    ) == len(names)
    assert olds != names or family not in ("gemma3", "mistral3", "mixtral")
