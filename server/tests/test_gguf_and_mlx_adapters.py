"""Tests adapters from GGUF and MLX-LM, which must pack to the same bytes as PEFT's originals."""

import json
import os
import shutil
import struct
from contextlib import suppress
from dataclasses import replace
from functools import cache

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.adapters import edit_config, edit_tensors, make_adapter
from harness.conversions import save_gguf, save_mlx, write_gguf
from harness.experts import SEPARATE, ExpertLora
from harness.families import family_model
from harness.fuzzing import cases, damaged
from harness.marks import slow, slow_except
from harness.reference import TOLERANCE, all_logprobs, load_peft
from lorabay.adapters.formats.base_config import BaseModelConfig
from lorabay.adapters.loader import AdapterLoader
from lorabay.adapters.merge.directories import merge_directories
from lorabay.adapters.merge.recipe import Recipe
from lorabay.adapters.pool.packed import unpack_adapter
from lorabay.adapters.sources import AdapterSources, SizeLimits, operator_source
from lorabay.model_loader.hf_config import HFConfig
from lorabay.models.loader import load_model, open_checkpoint
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.errors import AdapterError, AdapterIncomplete, AdapterTooLarge
from lorabay.utils.gguf_file import GGUFFile

MLX_WEIGHTS = "adapters.safetensors"
ARCHITECTURES = {
    "llama-linear": "llama",
    "gemma3": "gemma3",
    "gemma4-e2b": "gemma4",
    "gpt2": "gpt2",
    "granite4": "granite",
    "phi3": "phi3",
    "qwen3": "qwen3",
    "qwen3.5": "qwen35",
}
Q_PROJ = {
    "blk.0.attn_q.weight.lora_a": torch.ones(2, 72),
    "blk.0.attn_q.weight.lora_b": torch.ones(72, 2),
}


@pytest.fixture(scope="module")
def loader_of(tmp_path_factory):
    @cache
    def loader_of(name):
        model = str(family_model(tmp_path_factory.mktemp(name), name))
        format = WeightFormat(torch.float32)
        target_modules = load_model(open_checkpoint(model), format).target_modules
        return AdapterLoader(model, target_modules, format, AdapterSources([]), 1 << 30)

    return loader_of


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    return make_adapter(llama, tmp_path_factory.mktemp("original"), r=4, lora_alpha=10)


@pytest.fixture
def mlx(original, tmp_path):
    return save_mlx(original, tmp_path / "mlx")


def packed(loader, path):
    return loader.load(operator_source(str(path))).adapter


def digest(loader, path):
    return packed(loader, path).layout.digest


def patches(loader, path):
    """Returns an adapter's patches by the names of their modules."""
    adapter = packed(loader, path)
    unpacked = unpack_adapter(
        adapter.layout, adapter.location, loader.target_modules, loader.format
    )
    return {loader.target_modules[index].name: patch for index, patch in unpacked.patches.items()}


@pytest.mark.parametrize("name", slow_except(ARCHITECTURES, "llama-linear", "granite4", "qwen3.5"))
def test_each_architecture_gives_the_adapter_that_peft_saved(loader_of, tmp_path, name):
    loader = loader_of(name)
    model = loader.model_id
    linears = [target.name for target in loader.target_modules if target.kind == "linear"]
    targets = "|".join([*linears, loader.target_modules.embed_tokens.name])
    ranks = {linears[2]: 5}
    adapter = make_adapter(
        model, tmp_path / "peft", r=3, target_modules=targets, rank_pattern=ranks
    )
    converted = save_gguf(adapter, model, tmp_path / "a.gguf", ARCHITECTURES[name])
    assert digest(loader, converted) == digest(loader, adapter)

    dora = make_adapter(model, tmp_path / "dora", r=3, use_dora=True)
    expected = patches(loader, dora)
    served = patches(loader, save_mlx(dora, tmp_path / "mlx", "language_model.{}".format))
    assert served.keys() == expected.keys()
    for module, patch in served.items():
        torch.testing.assert_close(vars(patch), vars(expected[module]))


@pytest.mark.parametrize(("name", "architecture"), [("llama-3", "llama"), slow("gemma3", "gemma3")])
def test_whole_norms_in_a_gguf_file_are_applied(loader_of, tmp_path, name, architecture):
    loader = loader_of(name)
    norms = [target.name for target in loader.target_modules if "layernorm" in target.name]
    adapter = make_adapter(loader.model_id, tmp_path / "peft", modules_to_save=norms)
    served = patches(loader, save_gguf(adapter, loader.model_id, tmp_path / "a.gguf", architecture))
    expected = patches(loader, adapter)
    for norm in norms:
        torch.testing.assert_close(served[norm].gain, expected[norm].gain)


