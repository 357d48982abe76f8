"""Adapters on experts: against PEFT where it loads them, and else against the added weights."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from threading import Barrier

import pytest
import torch
from peft.utils.merge_utils import ties
from safetensors.torch import load_file

from harness.adapters import edit_config, edit_tensors, make_adapter, rename_tensors
from harness.architectures import reference
from harness.driver import Request
from harness.experts import ALPHA, APART, FUSED, Trained
from harness.families import MODELS, SCORED, Neighbours
from harness.models import VOCABULARY_SIZE, tiny_model
from harness.reference import TOLERANCE, all_logprobs, driven_difference
from lorabay.adapters.convert.tensor_parallel import join_slices
from lorabay.adapters.loader import AdapterLoader
from lorabay.adapters.merge.directories import merge_directories
from lorabay.adapters.merge.recipe import Recipe
from lorabay.adapters.pool.packed import unpack_adapter
from lorabay.adapters.sources import AdapterSources, operator_source
from lorabay.models.loader import load_model, open_checkpoint
from lorabay.models.transformers import batched
from lorabay.ops.matrix import WeightFormat
from lorabay.proto import shard_pb2 as pb
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.errors import AdapterError, AdapterTooLarge

# The hidden size is 72, so Mixtral's gate_up_proj is square, and so is gpt-oss's down_proj.
SIZES = {"mixtral": {"intermediate_size": 36}, "gpt-oss": {"intermediate_size": 72}}
SQUARE = {"mixtral": "gate_up_proj", "gpt-oss": "down_proj"}
CLASSES = {"qwen3-moe": "Qwen3Moe", "mixtral": "Mixtral", "gpt-oss": "GptOss"}
BOTH = ["experts.down_proj", "experts.gate_up_proj"]
EXPERTS = "base_model.model.model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def model_of(name):
        family, changes = MODELS[name]
        return tiny_model(tmp_path_factory.mktemp(name), family, **changes | SIZES.get(name, {}))

    return model_of


@pytest.fixture(scope="module")
def loader_of(model_of):
    @cache
    def loader_of(name):
        format = WeightFormat(torch.float32)
        target_modules = load_model(open_checkpoint(str(model_of(name))), format).target_modules
        return AdapterLoader("", target_modules, format, AdapterSources([]), 1 << 30)

    return loader_of


def read(loader, folder):
    return loader.load(operator_source(str(folder))).adapter


def from_peft(model, folder, **config):
    return make_adapter(model, folder, **{"r": 3, "target_modules": ["q_proj"]} | config)


@pytest.fixture(scope="module")
def layouts_of(model_of, tmp_path_factory):
    """For a model, each adapter's directory and reference, and those of the base model."""

    @cache
    def layouts_of(name):
        model, root = model_of(name), tmp_path_factory.mktemp("layouts")
        is_gpt_oss = name == "gpt-oss"
        router = "router.weight" if is_gpt_oss else "gate.weight"
        patterns = {"rank_pattern": {"0.mlp.experts.down_proj": 5, router: 2}}
        patterns |= {"alpha_pattern": {"gate_up_proj": 3}, "use_rslora": True}
        folders = [
            from_peft(model, root / "peft", target_parameters=[*BOTH, router], **patterns),
            from_peft(model, root / "gate-up", r=17, target_parameters=["gate_up_proj"]),
            from_peft(model, root / "router", modules_to_save=[f"mlp.{router.split('.')[0]}"]),
        ]
        if not is_gpt_oss:
            folders.append(from_peft(model, root / "all-linear", target_modules="all-linear"))
        unmarked = {"base_model_class": f"{CLASSES[name]}ForCausalLM", "unsloth_fixed": True}
        ragged = Trained(model, root / "ragged", APART[1:], r=4)
        for terms in ragged.terms.values():
            del terms[0]
            terms[1] = *terms[1][:2], -1.0
            terms[2] = terms[2][0][:2], terms[2][1][:, :2], ALPHA / 2
        others = [
            Trained(model, root / "0.18").save_fused(not is_gpt_oss, peft_version="0.18.1"),
            Trained(model, root / "old-unsloth").save_fused(is_grouped=True, auto_mapping=unmarked),
            Trained(model, root / "tinker", APART, r=5, is_shared=True).save_stacked(),
            Trained(model, root / "megatron").save_as_megatron(),
            Trained(model, root / "apart", APART).save_apart(),
            ragged.save_apart(rank_pattern={r"2\.\w+": 2}, alpha_pattern={r"experts\.1\.\w+": -4}),
        ]
        return (
            {None: reference(model)}
            | {folder: reference(model, folder) for folder in folders}
            | {trained.folder: trained.reference() for trained in others}
        )

    return layouts_of


