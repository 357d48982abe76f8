"""Compares adapter merges with PEFT's `add_weighted_adapter`."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from harness.adapters import edit_config, make_adapter
from harness.models import VOCABULARY_SIZE, tiny_tokenizer
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft, scored
from harness.server import lorabay
from lorabay import _native
from lorabay.adapters.merge.directories import merge_directories
from lorabay.adapters.merge.recipe import Recipe
from lorabay.utils.errors import AdapterError

PROMPT = "the quick brown fox jumps over the lazy dog"
WEIGHTS = [0.7, -1.2, 0.4]
STRATEGIES = _native.merge_strategies()
DETERMINISTIC = [strategy for strategy in STRATEGIES if "dare" not in strategy]


@pytest.fixture(scope="module")
def members(llama, tmp_path_factory):
    """Three adapters to merge, with different scales and partly different target modules."""
    root = tmp_path_factory.mktemp("members")
    shared = ["q_proj", "down_proj"]
    return [
        make_adapter(llama, root / "x", lora_alpha=16, target_modules=[*shared, "embed_tokens"]),
        make_adapter(llama, root / "y", lora_alpha=5, target_modules=[*shared, "v_proj"]),
        make_adapter(llama, root / "z", use_rslora=True, target_modules=[*shared, "lm_head"]),
    ]


def try_merge(server, adapter_dirs, **recipe):
    merge = {"ids": list(map(str, adapter_dirs)), **recipe}
    return server.try_generate(PROMPT, merged_adapters=merge, decoder_input_details=True)


def generate_merged(server, adapter_dirs, **recipe):
    response = try_merge(server, adapter_dirs, **recipe)
    assert response.is_success, response.text
    return response.json()


def peft_merge(model, adapter_dirs, weights, strategy, **options):
    reference = load_peft(model, adapter_dirs[0])
    names = ["default", *"bcd"][: len(adapter_dirs)]
    for name, adapter_dir in zip(names[1:], adapter_dirs[1:], strict=True):
        reference.load_adapter(adapter_dir, name)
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
    response = generate_merged(
        server, members, weights=WEIGHTS, merge_strategy=strategy.upper(), **options
    )
    assert (
        difference(response, peft_merge(llama, members, WEIGHTS, strategy, **options)) < TOLERANCE
    )
    assert difference(response, load_peft(llama)) > 10 * TOLERANCE

    density = None if strategy in ("cat", "linear", "svd") else 0.6  # Those prune nothing.
    recipe = Recipe(tuple(WEIGHTS), strategy, density, method)
    rank = merge_directories(
        [(adapter_dir.name, adapter_dir) for adapter_dir in members], recipe, tmp_path
    )
    assert difference(response, load_peft(llama, tmp_path)) < TOLERANCE
    entry = server.adapter(f"{strategy}({', '.join(map(str, members))})")
    assert entry["rank"] == rank == (24 if strategy == "cat" else 8)
    assert entry["bytes"] > 0


@pytest.mark.parametrize("weights", [[1, -1], [0.5, 0], [-1, 0], [0, 1], None])
def test_without_a_strategy_the_sum_is_exact_at_any_ranks(server, llama, adapter, weights):
    adapter_dirs = [adapter("x", r=3, lora_alpha=12), adapter("y", r=10)]
    dense = load_peft(llama)
    for adapter_dir, weight in zip(adapter_dirs, weights or [1, 1], strict=True):
        for name, layer in load_peft(llama, adapter_dir).base_model.model.named_modules():
            if hasattr(layer, "lora_A"):
                dense.get_submodule(name).weight.data += weight * layer.get_delta_weight("default")
    assert difference(generate_merged(server, adapter_dirs, weights=weights), dense) < TOLERANCE


@pytest.fixture(scope="module")
def gpt2_server(start, gpt2):
    with start(gpt2) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["cat", "linear", "svd"])
def test_lora_biases_are_merged_like_peft(gpt2_server, gpt2, tmp_path, strategy):
    adapter_dirs = [
        make_adapter(gpt2, tmp_path / "0", lora_bias=True, lora_alpha=20),
        make_adapter(gpt2, tmp_path / "1"),
        make_adapter(gpt2, tmp_path / "2", lora_bias=True),
    ]
    response = generate_merged(gpt2_server, adapter_dirs, weights=WEIGHTS, merge_strategy=strategy)
    assert difference(response, peft_merge(gpt2, adapter_dirs, WEIGHTS, strategy)) < TOLERANCE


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
def test_a_merge_of_one_adapter_at_weight_one_equals_that_adapter(
    server, llama, adapter, tmp_path, config
):
    adapter_dir = adapter(**config)
    alone = server.generate(PROMPT, adapter_dir, decoder_input_details=True)
    assert_same_output(
        generate_merged(server, [adapter_dir], merge_strategy="ties", density=0.1), alone
    )
    merge_directories([("only", adapter_dir)], Recipe((1.0,), "cat"), tmp_path / "out")
    saved = load_peft(llama, tmp_path / "out", config.get("vocabulary"))
    assert difference(alone, saved) < TOLERANCE


def test_an_offline_merge_of_target_parameters_with_target_modules_needs_the_base_model(
    adapter, tmp_path
):
    parameter = adapter("x", target_modules=[], target_parameters=["q_proj.weight"])
    adapter_dirs = [("x", parameter), ("y", adapter("y", target_modules=["q_proj"]))]
    with pytest.raises(AdapterError, match="target_parameters"):
        merge_directories(adapter_dirs, Recipe((1.0, 1.0), "cat"), tmp_path / "out")


def test_dora_is_rejected_even_in_a_merge_of_one(server, adapter):
    response = try_merge(server, [adapter(use_dora=True)])
    assert response.status_code == 424
    assert "DoRA" in response.json()["error"]


def test_a_cached_prefix_is_not_shared_between_scales_or_recipes(server, members, tmp_path):
    def cached(**target):
        usage = server.complete(list(range(2, 200)), max_tokens=1, **target)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    rescaled = edit_config(shutil.copytree(members[0], tmp_path / "rescaled"), lora_alpha=17)
    recipes = [{}, {"weights": [1, 0.5]}, {"merge_strategy": "linear"}]
    ids = list(map(str, members[:2]))
    targets = [{"merged_adapters": {"ids": ids, **recipe}} for recipe in recipes]
    for target in ({"model": members[0]}, {"model": rescaled}, *targets):
        assert cached(**target) == 0
        assert cached(**target) == 192


@pytest.mark.slow
def test_dare_rescales_and_is_seeded_by_the_recipe(server, members, tmp_path):
    flags = ("--strategy", "dare_linear", "--density", 0.5, "--weights", -0.5, 0)
    assert lorabay("merge", *members[:2], *flags, "-o", tmp_path).returncode == 0
    key = "base_model.model.model.layers.0.mlp.down_proj.lora_B.weight"
    original = load_file(members[0] / "adapter_model.safetensors")[key]
    pruned = load_file(tmp_path / "adapter_model.safetensors")[key]
    kept = pruned != 0
    assert kept.float().mean() == pytest.approx(0.5, abs=0.08)
    torch.testing.assert_close(
        pruned[kept], 2 * original[kept]
    )  # The weight times the scale is -1.

    response = generate_merged(
        server, members[:2], weights=[-0.5, 0], merge_strategy="dare_linear", density=0.5
    )
    assert_same_output(response, server.generate(PROMPT, tmp_path))


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if "dare" in name])
def test_dare_at_full_density_matches_peft(server, llama, members, strategy):
    response = generate_merged(server, members, weights=WEIGHTS, merge_strategy=strategy, density=1)
    reference = peft_merge(llama, members, WEIGHTS, strategy, density=1)
    assert difference(response, reference) < TOLERANCE


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        *(
            ({"merge_strategy": "ties", "density": density}, "density")
            for density in (0, None, 1.5)
        ),
        ({"merge_strategy": "tyes"}, "tyes"),
        ({"weights": [1]}, "weights"),
        ({"weights": [1, 1, 1e300]}, "weights"),
        ({"majority_sign_method": "loudest"}, "majority_sign_method"),
        ({"ids": []}, "adapters"),
        ({"ids": ["", "x"]}, "base model"),
    ],
)
def test_an_invalid_merge_parameter_is_named_in_the_error(server, members, recipe, cause):
    response = try_merge(server, members, **recipe)
    assert response.status_code == 422
    assert cause in response.json()["error"]


@pytest.mark.slow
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
def test_the_server_and_the_command_say_why_adapters_cannot_be_merged(
    server, members, adapter, tmp_path, config, causes
):
    adapter_dirs = [members[0], adapter("other", **config)]
    response = server.post(
        "/v1/completions", prompt="x", lora_adapters=list(map(str, adapter_dirs))
    )
    command = lorabay("merge", *adapter_dirs, "--strategy", "linear", "-o", tmp_path / "out")
    assert (response.status_code, command.returncode) == (400, 1)
    assert all(cause in response.text and cause in command.stderr for cause in causes)
    assert not (tmp_path / "out").exists()


def test_lora_adapters_is_a_linear_merge(server, members):
    ids = list(map(str, members))
    completion = server.complete(PROMPT, lora_adapters=ids, max_tokens=8, ignore_eos=True)
    expected = generate_merged(server, members, merge_strategy="linear")
    assert completion["choices"][0]["text"] == expected["generated_text"]
    for body in ({"lora_adapters": ids[:1]}, {"lora_adapters": ids, "model": ids[0]}):
        assert server.post("/v1/completions", prompt=PROMPT, **body).status_code == 400


def test_a_merge_follows_reloads_of_its_members_and_does_not_need_their_files(
    server, members, tmp_path
):
    x, y, z = members
    copy = shutil.copytree(y, tmp_path / "copy")
    assert server.load("member", copy).is_success
    shutil.rmtree(copy)
    assert_same_output(generate_merged(server, [x, "member"]), generate_merged(server, [x, y]))
    assert server.load("member", z, load_inplace=True).is_success
    assert_same_output(generate_merged(server, [x, "member"]), generate_merged(server, [x, z]))


def test_a_merge_keeps_its_members_tokenizer(server, adapter):
    adapter_dirs = [
        adapter(name, vocabulary=VOCABULARY_SIZE + 1, seed=3, lora_alpha=len(name))
        for name in ("a", "bb")
    ]
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["quick brown"])
    for adapter_dir in adapter_dirs:
        tokenizer.save_pretrained(adapter_dir)
    assert VOCABULARY_SIZE in scored(generate_merged(server, adapter_dirs))[0]
    assert "vocabularies" in try_merge(server, [adapter_dirs[0], adapter("plain")]).text
