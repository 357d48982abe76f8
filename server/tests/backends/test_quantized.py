"""Tests quantised models against PEFT, on the weights that each format's library dequantises."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import save_file

from harness.adapters import edit_config, edit_tensors, make_adapter
from harness.driver import Request
from harness.families import RAW_LOGPROBS, assert_matches_peft, family_model, make_family_adapters
from harness.forms import LLAMA
from harness.kernels import IS_INTERPRETED
from harness.marks import slow, slow_except
from harness.models import VOCABULARY_SIZE, edit_json, tiny_model
from harness.quantized import FORMATS, SIZES, WEIGHTS, mxfp4, prepared_or_quantize, quantize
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
from lorabay.ops.fixed_point import MAX_ROUNDING_ERROR
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.errors import StartupError

MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
# `make test` runs one format for each way of scaling. GPTQ and AWQ take seconds to write.
FORMAT_PARAMS = slow_except(FORMATS, "nf4", "w4a16", "w8a8", "fp8-by-block", "nvfp4", "block-fp8")
PROMPT = torch.randint(1, VOCABULARY_SIZE, (70,), generator=torch.manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("original"), **SIZES)


@pytest.fixture(scope="module")
def adapters(original, tmp_path_factory):
    return make_family_adapters(original, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def in_format(original, tmp_path_factory):
    """Returns a function that gives the `QuantizedModel` of a format, built once."""
    return cache(lambda name: prepared_or_quantize(name, original, tmp_path_factory.mktemp(name)))


def serve(driver, directories):
    handles = driver.download_all(directories)
    driver.preload(handles)
    return driver.run([Request(PROMPT, 3, handle, scoring=RAW_LOGPROBS) for handle in handles])


@pytest.fixture
def serve_on_two_shards(run_on_two_shards):
    def serve_on_two_shards(model, directories, **settings):
        requests, _ = run_on_two_shards(
            model, lambda driver: serve(driver, directories), **settings
        )
        return requests

    return serve_on_two_shards


def assert_all_match(requests, dequantized, directories):
    for request, directory in zip(requests, directories, strict=True):
        reference = load_peft(dequantized, directory, attn_implementation="eager")
        assert driven_difference(request, reference) < TOLERANCE, directory


def mean_error(request, reference):
    served = torch.tensor([token.logprob for token in request.scored_prompt])
    return float((served - logprobs(reference, request.prompt)).abs().mean())


def save_dequantized(model, scheme, directory):
    """Saves an unquantised model that has the rounded weights of `--quantize`."""
    served = load_model(open_checkpoint(str(model), quantize=scheme), WeightFormat(torch.float32))
    dequantized = load_base(model)
    parameters = dict(dequantized.named_parameters())
    for target in served.target_modules:
        name = target.name if target.num_experts else f"{target.name}.weight"
        if target.kind == "norm" or name not in parameters:
            continue
        weight = target.weight()
        if target.interleaved:
            weight = torch.stack(weight.chunk(2, dim=1), dim=2).flatten(1, 2)
        parameters[name].data.copy_(weight.mT if target.transposed else weight)
    dequantized.save_pretrained(directory)
    return directory


@pytest.mark.parametrize("name", FORMAT_PARAMS)
def test_a_format_matches_peft_with_and_without_tensor_parallelism(
    make_driver, serve_on_two_shards, in_format, adapters, name
):
    quantized, dequantized = in_format(name)
    driver = make_driver(quantized, "rust")
    assert_all_match(serve(driver, adapters), dequantized, adapters)
    check_model(open_checkpoint(str(quantized), headers_only=True), torch.float32)
    max_ratio = 0.8 if name == "unsloth" else 0.55  # the embedding and the head stay in float32
    assert driver.info.weight_bytes < max_ratio * make_driver(dequantized, "rust").info.weight_bytes
    assert_all_match(serve_on_two_shards(quantized, adapters), dequantized, adapters)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unsloth", "gptq-act-order"] if IS_INTERPRETED else FORMATS)
@pytest.mark.gpu
def test_a_format_matches_peft_on_triton(make_driver, in_format, adapters, name):
    quantized, dequantized = in_format(name)
    assert_matches_peft(make_driver(quantized, "triton"), dequantized, adapters[1:2], 4, 1)


@pytest.mark.parametrize("name", FORMAT_PARAMS)
def test_integer_matmuls_add_far_less_error_than_nf4_rounding(
    make_driver, original, in_format, name
):
    [nf4_request] = serve(make_driver(in_format("nf4").dequantized, "rust"), [None])
    nf4_error = mean_error(nf4_request, load_base(original))
    quantized, dequantized = in_format(name)
    driver = make_driver(quantized, "rust", dtype="auto")
    [request] = serve(driver, [None])
    assert driver.info.dtype == "bfloat16"
    assert mean_error(request, load_base(dequantized)) < nf4_error / 4


@pytest.mark.parametrize("name", ["nf4", slow("gptq-act-order"), "w4a16", "block-fp8"])
def test_individually_quantised_experts_match_peft(
    make_driver, serve_on_two_shards, tmp_path, name
):
    """Each expert is quantised as the MLP of a dense model's layer."""
    model = tiny_model(tmp_path / "moe", "qwen3_moe", **SIZES, **MOE, num_hidden_layers=1)
    sizes = SIZES | {"intermediate_size": 96, "num_hidden_layers": 3}
    donors = quantize(FORMATS[name], tiny_model(tmp_path / "dense", **sizes), tmp_path)
    quantized = shutil.copytree(model, tmp_path / "moe-quantized")
    dequantized = shutil.copytree(model, tmp_path / "moe-dequantized")
    for directory, donor in zip((quantized, dequantized), donors, strict=True):
        with edit_tensors(directory, WEIGHTS) as tensors, edit_tensors(donor, WEIGHTS) as given:
            for key in [key for key in tensors if ".experts." in key]:
                del tensors[key]
            for key in [key for key in given if ".mlp." in key]:
                _, _, layer, _, rest = key.split(".", 4)
                tensors[f"model.layers.0.mlp.experts.{layer}.{rest}"] = given[key]
    config = json.loads((donors.quantized / "config.json").read_text())["quantization_config"]
    edit_json(quantized / "config.json", quantization_config=config)
    targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    directories = [None, make_adapter(model, tmp_path / "adapter", **targets)]
    for model_impl in ("native", "transformers"):
        driver = make_driver(quantized, "rust", model_impl=model_impl)
        assert_all_match(serve(driver, directories), dequantized, directories)
    assert_all_match(serve_on_two_shards(quantized, directories), dequantized, directories)


