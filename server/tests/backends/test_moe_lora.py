"""Tests LoRA on MoE experts, against PEFT where it loads the layout and else merged weights."""

import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from peft.utils.merge_utils import ties
from safetensors.torch import load_file

from harness.adapters import edit_config, edit_tensors, make_adapter, rename_tensors
from harness.architectures import reference
from harness.driver import Request
from harness.experts import ALPHA, FUSED, SEPARATE, ExpertLora, LoraTerm
from harness.families import RAW_LOGPROBS, family_model
from harness.marks import slow, slow_except
from harness.models import VOCABULARY_SIZE, tiny_model
from harness.reference import TOLERANCE, all_logprobs, driven_difference
from lorabay.adapters.convert.tensor_parallel import join_slices
from lorabay.adapters.loader import AdapterLoader
from lorabay.adapters.merge.directories import merge_directories
from lorabay.adapters.merge.recipe import Recipe
from lorabay.adapters.pool.packed import unpack_adapter
from lorabay.adapters.sources import AdapterSources, operator_source
from lorabay.models.loader import load_model, open_checkpoint
from lorabay.models.transformers.packed_pass import PackedPass
from lorabay.ops.matrix import WeightFormat
from lorabay.proto import shard_pb2 as pb
from lorabay.utils.errors import AdapterError, AdapterTooLarge

# The hidden size is 72, so Mixtral's gate_up_proj is square, and so is gpt-oss's down_proj.
SIZES = {"mixtral": {"intermediate_size": 36}, "gpt-oss": {"intermediate_size": 72}}
SQUARE = {"mixtral": "gate_up_proj", "gpt-oss": "down_proj"}
CLASSES = {"qwen3-moe": "Qwen3Moe", "mixtral": "Mixtral", "gpt-oss": "GptOss"}
FUSED_PARAMETERS = ["experts.down_proj", "experts.gate_up_proj"]
EXPERTS = "base_model.model.model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def model_of(name):
        return family_model(tmp_path_factory.mktemp(name), name, **SIZES.get(name, {}))

    return model_of


@pytest.fixture(scope="module")
def loader_of(model_of):
    @cache
    def loader_of(name):
        format = WeightFormat(torch.float32)
        target_modules = load_model(open_checkpoint(str(model_of(name))), format).target_modules
        return AdapterLoader("", target_modules, format, AdapterSources([]), 1 << 30)

    return loader_of


def read(loader, directory):
    return loader.load(operator_source(str(directory))).adapter


def digest(loader, directory):
    return read(loader, directory).layout.digest


def from_peft(model, directory, **config):
    return make_adapter(model, directory, **{"r": 3, "target_modules": ["q_proj"]} | config)


@pytest.fixture(scope="module")
def layouts_of(model_of, tmp_path_factory):
    """Returns a function that maps each of a model's adapters, and None, to its reference."""

    @cache
    def layouts_of(name):
        model = model_of(name)
        root = tmp_path_factory.mktemp("layouts")
        is_gpt_oss = name == "gpt-oss"
        router = "router.weight" if is_gpt_oss else "gate.weight"
        patterns = {"rank_pattern": {"0.mlp.experts.down_proj": 5, router: 2}}
        patterns |= {"alpha_pattern": {"gate_up_proj": 3}, "use_rslora": True}
        directories = [
            from_peft(
                model, root / "peft", target_parameters=[*FUSED_PARAMETERS, router], **patterns
            ),
            from_peft(model, root / "gate-up", r=17, target_parameters=["gate_up_proj"]),
            from_peft(model, root / "router", modules_to_save=[f"mlp.{router.split('.')[0]}"]),
        ]
        if not is_gpt_oss:
            directories.append(from_peft(model, root / "all-linear", target_modules="all-linear"))
        unmarked = {"base_model_class": f"{CLASSES[name]}ForCausalLM", "unsloth_fixed": True}
        ragged = ExpertLora(model, root / "ragged", SEPARATE[1:], r=4)
        for terms in ragged.terms.values():
            del terms[0]
            terms[1] = terms[1]._replace(scale=-1.0)
            terms[2] = LoraTerm(terms[2].a[:2], terms[2].b[:, :2], ALPHA / 2)
        others = [
            ExpertLora(model, root / "0.18").save_fused(not is_gpt_oss, peft_version="0.18.1"),
            ExpertLora(model, root / "old-unsloth").save_fused(
                is_grouped=True, auto_mapping=unmarked
            ),
            ExpertLora(model, root / "tinker", SEPARATE, r=5, is_shared=True).save_stacked(),
            ExpertLora(model, root / "megatron").save_as_megatron(),
            ExpertLora(model, root / "apart", SEPARATE).save_per_expert(),
            ragged.save_per_expert(
                rank_pattern={r"2\.\w+": 2}, alpha_pattern={r"experts\.1\.\w+": -4}
            ),
        ]
        return (
            {None: reference(model)}
            | {directory: reference(model, directory) for directory in directories}
            | {adapter.directory: adapter.reference() for adapter in others}
        )

    return layouts_of


