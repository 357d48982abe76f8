"""The files that say how an adapter classifies or embeds."""

import json

import pytest

from lorabay.errors import TaskError
from lorabay.proto.shard_pb2 import Classifier
from lorabay.tasks.classifiers import read_classifier
from lorabay.tasks.sentence_transformers import read_text_settings


def test_a_stated_problem_type_overrides_the_base_models(tmp_path):
    base = Classifier(labels=["a", "b"], activation=Classifier.SIGMOID)
    assert read_classifier(tmp_path, 2, False, None, base).activation == Classifier.SIGMOID
    (tmp_path / "config.json").write_text('{"problem_type": "single_label_classification"}')
    assert read_classifier(tmp_path, 2, False, None, base).activation == Classifier.SOFTMAX


def test_a_huge_label_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "é" * 129}}))
    with pytest.raises(TaskError, match="more than 256 bytes"):
        read_classifier(tmp_path, 1, False, None)


@pytest.mark.parametrize(
    ("file", "fields", "cause"),
    [
        ("config_sentence_transformers.json", {"prompts": {"query": "a" * 20_000}}, "query.*bytes"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 9}}}, "text"),
    ],
    ids=["prompt", "length", "processing"],
)
def test_settings_that_would_not_be_followed_are_refused(tmp_path, file, fields, cause):
    (tmp_path / "modules.json").write_text("[]")
    (tmp_path / file).write_text(json.dumps(fields))
    with pytest.raises(TaskError, match=cause):
        read_text_settings(tmp_path)
