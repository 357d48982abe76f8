"""Quantised models, against PEFT on the weights that each format's own library gives."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier

import pytest
import torch
from safetensors.torch import save_file

from harness.adapters import edit_config, edit_tensors, make_adapter
from harness.driver import Request
from harness.families import MODELS, SCORED, Neighbours, adapters_of, assert_matches
from harness.forms import LLAMA
from harness.models import VOCABULARY_SIZE, edit_json, tiny_model
from harness.quantized import FORMATS, WEIGHTS, mxfp4, quantize
from harness.reference import (
    TOLERANCE,
    driven_difference,
    load_base,
    load_peft,
    logprobs,
    saved_vocabulary,
)
from lorabay.model_loader.quantization.floats import Fp8
from lorabay.model_loader.tensors import CheckpointTensors
from lorabay.model_loader.weights import WeightLoader
from lorabay.models.loader import check_model, load_model, open_checkpoint, read_model_config
from lorabay.models.memory_estimate import estimate_memory
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.errors import StartupError

for library in ("auto_round", "bitsandbytes", "compressed_tensors"):
    pytest.importorskip(library, reason=f"{library} is not installed")

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Groups of 32 divide them. Those of 64 do not, nor do two shards' halves.
SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
PROMPT = torch.randint(1, VOCABULARY_SIZE, (70,), generator=torch.manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("original"), **SIZES)


@pytest.fixture(scope="module")
def adapters(original, tmp_path_factory):
    return adapters_of(original, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def quantized(original, tmp_path_factory):
    """By a format's name: its directory, and that of its dequantised weights."""
    return cache(lambda name: quantize(FORMATS[name], original, tmp_path_factory.mktemp(name)))


def serve(driver, folders):
    driver.preload(handles := [folder and driver.download(folder) for folder in folders])
    return driver.run([Request(PROMPT, 3, id, scoring=SCORED) for id in handles])


def on_two_shards(drive, monkeypatch, model, folders, **settings):
    shared = [None, None], Barrier(2, timeout=120)
    monkeypatch.setattr(TensorParallelGroup, "join", lambda rank, *_: Neighbours(rank, *shared))
    drivers = [drive(model, "rust", rank=rank, num_shard=2, **settings) for rank in (0, 1)]
    with ThreadPoolExecutor(2) as threads:
        return next(threads.map(serve, drivers, [folders] * 2))


def assert_all_match(requests, plain, folders):
    for request, folder in zip(requests, folders, strict=True):
        reference = load_peft(plain, folder, attn_implementation="eager")
        assert driven_difference(request, reference) < TOLERANCE, folder


def mean_error(request, reference):
    served = torch.tensor([token.logprob for token in request.scored_prompt])
    return float((served - logprobs(reference, request.prompt)).abs().mean())


def as_served(model, scheme, folder):
    """A plain model with the weights that `--quantize` makes."""
    checkpoint, plain = open_checkpoint(str(model), quantize=scheme), load_base(model)
    parameters = dict(plain.named_parameters())
    for site in load_model(checkpoint, WeightFormat(torch.float32)).target_modules:
        if (
            site.kind != "norm"
            and (name := site.name + ".weight" * (not site.num_experts)) in parameters
        ):
            weight = site.weight()
            if site.interleaved:
                weight = torch.stack(weight.chunk(2, dim=1), dim=2).flatten(1, 2)
            parameters[name].data.copy_(weight.mT if site.transposed else weight)
    plain.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_matches_peft_on_one_shard_and_two(drive, monkeypatch, quantized, adapters, name):
    saved, plain = quantized(name)
    driver = drive(saved, "rust")
    assert_all_match(serve(driver, adapters), plain, adapters)
    check_model(open_checkpoint(str(saved), headers_only=True), torch.float32)
    share = 0.8 if name == "unsloth" else 0.55  # the embedding and the head stay in float32
    assert driver.info.weight_bytes < share * drive(plain, "rust").info.weight_bytes
    assert_all_match(on_two_shards(drive, monkeypatch, saved, adapters), plain, adapters)


@pytest.mark.parametrize("name", ["unsloth", "gptq-act-order"] if IS_INTERPRETED else FORMATS)
def test_a_format_matches_peft_on_triton(drive, quantized, adapters, name):
    saved, plain = quantized(name)
    assert_matches(drive(saved, "triton"), plain, adapters[1:2], 4, 1)


@pytest.mark.parametrize("name", FORMATS)
def test_integer_products_err_far_less_than_four_bits_do(drive, original, quantized, name):
    saved, plain = quantized(name)
    driver = drive(saved, "rust", dtype="auto")
    [request], [coarse] = serve(driver, [None]), serve(drive(quantized("nf4")[1], "rust"), [None])
    assert driver.info.dtype == "bfloat16"
    assert mean_error(request, load_base(plain)) < mean_error(coarse, load_base(original)) / 4


