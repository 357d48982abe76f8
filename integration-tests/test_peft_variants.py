"""Compares every LoRA variant that PEFT can save with PEFT's own output."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

from harness.adapters import make_adapter
from harness.forms import GPT2, LLAMA, PROMPT, UNTIED
from harness.models import VOCABULARY_SIZE, save_sentencepiece, tiny_model, tiny_tokenizer
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft, scored
from harness.server import Server, concurrently

MODELS = {
    "llama": ("llama", {}, LLAMA),
    "untied": ("llama", {"tie_word_embeddings": False, "attention_bias": True}, UNTIED),
    "gpt2": ("gpt2", {}, GPT2),
}
FLAGS = ("--max-batch-prefill-tokens", 100)


class Served(NamedTuple):
    """A server of one base model, with each variant's directory and config by name."""

    server: Server
    model: Path
    adapter_dirs: dict
    configs: dict

    def reference(self, name):
        vocabulary = self.configs[name].get("vocabulary")
        return load_peft(self.model, self.adapter_dirs[name], vocabulary)


def generate(server, adapter, **parameters):
    return server.generate(
        PROMPT, adapter, max_new_tokens=24, decoder_input_details=True, **parameters
    )


def logprob_distance(response, other):
    _, logprobs = scored(response)
    _, other_logprobs = scored(other)
    return (logprobs - other_logprobs).abs().max()


def assert_within_tolerance(errors):
    assert not {name: error for name, error in errors.items() if not error < TOLERANCE}


@pytest.fixture(scope="module", params=MODELS)
def served(request, start, tmp_path_factory):
    family, changes, configs = MODELS[request.param]
    root = tmp_path_factory.mktemp(request.param)
    model = tiny_model(root / "model", family, **changes)
    adapter_dirs = {name: make_adapter(model, root / name, **configs[name]) for name in configs}
    with start(model, *FLAGS) as server:
        yield Served(server, model, adapter_dirs, configs)


@pytest.mark.slow
def test_each_variant_alone_matches_peft(served):
    base = generate(served.server, None)
    assert difference(base, load_peft(served.model)) < TOLERANCE
    errors = {}
    for name, adapter_dir in served.adapter_dirs.items():
        response = generate(served.server, adapter_dir)
        assert logprob_distance(response, base) > 10 * TOLERANCE, name
        errors[name] = difference(response, served.reference(name))
    assert_within_tolerance(errors)
    assert_same_output(generate(served.server, None), base)


@pytest.mark.slow
def test_a_mixed_batch_gives_the_outputs_of_solo_runs(served):
    adapters = [None, *served.adapter_dirs.values()]
    solo_runs = [generate(served.server, adapter) for adapter in adapters]
    batched = concurrently(lambda adapter: generate(served.server, adapter), adapters)
    for response, solo in zip(batched, solo_runs, strict=True):
        assert scored(response)[0] == scored(solo)[0]
        assert logprob_distance(response, solo) < TOLERANCE


@pytest.mark.slow
def test_two_shards_match_peft_in_a_mixed_batch(served, launch):
    server = launch(served.model, *FLAGS, "--num-shard", 2, "--threads", 1)
    adapters = [None, *served.adapter_dirs.values()]
    base, *adapted = concurrently(lambda adapter: generate(server, adapter), adapters)
    responses = dict(zip(served.adapter_dirs, adapted, strict=True))
    assert difference(base, load_peft(served.model)) < TOLERANCE
    assert_within_tolerance(
        {name: difference(responses[name], served.reference(name)) for name in responses}
    )

    # A merge gathers the shards' slices, and splits the result again.
    for name, adapter_dir in served.adapter_dirs.items():
        if not served.configs[name].get("use_dora"):
            with_itself = {"ids": [str(adapter_dir)] * 2, "weights": [0.25, 0.75]}
            merged = generate(server, None, merged_adapters=with_itself)
            assert logprob_distance(merged, responses[name]) < TOLERANCE, name


