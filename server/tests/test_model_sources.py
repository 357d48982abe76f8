"""Tests that only a supported model's weights are downloaded, and only the files that it uses."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import RemoteEntryNotFoundError
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from harness.adapters import edit_config, edit_tensors
from harness.gguf_models import GGUFModel, original_model
from harness.models import edit_json, tiny_model
from harness.reference import load_base
from lorabay.model_loader import repositories
from lorabay.model_loader.config_defaults import with_defaults
from lorabay.model_loader.sources import open_repository
from lorabay.models.loader import check_model, load_model, open_checkpoint
from lorabay.ops.matrix import WeightFormat
from lorabay.utils import s3
from lorabay.utils.errors import StartupError
from lorabay.utils.files import TOKEN_LISTS


@pytest.fixture(params=["hub", "s3"])
def fetch(request, hub, hub_client, tmp_path, monkeypatch):
    """Returns a function that opens a directory through the Hub or S3, downloading to `cache`."""
    cache = tmp_path / "cache"

    class FakeS3Directory:
        def __init__(self, address):
            self._directory = tmp_path / address

        def sizes(self, wanted):
            return {path.name: path.stat().st_size for path in self._directory.iterdir()}

        def download(self, names, into):
            into.mkdir(exist_ok=True)
            for name in names:
                shutil.copy(self._directory / name, into)

    monkeypatch.setattr(s3, "S3Directory", FakeS3Directory)
    if request.param == "s3":
        return lambda directory: open_checkpoint(
            "s3", repository=repositories.S3Repository(directory.name, cache)
        )
    return lambda directory: open_checkpoint(
        hub.publish(f"models/{tmp_path.name[-60:]}", directory)
    )


def downloaded(tmp_path, pattern):
    return sorted(path.name for path in (tmp_path / "cache").rglob(pattern))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "t5"}, "t5"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_an_unsupported_model_is_refused_from_its_config(fetch, llama, tmp_path, fields, cause):
    directory = shutil.copytree(llama, tmp_path / "model")
    edit_json(directory / "config.json", **fields)
    with pytest.raises(StartupError, match=cause):
        fetch(directory)
    assert downloaded(tmp_path, "config.json") and not downloaded(tmp_path, "*.safetensors")


def test_only_the_weight_files_in_the_index_are_downloaded(fetch, tmp_path):
    directory = tiny_model(tmp_path / "model", file_size="100kB")
    index = directory / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-", "part-"))
    for path in directory.glob("model-*"):
        path.rename(directory / path.name.replace("model-", "part-"))
    (directory / "consolidated.safetensors").write_text("a second copy")

    model = load_model(fetch(directory), WeightFormat(torch.float32))
    reference = load_base(directory).state_dict()
    target_modules = [target for target in model.target_modules if target.kind != "head"]
    assert all(
        target.weight().equal(reference[f"{target.name}.weight"]) for target in target_modules
    )
    shards = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    assert downloaded(tmp_path, "*.safetensors") == shards


def test_only_the_parts_of_the_named_gguf_model_are_downloaded(fetch, hub, request, tmp_path):
    model = GGUFModel(original_model(tmp_path / "original", "llama-3"), "llama-3")
    (directory := tmp_path / "files").mkdir()
    model.save(directory / "other.gguf")
    model.save(directory / "model.gguf", split_max_tensors=16)
    parts = ["model-00001-of-00002.gguf", "model-00002-of-00002.gguf"]
    is_on_s3 = request.node.callspec.params["fetch"] == "s3"
    address = directory.name if is_on_s3 else hub.publish("models/in-parts", directory)
    repository = open_repository(f"{address}/{parts[0]}", None, tmp_path / "cache", is_on_s3)
    assert check_model(open_checkpoint("model", repository=repository), torch.float32)
    assert downloaded(tmp_path, "*.gguf") == parts
    with pytest.raises(StartupError, match=r"absent\.gguf"):
        open_repository(f"{address}/absent.gguf", None, tmp_path / "cache", is_on_s3)


def test_an_adapter_is_refused_as_a_model_id(fetch, llama, adapter):
    directory = edit_config(adapter(), base_model_name_or_path="acme/base")
    with pytest.raises(StartupError, match=r"is an adapter.*--model-id acme/base"):
        fetch(directory)
    shutil.copy(llama / "config.json", directory)
    with pytest.raises(StartupError, match=r"is an adapter.*--model-id acme/base"):
        fetch(directory)


def test_retyped_numbers_and_nulls_give_the_same_config():
    clean = {"model_type": "gemma2", "final_logit_softcapping": 30.0, "query_pre_attn_scalar": 144}
    retyped = {"final_logit_softcapping": 30, "query_pre_attn_scalar": 144.0}
    nulls = dict.fromkeys(("hidden_activation", "attention_bias", "rope_theta"))
    assert with_defaults(clean | retyped | nulls) == with_defaults(clean)
    assert with_defaults(clean | {"sliding_window": None})["sliding_window"] is None
    with pytest.raises(ValueError, match="query_pre_attn_scalar"):
        with_defaults(clean | {"query_pre_attn_scalar": "large"})


@pytest.mark.slow
def test_a_llama_config_imports_no_modeling_code_and_leaves_transformers_whole():
    script = """
