"""Each family on each back end, against transformers and PEFT."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.adapters import edit_tensors, make_adapter, rename_tensors
from harness.driver import Request
from harness.families import MODELS, SCORED, Neighbours, adapters_of, assert_matches, rope
from harness.forms import LLAMA
from harness.models import VOCABULARY_SIZE, edit_json, tiny_config, tiny_model
from harness.reference import TOLERANCE, driven_difference, load_peft
from lorabay.models.loader import load_model, open_checkpoint, read_model_config
from lorabay.ops.matrix import WeightFormat
from lorabay.proto.shard_pb2 import LogprobsParams
from lorabay.shard import memory_plan, model_runner
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.errors import StartupError

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter takes seconds for a token, and these two reach every kernel.
ON_TRITON = ["gemma3", "gpt2"] if IS_INTERPRETED else MODELS


@pytest.mark.parametrize(
    ("kernels", "name"), [*(("rust", n) for n in MODELS), *(("triton", n) for n in ON_TRITON)]
)
def test_a_family_matches_peft_past_its_window(drive, tmp_path, kernels, name):
    family, changes = MODELS[name]
    model = tiny_model(tmp_path / "model", family, **changes)
    assert len(list(model.glob("*.safetensors"))) > 1 or "file_size" not in changes
    size = (8, 3) if kernels == "triton" and IS_INTERPRETED else (150, 8)
    assert_matches(drive(model, kernels), model, adapters_of(model, tmp_path), *size)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama-linear", {}),
        ("llama-linear", {"dtype": "bfloat16", "quantize": "int8"}),
        ("gpt-oss", {"dtype": "bfloat16", "quantize": "int4"}),
        ("qwen3.5-moe", {"dtype": "bfloat16"}),
    ],
)
def test_logits_depend_neither_on_threads_nor_on_the_batch(drive, tmp_path, name, settings):
    family, changes = MODELS[name]
    model = tiny_model(tmp_path / "model", family, **changes, intermediate_size=600)
    folders, prompt = adapters_of(model, tmp_path), torch.randint(VOCABULARY_SIZE, (530,)).tolist()
    everything = LogprobsParams(mode=LogprobsParams.RAW, num_top_logprobs=VOCABULARY_SIZE)

    def outputs(threads, max_num_batched_tokens, at_once):
        driver = drive(
            model,
            "rust",
            threads=threads,
            max_batch_prefill_tokens=max_num_batched_tokens,
            **settings,
        )
        handles = [folder and driver.download(folder) for folder in folders]
        requests = [Request(prompt, 3, handle, scoring=everything) for handle in handles]
        return [request.output for request in driver.run(requests, at_once)]

    assert outputs(1, 256, 1) == outputs(3, 171, 3) == outputs(16, 200, 2)


@pytest.mark.parametrize("name", ["gemma3", "granite"])
def test_target_parameters_are_scaled_with_the_embedding(drive, tmp_path, name):
    family, changes = MODELS[name]
    model = tiny_model(tmp_path / "model", family, **changes)
    folder = make_adapter(model, tmp_path / "adapter", **LLAMA["parameters"])
    assert_matches(drive(model, "rust"), model, [folder], 20, 2)


@pytest.mark.parametrize("name", MODELS)
def test_a_family_matches_peft_on_two_shards(drive, tmp_path, monkeypatch, name):
    family, changes = MODELS[name]
    model = tiny_model(tmp_path / "model", family, **changes)
    folders, shared = adapters_of(model, tmp_path), ([None, None], Barrier(2, timeout=120))
    monkeypatch.setattr(TensorParallelGroup, "join", lambda rank, *_: Neighbours(rank, *shared))
    prompt = torch.randint(1, VOCABULARY_SIZE, (70,)).tolist()

    def serve(driver):
        driver.preload(handles := [folder and driver.download(folder) for folder in folders])
        return driver.run([Request(prompt, 4, id, scoring=SCORED) for id in handles])

    with ThreadPoolExecutor(2) as threads:
        first, _ = threads.map(serve, [drive(model, "rust", rank=r, num_shard=2) for r in (0, 1)])
    for request, folder in zip(first, folders, strict=True):
        assert driven_difference(request, load_peft(model, folder)) < TOLERANCE, folder


def another_head(model):
    with edit_tensors(model, "model.safetensors") as tensors:
        [embedding] = [t for key, t in tensors.items() if "wte" in key or "embed_tokens" in key]
        tensors["lm_head.weight"] = embedding + 0.1 * torch.randn_like(embedding)


def equal_head(model):
    with edit_tensors(model, "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()


def only_the_head(model):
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
    (model / "model.safetensors").rename(model / "own.safetensors")
    edit_json(model / "config.json", transformers_weights="own.safetensors")


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt2", another_head),
        *(("llama", change) for change in (another_head, equal_head, only_the_head)),
        *(("llama", change) for change in (without_a_prefix, stale_index, pickled)),
        ("llama", named_in_the_config),
    ],
)
def test_weights_are_read_as_transformers_reads_them(drive, tmp_path, family, change):
    change(model := tiny_model(tmp_path / "model", family))
    assert_matches(driver := drive(model, "rust"), model, adapters_of(model, tmp_path), 20, 2)
    assert driver.shard.loader.target_modules.is_tied == (change is not another_head)


@pytest.mark.parametrize(
    ("name", "settings", "limit", "cause"),
    [
        ("qwen3", {}, 8192, "whole context"),
        ("qwen3", {"max_batch_total_tokens": 6000}, 6000, "KV cache"),
        ("phi3-longrope", {}, 8192, "whole context"),
        ("llama-dynamic", {"max_batch_total_tokens": 20_000}, 8192, "whole context"),
    ],
)
def test_a_request_may_by_default_fill_the_context_or_the_cache(
    drive, tmp_path, logged, name, settings, limit, cause
):
    family, changes = MODELS[name]
    driver = drive(tiny_model(tmp_path, family, **changes), "rust", **settings)
    assert driver.info.max_total_tokens == limit
    assert any(f"{limit} tokens" in message and cause in message for message in logged)


def test_a_long_request_matches_on_a_context_far_beyond_the_memory(drive, tmp_path):
    model = tiny_model(tmp_path, max_position_embeddings=2**40)
    sizes = {"max_batch_total_tokens": None, "max_batch_prefill_tokens": 512}
    driver = drive(model, "rust", device_memory=64 << 20, **sizes)
    assert driver.info.max_total_tokens == driver.info.cache_groups[0].num_blocks * 64
    prompt = torch.randint(1, VOCABULARY_SIZE, (5000,)).tolist()
    [request] = driver.run([Request(prompt, 2, scoring=SCORED)])
    assert driven_difference(request, load_peft(model)) < TOLERANCE


def test_long_penalised_requests_take_more_passes_and_get_the_same_tokens(
    drive, saved, monkeypatch
):
    def outputs():
        sampling = {"repetition_penalty": 1.5}
        requests = [Request([first] * 9, 5, sampling=sampling) for first in range(1, 6)]
        return [[token.id for token in each.output] for each in driver.run(requests)]

    driver = drive(saved, "rust")
    together = outputs()
    monkeypatch.setattr(model_runner, "PENALISED_TOKENS", 20)
    assert outputs() == together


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
def test_what_is_not_implemented_is_refused_by_name(saved, tmp_path, fields, cause):
    (tmp_path / "model.safetensors").symlink_to(saved / "model.safetensors")
    config = json.loads((saved / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    with pytest.raises(StartupError, match=cause):
        load_model(open_checkpoint(str(tmp_path), model_impl="native"), WeightFormat(torch.float32))


def test_quantised_weights_are_refused_though_the_config_is_silent(saved, tmp_path):
    (tmp_path / "config.json").symlink_to(saved / "config.json")
    tensors, name = load_file(saved / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    save_file(tensors | {name: tensors[name].to(torch.int8)}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=f"{name} is stored as I8, and no quantization_config"):
        load_model(open_checkpoint(str(tmp_path)), WeightFormat(torch.float32))


@pytest.mark.parametrize(
    ("dtype", "on_cpu", "on_gpu"),
    [
        ("float32", torch.float32, torch.bfloat16),
        ("bfloat16", torch.bfloat16, torch.bfloat16),
        ("float16", torch.float32, torch.float16),
    ],
)
def test_the_automatic_dtype_has_the_range_of_the_saved_one(saved, dtype, on_cpu, on_gpu):
    checkpoint = open_checkpoint(str(saved))
    checkpoint.hf_config.dtype = dtype
    assert [checkpoint.choose_dtype("auto", gpu) for gpu in (False, True)] == [on_cpu, on_gpu]


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma4-e2b"])
def test_gemma_never_gets_float16_unless_it_is_asked_for(tmp_path, name):
    family, changes = MODELS[name]
    tiny_config(family, **changes, dtype="float16").save_pretrained(tmp_path)
    description = read_model_config(str(tmp_path))
    assert description.choose_dtype("auto", is_for_gpu=True) == torch.bfloat16
    assert description.choose_dtype("float16", is_for_gpu=True) == torch.float16


def test_a_limit_from_a_gpus_free_memory_outlasts_a_slightly_smaller_cache():
    """A restart is given the first limit, and fails if its cache does not hold that."""
    assert memory_plan._longest_request(2**20, 400_000, is_measured=True) == 375_000
    assert memory_plan._longest_request(2**20, 400_000, is_measured=False) == 400_000
    assert memory_plan._longest_request(8192, 400_000, is_measured=True) == 8192
