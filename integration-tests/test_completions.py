"""/v1/completions, through OpenAI's client."""

import json
import shutil
from collections import Counter, defaultdict

import pytest
import torch

from harness.models import tiny_tokenizer
from harness.reference import TOLERANCE, all_logprobs, load_peft
from harness.server import concurrently

PROMPT = "the quick brown fox"


def output(server, prompt=PROMPT, **body):
    [choice] = server.complete(prompt, return_token_ids=True, **body)["choices"]
    return choice


def test_the_openai_client_gets_the_same_text_streamed_or_not(server, client, adapter):
    folder, prompt = str(adapter()), tiny_tokenizer().encode(PROMPT)
    request = {"model": folder, "temperature": 0, "extra_body": {"ignore_eos": True}}
    raw = client.completions.with_raw_response.create(prompt=PROMPT, **request)
    whole = raw.parse()
    assert (
        whole.choices[0].text
        == server.generate(PROMPT, folder, max_new_tokens=16)["generated_text"]
    )
    assert (whole.model, raw.headers["x-adapter-digest"]) == (
        folder,
        server.adapter(folder)["digest"],
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 16)

    options = {"include_usage": True}
    *chunks, last = client.completions.create(
        prompt=prompt, stream=True, stream_options=options, **request
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 15 + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_echoed_logprobs_are_pefts(client, llama, adapter):
    folder, prompt = adapter(), tiny_tokenizer().encode(PROMPT)
    expected = all_logprobs(load_peft(llama, folder), prompt)
    request = {"model": str(folder), "prompt": PROMPT, "echo": True, "logprobs": 1}
    [choice] = client.completions.create(max_tokens=1, temperature=0, **request).choices
    scores = choice.logprobs
    actual = expected[range(len(prompt)), [*prompt[1:], int(expected[-1].argmax())]]
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(actual.tolist(), abs=TOLERANCE)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx(expected.amax(dim=1).tolist(), abs=TOLERANCE)
    assert best[-1] == scores.token_logprobs[-1]
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert choice.text.startswith(token, offset)

    alone = client.completions.create(
        max_tokens=0, extra_body={"return_token_ids": True}, **request
    )
    assert alone.choices[0].token_ids == []
    assert (alone.choices[0].text, alone.usage.completion_tokens) == (PROMPT, 0)
    assert alone.choices[0].logprobs.token_logprobs == scores.token_logprobs[:-1]
    chunks = client.completions.create(max_tokens=1, temperature=0, stream=True, **request)
    assert [chunk.choices[0].logprobs for chunk in chunks] == [scores]


def test_batched_prompts_and_samples_equal_their_solo_runs(server, client, adapter):
    folder, prompts = str(adapter()), [PROMPT * 20, "seven wizards"]
    request = {"model": folder, "prompt": prompts, "n": 3, "seed": 5, "stop": ["a", "o"]}
    whole = client.completions.create(**request)
    solo = [
        server.complete(prompt, folder, temperature=1, seed=5 + sample, stop=request["stop"])
        for prompt in prompts
        for sample in range(3)
    ]
    expected = [reply["choices"][0]["text"] for reply in solo]
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert len(set(expected)) == 6
    assert whole.usage.prompt_tokens == sum(reply["usage"]["prompt_tokens"] for reply in solo[::3])
    assert whole.usage.completion_tokens == sum(r["usage"]["completion_tokens"] for r in solo)

    request["prompt"], texts = tiny_tokenizer()(prompts).input_ids, defaultdict(str)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = client.completions.create(stream=True, stream_options=options, **request)
    for count, chunk in enumerate(chunks, 1):
        texts[chunk.choices[0].index] += chunk.choices[0].text
        assert chunk.usage.completion_tokens == count
    assert texts == dict(enumerate(expected)) and last.choices == []


def test_without_a_seed_equal_prompts_get_their_own_samples(client):
    request = {"prompt": [PROMPT] * 4, "temperature": 100, "extra_body": {"ignore_eos": True}}
    choices = client.completions.create(model="", **request).choices
    assert len({choice.text for choice in choices}) == 4


def test_best_of_keeps_the_likeliest(client):
    request = {"model": "", "prompt": PROMPT, "seed": 1, "logprobs": 0}
    every = client.completions.create(n=5, **request).choices
    every.sort(key=lambda choice: -torch.tensor(choice.logprobs.token_logprobs).mean())
    best = client.completions.create(n=2, best_of=5, **request | {"logprobs": None}).choices
    assert [(c.index, c.text, c.logprobs) for c in best] == [
        (i, every[i].text, None) for i in (0, 1)
    ]


def test_samples_follow_the_models_distribution(server, llama, adapter):
    folder, prompt = adapter(), tiny_tokenizer().encode(PROMPT)
    logprobs = all_logprobs(load_peft(llama, folder), prompt)[-1]
    top = logprobs.topk(8)
    expected = (top.values / 0.7).softmax(dim=0) * 4000
    body = {"n": 100, "max_tokens": 1, "top_k": 8, "temperature": 0.7, "return_token_ids": True}
    replies = [server.complete([prompt], folder, seed=100 * i, **body) for i in range(40)]
    counts = Counter(choice["token_ids"][0] for reply in replies for choice in reply["choices"])
    assert set(counts) == set(top.indices.tolist())
    seen = torch.tensor([counts[id] for id in top.indices.tolist()])
    # Chi-squared with 7 degrees of freedom passes this once in a thousand.
    assert ((seen - expected) ** 2 / expected).sum() < 24.3


def test_a_seed_repeats_beside_other_adapters_and_grammars(server, adapter):
    body = {"temperature": 1, "seed": -3, "max_tokens": 60, "ignore_eos": True, "top_p": 0.9}
    others = [{"model": str(adapter())}, {"guided_regex": "[a-z]{200}"}, {"seed": 4}]
    alone = output(server, **body)
    again, *rest = concurrently(lambda more: output(server, **body | more), [{}, *others])
    assert again == alone and alone not in rest


def test_penalties_and_biases_are_openais(server, llama):
    reference, tokens = load_peft(llama), tiny_tokenizer().encode(PROMPT)
    start, favourite = len(tokens), tokens[1]
    for _ in range(40):
        scores = all_logprobs(reference, tokens)[-1]
        scores[favourite] += 6
        for token, count in Counter(tokens[start:]).items():
            scores[token] -= 0.4 * count + 0.9
        tokens.append(int(scores.argmax()))
    penalties = {"frequency_penalty": 0.4, "presence_penalty": 0.9, "logit_bias": {favourite: 6}}
    served = output(server, max_tokens=40, ignore_eos=True, **penalties)
    assert served["prompt_token_ids"] + served["token_ids"] == tokens
    assert 1 < served["token_ids"].count(favourite) < 40


def test_vllms_ways_to_end_an_output(server):
    [x, y] = tiny_tokenizer().convert_tokens_to_ids(["X", "Y"])
    ends = {"logit_bias": {0: 100, y: 75, x: 50}}
    late = output(server, min_tokens=3, **ends)
    assert (late["text"], late["token_ids"], late["finish_reason"]) == ("YYY", [y, y, y, 0], "stop")
    ends = {"logit_bias": {y: 100, x: 50}, "min_tokens": 2}
    assert output(server, stop_token_ids=[y], **ends)["text"] == "XX"
    kept = output(server, stop_token_ids=[y], include_stop_str_in_output=True, **ends)
    assert kept["text"] == "XXY"
    assert output(server, stop="Y", **ends)["text"] == "YY"

    only = {"allowed_token_ids": [0], "ignore_eos": True, "max_tokens": 2}
    assert output(server, **only)["text"] == ""
    assert output(server, skip_special_tokens=False, **only)["text"] == "<eos><eos>"


def test_a_truncated_prompt_keeps_its_end(server):
    ids = tiny_tokenizer().encode(PROMPT)
    assert output(server, truncate_prompt_tokens=3) == output(server, ids[-3:])
    fitted = server.complete(
        "~" * 9000,
        truncate_prompt_tokens=-1,
        max_tokens=8096,
        stop_token_ids=[1],
        allowed_token_ids=[1],
    )
    assert fitted["usage"]["prompt_tokens"] == 96


def test_prompt_logprobs_are_pefts(server, llama):
    ids = tiny_tokenizer().encode(PROMPT)
    first, *entries = output(server, prompt_logprobs=2)["prompt_logprobs"]
    assert first is None
    rows = all_logprobs(load_peft(llama), ids)[:-1]
    for id, entry, row in zip(ids[1:], entries, rows, strict=True):
        assert set(map(int, entry)) == {id, *row.topk(2).indices.tolist()}
        for other, score in entry.items():
            assert score["logprob"] == pytest.approx(float(row[int(other)]), abs=TOLERANCE)
            assert score["rank"] == 1 + (row > row[int(other)]).sum()


def test_the_generation_config_gives_defaults_under_v1_only(server, launch, llama, tmp_path):
    config = shutil.copytree(llama, tmp_path / "model") / "generation_config.json"
    defaults = {"temperature": 0.6, "top_k": 5, "repetition_penalty": 1.3}
    config.write_text(json.dumps(defaults))
    tuned = launch(config.parent)
    assert output(tuned, seed=1, temperature=None) == output(server, seed=1, **defaults)
    plain = {"seed": 1, "temperature": 1, "top_k": -1, "repetition_penalty": 1}
    assert output(tuned, **plain) == output(server, **plain) != output(server, seed=1, **defaults)
    assert tuned.generate(PROMPT) == server.generate(PROMPT)