def serve(driver, folders):
    driver.preload(handles := [folder and driver.download(folder) for folder in folders])
    random = torch.Generator().manual_seed(0)
    prompts = torch.randint(1, VOCABULARY_SIZE, (len(handles), 21), generator=random).tolist()
    return driver.run(
        [Request(p, 3, h, scoring=SCORED) for p, h in zip(prompts, handles, strict=True)]
    )


def assert_match(requests, references):
    for request, (folder, own) in zip(requests, references.items(), strict=True):
        assert driven_difference(request, own) < TOLERANCE, folder
        assert not folder or driven_difference(request, references[None]) > 10 * TOLERANCE


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
@pytest.mark.parametrize("name", CLASSES)
def test_every_layout_is_exact_in_one_batch(drive, model_of, layouts_of, name, model_impl):
    driver = drive(model_of(name), "rust", model_impl=model_impl)
    assert_match(serve(driver, layouts_of(name)), layouts_of(name))


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_every_layout_is_exact_on_two_shards(
    drive, model_of, layouts_of, loader_of, monkeypatch, name
):
    shared, references = ([None, None], Barrier(2, timeout=120)), layouts_of(name)
    monkeypatch.setattr(TensorParallelGroup, "join", lambda rank, *_: Neighbours(rank, *shared))
    drivers = [drive(model_of(name), "rust", rank=rank, num_shard=2) for rank in (0, 1)]
    with ThreadPoolExecutor(2) as threads:
        requests, _ = threads.map(serve, drivers, [references] * 2)
    assert_match(requests, references)

    # A merge gathers its members so.
    alone, (target_modules, format) = (
        loader_of(name),
        (drivers[0].shard.loader.target_modules, WeightFormat(torch.float32)),
    )
    for request, folder in list(zip(requests, references, strict=True))[1:]:
        slices = [
            unpack_adapter(*d.shard.store.read(request.adapter), target_modules, format)
            for d in drivers
        ]
        assert (
            alone._pack(join_slices(slices, target_modules)).layout.digest
            == read(alone, folder).layout.digest
        )


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe"])
def test_experts_beside_an_mlp_match_peft(drive, model_of, tmp_path, name):
    model = model_of(name)
    folder = from_peft(model, tmp_path, target_modules="all-linear", target_parameters=BOTH)
    references = {each: reference(model, each) for each in (None, folder)}
    assert_match(serve(drive(model, "rust"), references), references)


def test_through_transformers_they_share_a_pass(drive, model_of, layouts_of, monkeypatch):
    def packed_pass(module, chunks, *others, real=batched.packed_pass):
        sharers.append(len({chunk.slot for chunk in chunks}))
        return real(module, chunks, *others)

    sharers, folders = [], layouts_of("mixtral")
    monkeypatch.setattr(batched, "packed_pass", packed_pass)
    sizes = {"model_impl": "transformers", "max_batch_prefill_tokens": 256}
    serve(drive(model_of("mixtral"), "rust", **sizes), folders)
    assert sharers[-3:] == [len(folders)] * 3