def serve(driver, directories):
    handles = driver.download_all(directories)
    driver.preload(handles)
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(1, VOCABULARY_SIZE, (len(handles), 21), generator=generator).tolist()
    pairs = zip(prompts, handles, strict=True)
    return driver.run(
        [Request(prompt, 3, handle, scoring=RAW_LOGPROBS) for prompt, handle in pairs]
    )


def assert_match(requests, references):
    for request, (directory, expected) in zip(requests, references.items(), strict=True):
        assert driven_difference(request, expected) < TOLERANCE, directory
        assert not directory or driven_difference(request, references[None]) > 10 * TOLERANCE


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
@pytest.mark.parametrize("name", slow_except(CLASSES, "qwen3-moe"))
def test_every_layout_matches_in_one_batch(make_driver, model_of, layouts_of, name, model_impl):
    driver = make_driver(model_of(name), "rust", model_impl=model_impl)
    assert_match(serve(driver, layouts_of(name)), layouts_of(name))


@pytest.mark.parametrize("name", ["qwen3-moe", slow("gpt-oss")])
def test_every_layout_matches_with_tensor_parallelism(
    run_on_two_shards, model_of, layouts_of, loader_of, name
):
    references = layouts_of(name)
    requests, drivers = run_on_two_shards(model_of(name), lambda driver: serve(driver, references))
    assert_match(requests, references)

    # Joining the shards' slices, as a merge does, gives the unsharded adapter.
    unsharded = loader_of(name)
    target_modules = drivers[0].shard.loader.target_modules
    format = WeightFormat(torch.float32)
    for request, directory in list(zip(requests, references, strict=True))[1:]:
        slices = [
            unpack_adapter(*driver.shard.store.read(request.adapter), target_modules, format)
            for driver in drivers
        ]
        joined = unsharded._pack(join_slices(slices, target_modules))
        assert joined.layout.digest == digest(unsharded, directory)


@pytest.mark.parametrize("name", [slow("qwen3.5-moe"), "gemma4-moe"])
def test_experts_with_a_shared_mlp_match_peft(make_driver, model_of, tmp_path, name):
    model = model_of(name)
    directory = from_peft(
        model, tmp_path, target_modules="all-linear", target_parameters=FUSED_PARAMETERS
    )
    references = {None: reference(model), directory: reference(model, directory)}
    assert_match(serve(make_driver(model, "rust"), references), references)


def test_the_transformers_backend_batches_expert_adapters(
    make_driver, model_of, layouts_of, monkeypatch
):
    def run(packed, *others, real=PackedPass.run):
        adapters_per_pass.append(len({chunk.slot for chunk in packed.chunks}))
        return real(packed, *others)

    adapters_per_pass = []
    directories = layouts_of("mixtral")
    monkeypatch.setattr(PackedPass, "run", run)
    sizes = {"model_impl": "transformers", "max_batch_prefill_tokens": 256}
    serve(make_driver(model_of("mixtral"), "rust", **sizes), directories)
    assert adapters_per_pass[-3:] == [len(directories)] * 3


