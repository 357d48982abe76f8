"""A model's weights are downloaded only once it is known to be served, and only those it uses."""

import json
import shutil
from functools import partial

import huggingface_hub
import pytest
import torch

from harness.adapters import edit_config
from harness.models import edit_json, tiny_model
from harness.reference import load_base
from lorabay import models, s3
from lorabay.config_defaults import with_defaults
from lorabay.errors import StartError
from lorabay.models import repositories
from lorabay.models.checkpoint import Checkpoint
from lorabay.ops.matrix import Format


@pytest.fixture(params=["hub", "s3"])
def fetch(request, hub, tmp_path, monkeypatch):
    """`fetch(folder)` gives its `Checkpoint` by way of a source, with all downloads in `cache`."""
    cache = tmp_path / "cache"
    download = partial(huggingface_hub.snapshot_download, endpoint=hub.url, token=False)
    monkeypatch.setattr(repositories, "snapshot_download", partial(download, cache_dir=cache))

    class Folder:
        def __init__(self, address):
            self._folder = tmp_path / address

        def sizes(self, wanted):
            return {path.name: path.stat().st_size for path in self._folder.iterdir()}

        def download(self, names, into):
            into.mkdir(exist_ok=True)
            for name in names:
                shutil.copy(self._folder / name, into)

    monkeypatch.setattr(s3, "Folder", Folder)
    if request.param == "s3":
        return lambda folder: Checkpoint("s3", repository=repositories.Bucket(folder.name, cache))
    return lambda folder: Checkpoint(hub.publish(f"models/{tmp_path.name[-60:]}", folder))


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
    edit_json((folder := shutil.copytree(llama, tmp_path / "model")) / "config.json", **fields)
    with pytest.raises(StartError, match=cause):
        fetch(folder)
    assert downloaded(tmp_path, "config.json") and not downloaded(tmp_path, "*.safetensors")


def test_shards_may_have_any_name(fetch, tmp_path):
    folder = tiny_model(tmp_path / "model", file_size="100kB")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-", "part-"))
    for path in folder.glob("model-*"):
        path.rename(folder / path.name.replace("model-", "part-"))
    (folder / "consolidated.safetensors").write_text("a second copy")

    model = models.load(fetch(folder), Format(torch.float32))
    reference = load_base(folder).state_dict()
    sites = [site for site in model.sites if site.kind != "head"]
    assert all(site.weight().equal(reference[f"{site.name}.weight"]) for site in sites)
    shards = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    assert downloaded(tmp_path, "*.safetensors") == shards


def test_an_adapter_is_not_taken_for_a_model(fetch, llama, adapter):
    folder = edit_config(adapter(), base_model_name_or_path="acme/base")
    with pytest.raises(StartError, match=r"is an adapter.*--model-id acme/base"):
        fetch(folder)
    shutil.copy(llama / "config.json", folder)
    with pytest.raises(StartError, match=r"is an adapter.*--model-id acme/base"):
        fetch(folder)


def test_a_config_that_another_tool_has_rewritten_means_the_same():
    clean = {"model_type": "gemma2", "final_logit_softcapping": 30.0, "query_pre_attn_scalar": 144}
    retyped = {"final_logit_softcapping": 30, "query_pre_attn_scalar": 144.0}
    nulls = dict.fromkeys(("hidden_activation", "attention_bias", "rope_theta"))
    assert with_defaults(clean | retyped | nulls) == with_defaults(clean)
    assert with_defaults(clean | {"sliding_window": None})["sliding_window"] is None
    with pytest.raises(ValueError, match="query_pre_attn_scalar"):
        with_defaults(clean | {"query_pre_attn_scalar": "large"})