import json, sys
from lorabay.model_loader.hf_config import read_hf_config
print(json.dumps(vars(read_hf_config({"model_type": "llama"}, ["llama"]))))
assert not {"transformers.activations", "accelerate", "sympy"} & sys.modules.keys()

from transformers.utils import type_validators
assert "silu" in type_validators.ACT2FN and "unknown" not in type_validators.ACT2FN
from transformers.activations import ACT2CLS
assert list(type_validators.ACT2FN) == list(ACT2CLS)
"""
    completed = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert completed == json.loads(LlamaConfig().to_json_string(use_diff=False))


@pytest.fixture
def cached(hub, hub_client, llama, tmp_path, monkeypatch):
    """Returns a function that has `fill(model_id)` fill the Hub cache, and then goes offline.

    The model has sentence-transformers' files for mean pooling, unless `is_embedder` is false."""

    def cached(fill, is_embedder=True):
        directory = shutil.copytree(llama, tmp_path / "model")
        if is_embedder:
            modules = [
                {"path": path, "type": f"sentence_transformers.models.{kind}"}
                for path, kind in (("", "Transformer"), ("1_Pooling", "Pooling"))
            ]
            modules = [module | {"name": str(n), "idx": n} for n, module in enumerate(modules)]
            (directory / "modules.json").write_text(json.dumps(modules))
            (directory / "1_Pooling").mkdir()
            pooling = {"pooling_mode": "mean", "embedding_dimension": 72}
            (directory / "1_Pooling/config.json").write_text(json.dumps(pooling))
        model_id = hub.publish(f"models/{tmp_path.name[-60:]}", directory)
        fill(model_id)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        return model_id

    return cached


def task_of(model_id):
    return load_model(open_checkpoint(model_id), WeightFormat(torch.float32)).target_modules.task


def without(name):
    return lambda model_id: huggingface_hub.snapshot_download(model_id, ignore_patterns=name)


def by_transformers(model_id):
    AutoModelForCausalLM.from_pretrained(model_id)
    AutoTokenizer.from_pretrained(model_id)


def by_sentence_transformers(model_id):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(model_id)


@pytest.mark.parametrize("fill", [open_checkpoint, by_sentence_transformers])
def test_a_cached_embedding_model_loads_offline(cached, fill):
    task = task_of(cached(fill))
    assert task.modes == ("mean",)
    # sentence-transformers does not download generation_config.json.
    assert task.info.generates == (fill is open_checkpoint)


@pytest.mark.parametrize(
    ("fill", "name"),
    [
        (without("modules.json"), "modules.json"),
        (without("1_Pooling/*"), "1_Pooling/config.json"),
        (by_transformers, "modules.json"),
    ],
)
def test_offline_an_uncached_pooling_file_refuses_only_pooling(cached, fill, name):
    info = task_of(cached(fill)).info
    assert info.generates and name in info.pooling_refusal


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja"])
@pytest.mark.parametrize("has_listing", [True, False])
def test_offline_an_uncached_generation_file_fails_startup(cached, llama, name, has_listing):
    def file_by_file(model_id):
        for other in {*(path.name for path in llama.iterdir()), *TOKEN_LISTS} - {name}:
            with suppress(RemoteEntryNotFoundError):
                huggingface_hub.hf_hub_download(model_id, other)

    with pytest.raises(StartupError, match=f"cache lacks .*{name}"):
        open_checkpoint(cached(without(name) if has_listing else file_by_file, is_embedder=False))


def test_models_check_reads_only_the_headers_of_weights_on_the_hub(cached, hub, llama, tmp_path):
    def check(model_id):
        with edit_tensors(tmp_path / "model", "model.safetensors") as tensors:
            tensors["linear.weight"] = torch.ones(2, 72)
        hub.publish(model_id, tmp_path / "model")
        with pytest.raises(StartupError, match=r"linear\.weight"):
            check_model(open_checkpoint(model_id, headers_only=True), torch.float32)

    cached(check)
    assert downloaded(tmp_path, "config.json") and not downloaded(tmp_path, "*.safetensors")
