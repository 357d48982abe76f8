"""Tests which layers of a model are quantised, and the layouts in which trainers store them."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from harness.adapters import edit_tensors, make_adapter
from harness.families import MODELS, assert_matches_peft, family_model
from harness.models import edit_json, tiny_config, tiny_model
from harness.pooling import MODERNBERT_SIZES
from harness.quantized import QLORA, WEIGHTS, auto_round_native, quantize
from harness.reference import auto_class, load_base
from harness.vision import tiny_vision_model
from lorabay.models.loader import check_model, load_model, open_checkpoint
from lorabay.ops.matrix import WeightFormat

for library in ("auto_round", "bitsandbytes", "compressed_tensors"):
    pytest.importorskip(library, reason=f"{library} is not installed")

from bitsandbytes.functional import dequantize_4bit, quantize_4bit  # noqa: E402

SIZES = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 16}
NF4 = {"quant_type": "nf4", "compress_statistics": True}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("original"), **SIZES)


def served_matrices(model, quantize=None):
    """Returns the loaded weights, with the names and layouts of transformers' parameters."""
    check_model(open_checkpoint(str(model), quantize=quantize, headers_only=True), torch.float32)
    matrices = {}
    checkpoint = open_checkpoint(str(model), quantize=quantize)
    for target in load_model(checkpoint, WeightFormat(torch.float32)).target_modules:
        is_half = target.num_experts and target.name.endswith((".gate_proj", ".up_proj"))
        if target.kind == "norm" or is_half or not target.shape[0]:
            continue
        weight = target.weight()
        if target.interleaved:
            weight = torch.stack(weight.chunk(2, dim=1), dim=2).flatten(1, 2)
        name = target.name if target.num_experts else f"{target.name}.weight"
        matrices[name] = weight.mT if target.transposed else weight
    return matrices


def loaded_in_4_bits(model, model_class=None):
    """Returns the parameters that transformers has after `load_in_4bit`, dequantised."""
    model_class = model_class or auto_class(transformers.AutoConfig.from_pretrained(model))
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **QLORA)
    module = model_class.from_pretrained(model, quantization_config=config, dtype=torch.float32)
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name, parameter in parameters.items():
        if state := getattr(parameter, "quant_state", None):
            weight = dequantize_4bit(parameter.data, state)
            parameters[name] = weight.T if module.config.model_type == "gpt2" else weight
    return parameters


def assert_equal(served, expected):
    assert served and not [name for name in served if not served[name].equal(expected[name])]


@pytest.mark.parametrize("name", [n for n in MODELS if not n.startswith(("llama-", "qwen2-"))])
def test_nf4_quantises_the_same_layers_as_transformers(tmp_path, name):
    model = family_model(tmp_path, name)
    assert_equal(served_matrices(model, "nf4"), loaded_in_4_bits(model))


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_nf4_quantises_a_vision_tower_as_transformers_does(tmp_path, family):
    tiny_vision_model(tmp_path, family)
    served = served_matrices(tmp_path, "nf4")
    assert any("vis" in name for name in served)
    assert_equal(served, loaded_in_4_bits(tmp_path))


@pytest.mark.parametrize(
    ("config", "pooler"),
    [
        (tiny_config("bert", max_position_embeddings=64), "pooler.dense"),
        (transformers.ModernBertConfig(**MODERNBERT_SIZES), "head.dense"),
    ],
    ids=["bert", "modernbert"],
)
def test_nf4_quantises_an_encoders_heads_as_transformers_does(tmp_path, config, pooler):
    model_class = transformers.AutoModelForSequenceClassification
    model_class.from_config(config).save_pretrained(tmp_path)
    expected = loaded_in_4_bits(tmp_path, model_class)
    expected = {
        name.removeprefix("bert.").removeprefix("model.").replace("classifier", "score"): weight
        for name, weight in expected.items()
    }
    served = served_matrices(tmp_path, "nf4")
    assert {f"{pooler}.weight", "score.weight"} <= served.keys()
    assert_equal(served, expected)


