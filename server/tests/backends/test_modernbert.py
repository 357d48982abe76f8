"""Tests ModernBERT and its heads against transformers and PEFT."""

import shutil
from functools import cache

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from harness.adapters import adapt
from harness.families import REQUIRES_GPU
from harness.models import edit_json
from harness.pooling import IDS, MODERNBERT_SIZES, assert_close, run_pooling, save_model
from lorabay.adapters.sources import operator_source
from lorabay.models.loader import read_model_config
from lorabay.proto.shard_pb2 import DownloadRequest
from lorabay.utils.errors import StartupError

VARIANTS = {
    "published": {"classifier_pooling": "mean"},
    "with-biases": {"attention_bias": True, "mlp_bias": True, "norm_bias": True}
    | {"classifier_bias": True, "classifier_activation": "silu", "local_attention": 7}
    | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "norm_eps": 0.01}
    | {"is_causal": False},
}
# Each adapter's model class, the fields that it overrides in the model's config, and its options.
ADAPTERS = {
    "embedder": (
        AutoModel,
        {},
        {"task_type": "FEATURE_EXTRACTION", "target_modules": ["tok_embeddings", "Wqkv", "Wi"]},
    ),
    "dora": (
        AutoModelForSequenceClassification,
        {"num_labels": 3},
        {"task_type": "SEQ_CLS", "use_dora": True},
    ),
    "reranker-with-a-whole-head": (
        AutoModelForSequenceClassification,
        {"num_labels": 1, "classifier_pooling": "cls"},
        {"task_type": "SEQ_CLS", "target_modules": ["Wo"], "modules_to_save": ["head"]},
    ),
    "tokens": (
        AutoModelForTokenClassification,
        {"num_labels": 4},
        {"task_type": "TOKEN_CLS", "modules_to_save": ["norm"]},
    ),
}


def modernbert_config(**fields):
    return AutoConfig.for_model("modernbert", **MODERNBERT_SIZES | fields)


def pooled(model):
    output = model(input_ids=torch.tensor([IDS]))
    return output.logits if "logits" in output else output.last_hidden_state.mean(dim=1)


@pytest.fixture(scope="module")
def model_and_outputs(tmp_path_factory):
    """Returns a function that gives a variant's model, and PEFT's output for each adapter."""

    @cache
    def build(variant):
        root = tmp_path_factory.mktemp(variant)
        model = root / "model"
        base = save_model(AutoModelForMaskedLM, modernbert_config(**VARIANTS[variant]), model)
        outputs = {None: pooled(base.model)}
        for name, (model_class, fields, options) in ADAPTERS.items():
            tuned = adapt(model_class.from_pretrained(model, **fields), root / name, **options)
            if "classifier_pooling" in fields:
                tuned.config.save_pretrained(root / name)
            outputs[root / name] = pooled(tuned)
        return model, outputs

    return build


def refusal(driver, adapter):
    request = DownloadRequest(handle=99, adapter=operator_source(str(adapter)))
    return driver.shard.download(request).unusable


def assert_all_close(served, outputs):
    for output, expected in zip(served, outputs.values(), strict=True):
        assert_close(output, expected)


@pytest.mark.parametrize(
    ("variant", "kernels"),
    [
        ("published", "rust"),
        ("with-biases", "rust"),
        ("published", "reference"),
        pytest.param("published", "triton", marks=REQUIRES_GPU),
    ],
)
def test_it_embeds_and_classifies_in_one_batch(make_driver, model_and_outputs, variant, kernels):
    model, outputs = model_and_outputs(variant)
    driver = make_driver(model, kernels)
    assert driver.info.model_impl == "native"
    # No block of a text may be freed, as all of its tokens are in one step.
    [cache_group] = driver.info.cache_groups
    assert not cache_group.HasField("sliding_window")
    assert_all_close(run_pooling(driver, outputs), outputs)


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_matches_peft_with_tensor_parallelism(run_on_two_shards, model_and_outputs, variant):
    model, outputs = model_and_outputs(variant)
    served, _ = run_on_two_shards(model, lambda driver: run_pooling(driver, outputs))
    assert_all_close(served, outputs)


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16", "quantize": "int8"}], ids=str)
def test_an_output_does_not_depend_on_its_batch(make_driver, model_and_outputs, settings):
    model, outputs = model_and_outputs("published")
    driver = make_driver(model, "rust", max_batch_prefill_tokens=512, **settings)
    for adapter, together in zip(outputs, run_pooling(driver, outputs), strict=True):
        [alone] = run_pooling(driver, [adapter])
        assert alone.equal(together)
        assert torch.cosine_similarity(alone, outputs[adapter].flatten(), dim=0) > 0.99


@pytest.mark.parametrize(
    "model_class", [AutoModelForSequenceClassification, AutoModelForTokenClassification]
)
def test_the_base_model_may_be_a_classifier(make_driver, tmp_path, model_class):
    base = save_model(model_class, modernbert_config(classifier_pooling="mean"), tmp_path)
    assert_close(*run_pooling(make_driver(tmp_path, "rust"), [None]), pooled(base))


def test_an_adapter_must_bring_the_head_that_its_base_model_lacks(make_driver, tmp_path):
    model = tmp_path / "model"
    save_model(AutoModel, modernbert_config(), model)

    def classifier(name, **options):
        base = AutoModelForTokenClassification.from_pretrained(model)
        return adapt(base, tmp_path / name, task_type="TOKEN_CLS", target_modules=["Wo"], **options)

    classifier("headless")
    expected = pooled(classifier("whole", modules_to_save=["dense"]))
    driver = make_driver(model, "rust")
    assert_close(*run_pooling(driver, [tmp_path / "whole"]), expected)
    assert "head.dense; add that to modules_to_save" in refusal(driver, tmp_path / "headless")


def test_an_adapters_unknown_pooling_is_refused(make_driver, model_and_outputs, tmp_path):
    model, _ = model_and_outputs("published")
    adapter = shutil.copytree(model.with_name("reranker-with-a-whole-head"), tmp_path / "adapter")
    edit_json(adapter / "config.json", classifier_pooling="max")
    assert "classifier_pooling" in refusal(make_driver(model, "rust"), adapter)


@pytest.mark.parametrize(
    "fields",
    [
        {"hidden_activation": "relu"},
        {"classifier_activation": "tanh"},
        {"num_attention_heads": 5},
        {"is_causal": True},
        {"layer_types": ["full_attention", "sliding_attention", "chunked_attention"]},
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused_by_name(tmp_path, fields):
    modernbert_config().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **fields)
    with pytest.raises(StartupError, match=next(iter(fields))):
        read_model_config(str(tmp_path), model_impl="native")
