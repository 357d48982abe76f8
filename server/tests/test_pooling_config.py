"""Tests the config files that say how an adapter classifies or embeds."""

import inspect
import json

import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.base.modules.transformer import ModalityParams, ProcessingKwargs
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Pooling, pooling

from lorabay.pooling import verdicts
from lorabay.pooling.classifiers import read_classifier, read_pad_token
from lorabay.pooling.sentence_transformers import read_classifier_text_settings, read_modules
from lorabay.proto.shard_pb2 import Classifier
from lorabay.utils import checks
from lorabay.utils.errors import TaskError

TRANSFORMER = "sentence_bert_config.json"
MODEL = "config_sentence_transformers.json"


def write(directory, name, content):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text(json.dumps(content))


def write_modules(directory, *kinds):
    modules = [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    write(directory, "modules.json", modules)


@pytest.fixture
def embedder(tmp_path):
    write_modules(tmp_path, "Transformer", "Pooling", "Normalize")
    write(tmp_path, "1_Pooling/config.json", {"pooling_mode": "mean"})
    return tmp_path


def read_info(directory):
    task, _ = read_modules(directory, hidden_size=8, generates=False)
    return task.info


def modality(name="text", **changes):
    entry = {"method": "forward", "method_output_name": "last_hidden_state"} | changes
    return {"modality_config": {name: entry}}


def without_verdict(keys, key_verdicts):
    assert keys
    return {key for key in keys if key not in key_verdicts}


@pytest.mark.parametrize(
    ("module", "key_verdicts"),
    [
        (Transformer, verdicts.TRANSFORMER),
        (Pooling, verdicts.POOLING),
        (Dense, verdicts.DENSE),
        (Normalize, verdicts.NORMALIZE),
        (LogitScore, verdicts.LOGIT_SCORE),
    ],
    ids=["Transformer", "Pooling", "Dense", "Normalize", "LogitScore"],
)
def test_every_argument_of_a_module_has_a_verdict(module, key_verdicts):
    """A module's config is handed to its constructor, so it may hold any of the arguments."""
    keys = {*inspect.signature(module).parameters, *module.config_keys, *module.config_key_renames}
    assert not without_verdict(keys - {"model_name_or_path"}, key_verdicts)


def test_every_nested_key_has_a_verdict():
    assert not without_verdict(ModalityParams.__annotations__, verdicts.MODALITY)
    assert not without_verdict(ProcessingKwargs.__annotations__, verdicts.PROCESSING_KWARGS)
    assert tuple(pooling._LEGACY_POOLING_MODE_KWARGS) == verdicts.POOLING_FLAGS


def test_every_key_that_a_model_saves_has_a_verdict(llama, tmp_path):
    embedder = SentenceTransformer(str(llama), truncate_dim=4)
    reranker = CrossEncoder(modules=[embedder[0], LogitScore(1)])
    reranker.keep_in_fp32_modules = ["score"]
    for model in (embedder, reranker):
        model.save(str(tmp_path), create_model_card=False)
        assert not without_verdict(json.loads((tmp_path / MODEL).read_text()), verdicts.MODEL)
        for module in json.loads((tmp_path / "modules.json").read_text()):
            assert not without_verdict(module, verdicts.MODULE)


def test_an_adapters_problem_type_overrides_the_base_models(tmp_path):
    base = Classifier(labels=["a", "b"], activation=Classifier.SIGMOID)
    assert read_classifier(tmp_path, 2, False, None, base).activation == Classifier.SIGMOID
    (tmp_path / "config.json").write_text('{"problem_type": "single_label_classification"}')
    assert read_classifier(tmp_path, 2, False, None, base).activation == Classifier.SOFTMAX


def test_a_huge_label_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "é" * 129}}))
    with pytest.raises(TaskError, match="more than 256 bytes"):
        read_classifier(tmp_path, 1, False, None)


def test_a_huge_prompt_is_refused(embedder):
    write(embedder, MODEL, {"prompts": {"query": "a" * 20_000}})
    with pytest.raises(TaskError, match=r"query.*bytes"):
        read_info(embedder)