def test_fused_fp8_experts_can_be_requantised_to_int8(tmp_path):
    blocks = torch.rand(2, 2, 3) + 0.5
    codes = torch.randn(2, 64, 96).to(torch.float8_e4m3fn)
    path = tmp_path / WEIGHTS
    save_file({"w": codes, "w_scale_inv": blocks}, path)
    expected = codes.float() * blocks.repeat_interleave(32, 1).repeat_interleave(32, 2)
    fp8 = Fp8({"weight_block_size": [32, 32]})

    def read(in_integers):
        loader = WeightLoader(CheckpointTensors([path]), fp8, torch.bfloat16, in_integers)
        return loader.read_experts("w", 2, (64, 96), False)

    exact = read(in_integers=False)
    fast = read(in_integers=True)
    assert exact.dense().equal(expected)
    assert not fast.encoding.is_float and (fast.dense() - expected).norm() < 0.006 * expected.norm()


def test_gpt_oss_in_mxfp4_matches_peft(make_driver, serve_on_two_shards, tmp_path):
    model = family_model(tmp_path / "model", "gpt-oss", **SIZES)
    quantized, dequantized = quantize(mxfp4, model, tmp_path)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    directories = [None, make_adapter(model, tmp_path / "adapter", **targets)]
    assert_all_match(serve(make_driver(quantized, "rust"), directories), dequantized, directories)
    assert_all_match(serve_on_two_shards(quantized, directories), dequantized, directories)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_online_nf4_equals_bitsandbytes(original, tmp_path, dtype):
    dtype = getattr(torch, dtype)
    _, dequantized = quantize(
        lambda *paths: FORMATS["nf4"](*paths, dtype=dtype), original, tmp_path
    )
    expected = load_base(dequantized).state_dict()
    served = load_model(open_checkpoint(str(original), quantize="nf4"), WeightFormat(dtype))
    for target in served.target_modules:
        if target.kind in ("norm", "head"):
            continue
        name = f"{target.name}.weight"
        if "_proj" not in name and dtype != torch.float32:
            # It is not quantised, and fixed point rounds it from the checkpoint's own dtype.
            exact = load_base(original).state_dict()[name]
            assert (target.weight() - exact).norm() < MAX_ROUNDING_ERROR * exact.norm()
        else:
            assert target.weight().float().equal(expected[name]), name