def rounded(weight):
    return dequantize_4bit(*quantize_4bit(weight.contiguous(), **NF4))


@pytest.mark.parametrize("name", ["qwen3-moe", "gemma4-moe", "gpt-oss"])
def test_nf4_unsloth_quantises_the_experts_but_not_the_router(tmp_path, name):
    """Unsloth rounds each fused parameter whole, and gpt-oss's experts as linear layers."""
    model = family_model(tmp_path, name)
    expected = loaded_in_4_bits(model)
    for key, weight in load_base(model).state_dict().items():
        if ".router." in key:
            expected[key] = weight
        elif key.endswith(("experts.gate_up_proj", "experts.down_proj")) and name == "gpt-oss":
            expected[key] = torch.stack([rounded(expert.T).T for expert in weight])
        elif key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            expected[key] = rounded(weight)
    assert_equal(served_matrices(model, "nf4-unsloth"), expected)


def store_in_4_bits(tensors, module, weight):
    """Stores a linear layer's weight as bitsandbytes does, and returns what it stands for."""
    packed, state = quantize_4bit(weight.contiguous(), **NF4)
    tensors[f"{module}.weight"] = packed
    for key, tensor in state.as_dict(packed=True).items():
        tensors[f"{module}.weight.{key}"] = tensor.clone()
    return dequantize_4bit(packed, state)


def mark_as_4_bits(directory):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **QLORA)
    edit_json(
        directory / "config.json", quantization_config=json.loads(config.to_json_string(False))
    )


def test_unsloths_gpt_oss_has_a_linear_layer_for_each_expert(make_driver, tmp_path):
    def write(source, target):
        weights = {}
        with edit_tensors(shutil.copytree(source, target), WEIGHTS) as tensors:
            for key in [key for key in tensors if ".router." in key]:
                tensors[key.replace(".router.", ".router.linear.")] = tensors.pop(key)
            for key in [key for key in tensors if key.endswith("_proj")]:
                experts = []
                for index, bias in enumerate(tensors.pop(f"{key}_bias")):
                    tensors[f"{key}s.{index}.bias"] = bias.clone()
                    experts.append(
                        store_in_4_bits(tensors, f"{key}s.{index}", tensors[key][index].T)
                    )
                del tensors[key]
                weights[key] = torch.stack(experts).mT
        mark_as_4_bits(target)
        return weights

    model = family_model(tmp_path / "model", "gpt-oss", **SIZES)
    quantized, dequantized = quantize(write, model, tmp_path)
    check_model(open_checkpoint(str(quantized), headers_only=True), torch.float32)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    adapter = make_adapter(model, tmp_path / "adapter", **targets)
    assert_matches_peft(make_driver(quantized, "rust"), dequantized, [None, adapter], 20, 2)


