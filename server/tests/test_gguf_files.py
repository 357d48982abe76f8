"""Tests what is read from a GGUF base model besides its weights, and which files are refused."""

import copy
import json

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from harness.gguf_models import GGUFModel, byte_level_metadata, original_model
from harness.models import GPT2, GRANITE, SMOL, real_model, save_sentencepiece
from lorabay.model_loader.gguf.metadata import Metadata
from lorabay.model_loader.gguf.tokenizer import Vocabulary, build_tokenizer
from lorabay.models.loader import load_model, open_checkpoint
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.checks import skipping
from lorabay.utils.errors import StartupError

TEXTS = [
    "the quick brown fox",
    " It's   12345 boxes,\n\n\tisn't it?  7 ",
    "naïve 中文 😀 </s> wizards<|endoftext|>pack",
    "def f(x):\r\n        return x/2 # CamelCase",
]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    original = original_model(tmp_path_factory.mktemp("original"), "llama-3")
    return GGUFModel(original, "llama-3", [Type.Q8_0])


@pytest.fixture
def model(converted):
    """A Llama that the test may change."""
    return copy.deepcopy(converted)


def load(path, **options):
    return load_model(open_checkpoint(str(path), **options), WeightFormat(torch.float32))


def tokenizer_of(architecture, fields):
    keys = Metadata("test.gguf", fields).section("tokenizer.ggml")
    return build_tokenizer(architecture, Vocabulary.read(keys))


def assert_tokenizes_alike(tokenizer, reference):
    for text in TEXTS:
        ids = reference.encode(text)
        assert tokenizer.encode(text).ids == ids
        assert tokenizer.decode(ids, skip_special_tokens=False) == reference.decode(ids)


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("model_id", "name"), [(SMOL, "smollm"), (GPT2, "gpt-2"), (GRANITE, "dbrx")]
)
def test_a_real_byte_level_vocabulary_tokenizes_as_in_transformers(model_id, name):
    directory = real_model(model_id)
    tokenizer = tokenizer_of("llama", byte_level_metadata(directory, name))
    assert_tokenizes_alike(tokenizer, AutoTokenizer.from_pretrained(directory))


def sentencepiece_metadata(directory):
    pieces = SentencePieceProcessor(model_file=str(directory / "tokenizer.model"))
    ids = range(len(pieces))
    types = [TokenType.BYTE if pieces.is_byte(index) else TokenType.NORMAL for index in ids]
    types[:3] = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(map(pieces.id_to_piece, ids)),
        "tokenizer.ggml.scores": list(map(pieces.get_score, ids)),
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
    }


@pytest.mark.parametrize("has_scores", [True, False])
def test_a_sentencepiece_vocabulary_tokenizes_as_in_transformers(tmp_path, has_scores):
    save_sentencepiece(tmp_path)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    fields = sentencepiece_metadata(tmp_path)
    if not has_scores:
        fields["tokenizer.ggml.scores"] = [-1000.0] * len(fields["tokenizer.ggml.tokens"])
    assert_tokenizes_alike(tokenizer_of("llama", fields), AutoTokenizer.from_pretrained(tmp_path))


def test_gemmas_runs_of_spaces_stay_whole(tmp_path):
    save_sentencepiece(tmp_path)
    fields = sentencepiece_metadata(tmp_path) | {"tokenizer.ggml.add_space_prefix": False}
    fields["tokenizer.ggml.tokens"] += ["  ", "   "]
    fields["tokenizer.ggml.scores"] += [-1000.0] * 2
    fields["tokenizer.ggml.token_type"] += [int(TokenType.USER_DEFINED)] * 2
    tokenizer = tokenizer_of("gemma3", fields)
    encoding = tokenizer.encode("x   t")
    assert encoding.tokens == ["<s>", "x", "▁▁▁", "t"]
    assert tokenizer.decode(encoding.ids) == "x   t"


