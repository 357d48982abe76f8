"""Tests that legacy tokenizer files are read as `AutoTokenizer` reads them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from harness.models import CHAT_TEMPLATE, VOCABULARY_SIZE, save_sentencepiece, tiny_tokenizer
from lorabay import _native
from lorabay.tokenizer import auto_tokenizer
from lorabay.tokenizer.loader import read_adapter_tokenizer, read_model_tokenizer
from lorabay.utils.errors import AdapterError
from lorabay.utils.sandbox import SandboxLimits

PIECES = ["<a>", "<b>", "<c>"]
TEXT = "the dog<b> jumps<a><|end|> 中文 😀\n  <c>"
LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
VOCAB_SIZE = VOCABULARY_SIZE + 10


def write(directory, **files):
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))


def assert_same(loaded, reference):
    tokenizer = Tokenizer.from_buffer(loaded.tokenizer)
    ids = reference.encode(TEXT)
    assert tokenizer.encode(TEXT).ids == ids
    assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    """A model directory whose only vocabulary is a tokenizer.model."""
    directory = tmp_path_factory.mktemp("sentencepiece")
    shutil.copy(llama / "config.json", directory)
    save_sentencepiece(directory)
    write(directory, tokenizer_config=LLAMA | {"chat_template": CHAT_TEMPLATE})
    return directory


@pytest.fixture(scope="module")
def base(model):
    return read_model_tokenizer(model, VOCAB_SIZE)


def test_a_model_with_only_a_sentencepiece_file(model, base):
    reference = AutoTokenizer.from_pretrained(model)
    assert_same(base, reference)
    config = json.loads(base.tokenizer_config)
    assert (config["chat_template"], config["eos_token"]) == (CHAT_TEMPLATE, reference.eos_token)


@pytest.mark.slow
def test_a_model_with_only_a_vocabulary_and_merges(gpt2, tmp_path):
    shutil.copy(gpt2 / "config.json", tmp_path)
    tiny_tokenizer().backend_tokenizer.model.save(str(tmp_path))
    write(tmp_path, added_tokens={"<|end|>": VOCABULARY_SIZE})
    write(tmp_path, special_tokens_map={"eos_token": "<|end|>"})
    loaded = read_model_tokenizer(tmp_path, VOCAB_SIZE)
    assert_same(loaded, AutoTokenizer.from_pretrained(tmp_path))
    assert json.loads(loaded.tokenizer_config)["eos_token"] == "<|end|>"


def test_adapters_with_added_pieces_share_one_conversion_that_runs_no_code(
    base, tmp_path, monkeypatch
):
    save_sentencepiece(tmp_path, PIECES)
    write(tmp_path, tokenizer_config=LLAMA, added_tokens={"<|end|>": VOCABULARY_SIZE + 3})
    reference = AutoTokenizer.from_pretrained(tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    foreign = {
        "auto_map": {"AutoTokenizer": ["custom.Tokenizer", None]},
        "gguf_file": str(tmp_path / "x"),
    }
    write(tmp_path, tokenizer_config=LLAMA | foreign)
    runs = []

    def counting_convert(files, convert=auto_tokenizer._convert):
        runs.append(files)
        return convert(files)

    monkeypatch.setattr(auto_tokenizer, "_convert", counting_convert)

    with ThreadPoolExecutor(3) as loads:
        loaded, *others = loads.map(
            read_adapter_tokenizer, [tmp_path] * 3, [VOCAB_SIZE] * 3, [base] * 3
        )
    assert_same(loaded, reference)
    assert reference.convert_tokens_to_ids(PIECES) == [*range(VOCABULARY_SIZE, VOCABULARY_SIZE + 3)]
    assert others == [loaded, loaded] and len(runs) == 1 and not (tmp_path / "executed").exists()
    assert _native.check_vocabulary(base.SerializeToString(), loaded.SerializeToString()) is None


@pytest.mark.slow
def test_an_adapters_sentencepiece_file_inherits_the_base_tokenizer_config(base, tmp_path):
    save_sentencepiece(tmp_path, PIECES)
    loaded = read_adapter_tokenizer(tmp_path, VOCAB_SIZE, base)
    write(tmp_path, tokenizer_config=LLAMA)
    assert_same(loaded, AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.slow
def test_a_damaged_file_is_named(base, tmp_path):
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(AdapterError, match=r"cannot convert tokenizer\.model"):
        read_adapter_tokenizer(tmp_path, VOCAB_SIZE, base)


def test_a_conversion_has_a_memory_limit(base, tmp_path, monkeypatch):
    monkeypatch.setattr(
        auto_tokenizer, "TRANSFORMERS_LIMITS", SandboxLimits(60, 16, has_packages=True)
    )
    save_sentencepiece(tmp_path, ["<limited>"])
    with pytest.raises(AdapterError, match="16 MiB"):
        read_adapter_tokenizer(tmp_path, VOCAB_SIZE, base)