def test_transformers_4_expert_names_match_peft(make_driver, model_of, tmp_path):
    model = model_of("mixtral")
    targets = ["w1", "w2", "w3", "gate"]
    adapter = ExpertLora(model, tmp_path / "old", SEPARATE)
    directory = adapter.save_per_expert("{layer}.{expert}.{w}", target_modules=targets).directory
    with edit_tensors(directory) as tensors:
        for layer in range(2):
            for letter, shape in ("A", (3, 72)), ("B", (4, 3)):
                key = f"base_model.model.model.layers.{layer}.mlp.gate.lora_{letter}.weight"
                tensors[key] = torch.randn(shape) / 4
    rename_tensors(directory, lambda key: key.replace(".mlp.", ".block_sparse_moe."))
    references = {None: reference(model), directory: reference(model, directory)}
    requests = serve(make_driver(model, "rust"), references)
    assert_match(requests, references)
    assert (
        driven_difference(requests[1], adapter.reference()) > 10 * TOLERANCE
    )  # it has no LoRA on the router


@pytest.mark.parametrize("name", ["gpt-oss", slow("qwen3.5-moe")])
def test_tinkers_attention_module_names_match_peft(make_driver, model_of, tmp_path, name):
    model = model_of(name)
    directory = from_peft(model, tmp_path, target_modules=["q_proj", "in_proj_qkv"], lora_alpha=5)
    references = {None: reference(model), directory: reference(model, directory)}
    with edit_tensors(directory) as tensors:
        for key in [key for key in tensors if "in_proj_qkv" in key]:
            fused = tensors.pop(key)
            parts = fused.tensor_split([20, 40]) if "lora_B" in key else [fused] * 3
            for sign, letter, part in zip((1, -1, 1), "qkv", parts, strict=True):
                tensors[key.replace("qkv", letter)] = sign * part
    if name == "gpt-oss":
        rename_tensors(directory, lambda key: key.replace("self_attn", "attn"))
    assert_match(serve(make_driver(model, "rust"), references), references)


def unsloth_layouts(**parameters):
    return {"parameters": {name: {"lora_B_layout": mark} for name, mark in parameters.items()}}


OLD_UNSLOTH = {"base_model_class": "Qwen3MoeForCausalLM", "unsloth_fixed": True}
MIXED = {
    "unsloth_fused_expert_lora": unsloth_layouts(
        gate_up_proj="rank_major", down_proj="grouped_by_expert"
    )
}


@pytest.mark.parametrize(
    "options",
    [
        {"is_grouped": True, "lora_B_layout": "grouped_by_expert"},
        {"is_grouped": True, "is_reversed": True, "auto_mapping": OLD_UNSLOTH},
        {"lora_B_layout": "rank_major", "auto_mapping": OLD_UNSLOTH},
        {"auto_mapping": OLD_UNSLOTH | {"base_model_class": "OlmoeForCausalLM"}},
        {"is_grouped": "down_proj"} | MIXED,
        {"is_grouped": "down_proj", "auto_mapping": OLD_UNSLOTH | MIXED},
        {"target_parameters": ["gate_up_proj", "down_proj", "down_proj.weight"]},
    ],
    ids=str,
)
def test_the_config_selects_the_layout_of_fused_factors(model_of, loader_of, tmp_path, options):
    loader = loader_of("qwen3-moe")
    adapter = ExpertLora(model_of("qwen3-moe"), tmp_path / "peft")
    expected = digest(loader, adapter.save_fused().directory)
    adapter.directory = tmp_path / "other"
    assert digest(loader, adapter.save_fused(**options).directory) == expected


