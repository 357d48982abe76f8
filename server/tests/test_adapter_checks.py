"""Tests the adapter checks that `--skip-check` turns off, and an adapter's fingerprint."""

import json
import shutil
import subprocess
from dataclasses import replace
from hashlib import sha256

import pytest
import torch
from accelerate.utils import constants as accelerate
from transformers import trainer

from harness.adapters import edit_config, edit_tensors, make_adapter
from harness.models import VOCABULARY_SIZE
from lorabay.adapters import base_model
from lorabay.adapters.formats import other_files, safetensors_file
from lorabay.adapters.sources import operator_source
from lorabay.proto.shard_pb2 import Fingerprint
from lorabay.utils import checks
from lorabay.utils.errors import AdapterError, AdapterTooLarge, SourceUnavailable

ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
POOLING_FILES = {
    "modules.json": [
        {"type": "sentence_transformers.models.Transformer", "path": ""},
        {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
    ],
    "1_Pooling/config.json": {"pooling_mode": "max"},
}


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    return make_adapter(llama, tmp_path_factory.mktemp("original"))


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


def add_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    return directory


def read(loader, directory, known=None, **source_fields):
    source = operator_source(str(directory))
    source.MergeFrom(type(source)(**source_fields))
    return loader.load(source, known=known)


HARMLESS = {
    "transformers": [
        *(getattr(trainer, f"{kind}_NAME") for kind in ("OPTIMIZER", "SCHEDULER", "SCALER")),
        *(trainer.TRAINING_ARGS_NAME, trainer.TRAINER_STATE_NAME, trainer.OPTIMIZER_NAME_BIN),
        *("rng_state.pth", "rng_state_7.pth", "checkpoint-20/model.safetensors", "README.md"),
        *("last-checkpoint/vit.safetensors", "runs/today/events.out.tfevents.1"),
    ],
    "accelerate": [
        f"{accelerate.SAMPLER_NAME}_1.bin",
        f"{accelerate.RNG_STATE_NAME}_0.pkl",
        f"{accelerate.FSDP_MODEL_NAME}.bin",
        f"{accelerate.FSDP_MODEL_NAME}_0/__0_0.distcp",
        f"{accelerate.OPTIMIZER_NAME}_0/__0_0.distcp",
    ],
    "deepspeed": [
        *("latest", "zero_to_fp32.py", "global_step20/mp_rank_00_model_states.pt"),
        *("bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "mp_rank_00_model_states.pt"),
    ],
    "copies": [
        *("adapter_model.bin", "adapter_0.pt", "ref/adapter_model.safetensors", "lora.Q8_0.gguf"),
        *("best/adapter_config.json", "best/vit.safetensors", "merged/model.safetensors"),
        "ggml-adapter-model.bin",
    ],
    "tools": [".git/objects.bin", "._adapter_model.safetensors", "venv/lib/site/paths.pth"],
    "value head": ["value_head.safetensors"],
    "pooling": ["modules.json", "2_Dense/model.safetensors", "2_Dense/pytorch_model.bin"],
    "converted tokenizer": ["tokenizer.json", "sentencepiece.bpe.model"],
}
UNUSED = [
    *("vit.safetensors", "non_lora_trainables.bin", "mm_projector.bin", "new_embeddings.PT"),
    *("model.safetensors", "pytorch_model-00001-of-00002.bin", "resampler.pth", "heads.ckpt"),
    *("vision_tower/model.safetensors", "3_Dense/model.safetensors", "adapter_model_vit.bin"),
    *("sentencepiece.bpe.model", "sentence_roberta_config.json"),
]


@pytest.mark.parametrize("kind", HARMLESS)
def test_training_artifacts_are_not_reported_as_unused_weights(kind):
    assert other_files.unused_files(ADAPTER_FILES + HARMLESS[kind]) == []


@pytest.mark.parametrize("name", UNUSED)
def test_an_unused_weights_file_is_refused_by_name(load, original, directory, name):
    with pytest.raises(AdapterError, match=f"{name}.*--skip-check unused-weights"):
        load(add_files(directory, {name: ""}))
    with checks.skipping("unused-weights"):
        assert load(directory).digest == load(original).digest


def test_a_pruned_local_listing_finds_the_same_unused_files(tmp_path):
    harmless = [name for kind in list(HARMLESS)[:-2] for name in HARMLESS[kind]]
    names = ADAPTER_FILES + harmless + UNUSED
    add_files(tmp_path, dict.fromkeys(names, ""))
    listed = other_files.local_listing(tmp_path)
    assert other_files.unused_files(listed) == other_files.unused_files(names) == sorted(UNUSED)
    assert "checkpoint-20/model.safetensors" not in listed


def test_a_listing_does_not_follow_symlinks(directory, tmp_path):
    (directory / "linked").symlink_to(add_files(tmp_path / "other", {"secret.bin": ""}))
    assert not [name for name in other_files.local_listing(directory) if "secret" in name]


@pytest.mark.parametrize(
    ("trained_on", "served"),
    [
        ("unsloth/Qwen3-8B-unsloth-bnb-4bit", "Qwen/Qwen3-8B-AWQ"),
        ("unsloth/meta-llama-3.1-8b-instruct-bnb-4bit", "meta-llama/Llama-3.1-8B-Instruct"),
        ("unsloth/Llama-3.1-8B-Instruct-GGUF", "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic"),
        ("unsloth/Meta-Llama-3.1-8B-Instruct", "/models/Llama-3.1-8B-Instruct-UD-IQ4_XS.gguf"),
        ("meta-llama/Llama-2-7b-hf", "TheBloke/Llama-2-7B-Chat-GPTQ"),
        ("unsloth/gemma-3-4b-it-bnb-4bit", "google/gemma-3-4b-it-qat-q4_0-unquantized"),
        ("/cache/modelscope/Qwen/Qwen2___5-0___5B-Instruct/", "Qwen/Qwen2.5-0.5B-Instruct"),
        ("/hub/models--Qwen--Qwen3-8B/snapshots/47719b", "s3://models/qwen3_8b"),
        ("D:\\models-7b\\Qwen3-8B", "Qwen/Qwen3-8B"),
        ("/runs/llama-7b/base", "Qwen/Qwen3-8B"),
        ("/tmp/run-5f3a9b", "Qwen/Qwen3-8B"),
        ("other/model-4bit", "Qwen/Qwen3-8B"),
        ("microsoft/phi-4", "Qwen/Qwen3-8B"),
        ("", "Qwen/Qwen3-8B"),
    ],
)
def test_a_quantised_copy_or_a_local_path_counts_as_the_same_base_model(trained_on, served):
    assert not base_model.are_other_models(trained_on, served)
    assert not base_model.are_other_models(served, trained_on)


@pytest.mark.parametrize(
    ("trained_on", "served"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Meta-Llama-3-8B-Instruct"),
        ("unsloth/Qwen2.5-Coder-7B-bnb-4bit", "Qwen/Qwen2.5-7B"),
        ("Qwen/Qwen3-4B-Thinking-2507", "/models/Qwen3-4B-Instruct-2507/"),
        ("/hub/models--Qwen--Qwen3-4B/snapshots/abc", "Qwen/Qwen3-14B"),
        ("HuggingFaceTB/SmolLM-135M", "HuggingFaceTB/SmolLM2-135M"),
        ("google/gemma-3n-E4B-it", "google/gemma-4-E4B-it"),
    ],
)
def test_a_different_base_model_is_refused_unless_the_adapter_is_stored(
    loader, directory, trained_on, served
):
    loader = replace(loader, model_id=served)
    edit_config(directory, base_model_name_or_path=trained_on)
    with pytest.raises(AdapterError, match=f"{trained_on}.*{served}.*--skip-check base-model"):
        read(loader, directory)
    stored = read(loader, directory, is_stored=True)
    with checks.skipping("base-model"):
        assert read(loader, directory).adapter.layout.digest == stored.adapter.layout.digest


@pytest.mark.parametrize("fields", [{"invocation_string": "<a>"}, {"use_mora": True}], ids=str)
def test_a_field_of_a_fork_of_peft_is_refused(load, original, directory, fields):
    with pytest.raises(AdapterError, match=f"{min(fields)}.*--skip-check custom-code"):
        load(edit_config(directory, **fields))
    with checks.skipping("custom-code"):
        assert load(directory).digest == load(original).digest


def test_an_embedding_adapter_of_a_custom_class_refuses_pooling(load, directory):
    def trained_with(library):
        mapping = {"base_model_class": "LlamaBiModel", "parent_library": library}
        return load(edit_config(directory, auto_mapping=mapping)).task.info

    add_files(directory, POOLING_FILES)
    assert trained_with("transformers.models.llama.modeling_llama").HasField("embedder")
    info = trained_with("transformers_modules.bidirectional")
    assert info.generates and not info.HasField("embedder")
    assert "LlamaBiModel" in info.pooling_refusal and "custom-code" in info.pooling_refusal
    with checks.skipping("custom-code"):
        assert trained_with("transformers_modules.bidirectional").HasField("embedder")


def fingerprint_of(directory, names):
    """Returns the fingerprint of the files, as every registry format records it."""
    listing = subprocess.check_output(["sha256sum", *sorted(names)], cwd=directory)
    return Fingerprint(sha256=sha256(listing).hexdigest())


def test_a_reload_ignores_files_outside_the_recorded_fingerprint(loader, directory, logged):
    plain = read(loader, directory, Fingerprint())
    assert plain.fingerprint == fingerprint_of(directory, ADAPTER_FILES)
    embedder = read(loader, add_files(directory, POOLING_FILES), Fingerprint())
    assert embedder.fingerprint == fingerprint_of(directory, [*ADAPTER_FILES, *POOLING_FILES])
    assert embedder.adapter.layout.digest != plain.adapter.layout.digest

    add_files(directory, {"chat_template.json": {"chat_template": "other"}})
    for earlier in (plain, embedder):
        again = read(loader, directory, earlier.fingerprint)
        assert again.adapter.layout.digest == earlier.adapter.layout.digest
        assert again.tokenizer_files == earlier.tokenizer_files
        assert again.fingerprint == earlier.fingerprint
    assert any("without chat_template.json" in message for message in logged)

    add_files(directory, {"1_Pooling/config.json": {"pooling_mode": "mean"}})
    with pytest.raises(SourceUnavailable, match="changed since it was loaded"):
        read(loader, directory, embedder.fingerprint)


@pytest.mark.parametrize(
    ("module", "shape", "error", "cause"),
    [
        ("model.embed_tokens", (VOCABULARY_SIZE + 4000, 72), AdapterTooLarge, "pool"),
        ("lm_head.base_layer", (VOCABULARY_SIZE + 4000, 72), AdapterTooLarge, "pool"),
        ("score", (4000, 72), AdapterTooLarge, "pool"),
        ("model.embed_tokens", (VOCABULARY_SIZE, 1000), AdapterError, "trained on another"),
        ("model.layers.0.mlp.up_proj", (4000, 72), AdapterError, "trained on another"),
        ("model.embed_elsewhere", (4000, 72), AdapterError, "no module for"),
    ],
)
def test_an_oversized_or_misshapen_weight_is_refused_from_its_header(
    load, directory, monkeypatch, module, shape, error, cause
):
    class HeaderOnly:
        def __init__(self, *arguments, real=safetensors_file.safe_open, **options):
            self.file = real(*arguments, **options)
            self.keys = self.file.keys
            self.get_slice = self.file.get_slice

        def __enter__(self):
            return self

        def __exit__(self, *_):
            return False

        def get_tensor(self, key):
            pytest.fail(f"{key} was read")

    with edit_tensors(directory) as tensors:
        tensors[f"base_model.model.{module}.weight"] = torch.zeros(shape)
    monkeypatch.setattr(safetensors_file, "safe_open", HeaderOnly)
    with pytest.raises(error, match=cause):
        load(directory, pool_bytes=1 << 20)