def test_the_names_of_transformers_4_give_what_peft_converts_them_to(drive, model_of, tmp_path):
    model, targets = model_of("mixtral"), ["w1", "w2", "w3", "gate"]
    trained = Trained(model, tmp_path / "old", APART)
    folder = trained.save_apart("{layer}.{expert}.{w}", target_modules=targets).folder
    with edit_tensors(folder) as tensors:
        for layer in range(2):
            for letter, shape in ("A", (3, 72)), ("B", (4, 3)):
                key = f"base_model.model.model.layers.{layer}.mlp.gate.lora_{letter}.weight"
                tensors[key] = torch.randn(shape) / 4
    rename_tensors(folder, lambda key: key.replace(".mlp.", ".block_sparse_moe."))
    references = {each: reference(model, each) for each in (None, folder)}
    assert_match(requests := serve(drive(model, "rust"), references), references)
    assert driven_difference(requests[1], trained.reference()) > 10 * TOLERANCE  # the router


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5-moe"])
def test_tinkers_names_beside_the_experts_are_understood(drive, model_of, tmp_path, name):
    model = model_of(name)
    folder = from_peft(model, tmp_path, target_modules=["q_proj", "in_proj_qkv"], lora_alpha=5)
    references = {None: reference(model), folder: reference(model, folder)}
    with edit_tensors(folder) as tensors:
        for key in [key for key in tensors if "in_proj_qkv" in key]:
            whole = tensors.pop(key)
            parts = whole.tensor_split([20, 40]) if "lora_B" in key else [whole] * 3
            for sign, letter, part in zip((1, -1, 1), "qkv", parts, strict=True):
                tensors[key.replace("qkv", letter)] = sign * part
    if name == "gpt-oss":
        rename_tensors(folder, lambda key: key.replace("self_attn", "attn"))
    assert_match(serve(drive(model, "rust"), references), references)


def record(**parameters):
    return {"parameters": {name: {"lora_B_layout": mark} for name, mark in parameters.items()}}


OLD_UNSLOTH = {"base_model_class": "Qwen3MoeForCausalLM", "unsloth_fixed": True}
MIXED = {
    "unsloth_fused_expert_lora": record(gate_up_proj="rank_major", down_proj="grouped_by_expert")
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
def test_the_config_says_how_fused_factors_lie(model_of, loader_of, tmp_path, options):
    trained, loader = Trained(model_of("qwen3-moe"), tmp_path / "peft"), loader_of("qwen3-moe")
    expected = read(loader, trained.save_fused().folder).layout.digest
    trained.folder = tmp_path / "other"
    assert read(loader, trained.save_fused(**options).folder).layout.digest == expected


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("mixtral", {"0.18.1": True, "0.19.0": True, "0.19.1": False, "0.21.1.dev0@f00": False}),
        ("gpt-oss", {None: False, "0.18.1": False, "0.19.0": True, "0.19.1": False}),
    ],
)
def test_pefts_version_orients_a_square_matrix(model_of, loader_of, tmp_path, name, verdicts):
    trained, loader = Trained(model_of(name), tmp_path / "now", [SQUARE[name]]), loader_of(name)
    expected = read(loader, trained.save_fused().folder).layout.digest
    for version, is_reversed in verdicts.items():
        trained.folder = tmp_path / str(version)
        trained.save_fused(is_reversed, peft_version=version)
        assert read(loader, trained.folder).layout.digest == expected, version
    for version in {None, "0.19.1.dev0@f00"} - verdicts.keys():
        with pytest.raises(AdapterError, match=r"square.*peft_version"):
            read(loader, edit_config(trained.folder, peft_version=version))


def test_a_matrix_that_is_not_square_orients_the_other(model_of, loader_of, tmp_path):
    trained, loader = Trained(model_of("mixtral"), tmp_path / "now"), loader_of("mixtral")
    expected = read(loader, trained.save_fused().folder).layout.digest
    trained.folder = tmp_path / "reversed"
    assert read(loader, trained.save_fused(is_reversed=True).folder).layout.digest == expected


def test_unsloths_linear_layers_of_gpt_oss_are_its_experts(model_of, loader_of, tmp_path):
    trained, loader = Trained(model_of("gpt-oss"), tmp_path / "fused"), loader_of("gpt-oss")
    expected = read(loader, trained.save_fused().folder).layout.digest
    trained.folder = tmp_path / "apart"
    trained.save_apart("{layer}.{projection}s.{expert}")
    assert read(loader, trained.folder).layout.digest == expected


def test_the_trained_tensors_of_a_state_dict_are_the_adapter(model_of, loader_of, tmp_path):
    model, loader = model_of("qwen3-moe"), loader_of("qwen3-moe")
    saved, raw = (
        from_peft(model, tmp_path / str(is_raw), target_modules=list(APART), seed=1, is_raw=is_raw)
        for is_raw in (False, True)
    )
    with pytest.raises(AdapterError, match=r"saves .*down_proj.* whole"):
        read(loader, raw)
    with edit_tensors(raw) as tensors:
        for key in [key for key in tensors if "lora_" not in key]:
            del tensors[key]
    assert read(loader, raw).layout.digest == read(loader, saved).layout.digest


