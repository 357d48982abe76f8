"""Tests each model family on each backend against transformers and PEFT."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.adapters import edit_tensors, make_adapter, rename_tensors
from harness.driver import Request
from harness.families import (
    MODELS,
    RAW_LOGPROBS,
    assert_matches_peft,
    family_model,
    make_family_adapters,
    random_prompt,
    rope,
)
from harness.forms import LLAMA
from harness.kernels import IS_INTERPRETED
from harness.marks import slow, slow_except
from harness.models import VOCABULARY_SIZE, edit_json, tiny_config, tiny_model
from harness.reference import TOLERANCE, driven_difference, errors, load_peft
from lorabay.models.loader import load_model, open_checkpoint, read_model_config
from lorabay.ops.matrix import WeightFormat
from lorabay.proto.shard_pb2 import LogprobsParams
from lorabay.shard import memory_plan, model_runner
from lorabay.utils.errors import StartupError

# The interpreter takes seconds for a token, and these two reach every kernel.
ON_TRITON = ["gemma3", "gpt2"] if IS_INTERPRETED else MODELS


@pytest.fixture(scope="module")
def model_and_adapters(tmp_path_factory):
    """Returns a function that gives a family's tiny model and its adapters, built once."""

    @cache
    def build(name):
        root = tmp_path_factory.mktemp(name)
        model = family_model(root / "model", name)
        return model, make_family_adapters(model, root)

    return build


@pytest.mark.parametrize(
    ("kernels", "name"),
    [*(("rust", name) for name in MODELS), *(slow("triton", name) for name in ON_TRITON)],
)
def test_a_family_matches_peft_past_its_window(make_driver, model_and_adapters, kernels, name):
    model, adapters = model_and_adapters(name)
    _, fields = MODELS[name]
    if "file_size" in fields:
        assert len(list(model.glob("*.safetensors"))) > 1
    prompt_length, new_tokens = (8, 3) if kernels == "triton" and IS_INTERPRETED else (150, 8)
    assert_matches_peft(make_driver(model, kernels), model, adapters, prompt_length, new_tokens)


@pytest.mark.parametrize("name", slow_except(MODELS, "llama-linear", "gemma3", "gpt-oss"))
def test_fixed_point_is_more_exact_than_peft_in_bfloat16(make_driver, model_and_adapters, name):
    model, adapters = model_and_adapters(name)
    driver = make_driver(model, "rust", dtype="bfloat16")
    prompt = random_prompt(150)
    handles = driver.download_all(adapters)
    requests = [Request(prompt, 8, handle, scoring=RAW_LOGPROBS) for handle in handles]
    for request, adapter in zip(driver.run(requests), adapters, strict=True):
        our_errors, peft_errors = errors(request, model, adapter, torch.bfloat16)
        assert our_errors.median() < peft_errors.median() / 10


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama-linear", {}),
        ("llama-linear", {"dtype": "float16"}),
        ("llama-linear", {"dtype": "bfloat16", "quantize": "int8"}),
        slow("gemma4-e2b", {"dtype": "bfloat16"}),
        slow("gpt-oss", {"dtype": "bfloat16", "quantize": "int4"}),
        slow("qwen3.5-moe", {"dtype": "bfloat16"}),
        slow("granite4-hybrid-moe", {"dtype": "bfloat16", "quantize": "int8"}),
    ],
)
def test_logits_are_invariant_to_threads_and_batching(make_driver, tmp_path, name, settings):
    model = family_model(tmp_path / "model", name, intermediate_size=600)
    directories = make_family_adapters(model, tmp_path)
    prompt = random_prompt(530)
    all_logprobs = LogprobsParams(mode=LogprobsParams.RAW, num_top_logprobs=VOCABULARY_SIZE)

    def outputs(threads, max_num_batched_tokens, max_num_seqs):
        driver = make_driver(
            model,
            "rust",
            threads=threads,
            max_batch_prefill_tokens=max_num_batched_tokens,
            **settings,
        )
        handles = driver.download_all(directories)
        requests = [Request(prompt, 3, handle, scoring=all_logprobs) for handle in handles]
        return [request.output for request in driver.run(requests, max_num_seqs)]

    assert outputs(1, 256, 1) == outputs(3, 171, 3) == outputs(16, 200, 2)