@pytest.mark.parametrize("type", ["F16", "BF16", "Q8_0"])
def test_each_gguf_type_gives_its_dequantized_values(loader, tmp_path, type):
    torch.manual_seed(0)
    a = torch.randn(32, 72)
    b = torch.randn(24, 32)
    tensors = {"blk.1.attn_v.weight.lora_a": a, "blk.1.attn_v.weight.lora_b": b}
    path = write_gguf(tmp_path / "a.gguf", tensors, type=type)
    stored_a, stored_b = gguf.GGUFReader(path).tensors
    assert stored_b.tensor_type.name == type
    [patch] = patches(loader, path).values()
    assert patch.scale == 8 / 32
    for served, stored in ((patch.a, stored_a), (patch.b, stored_b)):
        assert served.equal(torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)))


@pytest.mark.parametrize(
    ("name", "architecture", "experts"),
    [
        ("qwen3-moe", "qwen3moe", "switch_mlp"),
        slow("gpt-oss", "gpt-oss", "experts"),
        slow("gemma4-moe", "gemma4", "experts.switch_glu"),
    ],
)
def test_lora_on_experts_is_read(loader_of, tmp_path, name, architecture, experts):
    loader = loader_of(name)
    lora = ExpertLora(loader.model_id, tmp_path / "stacked", SEPARATE).save_stacked()
    expected = digest(loader, lora.directory)

    def rename(module):
        layer, _, projection = module.partition(".experts.")
        return (
            f"{layer}.{experts}." + {"w1": "gate", "w3": "up", "w2": "down"}[projection] + "_proj"
        )

    assert digest(loader, save_mlx(lora.directory, tmp_path / "mlx", rename)) == expected
    tensors = {}
    for (layer, projection), terms in lora.terms.items():
        weight = f"blk.{layer.split('.')[2]}.ffn_{projection.removesuffix('_proj')}_exps.weight"
        tensors[f"{weight}.lora_a"] = torch.stack([term.a for term in terms.values()])
        tensors[f"{weight}.lora_b"] = torch.stack([term.b for term in terms.values()])
    alpha = json.loads((lora.directory / "adapter_config.json").read_text())["lora_alpha"]
    path = write_gguf(tmp_path / "a.gguf", tensors, architecture, adapter__lora__alpha=alpha)
    assert digest(loader, path) == expected


def test_mlx_lora_on_a_tied_embedding_changes_the_head_too(loader, llama, tmp_path):
    adapter = make_adapter(llama, tmp_path / "peft", target_modules=["embed_tokens"])
    served = patches(loader, save_mlx(adapter, tmp_path / "mlx"))
    [embedding] = patches(loader, adapter).values()
    update = embedding.scale * embedding.a @ embedding.b.T  # [tokens, hidden size]
    head = served["lm_head"]
    torch.testing.assert_close(vars(served["model.embed_tokens"]), vars(embedding))
    torch.testing.assert_close(head.scale * head.b @ head.a, update)