@pytest.mark.parametrize(
    ("scheme", "error"), [("int8", 0.006), ("int4", 0.085), ("nf4", 0.1), ("fp8", 0.03)]
)
def test_online_quantisation_has_a_small_error_and_matches_peft(
    make_driver, serve_on_two_shards, original, adapters, tmp_path, scheme, error
):
    dequantized = save_dequantized(original, scheme, tmp_path)
    name = "model.layers.0.mlp.down_proj.weight"
    before = load_base(original).state_dict()[name]
    after = load_base(dequantized).state_dict()[name]
    assert 0 < (after - before).norm() < error * before.norm()
    # The last adapter saves the original's embedding, which would overwrite PEFT's.
    directories = adapters[:2]
    assert_all_match(
        serve(make_driver(original, "rust", quantize=scheme), directories), dequantized, directories
    )
    requests = serve_on_two_shards(original, directories, quantize=scheme)
    assert_all_match(requests, dequantized, directories)


@pytest.mark.parametrize("name", ["gpt2", "phi3", "gpt-oss", slow("qwen3.5-moe"), "gemma4-e2b"])
def test_a_family_in_int4_matches_peft(make_driver, tmp_path, name):
    model = family_model(tmp_path / "model", name)
    dequantized = save_dequantized(model, "int4", tmp_path / "dequantized")
    directories = make_family_adapters(model, tmp_path)[:2]
    assert_all_match(
        serve(make_driver(model, "rust", quantize="int4"), directories), dequantized, directories
    )


@pytest.mark.slow
def test_every_adapter_form_matches_peft_on_a_quantised_checkpoint(
    make_driver, in_format, tmp_path
):
    quantized, dequantized = in_format("gptq-act-order")
    directories = [
        make_adapter(dequantized, tmp_path / name, **form) for name, form in LLAMA.items()
    ]
    for request, directory in zip(
        serve(make_driver(quantized, "rust"), directories), directories, strict=True
    ):
        reference = load_peft(dequantized, directory, saved_vocabulary(directory))
        assert driven_difference(request, reference) < TOLERANCE, directory


@pytest.mark.parametrize("form", ["dora-embedding-and-head", "tokens"])
def test_unchanged_embedding_rows_take_no_pool_memory(make_driver, original, tmp_path, form):
    dequantized = save_dequantized(original, "int8", tmp_path / "dequantized")
    adapter = make_adapter(original, tmp_path / "served" / form, **LLAMA[form])
    reference_adapter = make_adapter(dequantized, tmp_path / "reference" / form, **LLAMA[form])
    if form == "tokens":  # whose rows start as the base model's
        reference_adapter = adapter
    driver = make_driver(original, "rust", quantize="int8")
    unquantised = make_driver(original, "rust")
    assert driver.size(driver.download(adapter)) == unquantised.size(unquantised.download(adapter))
    with edit_tensors(reference_adapter) as tensors, edit_tensors(adapter) as given:
        tensors |= {key: tensor for key, tensor in given.items() if "lora_" in key}
    assert_all_match(serve(driver, [adapter]), dequantized, [reference_adapter])


