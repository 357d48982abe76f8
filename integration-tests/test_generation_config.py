"""What the generation configs of the model, of adapters and of --generation-config do."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from harness.models import VOCABULARY_SIZE, edit_json, tiny_tokenizer
from harness.reference import load_peft

PROMPT = tiny_tokenizer().encode("the quick brown fox")
LENGTH = 12


def write(folder, **fields):
    (folder / "generation_config.json").write_text(json.dumps(fields))
    return folder


def output(server, model=None, **body):
    body = {"max_tokens": LENGTH, "ignore_eos": True, "return_token_ids": True} | body
    return server.complete(PROMPT, model, **body)["choices"][0]["token_ids"]


def generate(reference, **settings):
    ids = reference.generate(
        input_ids=torch.tensor([PROMPT]), max_new_tokens=LENGTH, eos_token_id=None, **settings
    )
    return ids[0, len(PROMPT) :].tolist()


def bans(reference):
    """Settings of which each changes the greedy output."""
    suppressed = sorted(set(generate(reference)))
    first = generate(reference, suppress_tokens=suppressed)[0]
    return {"suppress_tokens": suppressed, "begin_suppress_tokens": [first]}


@pytest.fixture(scope="module")
def strict_model(llama, tmp_path_factory):
    model = shutil.copytree(llama, tmp_path_factory.mktemp("strict") / "model")
    return write(model, **bans(load_peft(llama)), top_k=7)


@pytest.fixture(scope="module")
def strict(start, strict_model, tmp_path_factory):
    """It has a generation config in its model, and another from the flag."""
    chosen = write(tmp_path_factory.mktemp("flag"), temperature=0, eos_token_id=VOCABULARY_SIZE - 1)
    with start(strict_model, "--generation-config", chosen) as server:
        yield server


def test_the_models_suppressed_tokens_are_masked_as_in_transformers(strict, strict_model, adapter):
    expected = generate(load_peft(strict_model))
    assert output(strict) == expected
    native = strict.generate(tiny_tokenizer().decode(PROMPT), max_new_tokens=LENGTH)
    assert [token["id"] for token in native["details"]["tokens"]] == expected
    folder = adapter()
    assert output(strict, folder) == generate(load_peft(strict_model, folder))


def test_an_adapters_suppressed_tokens_apply_to_it_and_to_its_merges(server, llama, adapter):
    folder, other = adapter("banning"), adapter("other")
    reference = load_peft(llama, folder)
    settings = bans(reference)
    write(folder, **settings)
    assert output(server, folder) == generate(reference, **settings)
    assert output(server) == generate(load_peft(llama))

    banned = settings["suppress_tokens"][0]
    merge = {"ids": [str(other), str(folder)], "weights": [1, 1]}
    assert banned not in output(server, merged_adapters=merge, logit_bias={banned: 100})


def test_neither_a_draft_nor_a_grammar_brings_a_suppressed_token_back(server, adapter):
    a, b, c = tiny_tokenizer().convert_tokens_to_ids(["X", "Y", "Z"])
    folder = write(adapter(), suppress_tokens=[a], begin_suppress_tokens=[b])
    body = {"logit_bias": {a: 100, b: 70, c: 40}, "max_tokens": 6, "return_token_ids": True}
    messages = [{"role": "user", "content": "XXXXXXXX"}]

    def chat(**fields):
        return server.chat(messages, folder, **body, **fields)["choices"][0]["token_ids"]

    expected = [c, b, b, b, b, b]
    assert chat(prediction={"type": "content", "content": "ZYXXXX"}) == expected
    assert chat(structured_outputs={"regex": "[XYZ]{6}"}) == expected
    assert chat(temperature=1, seed=1) == expected
    # A reply that must be valid has no other way.
    assert chat(structured_outputs={"regex": "X{6}"}) == [a] * 6

    refused = server.post(
        "/v1/completions", model=str(folder), prompt="a", allowed_token_ids=[a, b]
    )
    assert refused.status_code == 400 and "suppresses every token" in refused.text


def test_an_adapters_defaults_for_sampling_yield_to_the_request_and_the_flag(
    server, strict, adapter
):
    defaults = {"temperature": 3, "top_k": 40, "repetition_penalty": 1.3, "presence_penalty": 1}
    plain, tuned = adapter("plain", seed=0), write(adapter("tuned", seed=0), **defaults)
    expected = output(server, plain, seed=1, **defaults)
    assert output(server, tuned, seed=1, temperature=None) == expected
    neutral = {"temperature": 1, "top_k": -1, "repetition_penalty": 1, "presence_penalty": 0}
    assert output(server, tuned, seed=1, **neutral) == output(server, plain, seed=1, **neutral)
    assert output(server, plain, seed=1, **neutral) != expected
    assert output(strict, tuned, temperature=None) == output(strict, plain, temperature=0)


def test_the_end_of_sequence_id_of_the_flags_file_ends_an_output(strict):
    last = VOCABULARY_SIZE - 1
    assert output(strict, ignore_eos=False, logit_bias={last: 100}) == [last]


def test_servers_with_one_seed_give_the_same_samples(launch, llama):
    def samples():
        server = launch(llama, "--seed", 7)
        return [output(server, temperature=1) for _ in range(2)]

    first, second = samples()
    assert first != second
    assert samples() == [first, second]


def test_an_adapter_with_a_setting_that_would_be_ignored_is_refused(server, adapter):
    folder = write(adapter(), no_repeat_ngram_size=3)
    refused = server.post("/v1/completions", model=str(folder), prompt="a")
    assert refused.status_code == 400
    assert "no_repeat_ngram_size" in refused.text and "unknown-settings" in refused.text


@pytest.mark.parametrize(
    "config", [{"tokenizer_class": "Qwen2Tokenizer"}, {"split_special_tokens": True}]
)
def test_an_adapters_text_has_the_tokens_of_auto_tokenizer(server, adapter, config):
    text, folder = "the cafe\u0301<eos> fox", adapter()
    tiny_tokenizer().save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", **config)
    expected = AutoTokenizer.from_pretrained(folder).encode(text)
    assert expected != tiny_tokenizer().encode(text)
    assert server.post("/tokenize", model=str(folder), prompt=text).json()["tokens"] == expected
