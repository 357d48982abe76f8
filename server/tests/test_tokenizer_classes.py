"""Tests that lorabay gives transformers' tokens where that rebuilds a tokenizer from its class."""

import codecs
import json
import shutil

import pytest
from tokenizers import Tokenizer, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto import tokenization_auto

from harness.models import CHAT_TEMPLATE, edit_json, tiny_tokenizer
from harness.parrot import byte_fallback_tokenizer
from lorabay import _native
from lorabay.tokenizer import auto_tokenizer, conversion, preparation
from lorabay.tokenizer.conversion_cache import ConversionCache
from lorabay.tokenizer.loader import read_adapter_tokenizer, read_model_tokenizer
from lorabay.utils import checks
from lorabay.utils.errors import AdapterError

VOCAB_SIZE = 400
TEXT = " The quick<eos>brown  fox 12345 cafe\u0301<pad> 中文 😀\n\n  jumps"


@pytest.fixture(autouse=True)
def conversions(monkeypatch):
    """Converts in this process, which has imported transformers, and lists the conversions."""
    directories = []

    def run(function, directory, limits):
        if function is conversion.convert:
            directories.append(directory)
        return function(directory)

    monkeypatch.setattr(auto_tokenizer, "run_sandboxed", run)
    monkeypatch.setattr(auto_tokenizer, "_cache", ConversionCache(1 << 20))
    return directories