def test_the_templates_and_the_generation_settings_reach_the_router(model, tmp_path):
    model.metadata["tokenizer.ggml.tokens"] += ["<|im_end|>", "<think>", "[PAD303]"]
    model.metadata["tokenizer.ggml.token_type"] += [3, 4, 5]
    model.metadata |= {
        "tokenizer.ggml.bos_token_id": 301,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_templates": ["tool_use", "rag"],
        "tokenizer.chat_template.tool_use": "{{ tools }}",
        "tokenizer.chat_template.rag": "{{ documents }}",
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
        "publisher.note": "ignored by llama.cpp too",
    }
    files = open_checkpoint(str(model.save(tmp_path / "model.gguf"))).read_tokenizer_files()
    assert files.chat_template.decode() == model.metadata["tokenizer.chat_template"]
    assert files.tool_use_template == b"{{ tools }}"
    assert json.loads(files.tokenizer_config)["eos_token"] == "<eos>"
    assert list(files.eos_token_ids) == [0, 301]
    assert dict(files.sampling_defaults) == {"temperature": 0.5, "top_k": 20}
    tokenizer = Tokenizer.from_buffer(files.tokenizer)
    assert tokenizer.encode("<think>").ids == [301, 302]
    assert tokenizer.decode([301, 302]) == "<think>"
    assert tokenizer.get_vocab_size() == 303


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.type", "adapter", "general.type .* 'adapter'.*--lora-modules"),
        ("llama.expert_count", 8, "llama.expert_count .* mixture of experts"),
        ("llama.attention.causal", False, "attention.causal .* False"),
        ("llama.attention.clamp_kqv", 8.0, "sets llama.attention.clamp_kqv.*unknown-settings"),
        ("llama.rope.scaling.type", "other", "rope.scaling.type .* 'other'"),
        ("llama.rope.freq_base", float("nan"), "freq_base .* is nan"),
        ("llama.rope.dimension_count", 32, "dimension_count .* 32"),
        ("llama.attention.head_count", 0, "head_count .* one positive number"),
        ("llama.attention.head_count_kv", 3, "attn_k.weight does not fit"),
        ("llama.block_count", 1 << 30, "block_count .* larger"),
        ("llama.block_count", 1, "layers.1.*unused-weights"),
        ("llama.context_length", "long", "context_length .* not of type int"),
        ("llama.context_length", None, "has no llama.context_length"),
        ("llama.feed_forward_length", 512, r"gate_proj.weight has shape \[256, 256\]"),
        ("general.sampling.mirostat", 2, "sets general.sampling.mirostat"),
        ("prism.hadamard.version", 1, "sets prism.hadamard.version"),
        ("tokenizer.ggml.model", "rwkv", "tokenizer.ggml.model .* 'rwkv'"),
        ("tokenizer.ggml.pre", "falcon", "tokenizer.ggml.pre .* 'falcon'"),
        ("tokenizer.ggml.merges", ["no such"], "merges .* do not fit the vocabulary"),
        ("tokenizer.ggml.eos_token_id", 999, "eos_token_id .* not in the vocabulary"),
        ("tokenizer.ggml.normalizer.lowercase", True, "sets tokenizer.ggml.normalizer.lowercase"),
    ],
)
def test_metadata_is_refused_by_name(model, tmp_path, key, value, message):
    model.metadata[key] = value
    if value is None:
        del model.metadata[key]
    with pytest.raises(StartupError, match=message):
        load(model.save(tmp_path / "model.gguf"))


def test_an_unknown_setting_can_be_skipped(model, tmp_path):
    model.metadata["llama.attention.clamp_kqv"] = 8.0
    with skipping("unknown-settings"):
        assert open_checkpoint(str(model.save(tmp_path / "model.gguf"))).is_native


def test_another_architecture_is_refused_by_name(model, tmp_path):
    model.architecture = "mamba"
    with pytest.raises(StartupError, match=r"'mamba', which is not supported; only llama"):
        load(model.save(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blk.0.ffn_up.weight", (np.zeros((256, 84), "B"), Type.Q2_K), "ffn_up.weight as Q2_K"),
        ("blk.0.ffn_up.weight", (np.full((256, 144), 255, "B"), Type.Q4_K), "damaged.*not finite"),
        ("blk.0.ffn_up.scale", (np.ones(1, "f"), Type.F32), "up_proj.scale.*unused-weights"),
        ("blk.0.attn_sinks.weight", (np.ones(4, "f"), Type.F32), "attn_sinks.*unused-weights"),
        ("rope_freqs.weight", (np.ones(5, "f"), Type.F32), "a native family"),
        ("blk.1.attn_v.weight", None, "no tensor model.layers.1.self_attn.v_proj.weight"),
        ("token_embd.weight", None, "no 2-dimensional tensor token_embd.weight"),
    ],
)
def test_a_tensor_is_refused_by_name(model, tmp_path, name, tensor, message):
    model.tensors[name] = tensor
    if tensor is None:
        del model.tensors[name]
    with pytest.raises(StartupError, match=message):
        load(model.save(tmp_path / "model.gguf"))


