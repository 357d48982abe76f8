"""generation_config.json of the model, of an adapter, and from --generation-config."""

import json
import shutil

import pytest
import torch
from tokenizers import normalizers
from transformers import AutoTokenizer

from harness.models import VOCABULARY_SIZE, edit_json, tiny_tokenizer
from harness.reference import load_peft

TEXT = "the quick brown fox"
PROMPT_IDS = tiny_tokenizer().encode(TEXT)
NUM_TOKENS = 12
SAMPLING_DEFAULTS = {"temperature": 0.6, "top_k": 5, "repetition_penalty": 1.3}


def write_config(directory, **fields):
    (directory / "generation_config.json").write_text(json.dumps(fields))
    return directory


def served_ids(server, model=None, **body):
    body = {"max_tokens": NUM_TOKENS, "ignore_eos": True, "return_token_ids": True} | body
    return server.complete(PROMPT_IDS, model, **body)["choices"][0]["token_ids"]


def reference_ids(reference, **settings):
    ids = reference.generate(
        input_ids=torch.tensor([PROMPT_IDS]),
        max_new_tokens=NUM_TOKENS,
        eos_token_id=None,
        **settings,
    )
    return ids[0, len(PROMPT_IDS) :].tolist()


def suppression_settings(reference):
    """Returns `suppress_tokens` and `begin_suppress_tokens` that each change the greedy output."""
    suppressed = sorted(set(reference_ids(reference)))
    first = reference_ids(reference, suppress_tokens=suppressed)[0]
    return {"suppress_tokens": suppressed, "begin_suppress_tokens": [first]}


@pytest.fixture(scope="module")
def suppressing_model(llama, tmp_path_factory):
    model = shutil.copytree(llama, tmp_path_factory.mktemp("strict") / "model")
    return write_config(model, **suppression_settings(load_peft(llama)), top_k=7)


@pytest.fixture(scope="module")
def seeded_servers(start, llama, tmp_path_factory):
    """Starts two servers with the same --seed, on a model with `SAMPLING_DEFAULTS`."""
    model = shutil.copytree(llama, tmp_path_factory.mktemp("defaults") / "model")
    write_config(model, **SAMPLING_DEFAULTS)
    with start(model, "--seed", 7) as first, start(model, "--seed", 7) as second:
        yield first, second


@pytest.fixture(scope="module")
def suppressing_server(start, suppressing_model, tmp_path_factory):
    """Starts a server with one generation config in its model and another from the flag."""
    config_dir = write_config(
        tmp_path_factory.mktemp("flag"), temperature=0, eos_token_id=VOCABULARY_SIZE - 1
    )
    with start(suppressing_model, "--generation-config", config_dir) as server:
        yield server


@pytest.mark.slow
def test_the_models_suppress_tokens_match_transformers(
    suppressing_server, suppressing_model, adapter
):
    expected = reference_ids(load_peft(suppressing_model))
    assert served_ids(suppressing_server) == expected
    native = suppressing_server.generate(TEXT, max_new_tokens=NUM_TOKENS)
    assert [token["id"] for token in native["details"]["tokens"]] == expected
    adapter_dir = adapter()
    assert served_ids(suppressing_server, adapter_dir) == reference_ids(
        load_peft(suppressing_model, adapter_dir)
    )


def test_an_adapters_suppress_tokens_apply_to_it_and_to_its_merges(server, llama, adapter):
    adapter_dir = adapter("suppressing")
    other = adapter("other")
    reference = load_peft(llama, adapter_dir)
    settings = suppression_settings(reference)
    write_config(adapter_dir, **settings)
    assert served_ids(server, adapter_dir) == reference_ids(reference, **settings)
    assert served_ids(server) == reference_ids(load_peft(llama))

    banned = settings["suppress_tokens"][0]
    merge = {"ids": [str(other), str(adapter_dir)], "weights": [1, 1]}
    assert banned not in served_ids(server, merged_adapters=merge, logit_bias={banned: 100})


