"""Tests embedding and classification against transformers, PEFT and sentence-transformers."""

import pytest
import torch
from tokenizers import Tokenizer
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from harness.adapters import adapt, edit_tensors
from harness.families import REQUIRES_GPU
from harness.models import tiny_config, tiny_tokenizer
from harness.pooling import IDS, SIZES, assert_close, run_pooling, save_model

PAIR_START = 20


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("bert", "rust"),
        pytest.param("bert", "triton", marks=REQUIRES_GPU),
        ("roberta", "reference"),
        ("xlm-roberta", "rust"),
    ],
)
def test_an_encoder_embeds_and_classifies_in_one_batch(make_driver, tmp_path, family, kernels):
    is_bert = family == "bert"
    model = tmp_path / "model"
    config = AutoConfig.for_model(family, type_vocab_size=2 if is_bert else 1, **SIZES)
    save_model(AutoModel if is_bert else AutoModelForMaskedLM, config, model)
    inputs = {"input_ids": torch.tensor([IDS])}
    if is_bert:
        inputs["token_type_ids"] = (torch.arange(len(IDS)) >= PAIR_START).long()[None]
    embeddings = ["word_embeddings", "position_embeddings", "token_type_embeddings"]
    forms = {
        "FEATURE_EXTRACTION": (AutoModel, {"target_modules": ["dense", *embeddings]}),
        "SEQ_CLS": (AutoModelForSequenceClassification, {"use_dora": True}),
        "TOKEN_CLS": (
            AutoModelForTokenClassification,
            {"modules_to_save": ["LayerNorm"], "target_modules": ["key"]},
        ),
    }
    expected = [AutoModel.from_pretrained(model)(**inputs).last_hidden_state.mean(dim=1)]
    for labels, (task, (model_class, options)) in enumerate(forms.items(), 2):
        base = model_class.from_pretrained(model, num_labels=labels)
        output = adapt(base, tmp_path / task, task_type=task, **options)(**inputs)
        expected.append(output.logits if "logits" in output else output[0].mean(dim=1))
    adapters = [None, *(tmp_path / task for task in forms)]
    served = run_pooling(
        make_driver(model, kernels), adapters, pair_start=PAIR_START if is_bert else None
    )
    for output, expected_output in zip(served, expected, strict=True):
        assert_close(output, expected_output)


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_a_base_model_may_be_a_classifier(make_driver, tmp_path, family):
    config = (
        tiny_config(tie_word_embeddings=False)
        if family == "llama"
        else AutoConfig.for_model(family, **SIZES)
    )
    config.id2label = {0: "no", 1: "perhaps", 2: "yes"}
    base = save_model(AutoModelForSequenceClassification, config, tmp_path)
    driver = make_driver(tmp_path, "rust")
    assert list(driver.info.tasks.classifier.labels) == ["no", "perhaps", "yes"]
    assert not driver.info.tasks.generates
    assert_close(*run_pooling(driver, [None]), base(torch.tensor([IDS])).logits)


def test_every_pooling_mode_works_with_chunked_prefill(make_driver, tmp_path):
    """The base model has a Dense module, and an adapter's files replace its modules."""
    SentenceTransformer = pytest.importorskip("sentence_transformers").SentenceTransformer
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    plain = tmp_path / "plain"
    save_model(AutoModel, tiny_config(tie_word_embeddings=False), plain)
    text = "the quick brown fox jumps over the lazy dog, " * 6
    pipelines = {
        "model": [modules.Pooling(72, "weightedmean"), modules.Dense(72, 9)],
        "modes": [modules.Pooling(72, modules.Pooling.POOLING_MODES)],
        "dense": [modules.Pooling(72, "max"), modules.Dense(72, 5, False, None)],
    }
    expected = []
    for name, pipeline in pipelines.items():
        reference = SentenceTransformer(
            modules=[modules.Transformer(str(plain)), *pipeline], device="cpu"
        )
        reference.save(str(tmp_path / name), create_model_card=False)
        if name != "model":
            (tmp_path / name / "model.safetensors").unlink()
            adapt(reference[0].auto_model, tmp_path / name, task_type="FEATURE_EXTRACTION")
        expected.append(reference.encode(text, convert_to_tensor=True))
    driver = make_driver(tmp_path / "model", "rust")
    ids = tiny_tokenizer().encode(text)
    assert len(ids) > driver.info.max_num_batched_tokens
    served = run_pooling(driver, [None, tmp_path / "modes", tmp_path / "dense"], ids)
    for output, expected_output in zip(served, expected, strict=True):
        assert_close(output, expected_output)


@pytest.mark.slow
def test_a_legacy_bert_checkpoint_with_only_a_vocab_txt_loads(make_driver, tmp_path):
    base = save_model(AutoModel, AutoConfig.for_model("bert", **SIZES), tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nfox\n##es\n")
    with edit_tensors(tmp_path, "model.safetensors") as tensors:
        for key in list(tensors):
            old = key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[f"bert.{old}"] = tensors.pop(key)
    driver = make_driver(tmp_path, "rust")
    tokenizer = Tokenizer.from_buffer(driver.info.tokenizer_files.tokenizer)
    assert tokenizer.encode("Foxes").ids == [2, 5, 6, 3]
    assert_close(*run_pooling(driver, [None]), base(torch.tensor([IDS]))[0].mean(dim=1))