@pytest.mark.parametrize("name", ["nf4", "gptq-act-order", "w4a16", "block-fp8"])
def test_experts_that_are_saved_one_by_one(drive, monkeypatch, tmp_path, name):
    """Each expert is quantised as the MLP of a dense model's layer."""
    model = tiny_model(tmp_path / "moe", "qwen3_moe", **SIZES, **MOE, num_hidden_layers=1)
    sizes = SIZES | {"intermediate_size": 96, "num_hidden_layers": 3}
    donors = quantize(FORMATS[name], tiny_model(tmp_path / "dense", **sizes), tmp_path)
    saved, plain = (shutil.copytree(model, tmp_path / f"moe-{kind}") for kind in ("saved", "plain"))
    for folder, donor in zip((saved, plain), donors, strict=True):
        with edit_tensors(folder, WEIGHTS) as tensors, edit_tensors(donor, WEIGHTS) as given:
            for key in [key for key in tensors if ".experts." in key]:
                del tensors[key]
            for key in [key for key in given if ".mlp." in key]:
                _, _, layer, _, rest = key.split(".", 4)
                tensors[f"model.layers.0.mlp.experts.{layer}.{rest}"] = given[key]
    config = json.loads((donors[0] / "config.json").read_text())["quantization_config"]
    edit_json(saved / "config.json", quantization_config=config)
    targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    folders = [None, make_adapter(model, tmp_path / "adapter", **targets)]
    assert_all_match(serve(drive(saved, "rust"), folders), plain, folders)
    assert_all_match(on_two_shards(drive, monkeypatch, saved, folders), plain, folders)


def test_fp8_experts_that_are_saved_as_one_become_int8(tmp_path):
    blocks = torch.rand(2, 2, 3) + 0.5
    codes = torch.randn(2, 64, 96).to(torch.float8_e4m3fn)
    save_file({"w": codes, "w_scale_inv": blocks}, path := tmp_path / WEIGHTS)
    expected = codes.float() * blocks.repeat_interleave(32, 1).repeat_interleave(32, 2)
    fp8 = Fp8({"weight_block_size": [32, 32]})
    exact, fast = (
        WeightLoader(CheckpointTensors([path]), fp8, torch.bfloat16, each).read_experts(
            "w", 2, (64, 96), False
        )
        for each in (False, True)
    )
    assert exact.dense().equal(expected)
    assert not fast.encoding.is_float and (fast.dense() - expected).norm() < 0.006 * expected.norm()


def test_gpt_oss_in_mxfp4(drive, monkeypatch, tmp_path):
    family, changes = MODELS["gpt-oss"]
    model = tiny_model(tmp_path / "model", family, **changes | SIZES)
    saved, plain = quantize(mxfp4, model, tmp_path)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    folders = [None, make_adapter(model, tmp_path / "adapter", **targets)]
    assert_all_match(serve(drive(saved, "rust"), folders), plain, folders)
    assert_all_match(on_two_shards(drive, monkeypatch, saved, folders), plain, folders)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nf4_gives_the_very_weights_of_bitsandbytes(original, tmp_path, dtype):
    dtype = getattr(torch, dtype)
    _, plain = quantize(lambda *paths: FORMATS["nf4"](*paths, dtype=dtype), original, tmp_path)
    expected = load_base(plain).state_dict()
    target_modules = load_model(
        open_checkpoint(str(original), quantize="nf4"), WeightFormat(dtype)
    ).target_modules
    for site in (site for site in target_modules if site.kind not in ("norm", "head")):
        assert site.weight().float().equal(expected[f"{site.name}.weight"]), site.name


@pytest.mark.parametrize(
    ("scheme", "error"), [("int8", 0.006), ("int4", 0.085), ("nf4", 0.1), ("fp8", 0.03)]
)
def test_quantize_stays_near_the_weights_and_is_exact_on_its_own(
    drive, monkeypatch, original, adapters, tmp_path, scheme, error
):
    plain, name = as_served(original, scheme, tmp_path), "model.layers.0.mlp.down_proj.weight"
    before, after = (load_base(model).state_dict()[name] for model in (original, plain))
    assert 0 < (after - before).norm() < error * before.norm()
    # The last adapter saves the original's embedding, which would overwrite PEFT's.
    folders = adapters[:2]
    assert_all_match(serve(drive(original, "rust", quantize=scheme), folders), plain, folders)
    requests = on_two_shards(drive, monkeypatch, original, folders, quantize=scheme)
    assert_all_match(requests, plain, folders)


@pytest.mark.parametrize("name", ["gpt2", "phi3", "gpt-oss", "qwen3.5-moe", "gemma4-e2b"])
def test_a_family_in_int4(drive, tmp_path, name):
    family, changes = MODELS[name]
    model = tiny_model(tmp_path / "model", family, **changes)
    plain, folders = as_served(model, "int4", tmp_path / "plain"), adapters_of(model, tmp_path)[:2]
    assert_all_match(serve(drive(model, "rust", quantize="int4"), folders), plain, folders)