@pytest.mark.parametrize(
    ("name", "reversed_by_version"),
    [
        ("mixtral", {"0.18.1": True, "0.19.0": True, "0.19.1": False, "0.21.1.dev0@f00": False}),
        ("gpt-oss", {None: False, "0.18.1": False, "0.19.0": True, "0.19.1": False}),
    ],
)
def test_peft_version_decides_whether_a_square_update_is_transposed(
    model_of, loader_of, tmp_path, name, reversed_by_version
):
    loader = loader_of(name)
    adapter = ExpertLora(model_of(name), tmp_path / "current", [SQUARE[name]])
    expected = digest(loader, adapter.save_fused().directory)
    for version, is_reversed in reversed_by_version.items():
        adapter.directory = tmp_path / str(version)
        adapter.save_fused(is_reversed, peft_version=version)
        assert digest(loader, adapter.directory) == expected, version
    for version in {None, "0.19.1.dev0@f00"} - reversed_by_version.keys():
        with pytest.raises(AdapterError, match=r"square.*peft_version"):
            read(loader, edit_config(adapter.directory, peft_version=version))


def test_a_non_square_projection_shows_whether_both_are_transposed(model_of, loader_of, tmp_path):
    loader = loader_of("mixtral")
    adapter = ExpertLora(model_of("mixtral"), tmp_path / "current")
    expected = digest(loader, adapter.save_fused().directory)
    adapter.directory = tmp_path / "reversed"
    assert digest(loader, adapter.save_fused(is_reversed=True).directory) == expected


def test_unsloths_per_expert_gpt_oss_layout_equals_the_fused_one(model_of, loader_of, tmp_path):
    loader = loader_of("gpt-oss")
    adapter = ExpertLora(model_of("gpt-oss"), tmp_path / "fused")
    expected = digest(loader, adapter.save_fused().directory)
    adapter.directory = tmp_path / "apart"
    adapter.save_per_expert("{layer}.{projection}s.{expert}")
    assert digest(loader, adapter.directory) == expected


def test_the_lora_tensors_of_a_state_dict_equal_the_saved_adapter(model_of, loader_of, tmp_path):
    model = model_of("qwen3-moe")
    loader = loader_of("qwen3-moe")
    saved, raw = (
        from_peft(
            model, tmp_path / str(is_raw), target_modules=list(SEPARATE), seed=1, is_raw=is_raw
        )
        for is_raw in (False, True)
    )
    with pytest.raises(AdapterError, match=r"saves .*down_proj.* whole"):
        read(loader, raw)
    with edit_tensors(raw) as tensors:
        for key in [key for key in tensors if "lora_" not in key]:
            del tensors[key]
    assert digest(loader, raw) == digest(loader, saved)


def test_an_adapters_pool_size_is_the_size_of_its_factors(model_of, loader_of, tmp_path):
    """Outputs are padded to 16, and each expert's factor to 64 bytes, which these sizes fill."""
    model = tiny_model(tmp_path / "model", "mixtral", hidden_size=48, intermediate_size=32)
    checkpoint = open_checkpoint(str(model))
    target_modules = load_model(checkpoint, WeightFormat(torch.float32)).target_modules
    for adapter in (
        ExpertLora(model, tmp_path / "fused").save_fused(),
        ExpertLora(model, tmp_path / "apart", SEPARATE).save_per_expert(),
        ExpertLora(model, tmp_path / "shared", SEPARATE, is_shared=True).save_stacked(),
    ):
        tensors = load_file(adapter.directory / "adapter_model.safetensors")
        size = sum(tensor.nbytes for tensor in tensors.values())
        loader = replace(loader_of("mixtral"), target_modules=target_modules, pool_bytes=size)
        layout = read(loader, adapter.directory).layout
        assert (layout.size, layout.rank) == (size, 3)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(AdapterTooLarge):
            patch.delattr("lorabay.adapters.loader.convert_adapter")
            read(replace(loader, pool_bytes=size - 1), adapter.directory)


def test_the_size_check_pads_all_experts_to_the_largest_rank(
    model_of, loader_of, tmp_path, monkeypatch
):
    adapter = ExpertLora(model_of("qwen3-moe"), tmp_path / "one", ["up_proj"], r=64)
    adapter.terms = {key: {3: terms[3]} for key, terms in adapter.terms.items()}
    loader = loader_of("qwen3-moe")
    size = read(loader, adapter.save_per_expert().directory).layout.size
    monkeypatch.delattr("lorabay.adapters.loader.convert_adapter")
    with pytest.raises(AdapterTooLarge):
        read(replace(loader, pool_bytes=size - 1), adapter.directory)