@pytest.mark.parametrize("name", ["nf4", slow("awq"), "w8a8", "int4"])
def test_the_memory_estimate_is_near_the_loaded_size(original, in_format, name):
    model, scheme = (in_format(name).quantized, None) if name in FORMATS else (original, name)
    checkpoint = open_checkpoint(str(model), quantize=scheme)
    real = load_model(checkpoint, WeightFormat(torch.bfloat16)).weight_bytes
    sizes = estimate_memory(read_model_config(str(model), quantize=scheme), torch.bfloat16)
    assert sizes.weight_bytes == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize(
    ("scheme", "warning"), [(None, "on the unquantised weights"), ("int4", "on the int4 weights")]
)
def test_an_adapter_trained_on_a_4_bit_base_logs_a_warning(
    make_driver, original, tmp_path, logged, scheme, warning
):
    directory = make_adapter(original, tmp_path)
    edit_config(directory, base_model_name_or_path="unsloth/Llama-3.2-1B-bnb-4bit")
    make_driver(original, "rust", quantize=scheme).download(directory)
    [message] = [message for message in logged if "4-bit" in message]
    assert warning in message and "--quantize nf4" in message


COMPRESSED_TENSORS = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
INT4_WEIGHTS = {"config_groups": {"g": {"weights": {"num_bits": 4}}}}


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
        (COMPRESSED_TENSORS | INT4_WEIGHTS | {"format": "dense"}, None, "format dense"),
        (
            COMPRESSED_TENSORS
            | INT4_WEIGHTS
            | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            None,
            "sparse-24",
        ),
        (
            COMPRESSED_TENSORS | INT4_WEIGHTS | {"transform_config": {"config_groups": {"u": {}}}},
            None,
            "transforms",
        ),
        (
            COMPRESSED_TENSORS | {"config_groups": {"g": {"weights": {"num_bits": 3}}}},
            None,
            "3-bit int",
        ),
        ({"quant_method": "awq"}, "int8", "already quantised with awq"),
        (None, "gptq", "no quantization_config"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(original, tmp_path, config, flag, cause):
    edit_json(
        shutil.copy(original / "config.json", tmp_path / "config.json"), quantization_config=config
    )
    with pytest.raises(StartupError, match=cause):
        read_model_config(str(tmp_path), quantize=flag)


@pytest.mark.parametrize(
    ("name", "key", "damage", "cause"),
    [
        slow("gptq", "g_idx", lambda tensor: tensor + 1, "names a group"),
        slow("gptq", "qweight", lambda tensor: tensor[1:], "has shape"),
        slow("awq", "qzeros", lambda tensor: tensor.float(), "is stored as"),
        ("nf4", "weight.absmax", lambda tensor: tensor[1:], "do not fit together"),
        ("w4a16", "weight_scale", lambda tensor: tensor[:, 1:], "has 4 scales for 160"),
        ("block-fp8", "weight_scale_inv", None, "is stored as F8_E4M3"),
    ],
)
def test_a_damaged_checkpoint_is_refused(in_format, tmp_path, name, key, damage, cause):
    model = shutil.copytree(in_format(name).quantized, tmp_path / "model")
    key = f"model.layers.1.mlp.down_proj.{key}"
    with edit_tensors(model, WEIGHTS) as tensors:
        tensor = tensors.pop(key)
        if damage:
            tensors[key] = damage(tensor).contiguous()
    with pytest.raises(StartupError, match=f"down_proj.*{cause}"):
        load_model(open_checkpoint(str(model)), WeightFormat(torch.float32))