def test_an_adapters_size_counts_saved_modules_but_not_unchanged_base_weights(server, adapter):
    def size(name, **config):
        adapter_dir = adapter(name, **config)
        server.generate("x", adapter_dir)
        return server.adapter(adapter_dir)["bytes"]

    matrix_bytes = VOCABULARY_SIZE * 72 * 4
    assert size("head", modules_to_save=["lm_head"]) - size("plain") >= matrix_bytes
    assert size("embedding", target_modules=["embed_tokens"]) < matrix_bytes / 4


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "added_tokens.json"])
def test_an_adapters_tokenizer_applies_to_its_requests_alone(server, adapter, file):
    adapter_dir = adapter(vocabulary=VOCABULARY_SIZE + 1)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer(["a", "b"], truncation=True, max_length=2)  # Trainers save this truncation.
    tokenizer.save_pretrained(adapter_dir)
    if file != "tokenizer.json":
        (adapter_dir / "tokenizer.json").unlink()
        listed = {"added_tokens_decoder": {VOCABULARY_SIZE: {"content": "<tool>"}}}
        added = {"<tool>": VOCABULARY_SIZE} if file == "added_tokens.json" else listed
        (adapter_dir / file).write_text(json.dumps(added))

    text = "the dog<tool> jumps"
    adapted, base = (
        server.generate(text, adapter_id, decoder_input_details=True)
        for adapter_id in (adapter_dir, None)
    )
    assert [token["id"] for token in adapted["details"]["prefill"]] == tokenizer.encode(text)
    assert [token["id"] for token in base["details"]["prefill"]] == tiny_tokenizer().encode(text)
    echoed = server.complete([VOCABULARY_SIZE], adapter_dir, echo=True, max_tokens=0)
    assert echoed["choices"][0]["text"] == "<tool>"
    assert server.post("/v1/completions", prompt=[VOCABULARY_SIZE]).status_code == 400


def test_an_adapter_with_only_a_sentencepiece_file_has_its_own_tokens(server, adapter):
    adapter_dir = adapter(vocabulary=VOCABULARY_SIZE + 3)
    save_sentencepiece(adapter_dir, ["<a>", "<b>", "<c>"])
    (adapter_dir / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer"})
    )
    text = "the dog<c><a> jumps<b>"
    ids = AutoTokenizer.from_pretrained(adapter_dir).encode(text)
    assert max(ids) == VOCABULARY_SIZE + 2

    response = server.generate(text, adapter_dir, decoder_input_details=True)
    assert [token["id"] for token in response["details"]["prefill"]] == ids
    assert server.complete(ids, adapter_dir, echo=True, max_tokens=0)["choices"][0]["text"] == text


def test_an_adapters_eos_ids_end_its_requests(server, adapter):
    tokens = server.generate("the fox", adapter("first", seed=1))["details"]["tokens"]
    ids = [token["id"] for token in tokens]
    adapter_dir = adapter("second", seed=1)
    (adapter_dir / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, ids[3]]}))
    before = ids[: ids.index(ids[3])]

    response = server.generate("the fox", adapter_dir, ignore_eos_token=False)
    assert response["details"]["finish_reason"] == "eos_token"
    assert [token["id"] for token in response["details"]["tokens"]] == [*before, ids[3]]
    assert response["generated_text"] == tiny_tokenizer().decode(before)
    assert (
        server.complete("the fox", adapter_dir)["choices"][0]["text"] == response["generated_text"]
    )
    with server.stream("the fox", adapter_dir, ignore_eos_token=False) as events:
        events = list(events)
    assert [event["token"]["id"] for event in events] == [*before, ids[3]]
    assert events[-1]["generated_text"] == response["generated_text"]
    chunks = server.openai.completions.create(
        model=str(adapter_dir), prompt="the fox", temperature=0, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == response["generated_text"]
