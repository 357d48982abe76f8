"""Older tokenizer files are read as `AutoTokenizer` reads them."""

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
SIZE = VOCABULARY_SIZE + 10


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def assert_same(read, reference):
    tokenizer, ids = Tokenizer.from_buffer(read.tokenizer), reference.encode(TEXT)
    assert tokenizer.encode(TEXT).ids == ids
    assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    """It has only a tokenizer.model."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    shutil.copy(llama / "config.json", folder)
    save_sentencepiece(folder)
    write(folder, tokenizer_config=LLAMA | {"chat_template": CHAT_TEMPLATE})
    return folder


@pytest.fixture(scope="module")
def base(model):
    return read_model_tokenizer(model, SIZE)


def test_a_model_with_only_a_sentencepiece_file(model, base):
    assert_same(base, reference := AutoTokenizer.from_pretrained(model))
    config = json.loads(base.tokenizer_config)
    assert (config["chat_template"], config["eos_token"]) == (CHAT_TEMPLATE, reference.eos_token)


def test_a_model_with_only_a_vocabulary_and_merges(gpt2, tmp_path):
    shutil.copy(gpt2 / "config.json", tmp_path)
    tiny_tokenizer().backend_tokenizer.model.save(str(tmp_path))
    write(tmp_path, added_tokens={"<|end|>": VOCABULARY_SIZE})
    write(tmp_path, special_tokens_map={"eos_token": "<|end|>"})
    read = read_model_tokenizer(tmp_path, SIZE)
    assert_same(read, AutoTokenizer.from_pretrained(tmp_path))
    assert json.loads(read.tokenizer_config)["eos_token"] == "<|end|>"


def test_adapters_with_added_pieces_share_one_conversion_that_runs_no_code(
    base, tmp_path, monkeypatch
):
    save_sentencepiece(tmp_path, PIECES)
    write(tmp_path, tokenizer_config=LLAMA, added_tokens={"<|end|>": VOCABULARY_SIZE + 3})
    reference = AutoTokenizer.from_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    foreign = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "gguf_file": str(tmp_path / "x")}
    write(tmp_path, tokenizer_config=LLAMA | foreign)
    runs, run = [], auto_tokenizer._convert
    monkeypatch.setattr(auto_tokenizer, "_convert", lambda files: runs.append(files) or run(files))

    with ThreadPoolExecutor(3) as loads:
        read, *others = loads.map(read_adapter_tokenizer, [tmp_path] * 3, [SIZE] * 3, [base] * 3)
    assert_same(read, reference)
    assert reference.convert_tokens_to_ids(PIECES) == [*range(VOCABULARY_SIZE, VOCABULARY_SIZE + 3)]
    assert others == [read, read] and len(runs) == 1 and not (tmp_path / "sprung").exists()
    assert _native.check_vocabulary(base.SerializeToString(), read.SerializeToString()) is None


def test_pieces_without_a_config_are_used_as_the_base_model_uses_its_own(base, tmp_path):
    save_sentencepiece(tmp_path, PIECES)
    read = read_adapter_tokenizer(tmp_path, SIZE, base)
    write(tmp_path, tokenizer_config=LLAMA)
    assert_same(read, AutoTokenizer.from_pretrained(tmp_path))


def test_a_damaged_file_is_named(base, tmp_path):
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(AdapterError, match=r"cannot convert tokenizer\.model"):
        read_adapter_tokenizer(tmp_path, SIZE, base)


def test_a_conversion_has_limits(base, tmp_path, monkeypatch):
    monkeypatch.setattr(
        auto_tokenizer, "TRANSFORMERS_LIMITS", SandboxLimits(60, 16, has_packages=True)
    )
    save_sentencepiece(tmp_path, ["<limited>"])
    with pytest.raises(AdapterError, match="16 MiB"):
        read_adapter_tokenizer(tmp_path, SIZE, base)