def test_mlx_lora_on_granite_4s_gate_and_up_is_fused(loader_of, tmp_path):
    loader = loader_of("granite4")
    adapter = make_adapter(loader.model_id, tmp_path / "peft", target_modules=["input_linear"])
    directory = save_mlx(adapter, tmp_path / "mlx")
    with edit_tensors(directory, MLX_WEIGHTS) as tensors:
        tensors["model.layers.0.mlp.up_proj.lora_a"].normal_()
        del tensors["model.layers.1.mlp.gate_proj.lora_a"]
        del tensors["model.layers.1.mlp.gate_proj.lora_b"]
    served = patches(loader, directory)
    for layer in ("model.layers.0", "model.layers.1"):
        halves = []
        for module in (f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"):
            a = tensors.get(f"{module}.lora_a", torch.zeros(72, 8))
            halves.append((a @ tensors.get(f"{module}.lora_b", torch.zeros(8, 52))).T)
        patch = served[f"{layer}.shared_mlp.input_linear"]
        torch.testing.assert_close(patch.scale * patch.b @ patch.a, torch.cat(halves))


def test_a_merge_of_all_formats_is_loaded_by_peft(llama, original, mlx, tmp_path):
    converted = save_gguf(original, llama, tmp_path / "a.gguf")
    recipe = Recipe((0.5, 0.25, 0.25), "cat")
    with AdapterSources([]).fetch(operator_source(str(converted))) as fetched:
        members = [("gguf", fetched.directory), ("mlx", mlx), ("peft", original)]
        merge_directories(members, recipe, tmp_path / "out")
        with pytest.raises(AdapterError, match="name that model in --model-id"):
            merge_directories(members[:1], Recipe((1.0,), "cat"), tmp_path / "alone")
    merged, expected = (
        all_logprobs(load_peft(llama, adapter), [1, 2, 3, 4])
        for adapter in (tmp_path / "out", original)
    )
    assert (merged - expected).abs().max() < TOLERANCE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general__type": "model"}, "general.type is 'model'"),
        ({"general__type": None}, "general.type is 'model'"),
        ({"adapter__type": "control_vector"}, "adapter.type"),
        ({"adapter__lora__alpha": 0.0}, "adapter.lora.alpha"),
        ({"adapter__lora__alpha": float("nan")}, "adapter.lora.alpha"),
        ({"adapter__lora__alpha": "8"}, "adapter.lora.alpha"),
        ({"adapter__alora__invocation_tokens": [-1]}, "adapter.alora.invocation_tokens"),
        ({"adapter__lora__prompt_prefix": "Query: "}, "prompt_prefix.*unknown-settings"),
        ({"architecture": "bloom"}, "'bloom', and GGUF adapters are supported for"),
        ({"architecture": "qwen2"}, "qwen2, but the base model's model_type is llama"),
        ({"tensors": {}}, "no tensors"),
        ({"tensors": Q_PROJ | {"blk.0.attn_k.weight": torch.ones(24, 72)}}, "blk.0.attn_k.weight"),
        ({"tensors": {"blk.0.ssm_x.weight.lora_a": torch.ones(2, 72)}}, "blk.0.ssm_x"),
        ({"tensors": dict([*Q_PROJ.items()][:1])}, "lacks its lora_B"),
        ({"tensors": Q_PROJ | {"blk.0.attn_q.weight.lora_b": torch.ones(70, 2)}}, "heads"),
        ({"tensors": Q_PROJ | {"blk.0.attn_q.weight.lora_b": torch.ones(72, 3)}}, "ranks"),
        ({"tensors": {"output.weight.lora_b": torch.ones(1, 32)}, "type": "Q4_0"}, "Q4_0"),
    ],
)
def test_a_gguf_file_is_refused_with_the_cause(load, tmp_path, changes, message):
    with pytest.raises(AdapterError, match=message):
        load(write_gguf(tmp_path / "a.gguf", **{"tensors": Q_PROJ} | changes))


def test_harmless_gguf_metadata_changes_nothing(load, tmp_path):
    described = {
        "general__tags": ["lora"],
        "llama__block_count": 2,
        "adapter__lora__task_name": "a",
    }
    plain = write_gguf(tmp_path / "plain.gguf", Q_PROJ, adapter__lora__alpha=2.0)
    other = write_gguf(tmp_path / "other.gguf", Q_PROJ, adapter__lora__alpha=None, **described)
    assert load(plain).digest == load(other).digest  # without an alpha, the scale is 1


def test_the_base_model_in_either_format_is_checked(loader, mlx, tmp_path):
    other = "Qwen/Qwen3-4B"
    url = {"general__base_model__0__repo_url": f"https://huggingface.co/{other}"}
    for path in (write_gguf(tmp_path / "a.gguf", Q_PROJ, **url), edit_config(mlx, model=other)):
        with pytest.raises(AdapterError, match=f"'{other}'.*base-model"):
            packed(replace(loader, model_id="acme/Llama-8B"), path)


def test_a_layout_that_is_not_known_is_refused(loader, mlx, tmp_path):
    def serving(model_type):
        return replace(loader, base_config=BaseModelConfig(lambda: HFConfig(model_type=model_type)))

    with pytest.raises(AdapterError, match="does not show whether their rows are permuted"):
        packed(
            serving("granitemoehybrid"), write_gguf(tmp_path / "a.gguf", Q_PROJ, "granitehybrid")
        )
    with pytest.raises(AdapterError, match=r"falcon_h1.*custom-code"):
        packed(serving("falcon_h1"), mlx)


def test_a_config_beside_a_gguf_file_is_not_silently_ignored(load, original, tmp_path):
    path = write_gguf(tmp_path / "adapter_model.gguf", Q_PROJ)
    expected = load(tmp_path).digest
    shutil.copy(original / "adapter_config.json", tmp_path)
    assert load(path).digest == expected
    with pytest.raises(AdapterError, match=r"adapter_config\.json would be ignored"):
        load(tmp_path)


