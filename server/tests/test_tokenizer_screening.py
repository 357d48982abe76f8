"""An adapter's tokenizer may be any that transformers saves, and none of unbounded cost."""

import json

import pytest
import transformers

from harness.models import VOCABULARY_SIZE, tiny_tokenizer
from lorabay import _native
from lorabay.proto.shard_pb2 import TokenizerFiles

BASE = json.loads(tiny_tokenizer().backend_tokenizer.to_str())


def problem(tokenizer, base=BASE, **config):
    files = [{"tokenizer": base}, {"tokenizer": tokenizer, "tokenizer_config": config}]
    encoded = ({name: json.dumps(file).encode() for name, file in side.items()} for side in files)
    messages = (
        TokenizerFiles(vocab_size=VOCABULARY_SIZE, **side).SerializeToString() for side in encoded
    )
    return _native.check_vocabulary(*messages)


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Gemma", "GPT2"])
def test_what_transformers_rebuilds_from_its_classes_passes(family):
    tokenizer = getattr(transformers, f"{family}Tokenizer")()
    assert problem(json.loads(tokenizer.backend_tokenizer.to_str())) is None


def split(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def replace(content):
    return {"type": "Replace", "pattern": {"String": "a"}, "content": content}


def test_the_base_models_own_steps_may_stay_when_another_changes():
    def tokenizer(*more):
        steps = [split("a+"), split("b+"), *more]
        return BASE | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}

    assert problem(tokenizer({"type": "Whitespace"}), tokenizer()) is None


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
def test_steps_of_unbounded_cost_are_refused(fields, cause):
    assert cause in problem(BASE | fields)


def test_many_added_tokens_are_added_at_once():
    added = {VOCABULARY_SIZE + index: {"content": f"<{index}>"} for index in range(20_000)}
    assert problem(BASE, added_tokens_decoder=added) is None


def test_a_file_that_makes_the_library_panic_is_named():
    model = BASE["model"] | {"continuing_subword_prefix": "longer than any token"}
    assert "tokenizer.json is malformed" in problem(BASE | {"model": model})