def test_an_adapter_takes_the_bytes_of_its_factors(model_of, loader_of, tmp_path):
    """Outputs are padded to 16, and each expert's factor to 64 bytes, which these sizes fill."""
    model = tiny_model(tmp_path / "model", "mixtral", hidden_size=48, intermediate_size=32)
    target_modules = load_model(
        open_checkpoint(str(model)), WeightFormat(torch.float32)
    ).target_modules
    for trained in (
        Trained(model, tmp_path / "fused").save_fused(),
        Trained(model, tmp_path / "apart", APART).save_apart(),
        Trained(model, tmp_path / "shared", APART, is_shared=True).save_stacked(),
    ):
        size = sum(
            t.nbytes for t in load_file(trained.folder / "adapter_model.safetensors").values()
        )
        loader = replace(loader_of("mixtral"), target_modules=target_modules, pool_bytes=size)
        layout = read(loader, trained.folder).layout
        assert (layout.size, layout.rank) == (size, 3)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(AdapterTooLarge):
            patch.delattr("lorabay.adapters.loader.convert_adapter")
            read(replace(loader, pool_bytes=size - 1), trained.folder)


def test_one_large_expert_is_counted_for_all_before_it_is_read(
    model_of, loader_of, tmp_path, monkeypatch
):
    trained = Trained(model_of("qwen3-moe"), tmp_path / "one", ["up_proj"], r=64)
    trained.terms = {key: {3: terms[3]} for key, terms in trained.terms.items()}
    size = read(loader := loader_of("qwen3-moe"), trained.save_apart().folder).layout.size
    monkeypatch.delattr("lorabay.adapters.loader.convert_adapter")
    with pytest.raises(AdapterTooLarge):
        read(replace(loader, pool_bytes=size - 1), trained.folder)


def each_expert(role):
    """Gives each module such a tensor, of as many numbers as it has outputs."""

    def change(tensors):
        for key, b in [(key, b) for key, b in tensors.items() if "lora_B" in key]:
            tensors[key.replace("lora_B.weight", role)] = torch.ones(len(b))

    return change


def add(name, *shape):
    return lambda tensors: tensors.update({f"{EXPERTS}.{name}": torch.ones(shape)})


def add_lora(name, a, b):
    return lambda t: (add(f"{name}.lora_A.weight", *a)(t), add(f"{name}.lora_B.weight", *b)(t))