def store_in_fp8(tensors, module, weight, block=None):
    """Stores a weight as GPTQModel does: multiplied by `weight_scale_inv`, not divided."""
    height, width = block or (1, weight.shape[1])
    tiles = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales = 448 / tiles.abs().amax((1, 3), keepdim=True)
    codes = (tiles * scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors[f"{module}.weight"] = codes.view_as(weight)
    tensors[f"{module}.weight_scale_inv"] = scales.squeeze().contiguous()
    return (codes.float() / scales).view_as(weight)


def mark_as_fp8(directory, block=None):
    config = {"quant_method": "fp8", "method": "fp8", "format": "float8_e4m3fn", "bits": 8}
    config |= {"weight_scale_method": "block" if block else "row", "weight_block_size": block}
    config["weight_scale_semantics"] = "inverse"
    edit_json(directory / "config.json", quantization_config=config)


@pytest.mark.parametrize("block", [None, [16, 32]], ids=["rows", "blocks"])
def test_gptqmodels_fp8_is_divided_by_its_scales(original, tmp_path, block):
    model = shutil.copytree(original, tmp_path / "model")
    with edit_tensors(model, WEIGHTS) as tensors:
        expected = {
            key: store_in_fp8(tensors, key.removesuffix(".weight"), weight, block)
            for key, weight in list(tensors.items())
            if key.endswith("_proj.weight")
        }
    mark_as_fp8(model, block)
    served = served_matrices(model)
    torch.testing.assert_close({key: served[key] for key in expected}, expected)


def store_in_gptq(tensors, module, weight):
    """Stores a weight in 8 bits with a scale per output. The zero point, 128, is saved as 127."""
    scales = (weight.abs().amax(1, keepdim=True) / 127).half()
    codes = (weight / scales).round().clamp(-127, 127)
    tensors[f"{module}.qweight"] = (codes + 128).byte().view(torch.int32).T.contiguous()
    zeros = torch.full((1, -(-len(weight) // 4) * 4), 127, dtype=torch.uint8)
    tensors[f"{module}.qzeros"] = zeros.view(torch.int32)
    tensors[f"{module}.scales"] = scales.T.contiguous()
    return (codes * scales).half().float()


def mark_as_gptq(directory):
    config = {"quant_method": "gptq", "bits": 8, "group_size": -1, "lm_head": True}
    edit_json(directory / "config.json", quantization_config=config)


@pytest.mark.parametrize(
    ("store", "mark"),
    [(store_in_gptq, mark_as_gptq), (store_in_fp8, mark_as_fp8), (store_in_4_bits, mark_as_4_bits)],
    ids=["gptq", "fp8", "nf4"],
)
def test_a_quantised_lm_head_overrides_tie_word_embeddings(original, tmp_path, store, mark):
    model = shutil.copytree(original, tmp_path / "model")
    with edit_tensors(model, WEIGHTS) as tensors:
        embedding = tensors["model.embed_tokens.weight"]
        head = store(tensors, "lm_head", torch.randn_like(embedding))
    mark(model)
    served = served_matrices(model)
    torch.testing.assert_close(served["lm_head.weight"], head)
    assert served["model.embed_tokens.weight"].equal(embedding)


MIXED = {"model.layers.0.mlp.up_proj": {"bits": 8}, "model.layers.1.mlp.up_proj": {"bits": 16}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "packing"),
    [
        ({"sym": True, "layer_config": MIXED}, "auto_round:auto_gptq"),
        ({"sym": False, "format": "auto_round:gptqmodel"}, "auto_round:gptqmodel"),
        ({"sym": False, "format": "auto_round:auto_awq"}, "auto_round:auto_awq"),
    ],
    ids=["gptq", "gptq-v2", "awq"],
)
def test_auto_round_loads_in_each_packing_format(original, tmp_path, options, packing):
    model = tmp_path / "model"
    expected = auto_round_native(original, model, **options)
    config = json.loads((model / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["packing_format"]) == ("auto-round", packing)
    served = served_matrices(model)
    assert expected
    torch.testing.assert_close({key: served[key] for key in expected}, expected)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_a_kv_cache_scheme_alone_leaves_the_weights_unquantised(original, tmp_path, model_impl):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor

    module = load_base(original)
    model = shutil.copytree(original, tmp_path / "model")
    scheme = q.QuantizationArgs(num_bits=8, type="float", strategy="tensor")
    q.apply_quantization_config(
        module, q.QuantizationConfig(config_groups={}, kv_cache_scheme=scheme)
    )
    compressor = ModelCompressor.from_pretrained_model(module)
    module.save_pretrained(model)
    compressor.update_config(model)
    assert any(key.endswith(".k_scale") for key in load_file(model / WEIGHTS))

    checkpoint = open_checkpoint(str(model), model_impl=model_impl, quantize="compressed-tensors")
    assert checkpoint.config_dict["quantization_config"]["kv_cache_scheme"]
    stored = load_file(original / WEIGHTS)
    target_modules = {
        f"{target.name}.weight": target
        for target in load_model(checkpoint, WeightFormat(torch.float32)).target_modules
    }
    assert all(target_modules[key].weight().equal(weight) for key, weight in stored.items())