def test_a_gguf_file_obeys_the_size_limits_before_it_is_read(loader, load, tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "a.gguf", Q_PROJ)
    monkeypatch.delattr(GGUFFile, "read_bytes")
    with pytest.raises(AdapterTooLarge):
        load(path, pool_bytes=1000)
    with pytest.raises(AdapterError, match="--max-adapter-size"):
        packed(replace(loader, sources=AdapterSources([], limits=SizeLimits(1000, 10))), path)


def test_a_file_that_is_cut_off_is_reported_as_incomplete(load, mlx, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", Q_PROJ)
    for size in (path.stat().st_size - 1, 300, 100, 30, 3, 0):
        os.truncate(path, size)
        with pytest.raises(AdapterIncomplete, match="cut short"):
            load(path)
    os.truncate(mlx / MLX_WEIGHTS, 9000)
    with pytest.raises(AdapterIncomplete, match=f"cannot read {MLX_WEIGHTS}"):
        load(mlx)


def header(num_tensors, num_keys, *parts):
    return struct.pack("<4sIQQ", b"GGUF", 3, num_tensors, num_keys) + b"".join(parts)


def string(text):
    return struct.pack("<Q", len(text)) + text


def array_of(element_type, length):
    return header(0, 1, string(b"k"), struct.pack("<IIQ", 9, element_type, length))


def tensor_entry(name, *dimensions):
    layout = f"<I{len(dimensions)}QIQ"
    return string(name) + struct.pack(layout, len(dimensions), *dimensions, 0, 0)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"PK\3\4", "not a GGUF file"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (header(2**62, 0), "has over"),
        (header(0, 1, struct.pack("<Q", 2**62)), "cut short or damaged"),
        (header(0, 1, struct.pack("<Q", 2**21)), "header exceeds"),
        (array_of(0, 2**62), "nested array, or one of over"),
        (array_of(9, 1), "nested array"),
        (array_of(8, 2**20), "header exceeds"),
        (header(1, 0, tensor_entry(b"a", 2**40)), "cut short or damaged"),
        (header(1, 0, tensor_entry(b"a", 2**32, 2**32)), "cannot read"),
        (header(2, 0, tensor_entry(b"a", 8), tensor_entry(b"b", 8)), "overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_is_not_trusted(load, tmp_path, start, message):
    path = tmp_path / "a.gguf"
    path.write_bytes(start)
    os.truncate(path, 1 << 30)  # sparse
    with pytest.raises(AdapterError, match=message):
        load(path)


def test_a_header_that_lists_too_few_tensors_is_refused(load, tmp_path):
    second_layer = {name.replace("blk.0", "blk.1"): tensor for name, tensor in Q_PROJ.items()}
    path = write_gguf(tmp_path / "a.gguf", Q_PROJ | second_layer)
    content = bytearray(path.read_bytes())
    struct.pack_into("<Q", content, 8, len(Q_PROJ))  # the number of tensors
    path.write_bytes(content)
    with pytest.raises(AdapterError, match="damaged: it has unused bytes after"):
        load(path)


@cases(100)
@given(data=st.data())
def test_a_damaged_gguf_file_is_read_or_refused(load, tmp_path, data):
    path = write_gguf(tmp_path / "a.gguf", Q_PROJ, adapter__alora__invocation_tokens=[5, 6])
    path.write_bytes(data.draw(damaged(path.read_bytes(), within=400)))
    with suppress(AdapterError):
        assert load(path).rank == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fine_tune_type": "full", "lora_parameters": None}, 'fine_tune_type .* is "full"'),
        ({"fine_tune_type": "dora"}, "lacks its lora_magnitude_vector"),
        ({"lora_parameters": None}, "has no lora_parameters"),
        ({"lora_parameters": {"rank": 4, "alpha": 8}}, "lora_parameters.scale"),
        ({"lora_parameters": {"rank": 8, "scale": 2}}, "has rank 8, but tensor"),
    ],
)
def test_an_mlx_config_is_refused_with_the_cause(load, mlx, fields, message):
    with pytest.raises(AdapterError, match=message):
        load(edit_config(mlx, **fields))


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.norm.weight", "model.norm.weight"), ("model.embed_tokens.m", "DoRA on an embedding")],
)
def test_an_mlx_tensor_is_refused_by_name(load, mlx, name, message):
    with edit_tensors(mlx, MLX_WEIGHTS) as tensors:
        tensors[name] = torch.ones(72)
    with pytest.raises(AdapterError, match=message):
        load(mlx)


def test_an_mlx_config_may_have_a_bom_and_crlf(load, original, mlx):
    config = mlx / "adapter_config.json"
    text = json.dumps(json.loads(config.read_text()), indent=4).replace("\n", "\r\n")
    config.write_bytes(text.encode("utf-8-sig"))
    assert load(mlx).digest == load(original).digest
