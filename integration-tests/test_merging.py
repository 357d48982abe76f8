"""Merges against PEFT's `add_weighted_adapter`."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from harness.adapters import edit_config, make_adapter
from harness.models import VOCABULARY_SIZE, tiny_tokenizer
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft, scored
from harness.server import lorabay
from lorabay.adapters.merge.directories import merge_directories
from lorabay.adapters.merge.recipe import STRATEGIES, Recipe
from lorabay.utils.errors import AdapterError

PROMPT = "the quick brown fox jumps over the lazy dog"
WEIGHTS = [0.7, -1.2, 0.4]
DETERMINISTIC = [strategy for strategy in STRATEGIES if "dare" not in strategy]


@pytest.fixture(scope="module")
def members(llama, tmp_path_factory):
    folder, shared = tmp_path_factory.mktemp("members"), ["q_proj", "down_proj"]
    return [
        make_adapter(llama, folder / "x", lora_alpha=16, target_modules=[*shared, "embed_tokens"]),
        make_adapter(llama, folder / "y", lora_alpha=5, target_modules=[*shared, "v_proj"]),
        make_adapter(llama, folder / "z", use_rslora=True, target_modules=[*shared, "lm_head"]),
    ]


def try_merge(server, folders, **recipe):
    merge = {"ids": list(map(str, folders)), **recipe}
    return server.try_generate(PROMPT, merged_adapters=merge, decoder_input_details=True)


def merged(server, folders, **recipe):
    response = try_merge(server, folders, **recipe)
    assert response.is_success, response.text
    return response.json()


def pefts_merge(model, folders, weights, strategy, **options):
    reference, names = load_peft(model, folders[0]), ["default", *"bcd"][: len(folders)]
    for name, folder in zip(names[1:], folders[1:], strict=True):
        reference.load_adapter(folder, name)
    reference.add_weighted_adapter(names, weights, "merged", strategy, **options)
    reference.set_adapter("merged")
    return reference.eval()


@pytest.mark.parametrize(
    ("strategy", "method"),
    [
        *((name, "total") for name in DETERMINISTIC),
        ("ties", "frequency"),
        ("ties_svd", "frequency"),
    ],
)
def test_each_strategy_matches_peft_served_and_saved(
    server, llama, members, tmp_path, strategy, method
):
    options = {"density": 0.6, "majority_sign_method": method}
    reply = merged(server, members, weights=WEIGHTS, merge_strategy=strategy.upper(), **options)
    assert difference(reply, pefts_merge(llama, members, WEIGHTS, strategy, **options)) < TOLERANCE
    assert difference(reply, load_peft(llama)) > 10 * TOLERANCE

    recipe = Recipe.checked(3, WEIGHTS, strategy, 0.6, method)
    rank = merge_directories([(folder.name, folder) for folder in members], recipe, tmp_path)
    assert difference(reply, load_peft(llama, tmp_path)) < TOLERANCE
    entry = server.adapter(f"{strategy}({', '.join(map(str, members))})")
    assert entry["rank"] == rank == (24 if strategy == "cat" else 8) and entry["bytes"] > 0


@pytest.mark.parametrize("weights", [[1, -1], [0.5, 0], [-1, 0], [0, 1], None])
def test_without_a_strategy_the_sum_is_exact_at_any_ranks(server, llama, adapter, weights):
    folders = [adapter("x", r=3, lora_alpha=12), adapter("y", r=10)]
    dense = load_peft(llama)
    for folder, weight in zip(folders, weights or [1, 1], strict=True):
        for name, layer in load_peft(llama, folder).base_model.model.named_modules():
            if hasattr(layer, "lora_A"):
                dense.get_submodule(name).weight.data += weight * layer.get_delta_weight("default")
    assert difference(merged(server, folders, weights=weights), dense) < TOLERANCE


@pytest.mark.parametrize("strategy", ["cat", "linear", "svd"])
def test_lora_biases_are_weighted_too(gpt2, launch, tmp_path, strategy):
    configs = [{"lora_bias": True, "lora_alpha": 20}, {}, {"lora_bias": True}]
    folders = [make_adapter(gpt2, tmp_path / str(i), **config) for i, config in enumerate(configs)]
    reply = merged(launch(gpt2), folders, weights=WEIGHTS, merge_strategy=strategy)
    assert difference(reply, pefts_merge(gpt2, folders, WEIGHTS, strategy)) < TOLERANCE


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "rank_pattern": {"v_proj": 3}},
        {"lora_bias": True, "lora_alpha": 20},
        {"modules_to_save": ["lm_head", "norm"]},
        {"vocabulary": VOCABULARY_SIZE + 3, "target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_one_adapter_at_weight_one_is_itself(server, llama, adapter, tmp_path, config):
    folder = adapter(**config)
    alone = server.generate(PROMPT, folder, decoder_input_details=True)
    assert_same_output(merged(server, [folder], merge_strategy="ties", density=0.1), alone)
    merge_directories([("only", folder)], Recipe((1.0,), "cat"), tmp_path / "out")
    saved = load_peft(llama, tmp_path / "out", config.get("vocabulary"))
    assert difference(alone, saved) < TOLERANCE


def test_a_parameter_is_not_merged_with_a_module_without_the_base_model(adapter, tmp_path):
    parameter = adapter("x", target_modules=[], target_parameters=["q_proj.weight"])
    folders = [("x", parameter), ("y", adapter("y", target_modules=["q_proj"]))]
    with pytest.raises(AdapterError, match="target_parameters"):
        merge_directories(folders, Recipe((1.0, 1.0), "cat"), tmp_path / "out")


def test_dora_is_refused_even_alone(server, adapter):
    response = try_merge(server, [adapter(use_dora=True)])
    assert response.status_code == 424 and "DoRA" in response.json()["error"]


def test_a_cached_prefix_is_not_shared_between_scales_or_recipes(server, members, tmp_path):
    def cached(**target):
        usage = server.complete(list(range(2, 200)), max_tokens=1, **target)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    rescaled = edit_config(shutil.copytree(members[0], tmp_path / "rescaled"), lora_alpha=17)
    recipes = [{}, {"weights": [1, 0.5]}, {"merge_strategy": "linear"}]
    targets = [{"merged_adapters": {"ids": list(map(str, members[:2])), **r}} for r in recipes]
    for target in ({"model": members[0]}, {"model": rescaled}, *targets):
        assert (cached(**target), cached(**target)) == (0, 192)


def test_dare_rescales_and_is_seeded_by_the_recipe(server, members, tmp_path):
    flags = ("--strategy", "dare_linear", "--density", 0.5, "--weights", -0.5, 0)
    assert lorabay("merge", *members[:2], *flags, "-o", tmp_path).returncode == 0
    key = "base_model.model.model.layers.0.mlp.down_proj.lora_B.weight"
    original, pruned = (
        load_file(f / "adapter_model.safetensors")[key] for f in (members[0], tmp_path)
    )
    kept = pruned != 0
    assert kept.float().mean() == pytest.approx(0.5, abs=0.08)
    torch.testing.assert_close(pruned[kept], 2 * original[kept])  # weight · scale is -1

    reply = merged(
        server, members[:2], weights=[-0.5, 0], merge_strategy="dare_linear", density=0.5
    )
    assert_same_output(reply, server.generate(PROMPT, tmp_path))


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if "dare" in name])
def test_dare_at_full_density_matches_peft(server, llama, members, strategy):
    reply = merged(server, members, weights=WEIGHTS, merge_strategy=strategy, density=1)
    reference = pefts_merge(llama, members, WEIGHTS, strategy, density=1)
    assert difference(reply, reference) < TOLERANCE


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        *(({"merge_strategy": "ties", "density": d}, "density") for d in (0, None, 1.5)),
        ({"merge_strategy": "tyes"}, "tyes"),
        ({"weights": [1]}, "weights"),
        ({"weights": [1, 1, 1e300]}, "weights"),
        ({"majority_sign_method": "loudest"}, "majority_sign_method"),
        ({"ids": []}, "adapters"),
        ({"ids": ["", "x"]}, "base model"),
    ],
)
def test_a_bad_recipe_is_named(server, members, recipe, cause):
    response = try_merge(server, members, **recipe)
    assert response.status_code == 422 and cause in response.json()["error"]


@pytest.mark.parametrize(
    ("config", "causes"),
    [
        ({"r": 4}, ["other' has rank 4", "x' has rank 8"]),
        ({"rank_pattern": {"q_proj": 2}}, ["q_proj", "has rank 2"]),
        ({"use_dora": True}, ["DoRA"]),
        ({"modules_to_save": ["norm"]}, ["norm", "only LoRA factors"]),
    ],
    ids=str,
)
def test_what_cannot_be_merged_is_named(server, members, adapter, tmp_path, config, causes):
    folders = [members[0], adapter("other", **config)]
    response = server.post("/v1/completions", prompt="x", lora_adapters=list(map(str, folders)))
    command = lorabay("merge", *folders, "--strategy", "linear", "-o", tmp_path / "out")
    assert (response.status_code, command.returncode) == (400, 1)
    assert all(cause in response.text and cause in command.stderr for cause in causes)
    assert not (tmp_path / "out").exists()


def test_lora_adapters_is_a_linear_merge(server, members):
    ids = list(map(str, members))
    text = server.complete(PROMPT, lora_adapters=ids, max_tokens=8, ignore_eos=True)["choices"][0][
        "text"
    ]
    assert text == merged(server, members, merge_strategy="linear")["generated_text"]
    for body in ({"lora_adapters": ids[:1]}, {"lora_adapters": ids, "model": ids[0]}):
        assert server.post("/v1/completions", prompt=PROMPT, **body).status_code == 400


def test_a_merge_follows_updates_of_its_members_and_not_their_files(server, members, tmp_path):
    x, y, z = members
    copy = shutil.copytree(y, tmp_path / "copy")
    assert server.load("member", copy).is_success
    shutil.rmtree(copy)
    assert_same_output(merged(server, [x, "member"]), merged(server, [x, y]))
    assert server.load("member", z, load_inplace=True).is_success
    assert_same_output(merged(server, [x, "member"]), merged(server, [x, z]))


def test_a_merge_keeps_its_members_tokenizer(server, adapter):
    folders = [
        adapter(name, vocabulary=VOCABULARY_SIZE + 1, seed=3, lora_alpha=len(name))
        for name in ("a", "bb")
    ]
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["quick brown"])
    for folder in folders:
        tokenizer.save_pretrained(folder)
    assert VOCABULARY_SIZE in scored(merged(server, folders))[0]
    assert "vocabularies" in try_merge(server, [folders[0], adapter("plain")]).text