@pytest.mark.parametrize("name", ["gemma3", "granite"])
def test_target_parameters_are_scaled_with_the_embedding(make_driver, tmp_path, name):
    model = family_model(tmp_path / "model", name)
    directory = make_adapter(model, tmp_path / "adapter", **LLAMA["parameters"])
    assert_matches_peft(make_driver(model, "rust"), model, [directory], 20, 2)


@pytest.mark.parametrize(
    "name",
    slow_except(MODELS, "llama-3", "gpt2", "phi3", "gemma4-moe", "qwen3.5", "granite4-hybrid-moe"),
)
def test_a_family_matches_peft_with_tensor_parallelism(run_on_two_shards, model_and_adapters, name):
    model, adapters = model_and_adapters(name)
    prompt = random_prompt(70)

    def serve(driver):
        handles = driver.download_all(adapters)
        driver.preload(handles)
        return driver.run([Request(prompt, 4, handle, scoring=RAW_LOGPROBS) for handle in handles])

    requests, _ = run_on_two_shards(model, serve)
    for request, adapter in zip(requests, adapters, strict=True):
        assert driven_difference(request, load_peft(model, adapter)) < TOLERANCE, adapter


def untied_lm_head(model):
    with edit_tensors(model, "model.safetensors") as tensors:
        [embedding] = [t for key, t in tensors.items() if "wte" in key or "embed_tokens" in key]
        tensors["lm_head.weight"] = embedding + 0.1 * torch.randn_like(embedding)


def duplicated_lm_head(model):
    with edit_tensors(model, "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()


def only_lm_head(model):
    with edit_tensors(model, "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")


def without_a_prefix(model):
    rename_tensors(model, lambda key: key.removeprefix("model."), file="model.safetensors")


def stale_index(model):
    index = {"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))


def pickled(model):
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()


def named_in_the_config(model):
    (model / "model.safetensors").rename(model / "custom.safetensors")
    edit_json(model / "config.json", transformers_weights="custom.safetensors")


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt2", untied_lm_head),
        *(("llama", change) for change in (untied_lm_head, duplicated_lm_head, only_lm_head)),
        *(("llama", change) for change in (without_a_prefix, stale_index, pickled)),
        ("llama", named_in_the_config),
    ],
)
def test_weights_are_read_as_transformers_reads_them(make_driver, tmp_path, family, change):
    model = tiny_model(tmp_path / "model", family)
    change(model)
    driver = make_driver(model, "rust")
    assert_matches_peft(driver, model, make_family_adapters(model, tmp_path), 20, 2)
    assert driver.shard.loader.target_modules.is_tied == (change is not untied_lm_head)


@pytest.mark.parametrize(
    ("name", "settings", "limit", "cause"),
    [
        ("qwen3", {}, 8192, "whole context"),
        ("qwen3", {"max_batch_total_tokens": 6000}, 6000, "KV cache"),
        ("phi3-longrope", {}, 8192, "whole context"),
        ("llama-dynamic", {"max_batch_total_tokens": 20_000}, 8192, "whole context"),
    ],
)
def test_max_total_tokens_defaults_to_the_context_or_kv_cache_size(
    make_driver, tmp_path, logged, name, settings, limit, cause
):
    driver = make_driver(family_model(tmp_path, name), "rust", **settings)
    assert driver.info.max_total_tokens == limit
    assert any(f"{limit} tokens" in message and cause in message for message in logged)


def test_a_context_length_far_beyond_the_memory_serves_a_long_prompt(make_driver, tmp_path):
    model = tiny_model(tmp_path, max_position_embeddings=2**40)
    sizes = {"max_batch_total_tokens": None, "max_batch_prefill_tokens": 512}
    driver = make_driver(model, "rust", device_memory=64 << 20, **sizes)
    assert driver.info.max_total_tokens == driver.info.cache_groups[0].num_blocks * 64
    prompt = torch.randint(1, VOCABULARY_SIZE, (5000,)).tolist()
    [request] = driver.run([Request(prompt, 2, scoring=RAW_LOGPROBS)])
    assert driven_difference(request, load_peft(model)) < TOLERANCE


