"""Every form that PEFT saves, against PEFT."""

import json

import pytest
from transformers import AutoTokenizer

from harness.adapters import make_adapter
from harness.forms import GPT2, LLAMA, PROMPT, UNTIED
from harness.models import VOCABULARY_SIZE, save_sentencepiece, tiny_model, tiny_tokenizer
from harness.reference import TOLERANCE, assert_same_output, difference, load_peft, scored
from harness.server import concurrently

MODELS = {
    "llama": ("llama", {}, LLAMA),
    "untied": ("llama", {"tie_word_embeddings": False, "attention_bias": True}, UNTIED),
    "gpt2": ("gpt2", {}, GPT2),
}
FLAGS = ("--max-batch-prefill-tokens", 100)


def score(server, adapter, **more):
    return server.generate(PROMPT, adapter, max_new_tokens=24, decoder_input_details=True, **more)


@pytest.fixture(scope="module", params=MODELS)
def served(request, start, tmp_path_factory):
    family, changes, configs = MODELS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    model = tiny_model(folder / "model", family, **changes)
    adapters = {name: make_adapter(model, folder / name, **configs[name]) for name in configs}
    with start(model, *FLAGS) as server:
        yield server, model, {name: (adapters[name], configs[name]) for name in configs}


def test_each_form_alone_matches_peft(served):
    server, model, adapters = served
    base, wrong = score(server, None), {}
    assert difference(base, load_peft(model)) < TOLERANCE
    for name, (adapter, config) in adapters.items():
        reply = score(server, adapter)
        assert (scored(reply)[1] - scored(base)[1]).abs().max() > 10 * TOLERANCE, name
        error = difference(reply, load_peft(model, adapter, config.get("vocabulary")))
        wrong |= {} if error < TOLERANCE else {name: error}
    assert not wrong
    assert_same_output(score(server, None), base)


def test_a_mixed_batch_changes_no_answer(served):
    server, _, adapters = served
    folders = [None, *(adapter for adapter, _ in adapters.values())]
    alone = [score(server, folder) for folder in folders]
    for reply, solo in zip(concurrently(lambda a: score(server, a), folders), alone, strict=True):
        assert scored(reply)[0] == scored(solo)[0]
        assert (scored(reply)[1] - scored(solo)[1]).abs().max() < TOLERANCE


def test_two_shards_match_peft_in_a_mixed_batch(served, launch):
    _, model, adapters = served
    pair = launch(model, *FLAGS, "--num-shard", 2, "--threads", 1)
    forms = {"base": (None, {})} | adapters
    replies = concurrently(lambda form: score(pair, form[0]), forms.values())
    errors = {
        name: difference(reply, load_peft(model, adapter, config.get("vocabulary")))
        for (name, (adapter, config)), reply in zip(forms.items(), replies, strict=True)
    }
    assert not {name: error for name, error in errors.items() if not error < TOLERANCE}
    # A merge joins the shards' slices, and divides them again.
    for (name, (adapter, config)), reply in zip(adapters.items(), replies[1:], strict=True):
        if not config.get("use_dora"):
            halves = {"ids": [str(adapter)] * 2, "weights": [0.25, 0.75]}
            merged = score(pair, None, merged_adapters=halves)
            assert (scored(merged)[1] - scored(reply)[1]).abs().max() < TOLERANCE, name


def test_saved_modules_count_and_unchanged_matrices_do_not(server, adapter):
    def size(name, **config):
        server.generate("x", folder := adapter(name, **config))
        return server.adapter(folder)["bytes"]

    matrix = VOCABULARY_SIZE * 72 * 4
    assert size("head", modules_to_save=["lm_head"]) - size("plain") >= matrix
    assert size("embedding", target_modules=["embed_tokens"]) < matrix / 4


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "added_tokens.json"])
def test_an_adapters_tokenizer_applies_to_its_requests_alone(server, adapter, file):
    folder = adapter(vocabulary=VOCABULARY_SIZE + 1)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer(["a", "b"], truncation=True, max_length=2)  # which trainers leave in the file
    tokenizer.save_pretrained(folder)
    if file != "tokenizer.json":
        (folder / "tokenizer.json").unlink()
        listed = {"added_tokens_decoder": {VOCABULARY_SIZE: {"content": "<tool>"}}}
        added = {"<tool>": VOCABULARY_SIZE} if file == "added_tokens.json" else listed
        (folder / file).write_text(json.dumps(added))

    text = "the dog<tool> jumps"
    own, base = (server.generate(text, id, decoder_input_details=True) for id in (folder, None))
    assert [token["id"] for token in own["details"]["prefill"]] == tokenizer.encode(text)
    assert [token["id"] for token in base["details"]["prefill"]] == tiny_tokenizer().encode(text)
    echoed = server.complete([VOCABULARY_SIZE], folder, echo=True, max_tokens=0)
    assert echoed["choices"][0]["text"] == "<tool>"
    assert server.post("/v1/completions", prompt=[VOCABULARY_SIZE]).status_code == 400


def test_an_adapter_with_only_a_sentencepiece_file_has_its_own_tokens(server, adapter):
    folder = adapter(vocabulary=VOCABULARY_SIZE + 3)
    save_sentencepiece(folder, ["<a>", "<b>", "<c>"])
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    text = "the dog<c><a> jumps<b>"
    ids = AutoTokenizer.from_pretrained(folder).encode(text)
    assert max(ids) == VOCABULARY_SIZE + 2

    reply = server.generate(text, folder, decoder_input_details=True)
    assert [token["id"] for token in reply["details"]["prefill"]] == ids
    assert server.complete(ids, folder, echo=True, max_tokens=0)["choices"][0]["text"] == text


def test_an_adapters_eos_ids_end_its_requests(server, adapter):
    tokens = server.generate("the fox", adapter("first", seed=1))["details"]["tokens"]
    ids = [token["id"] for token in tokens]
    folder = adapter("second", seed=1)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, ids[3]]}))
    before = ids[: ids.index(ids[3])]

    reply = server.generate("the fox", folder, ignore_eos_token=False)
    assert reply["details"]["finish_reason"] == "eos_token"
    assert [token["id"] for token in reply["details"]["tokens"]] == [*before, ids[3]]
    assert reply["generated_text"] == tiny_tokenizer().decode(before)
    assert server.complete("the fox", folder)["choices"][0]["text"] == reply["generated_text"]
    with server.stream("the fox", folder, ignore_eos_token=False) as events:
        *_, last = events = list(events)
    assert [event["token"]["id"] for event in events] == [*before, ids[3]]
    assert last["generated_text"] == reply["generated_text"]
    chunks = server.openai.completions.create(
        model=str(folder), prompt="the fox", temperature=0, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply["generated_text"]