def add_to_each_expert(role):
    """Returns an edit that gives each expert a vector of this role, with one value per output."""

    def change(tensors):
        for key, b in [(key, b) for key, b in tensors.items() if "lora_B" in key]:
            tensors[key.replace("lora_B.weight", role)] = torch.ones(len(b))

    return change


def add_tensor(name, *shape):
    return lambda tensors: tensors.update({f"{EXPERTS}.{name}": torch.ones(shape)})


def add_lora(name, a_shape, b_shape):
    def change(tensors):
        tensors[f"{EXPERTS}.{name}.lora_A.weight"] = torch.ones(a_shape)
        tensors[f"{EXPERTS}.{name}.lora_B.weight"] = torch.ones(b_shape)

    return change


@pytest.mark.parametrize(
    ("layout", "config", "change", "cause"),
    [
        ("apart", {"use_dora": True}, add_to_each_expert("lora_magnitude_vector"), "DoRA on"),
        ("apart", {"lora_bias": True}, add_to_each_expert("lora_B.bias"), "a bias for"),
        ("apart", {}, add_tensor("2.up_proj.weight", 20, 72), "saves the weights"),
        ("apart", {}, add_lora("7.up_proj", (3, 72), (20, 3)), "expert 7 .* has 7"),
        ("apart", {}, add_lora("2.up_proj", (3, 71), (20, 3)), "trained on another"),
        ("apart", {}, add_lora("2.w3", (3, 72), (20, 3)), "contradicts"),
        ("apart", {}, add_lora("w3", (1, 3, 72), (7, 20, 3)), "contradicts"),
        ("fused", {}, add_lora("w3", (2, 3, 72), (7, 20, 3)), "trained on another"),
        ("fused", {}, add_lora("up_proj", (3, 72), (20, 3)), "3 axes"),
        ("fused", {}, add_tensor("gate_up_proj_bias", 7, 40), "saves .*gate_up_proj_bias whole"),
        ("fused", {"modules_to_save": ["experts"]}, add_tensor("down_proj", 7, 72, 20), "whole"),
        ("fused", {"target_parameters": ["experts.down_proj_bias"]}, None, "down_proj_bias"),
        ("fused", {"target_parameters": ["down_proj"]}, None, "which projection"),
        ("fused", {"r": 2}, None, "r = 2 for each expert"),
        ("fused", {"r": 7}, None, "trained on another"),
        ("fused", {"lora_B_layout": "mixed"}, None, "lora_B_layout .* 'mixed'"),
        ("fused", {"unsloth_fused_expert_lora": {"lora_A_layout": "x"}}, None, "lora_A_layout"),
        ("fused", {"auto_mapping": {"unsloth_fixed": True}}, None, "set lora_B_layout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_expert_adapters_are_refused(
    layouts_of, loader_of, tmp_path, layout, config, change, cause
):
    name = "0.18" if layout == "fused" else layout
    [source] = [path for path in layouts_of("qwen3-moe") if path and path.name == name]
    directory = edit_config(shutil.copytree(source, tmp_path / "adapter"), **config)
    with edit_tensors(directory) as tensors:
        if change:
            change(tensors)
    with pytest.raises(AdapterError, match=cause):
        read(loader_of("qwen3-moe"), directory)


def test_added_tokens_are_refused_with_per_layer_embeddings(model_of, loader_of, tmp_path):
    directory = from_peft(model_of("gemma4-e2b"), tmp_path, modules_to_save=["lm_head"])
    with edit_tensors(directory) as tensors:
        for name in ("lm_head", "model.embed_tokens"):
            tensors[f"base_model.model.{name}.weight"] = torch.ones(VOCABULARY_SIZE + 2, 72)
    with pytest.raises(AdapterError, match="adds tokens"):
        read(loader_of("gemma4-e2b"), directory)


def merge_on_shard(driver, members, weights, strategy, density=None):
    handles = [driver.download(member.directory) for member in members]
    names = [member.directory.name for member in members]
    request = pb.Merge(
        handles=handles, names=names, weights=weights, strategy=strategy, density=density
    )
    return driver.add(driver.shard.loader.merge(0, request, driver.shard.store).adapter)


@pytest.mark.parametrize("strategy", ["cat", "svd", "ties", "ties_svd"])
def test_a_merge_matches_peft_for_each_expert(make_driver, model_of, tmp_path, strategy):
    model = model_of("gpt-oss")
    weights = torch.tensor([0.7, 1.2])
    members = [
        ExpertLora(model, tmp_path / "x", SEPARATE, is_shared=True).save_stacked(),
        ExpertLora(model, tmp_path / "y", SEPARATE).save_per_expert(),
    ]
    expected = ExpertLora(model, tmp_path / "merged", SEPARATE)
    for key, terms in expected.terms.items():
        for expert in terms:
            a, b, (scale, _) = zip(*(member.terms[key][expert] for member in members), strict=True)
            deltas = [scale * up @ down for down, up in zip(a, b, strict=True)]
            if strategy == "ties":
                roots = (weights * scale).sqrt()
                terms[expert] = LoraTerm(ties(a, roots, 0.5), ties(b, roots, 0.5), 1)
                continue
            total = weights[0] * deltas[0] + weights[1] * deltas[1]
            u, s, v = torch.linalg.svd(ties(deltas, weights, 0.5) if "ties" in strategy else total)
            rank = 6 if strategy == "cat" else 3
            terms[expert] = LoraTerm(v[:rank], u[:, :rank] * s[:rank], 1)
    driver = make_driver(model, "rust")
    handle = merge_on_shard(driver, members, weights.tolist(), strategy, 0.5)
    [request] = driver.run([Request(list(range(5, 40)), 2, handle, scoring=RAW_LOGPROBS)])
    assert driven_difference(request, expected.reference()) < TOLERANCE
    if strategy == "cat":  # what all members share stays shared
        assert driver.size(merge_on_shard(driver, members[:1], [1.0], "cat")) == driver.size(0)


def test_only_cat_merges_fused_with_separate_gate_and_up(make_driver, model_of, tmp_path):
    model = model_of("mixtral")
    driver = make_driver(model, "rust")
    fused = ExpertLora(model, tmp_path / "x", FUSED[:1]).save_fused()
    apart = ExpertLora(model, tmp_path / "y", SEPARATE).save_per_expert()
    with pytest.raises(AdapterError, match="both fused and apart"):
        merge_on_shard(driver, [fused, apart], [1.0, 1.0], "linear")
    handle = merge_on_shard(driver, [fused, apart], [1.0, 1.0], "cat")
    [request] = driver.run([Request(list(range(5, 40)), 2, handle, scoring=RAW_LOGPROBS)])
    fused.terms |= apart.terms
    assert driven_difference(request, fused.reference()) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3-moe", slow("gpt-oss")])
def test_an_offline_merge_gives_an_adapter_that_peft_loads(layouts_of, model_of, tmp_path, name):
    model = model_of(name)
    references = layouts_of(name)
    paths = {path.name: path for path in references if path}
    members = ["peft", "gate-up", "old-unsloth"]
    recipe = Recipe((0.5, -1.0, 0.8), "cat")
    merge_directories([(member, paths[member]) for member in members], recipe, tmp_path)

    expected = reference(model)
    base = references[None].state_dict()
    for member, weight in zip(members, recipe.weights, strict=True):
        if member == "old-unsloth":  # its reference already has merged weights
            tuned = references[paths[member]]
        else:
            tuned = reference(model, paths[member]).merge_and_unload()
        for key, parameter in expected.named_parameters():
            parameter.data += weight * (tuned.get_parameter(key).data - base[key])
    ids = list(range(5, 40))
    actual = all_logprobs(reference(model, tmp_path), ids)
    assert (actual - all_logprobs(expected, ids)).abs().max() < TOLERANCE

    for member in ("0.18", "tinker", "apart"):
        with pytest.raises(AdapterError, match="only a server can merge"):
            merge_directories([(member, paths[member])], Recipe((1.0,), "cat"), tmp_path / member)
