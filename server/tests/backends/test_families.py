"""Each family on each back end, against transformers and PEFT."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Gemma3Config

from harness.adapters import make_adapter
from harness.driver import Request
from harness.models import VOCABULARY_SIZE, tiny_config, tiny_model
from harness.reference import TOLERANCE, driven_difference, load_peft
from lorabay import models
from lorabay.errors import StartError
from lorabay.models.checkpoint import Checkpoint
from lorabay.ops.matrix import Format
from lorabay.proto.shard_pb2 import Scoring

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
SCORED = Scoring(output=Scoring.RAW, prompt=True)
WINDOW = {"sliding_window": 5}
UNTIED = {"tie_word_embeddings": False}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA = WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 9}
TRAINED = {"original_max_position_embeddings": 32}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


MODELS = {
    "llama-3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1, high_freq_factor=4, **TRAINED),
    ),
    "llama-linear": ("llama", rope("linear", factor=3.0) | {"mlp_bias": True, "head_dim": 20}),
    "mistral": ("mistral", WINDOW | UNTIED | {"file_size": "100kB"}),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=256.0, **TRAINED)),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0}),
    "gemma3": ("gemma3_text", GEMMA | ALTERNATING),
    "phi3": ("phi3", WINDOW | UNTIED | {"pad_token_id": 0}),
    "phi3-longrope": (
        "phi3",
        rope("longrope", short_factor=[1, 1.5, 2], long_factor=[9] * 3, partial_rotary_factor=0.5)
        | {"pad_token_id": 0, "original_max_position_embeddings": 256},
    ),
    "gpt2": ("gpt2", {}),
}
# The interpreter takes seconds for a token, and these two reach every kind of op.
ON_TRITON = ["gemma3", "gpt2"] if IS_INTERPRETED else MODELS


def assert_matches(driver, model, adapters, length, new_tokens):
    """All in one batch. Each adapter must also differ from the base model."""
    prompt = torch.randint(1, VOCABULARY_SIZE, (length,)).tolist()
    handles = [folder and driver.download(folder) for folder in adapters]
    requests = driver.run([Request(prompt, new_tokens, id, scoring=SCORED) for id in handles])
    base = eager(load_peft(model))
    for request, folder in zip(requests, adapters, strict=True):
        assert driven_difference(request, eager(load_peft(model, folder))) < TOLERANCE, folder
        assert not folder or driven_difference(request, base) > 10 * TOLERANCE


def eager(reference):
    """No other attention of transformers caps Gemma 2's scores."""
    reference.set_attn_implementation("eager")
    return reference


def adapters_of(model, folder):
    is_gpt2 = Checkpoint(str(model)).config["model_type"] == "gpt2"
    embedding, norms = (
        ("wte", ["ln_2"]) if is_gpt2 else ("embed_tokens", ["input_layernorm", "k_norm"])
    )
    return [
        None,
        make_adapter(model, folder / "dora", r=5, use_dora=True, modules_to_save=norms),
        make_adapter(model, folder / "ends", r=17, target_modules=[embedding, "lm_head"]),
    ]


@pytest.mark.parametrize(
    ("kernels", "name"), [*(("rust", n) for n in MODELS), *(("triton", n) for n in ON_TRITON)]
)
def test_a_family_matches_peft_past_its_window(drive, tmp_path, kernels, name):
    family, changes = MODELS[name]
    model = tiny_model(tmp_path / "model", family, **changes)
    assert len(list(model.glob("*.safetensors"))) > 1 or "file_size" not in changes
    size = (8, 3) if kernels == "triton" and IS_INTERPRETED else (150, 8)
    assert_matches(drive(model, kernels), model, adapters_of(model, tmp_path), *size)


def test_gemma_3_with_vision_serves_its_text(drive, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    text = tiny_config("gemma3_text", **GEMMA | ALTERNATING)
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = tiny_model(tmp_path / "model", config=config)
    adapters = [None, make_adapter(model, tmp_path / "adapter")]
    assert_matches(drive(model, "rust"), model, adapters, 70, 4)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama-3", lambda rope: {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}),
        ("qwen2-yarn", lambda rope: {"rope_scaling": rope | {"type": rope.pop("rope_type")}}),
        (
            "gemma3",
            lambda _: {
                "rope_theta": 300.0,
                "rope_local_base_freq": 20.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "layer_types": None,
                "sliding_window_pattern": 2,
            },
        ),
    ],
)
def test_a_config_from_transformers_4_is_read_as_transformers_reads_it(
    drive, tmp_path, name, fields
):
    family, changes = MODELS[name]
    path = (model := tiny_model(tmp_path, family, **changes)) / "config.json"
    config = json.loads(path.read_text())
    config |= fields(config.pop("rope_parameters"))
    path.write_text(json.dumps(config))
    assert_matches(drive(model, "rust"), model, [None], 70, 2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("saved"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        (rope("proportional"), "proportional"),
        (rope("default", partial_rotary_factor=0.5), "partial_rotary_factor"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 101}, "config.json implies"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(saved, tmp_path, fields, cause):
    (tmp_path / "model.safetensors").symlink_to(saved / "model.safetensors")
    config = json.loads((saved / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    with pytest.raises(StartError, match=cause):
        models.load(Checkpoint(str(tmp_path)), Format(torch.float32))


def test_quantised_weights_are_refused_though_the_config_is_silent(saved, tmp_path):
    (tmp_path / "config.json").symlink_to(saved / "config.json")
    tensors, name = load_file(saved / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    save_file(tensors | {name: tensors[name].to(torch.int8)}, tmp_path / "model.safetensors")
    with pytest.raises(StartError, match=f"{name} is stored as I8: quantised"):
        models.load(Checkpoint(str(tmp_path)), Format(torch.float32))


@pytest.mark.parametrize(
    ("dtype", "on_cpu", "on_gpu"),
    [
        ("float32", torch.float32, torch.bfloat16),
        ("bfloat16", torch.bfloat16, torch.bfloat16),
        ("float16", torch.float32, torch.float16),
    ],
)
def test_the_automatic_dtype_has_the_range_of_the_saved_one(saved, dtype, on_cpu, on_gpu):
    checkpoint = Checkpoint(str(saved))
    checkpoint.config = checkpoint.config.changed(dtype=dtype)
    assert [checkpoint.choose_dtype("auto", gpu) for gpu in (False, True)] == [on_cpu, on_gpu]
