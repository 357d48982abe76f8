"""Tests embedding and classification against transformers, PEFT and sentence-transformers."""

import numpy as np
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
from harness.driver import Request
from harness.families import REQUIRES_GPU
from harness.models import VOCABULARY_SIZE, tiny_config, tiny_tokenizer
from lorabay.proto.shard_pb2 import PoolingParams

SIZES = {"vocab_size": VOCABULARY_SIZE, "hidden_size": 72, "intermediate_size": 100}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 6, "max_position_embeddings": 100}
IDS = [0, *range(40, 70), 1, *range(90, 130), 2]  # RoBERTa's padding is 1
PAIR_START = 20


def save(model_class, config, directory):
    torch.manual_seed(0)
    model = model_class.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(directory)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(directory)
    return model


def run_pooling(driver, adapters, ids=IDS, start=0, pair_start=None):
    """Runs the adapters in one batch, and returns the pooler's output for each."""
    pooling = PoolingParams(start=start, end=len(ids), pair_start=pair_start)
    spans = [range(len(ids))] if driver.info.is_encoder else []
    requests = [
        Request(ids, 1, handle, pooling=pooling, bidirectional_spans=spans)
        for handle in driver.download_all(adapters)
    ]
    driver.run(requests)
    return [torch.tensor(np.frombuffer(request.pooler_output, np.float32)) for request in requests]


def assert_close(served, expected):
    torch.testing.assert_close(served, expected.detach().flatten(), atol=1e-4, rtol=1e-4)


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
    save(AutoModel if is_bert else AutoModelForMaskedLM, config, model)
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
    base = save(AutoModelForSequenceClassification, config, tmp_path)
    driver = make_driver(tmp_path, "rust")
    assert list(driver.info.tasks.classifier.labels) == ["no", "perhaps", "yes"]
    assert not driver.info.tasks.generates
    assert_close(*run_pooling(driver, [None]), base(torch.tensor([IDS])).logits)


def test_every_pooling_mode_works_with_chunked_prefill(make_driver, tmp_path):
    """The base model has a Dense module, and an adapter's files replace its modules."""
    SentenceTransformer = pytest.importorskip("sentence_transformers").SentenceTransformer
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    plain = tmp_path / "plain"
    save(AutoModel, tiny_config(tie_word_embeddings=False), plain)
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
    base = save(AutoModel, AutoConfig.for_model("bert", **SIZES), tmp_path)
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
