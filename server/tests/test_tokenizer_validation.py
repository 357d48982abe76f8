"""Tests that an adapter's tokenizer is accepted if transformers saves it, but not if unbounded."""

import json

import pytest
import transformers

from harness.models import VOCABULARY_SIZE, tiny_tokenizer
from lorabay import _native
from lorabay.proto.shard_pb2 import TokenizerFiles

BASE = json.loads(tiny_tokenizer().backend_tokenizer.to_str())


def validation_error(tokenizer, base=BASE, **config):
    """Returns why the router refuses an adapter's tokenizer, or None."""

    def serialize(**files):
        encoded = {name: json.dumps(content).encode() for name, content in files.items()}
        return TokenizerFiles(vocab_size=VOCABULARY_SIZE, **encoded).SerializeToString()

    adapter_files = serialize(tokenizer=tokenizer, tokenizer_config=config)
    return _native.check_vocabulary(serialize(tokenizer=base), adapter_files)


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Gemma", "GPT2"])
def test_tokenizers_of_transformers_classes_are_accepted(family):
    tokenizer = getattr(transformers, f"{family}Tokenizer")()
    assert validation_error(json.loads(tokenizer.backend_tokenizer.to_str())) is None


def split(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def replace(content):
    return {"type": "Replace", "pattern": {"String": "a"}, "content": content}


def test_the_base_models_regexes_are_accepted_beside_a_new_pre_tokenizer():
    def tokenizer(*more):
        steps = [split("a+"), split("b+"), *more]
        return BASE | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}

    assert validation_error(tokenizer({"type": "Whitespace"}), tokenizer()) is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pre_tokenizer": split("(a*)*(?!b)c")}, "regex of its own"),
        ({"pre_tokenizer": ["Split", {"Regex": "a"}, "Isolated", False]}, "no type"),
        ({"normalizer": replace("a" * 5)}, "inserts more"),
        ({"decoder": {"type": "Sequence", "decoders": [replace("aaaa")] * 20}}, "repeats"),
        ({"decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"}] * 9999}}, "far larger"),
        ({"model": BASE["model"] | {"vocab": {"a" * 4097: 0}, "merges": []}}, "4097 bytes"),
        ({"model": BASE["model"] | {"vocab": {"a": 2**31}, "merges": []}}, "an id of"),
        ({"model": {"type": "WordPiece", "max_input_chars_per_word": 10**9}}, "another kind"),
    ],
)
def test_components_of_unbounded_cost_are_refused(fields, cause):
    assert cause in validation_error(BASE | fields)


def test_many_added_tokens_are_added_at_once():
    added = {VOCABULARY_SIZE + index: {"content": f"<{index}>"} for index in range(20_000)}
    assert validation_error(BASE, added_tokens_decoder=added) is None


def test_a_file_that_makes_the_library_panic_is_named():
    model = BASE["model"] | {"continuing_subword_prefix": "longer than any token"}
    assert "tokenizer.json is malformed" in validation_error(BASE | {"model": model})