@pytest.mark.parametrize("length", [0, 10, 100, 3000, 50_000, -100])
def test_a_file_that_is_cut_off_is_refused(model, tmp_path, length):
    path = model.save(tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(StartupError, match=r"cannot read model\.gguf: it is cut short"):
        load(path)


def test_a_cut_off_file_is_told_its_whole_size(model, tmp_path):
    path = model.save(tmp_path / "model.gguf")
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(StartupError, match=f"implies at least {len(content)}"):
        load(path)


def test_a_tensor_with_a_damaged_type_is_refused(model, tmp_path):
    path = model.save(tmp_path / "model.gguf")
    content = bytearray(path.read_bytes())
    name = b"blk.0.attn_norm.weight"
    type_offset = content.index(name) + len(name) + 12  # after its one dimension
    content[type_offset] = Type.F16  # one bit away from F32
    path.write_bytes(content)
    with pytest.raises(StartupError, match="damaged: it has unused bytes before"):
        load(path)


def test_a_granite_4_that_was_converted_with_transformers_5_is_refused(tmp_path):
    model = GGUFModel(original_model(tmp_path, "granite4"), "granite4")
    model.architecture = "granitehybrid"
    model.metadata = {
        key.replace("granite.", "granitehybrid."): value for key, value in model.metadata.items()
    }
    model.metadata["granitehybrid.attention.head_count_kv"] = [0, 0]
    with pytest.raises(StartupError, match="convert the model with transformers 4"):
        load(model.save(tmp_path / "model.gguf"))


def test_a_damaged_header_is_served_or_refused_clearly(model, tmp_path):
    # Without most of the vocabulary, the changes fall on the keys and on the tensors' entries.
    model.metadata["tokenizer.ggml.tokens"] = ["<eos>", "a", "b", "ab"]
    model.metadata["tokenizer.ggml.token_type"] = [3, 1, 1, 1]
    model.metadata["tokenizer.ggml.merges"] = ["a b"]
    path = model.save(tmp_path / "model.gguf")
    content = path.read_bytes()
    random = np.random.default_rng(0)
    num_refused = 0
    for offset in random.integers(content.index(b"output_norm.weight"), size=150):
        damaged = bytearray(content)
        damaged[offset] ^= 1 << random.integers(8)
        path.write_bytes(damaged)
        try:
            open_checkpoint(str(path))
        except StartupError:
            num_refused += 1
    assert num_refused > 50


def test_a_split_model_is_read_from_any_part_and_needs_them_all(model, tmp_path):
    whole = load(model.save(tmp_path / "whole.gguf"))
    model.save(tmp_path / "model.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("model-*-of-00003.gguf"))
    for module, expected in zip(load(second).target_modules, whole.target_modules, strict=True):
        assert module.weight().equal(expected.weight())
    third.unlink()
    with pytest.raises(StartupError, match=f"cannot read {third.name}: No such file"):
        load(first)
    with pytest.raises(StartupError, match="keep the names of a split model's files"):
        load(first.rename(tmp_path / "renamed.gguf"))


def test_wrong_flags_and_ids_get_advice(model, tmp_path):
    path = model.save(tmp_path / "model.gguf")
    with pytest.raises(StartupError, match="already quantised with gguf"):
        load(path, quantize="int4")
    with pytest.raises(StartupError, match="a native family"):
        load(path, model_impl="transformers")
    with pytest.raises(StartupError, match="name a GGUF file itself"):
        load(tmp_path)
    with pytest.raises(StartupError, match="there is no file"):
        load(tmp_path / "other.gguf")