@pytest.mark.parametrize(
    ("layout", "config", "change", "cause"),
    [
        ("apart", {"use_dora": True}, each_expert("lora_magnitude_vector"), "DoRA on"),
        ("apart", {"lora_bias": True}, each_expert("lora_B.bias"), "a bias for"),
        ("apart", {}, add("2.up_proj.weight", 20, 72), "saves the weights"),
        ("apart", {}, add_lora("7.up_proj", (3, 72), (20, 3)), "expert 7 .* has 7"),
        ("apart", {}, add_lora("2.up_proj", (3, 71), (20, 3)), "trained on another"),
        ("apart", {}, add_lora("2.w3", (3, 72), (20, 3)), "contradicts"),
        ("apart", {}, add_lora("w3", (1, 3, 72), (7, 20, 3)), "contradicts"),
        ("fused", {}, add_lora("w3", (2, 3, 72), (7, 20, 3)), "trained on another"),
        ("fused", {}, add_lora("up_proj", (3, 72), (20, 3)), "3 axes"),
        ("fused", {}, add("gate_up_proj_bias", 7, 40), "saves .*gate_up_proj_bias whole"),
        ("fused", {"modules_to_save": ["experts"]}, add("down_proj", 7, 72, 20), "whole"),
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
def test_what_experts_cannot_take_is_refused(
    layouts_of, loader_of, tmp_path, layout, config, change, cause
):
    [source] = [
        f for f in layouts_of("qwen3-moe") if f and f.name == layout.replace("fused", "0.18")
    ]
    folder = edit_config(shutil.copytree(source, tmp_path / "adapter"), **config)
    with edit_tensors(folder) as tensors:
        if change:
            change(tensors)
    with pytest.raises(AdapterError, match=cause):
        read(loader_of("qwen3-moe"), folder)


def test_tokens_cannot_be_added_where_each_layer_has_a_table(model_of, loader_of, tmp_path):
    folder = from_peft(model_of("gemma4-e2b"), tmp_path, modules_to_save=["lm_head"])
    with edit_tensors(folder) as tensors:
        for name in ("lm_head", "model.embed_tokens"):
            tensors[f"base_model.model.{name}.weight"] = torch.ones(VOCABULARY_SIZE + 2, 72)
    with pytest.raises(AdapterError, match="adds tokens"):
        read(loader_of("gemma4-e2b"), folder)


def merged(driver, members, weights, strategy, density=None):
    handles = [driver.download(member.folder) for member in members]
    names = [member.folder.name for member in members]
    order = pb.Merge(
        handles=handles, names=names, weights=weights, strategy=strategy, density=density
    )
    return driver.add(driver.shard.loader.merge(0, order, driver.shard.store).adapter)


@pytest.mark.parametrize("strategy", ["cat", "svd", "ties", "ties_svd"])
def test_a_merge_is_pefts_of_each_expert(drive, model_of, tmp_path, strategy):
    model, weights = model_of("gpt-oss"), torch.tensor([0.7, 1.2])
    members = [
        Trained(model, tmp_path / "x", APART, is_shared=True).save_stacked(),
        Trained(model, tmp_path / "y", APART).save_apart(),
    ]
    expected = Trained(model, tmp_path / "merged", APART)
    for key, terms in expected.terms.items():
        for expert in terms:
            a, b, (scale, _) = zip(*(member.terms[key][expert] for member in members), strict=True)
            deltas = [scale * up @ down for down, up in zip(a, b, strict=True)]
            if strategy == "ties":
                terms[expert] = *(ties(f, (weights * scale).sqrt(), 0.5) for f in (a, b)), 1
                continue
            total = weights[0] * deltas[0] + weights[1] * deltas[1]
            u, s, v = torch.linalg.svd(ties(deltas, weights, 0.5) if "ties" in strategy else total)
            rank = 6 if strategy == "cat" else 3
            terms[expert] = v[:rank], u[:, :rank] * s[:rank], 1
    handle = merged(driver := drive(model, "rust"), members, weights.tolist(), strategy, 0.5)
    [request] = driver.run([Request(list(range(5, 40)), 2, handle, scoring=SCORED)])
    assert driven_difference(request, expected.reference()) < TOLERANCE
    if strategy == "cat":  # what all members share stays shared
        assert driver.size(merged(driver, members[:1], [], "cat")) == driver.size(0)


def test_only_cat_merges_gate_and_up_that_are_fused_in_one_member(drive, model_of, tmp_path):
    model, driver = model_of("mixtral"), drive(model_of("mixtral"), "rust")
    fused = Trained(model, tmp_path / "x", FUSED[:1]).save_fused()
    apart = Trained(model, tmp_path / "y", APART).save_apart()
    with pytest.raises(AdapterError, match="both fused and apart"):
        merged(driver, [fused, apart], [], "linear")
    request = Request(
        list(range(5, 40)), 2, merged(driver, [fused, apart], [], "cat"), scoring=SCORED
    )
    driver.run([request])
    fused.terms |= apart.terms
    assert driven_difference(request, fused.reference()) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_folders_merge_into_one_that_peft_loads(layouts_of, model_of, tmp_path, name):
    by_name = {folder.name: (folder, own) for folder, own in layouts_of(name).items() if folder}
    members = ["peft", "gate-up", "old-unsloth"]
    recipe = Recipe((0.5, -1.0, 0.8), "cat")
    merge_directories([(each, by_name[each][0]) for each in members], recipe, tmp_path)
    total, base = reference(model_of(name)), layouts_of(name)[None].state_dict()
    for each, weight in zip(members, recipe.weights, strict=True):
        folder, own = by_name[each]
        own = own if each == "old-unsloth" else reference(model_of(name), folder).merge_and_unload()
        for key, parameter in total.named_parameters():
            parameter.data += weight * (own.get_parameter(key).data - base[key])
    ids = list(range(5, 40))
    served = all_logprobs(reference(model_of(name), tmp_path), ids)
    assert (served - all_logprobs(total, ids)).abs().max() < TOLERANCE
    for each in ("0.18", "tinker", "apart"):
        with pytest.raises(AdapterError, match="only a server can merge"):
            merge_directories([(each, by_name[each][0])], Recipe((1.0,), "cat"), tmp_path / each)