def test_suppress_tokens_hold_under_speculation_and_structured_output(server, adapter):
    x_id, y_id, z_id = tiny_tokenizer().convert_tokens_to_ids(["X", "Y", "Z"])
    adapter_dir = write_config(adapter(), suppress_tokens=[x_id], begin_suppress_tokens=[y_id])
    body = {
        "logit_bias": {x_id: 100, y_id: 70, z_id: 40},
        "max_tokens": 6,
        "return_token_ids": True,
    }
    messages = [{"role": "user", "content": "XXXXXXXX"}]

    def chat(**fields):
        return server.chat(messages, adapter_dir, **body, **fields)["choices"][0]["token_ids"]

    expected = [z_id, y_id, y_id, y_id, y_id, y_id]
    assert chat(prediction={"type": "content", "content": "ZYXXXX"}) == expected
    assert chat(structured_outputs={"regex": "[XYZ]{6}"}) == expected
    assert chat(temperature=1, seed=1) == expected
    # The grammar wins when it allows only suppressed tokens.
    assert chat(structured_outputs={"regex": "X{6}"}) == [x_id] * 6

    rejected = server.post(
        "/v1/completions", model=str(adapter_dir), prompt="a", allowed_token_ids=[x_id, y_id]
    )
    assert rejected.status_code == 400 and "suppresses every token" in rejected.text


@pytest.mark.slow
def test_the_request_and_the_flag_override_an_adapters_sampling_defaults(
    server, suppressing_server, adapter
):
    defaults = {"temperature": 3, "top_k": 40, "repetition_penalty": 1.3, "presence_penalty": 1}
    plain = adapter("plain", seed=0)
    tuned = write_config(adapter("tuned", seed=0), **defaults)
    expected = served_ids(server, plain, seed=1, **defaults)
    assert served_ids(server, tuned, seed=1, temperature=None) == expected
    neutral = {"temperature": 1, "top_k": -1, "repetition_penalty": 1, "presence_penalty": 0}
    assert served_ids(server, tuned, seed=1, **neutral) == served_ids(
        server, plain, seed=1, **neutral
    )
    assert served_ids(server, plain, seed=1, **neutral) != expected
    assert served_ids(suppressing_server, tuned, temperature=None) == served_ids(
        suppressing_server, plain, temperature=0
    )


@pytest.mark.slow
def test_eos_token_id_from_the_flag_stops_generation(suppressing_server):
    last = VOCABULARY_SIZE - 1
    assert served_ids(suppressing_server, ignore_eos=False, logit_bias={last: 100}) == [last]


@pytest.mark.slow
def test_servers_with_the_same_seed_give_the_same_samples(seeded_servers):
    def two_samples(server):
        return [served_ids(server, temperature=1) for _ in range(2)]

    first, second = two_samples(seeded_servers[0])
    assert first != second
    assert two_samples(seeded_servers[1]) == [first, second]


@pytest.mark.slow
def test_the_models_sampling_defaults_apply_only_to_openai_routes(server, seeded_servers):
    def complete(server, **body):
        return server.complete(TEXT, seed=1, return_token_ids=True, **body)["choices"]

    neutral = {"temperature": 1, "top_k": -1, "repetition_penalty": 1}
    with_defaults = complete(server, **SAMPLING_DEFAULTS)
    # Both get the same requests, so that their random states stay equal.
    for configured in seeded_servers:
        assert complete(configured, temperature=None) == with_defaults
        assert complete(configured, **neutral) == complete(server, **neutral) != with_defaults
        assert configured.generate(TEXT) == server.generate(TEXT)


def test_an_adapter_with_an_unsupported_generation_setting_is_rejected(server, adapter):
    adapter_dir = write_config(adapter(), no_repeat_ngram_size=3)
    rejected = server.post("/v1/completions", model=str(adapter_dir), prompt="a")
    assert rejected.status_code == 400
    assert "no_repeat_ngram_size" in rejected.text and "unknown-settings" in rejected.text


@pytest.mark.parametrize(
    "config", [{"tokenizer_class": "Qwen2Tokenizer"}, {"split_special_tokens": True}]
)
def test_an_adapters_tokenizer_config_matches_auto_tokenizer(server, adapter, config):
    text = "the cafe\u0301<eos> fox"
    adapter_dir = adapter()
    tokenizer = tiny_tokenizer()
    # A plain copy of the base model's tokenizer.json is used as it is, whichever class it names.
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(adapter_dir)
    edit_json(adapter_dir / "tokenizer_config.json", **config)
    expected = AutoTokenizer.from_pretrained(adapter_dir).encode(text)
    assert expected != tokenizer.encode(text)
    response = server.post("/tokenize", model=str(adapter_dir), prompt=text)
    assert response.json()["tokens"] == expected