def test_every_adapter_form_on_a_quantised_checkpoint(drive, quantized, tmp_path):
    saved, plain = quantized("gptq-act-order")
    folders = [make_adapter(plain, tmp_path / name, **form) for name, form in LLAMA.items()]
    for request, folder in zip(serve(drive(saved, "rust"), folders), folders, strict=True):
        reference = load_peft(plain, folder, saved_vocabulary(folder))
        assert driven_difference(request, reference) < TOLERANCE, folder


@pytest.mark.parametrize("form", ["dora-embedding-and-head", "tokens"])
def test_saved_rows_that_equal_the_checkpoints_take_no_memory(drive, original, tmp_path, form):
    plain = as_served(original, "int8", tmp_path / "plain")
    own, other = (
        make_adapter(m, tmp_path / m.name / form, **LLAMA[form]) for m in (original, plain)
    )
    if form == "tokens":  # whose rows start as the base model's
        other = own
    driver, unquantised = drive(original, "rust", quantize="int8"), drive(original, "rust")
    assert driver.size(driver.download(own)) == unquantised.size(unquantised.download(own))
    with edit_tensors(other) as tensors, edit_tensors(own) as given:
        tensors |= {key: tensor for key, tensor in given.items() if "lora_" in key}
    assert_all_match(serve(driver, [own]), plain, [other])


@pytest.mark.parametrize("name", ["nf4", "awq", "w8a8", "int4"])
def test_the_estimate_from_a_config_is_near_the_real_bytes(original, quantized, name):
    model, scheme = (quantized(name)[0], None) if name in FORMATS else (original, name)
    real = load_model(
        open_checkpoint(str(model), quantize=scheme), WeightFormat(torch.bfloat16)
    ).weight_bytes
    sizes = estimate_memory(read_model_config(str(model), quantize=scheme), torch.bfloat16)
    assert sizes.weight_bytes == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize(
    ("scheme", "remark"), [(None, "on the unquantised weights"), ("int4", "on the int4 weights")]
)
def test_an_adapter_of_a_four_bit_base_earns_a_warning(
    drive, original, tmp_path, logged, scheme, remark
):
    folder = make_adapter(original, tmp_path)
    edit_config(folder, base_model_name_or_path="unsloth/Llama-3.2-1B-bnb-4bit")
    drive(original, "rust", quantize=scheme).download(folder)
    [message] = [message for message in logged if "4-bit" in message]
    assert remark in message and "--quantize nf4" in message


CT = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
W4 = {"config_groups": {"g": {"weights": {"num_bits": 4}}}}


@pytest.mark.parametrize(
    ("config", "flag", "cause"),
    [
        ({"quant_method": "hqq"}, None, "hqq"),
        ({"group_size": 64, "bits": 4}, None, "an unnamed method"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, None, "LLM.int8"),
        ({"quant_method": "gptq", "bits": 3}, None, "3-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, None, "marlin"),
        ({"quant_method": "gptq"}, None, "malformed"),
        ({"quant_method": "awq", "version": "gemv"}, None, "gemv"),
        (CT | W4 | {"format": "dense"}, None, "format dense"),
        (CT | W4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "sparse-24"),
        (CT | W4 | {"transform_config": {"config_groups": {"u": {}}}}, None, "transforms"),
        (CT | {"config_groups": {"g": {"weights": {"num_bits": 3}}}}, None, "3-bit int"),
        ({"quant_method": "awq"}, "int8", "already quantised with awq"),
        (None, "gptq", "no quantization_config"),
    ],
)
def test_another_scheme_is_refused_by_name(original, tmp_path, config, flag, cause):
    edit_json(
        shutil.copy(original / "config.json", tmp_path / "config.json"), quantization_config=config
    )
    with pytest.raises(StartupError, match=cause):
        read_model_config(str(tmp_path), quantize=flag)


@pytest.mark.parametrize(
    ("name", "key", "damage", "cause"),
    [
        ("gptq", "g_idx", lambda tensor: tensor + 1, "names a group"),
        ("gptq", "qweight", lambda tensor: tensor[1:], "has shape"),
        ("awq", "qzeros", lambda tensor: tensor.float(), "is stored as"),
        ("nf4", "weight.absmax", lambda tensor: tensor[1:], "do not fit together"),
        ("w4a16", "weight_scale", lambda tensor: tensor[:, 1:], "has 4 scales for 160"),
        ("block-fp8", "weight_scale_inv", None, "is stored as F8_E4M3"),
    ],
)
def test_a_damaged_checkpoint_is_refused(quantized, tmp_path, name, key, damage, cause):
    model, key = (
        shutil.copytree(quantized(name)[0], tmp_path / "m"),
        f"model.layers.1.mlp.down_proj.{key}",
    )
    with edit_tensors(model, WEIGHTS) as tensors:
        tensor = tensors.pop(key)
        tensors |= {key: damage(tensor).contiguous()} if damage else {}
    with pytest.raises(StartupError, match=f"down_proj.*{cause}"):
        load_model(open_checkpoint(str(model)), WeightFormat(torch.float32))