UNSUPPORTED = {
    "query_length": (TRANSFORMER, {"query_length": 32}),
    "query_expansion": (TRANSFORMER, {"query_expansion": {"strategy": "min", "length": 8}}),
    "text": (TRANSFORMER, {"processing_kwargs": {"text": {"max_length": 9}}}),
    "think": (TRANSFORMER, {"processing_kwargs": {"chat_template": {"think": False}}}),
    "num_hidden_layers": (TRANSFORMER, {"model_kwargs": {"num_hidden_layers": 1}}),
    "is_causal": (TRANSFORMER, {"config_args": {"is_causal": False}}),
    "add_bos_token": (TRANSFORMER, {"tokenizer_args": {"add_bos_token": False}}),
    "method_output_name": (TRANSFORMER, modality(method_output_name=["hidden_states", -2])),
    "method": (TRANSFORMER, modality("message", method="get_text_features")),
    "module_output_name": (TRANSFORMER, {"module_output_name": "sentence_embedding"}),
    "transformer_task": (TRANSFORMER, {"transformer_task": "fill-mask"}),
    "model_type": (MODEL, {"model_type": "SparseEncoder"}),
    "similarity_fn_name": (MODEL, {"similarity_fn_name": "maxsim"}),
    "default_prompt_name": (MODEL, {"default_prompt_name": "absent"}),
    "query_prefix": (MODEL, {"query_prefix": "[Q] "}),
    "temperature": ("1_Pooling/config.json", {"temperature": 2}),
    "module_input_name": ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}),
}


@pytest.mark.parametrize("key", UNSUPPORTED)
def test_an_unsupported_setting_is_refused_by_name(embedder, key):
    write(embedder, *UNSUPPORTED[key])
    with pytest.raises(TaskError, match=rf"\b{key}\b.*--skip-check unknown-settings"):
        read_info(embedder)
    with checks.skipping(checks.Check.UNKNOWN_SETTINGS):
        assert read_info(embedder).embedder.dimensions == 8


def test_harmless_settings_change_nothing(embedder):
    expected = read_info(embedder)
    arguments = {"trust_remote_code": True, "dtype": "bfloat16", "attn_implementation": "sdpa"}
    settings = {"model_args": arguments, "unpad_inputs": True, "query_length": None}
    write(embedder, TRANSFORMER, settings | modality(method_output_name=["last_hidden_state"]))
    write(embedder, MODEL, {"__version__": {"pytorch": "2.1"}, "similarity_fn_name": None})
    assert read_info(embedder) == expected


def test_max_seq_length_has_the_precedence_of_sentence_transformers(embedder):
    sources = [
        ("tokenizer_config.json", {"model_max_length": 10}),
        ("sentence_roberta_config.json", {"max_seq_length": 11}),
        (TRANSFORMER, {"max_seq_length": 12}),
        (TRANSFORMER, {"max_seq_length": 12, "processor_kwargs": {"model_max_length": 13}}),
    ]
    for limit, source in enumerate(sources, start=10):
        write(embedder, *source)
        assert read_info(embedder).text.max_seq_length == limit


def test_a_classifier_refuses_modules_after_its_head(tmp_path):
    write_modules(tmp_path, "Transformer", "LayerNorm")
    with pytest.raises(TaskError, match="Transformer, LayerNorm"):
        read_classifier_text_settings(tmp_path)


def test_the_pad_token_is_read_from_each_file_and_pad_token_id_overrides_it(tmp_path):
    assert read_pad_token(tmp_path) is None
    write(tmp_path, "special_tokens_map.json", {"pad_token": {"content": "<old>"}})
    assert read_pad_token(tmp_path) == "<old>"
    write(tmp_path, "tokenizer_config.json", {"pad_token": "<pad>"})
    assert read_pad_token(tmp_path) == "<pad>"
    write(tmp_path, "config.json", {"text_config": {"pad_token_id": 7}})
    classifier = read_classifier(tmp_path, 1, False, 3, pad_token="<pad>")
    assert (classifier.pad_token_id, classifier.HasField("pad_token")) == (7, False)