def test_chunking_the_logits_of_penalised_requests_changes_no_token(
    make_driver, saved_llama, monkeypatch
):
    def outputs():
        sampling = {"repetition_penalty": 1.5}
        requests = [Request([first] * 9, 5, sampling=sampling) for first in range(1, 6)]
        return [[token.id for token in request.output] for request in driver.run(requests)]

    driver = make_driver(saved_llama, "rust")
    together = outputs()
    monkeypatch.setattr(model_runner, "PENALISED_TOKENS", 20)
    assert outputs() == together


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama-3", lambda rope: {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}),
        slow("qwen2-yarn", lambda rope: {"rope_scaling": rope | {"type": rope.pop("rope_type")}}),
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
    make_driver, tmp_path, name, fields
):
    model = family_model(tmp_path, name)
    path = model / "config.json"
    config = json.loads(path.read_text())
    config |= fields(config.pop("rope_parameters"))
    path.write_text(json.dumps(config))
    assert_matches_peft(make_driver(model, "rust"), model, [None], 70, 2)


@pytest.fixture(scope="module")
def saved_llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("saved_llama"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "no classification head"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        (rope("a_newer_kind"), "a_newer_kind"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_size": "72"}, "hidden_size"),
        (rope("default", partial_rotary_factor=0.5), "partial_rotary_factor"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "phi3", "layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 101}, "config.json implies"),
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused_by_name(saved_llama, tmp_path, fields, cause):
    (tmp_path / "model.safetensors").symlink_to(saved_llama / "model.safetensors")
    config = json.loads((saved_llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    with pytest.raises(StartupError, match=cause):
        load_model(open_checkpoint(str(tmp_path), model_impl="native"), WeightFormat(torch.float32))


def test_quantised_weights_without_a_quantization_config_are_refused(saved_llama, tmp_path):
    (tmp_path / "config.json").symlink_to(saved_llama / "config.json")
    tensors = load_file(saved_llama / "model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight"
    save_file(tensors | {name: tensors[name].to(torch.int8)}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=f"{name} is stored as I8, and no quantization_config"):
        load_model(open_checkpoint(str(tmp_path)), WeightFormat(torch.float32))


@pytest.mark.parametrize(
    ("dtype", "on_cpu", "on_gpu"),
    [
        ("float32", torch.float32, torch.bfloat16),
        ("bfloat16", torch.bfloat16, torch.bfloat16),
        ("float16", torch.float16, torch.float16),
    ],
)
def test_dtype_auto_keeps_the_range_of_the_checkpoints_dtype(saved_llama, dtype, on_cpu, on_gpu):
    checkpoint = open_checkpoint(str(saved_llama))
    checkpoint.hf_config.dtype = dtype
    assert [checkpoint.choose_dtype("auto", gpu) for gpu in (False, True)] == [on_cpu, on_gpu]


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma4-e2b"])
def test_dtype_auto_avoids_float16_for_gemma(tmp_path, name):
    family, changes = MODELS[name]
    tiny_config(family, **changes, dtype="float16").save_pretrained(tmp_path)
    model_config = read_model_config(str(tmp_path))
    assert model_config.choose_dtype("auto", is_for_gpu=True) == torch.bfloat16
    assert model_config.choose_dtype("float16", is_for_gpu=True) == torch.float16


def test_max_total_tokens_from_measured_gpu_memory_leaves_a_margin():
    """A restarted shard keeps the first limit, so its cache must hold that even if it shrinks."""
    assert memory_plan._longest_request(2**20, 400_000, is_measured=True) == 375_000
    assert memory_plan._longest_request(2**20, 400_000, is_measured=False) == 400_000
    assert memory_plan._longest_request(8192, 400_000, is_measured=True) == 8192