def lowercasing_tokenizer():
    """Returns a tokenizer with a normalizer and pre-tokenizer that no class builds."""
    backend = tiny_tokenizer().backend_tokenizer
    backend.normalizer = normalizers.Lowercase()
    steps = [pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(add_prefix_space=True)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


def save(directory, model_type=None, make=lowercasing_tokenizer, **config):
    make().save_pretrained(directory)
    edit_json(directory / "tokenizer_config.json", **config)
    if model_type:
        (directory / "config.json").write_text(json.dumps({"model_type": model_type}))
    return directory


def tokens(tokenizer_files):
    return Tokenizer.from_buffer(tokenizer_files.tokenizer).encode(TEXT).ids


def tokens_of_the_file(directory):
    return Tokenizer.from_file(str(directory / "tokenizer.json")).encode(TEXT).ids


@pytest.fixture
def base(llama):
    return read_model_tokenizer(llama, VOCAB_SIZE)


REBUILT = {
    "a class": {"tokenizer_class": "GPT2Tokenizer"},
    "an older name of a class": {"tokenizer_class": "Qwen2TokenizerFast"},
    "Llama 2's class": {"tokenizer_class": "LlamaTokenizer", "make": byte_fallback_tokenizer},
    "the class of the model's type": {"tokenizer_class": None, "model_type": "gpt2"},
    "a type that overrules the class": {"model_type": "qwen2"},
    "a special token that the file lacks": {"pad_token": "<pad>"},
    "a list of such tokens": {"extra_special_tokens": ["<pad>"]},
    "other flags of an added token": {
        "added_tokens_decoder": {"301": {"content": "brown", "rstrip": True, "special": False}}
    },
}


@pytest.mark.parametrize("case", REBUILT)
def test_a_rebuilt_tokenizer_matches_auto_tokenizer(base, tmp_path, case):
    save(tmp_path, **REBUILT[case])
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(TEXT)
    assert expected != tokens_of_the_file(tmp_path)
    adapter = read_adapter_tokenizer(tmp_path, VOCAB_SIZE, base)
    assert tokens(adapter) == expected
    assert _native.check_vocabulary(base.SerializeToString(), adapter.SerializeToString()) is None

    if not (tmp_path / "config.json").exists():
        (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    model = read_model_tokenizer(tmp_path, VOCAB_SIZE)
    assert tokens(model) == AutoTokenizer.from_pretrained(tmp_path).encode(TEXT)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert", "mistral", "qwen3"])
def test_a_generic_class_needs_no_conversion(tmp_path, conversions, model_type):
    model = read_model_tokenizer(save(tmp_path, model_type), VOCAB_SIZE)
    assert tokens(model) == AutoTokenizer.from_pretrained(tmp_path).encode(TEXT)
    assert not conversions


def test_the_types_that_overrule_a_generic_class_are_known():
    overruling = {
        model_type
        for model_type in tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
        if tokenization_auto.TOKENIZER_MAPPING_NAMES[model_type] != "TokenizersBackend"
    }
    assert "qwen2" in overruling
    assert overruling <= set(preparation.MODEL_TYPES_WITH_OWN_CLASS)


def test_a_resaved_base_tokenizer_needs_no_conversion(tmp_path, conversions):
    model = save(tmp_path / "model", "qwen3", tokenizer_class="Qwen2Tokenizer")
    base = read_model_tokenizer(model, VOCAB_SIZE)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    adapter = tmp_path / "adapter"
    tokenizer.save_pretrained(adapter)

    resaved = read_adapter_tokenizer(adapter, VOCAB_SIZE, base)
    assert tokens(resaved) == AutoTokenizer.from_pretrained(adapter).encode(TEXT)
    assert len(conversions) == 1

    edit_json(adapter / "tokenizer_config.json", add_prefix_space=True)
    changed = read_adapter_tokenizer(adapter, VOCAB_SIZE, base)
    assert tokens(changed) == AutoTokenizer.from_pretrained(adapter).encode(TEXT)
    assert tokens(changed) != tokens(resaved)


def test_a_copy_of_the_base_models_files_gives_the_base_models_tokens(tmp_path):
    """transformers knows that Granite's files name the wrong class, but only by config.json."""
    model = save(tmp_path / "model", "granite", tokenizer_class="GPT2Tokenizer")
    adapter = shutil.copytree(model, tmp_path / "adapter", ignore=lambda *_: ["config.json"])
    expected = AutoTokenizer.from_pretrained(model).encode(TEXT)
    base = read_model_tokenizer(model, VOCAB_SIZE)
    assert tokens(read_adapter_tokenizer(adapter, VOCAB_SIZE, base)) == expected

    (adapter / "config.json").write_text('{"model_name": "a script\'s setting", "lr": 1e-4}')
    assert tokens(read_adapter_tokenizer(adapter, VOCAB_SIZE, base)) == expected

    AutoTokenizer.from_pretrained(model).save_pretrained(model)
    saved_again = read_model_tokenizer(model, VOCAB_SIZE)
    assert tokens(read_adapter_tokenizer(adapter, VOCAB_SIZE, saved_again)) == expected


def test_a_conversion_keeps_the_chat_template_and_ignores_a_bom(base, tmp_path):
    save(tmp_path, tokenizer_class="GPT2Tokenizer", chat_template=CHAT_TEMPLATE)
    plain = read_adapter_tokenizer(tmp_path, VOCAB_SIZE, base)
    assert json.loads(plain.tokenizer_config)["chat_template"] == CHAT_TEMPLATE
    for file in tmp_path.glob("tokenizer*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert read_adapter_tokenizer(tmp_path, VOCAB_SIZE, base) == plain


def test_a_python_only_tokenizer_class_is_refused(base, tmp_path):
    save(tmp_path, tokenizer_class="ByT5Tokenizer")
    with pytest.raises(AdapterError, match=r"ByT5Tokenizer.*--skip-check custom-code"):
        read_adapter_tokenizer(tmp_path, VOCAB_SIZE, base)
    with checks.skipping(checks.Check.CUSTOM_CODE):
        served = read_adapter_tokenizer(tmp_path, VOCAB_SIZE, base)
    assert tokens(served) == tokens_of_the_file(tmp_path)


def test_the_conversion_cache_evicts_the_least_recently_used_result():
    cache = ConversionCache(max_bytes=250_000)
    converted = []

    def convert(inputs):
        converted.append(inputs["file"])
        return {"file": bytes(100_000)}

    for content in (b"a", b"b", b"a", b"c", b"a", b"b"):
        cache.get({"file": content}, convert)
    assert converted == [b"a", b"b", b"c", b"b"]
