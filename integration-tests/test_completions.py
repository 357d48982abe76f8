"""/v1/completions: streaming, logprobs, sampling parameters and stopping criteria."""

from collections import Counter, defaultdict

import pytest
import torch

from harness.models import tiny_tokenizer
from harness.reference import TOLERANCE, all_logprobs, load_peft
from harness.server import concurrently

PROMPT = "the quick brown fox"


def only_choice(server, prompt=PROMPT, **body):
    """Requests a completion, and returns its choice with token ids."""
    [choice] = server.complete(prompt, return_token_ids=True, **body)["choices"]
    return choice


def test_streamed_and_non_streamed_completions_match(server, client, adapter):
    adapter_dir = str(adapter())
    prompt_ids = tiny_tokenizer().encode(PROMPT)
    request = {"model": adapter_dir, "temperature": 0, "extra_body": {"ignore_eos": True}}
    raw = client.completions.with_raw_response.create(prompt=PROMPT, **request)
    completion = raw.parse()
    text = completion.choices[0].text
    assert text == server.generate(PROMPT, adapter_dir, max_new_tokens=16)["generated_text"]
    assert completion.model == adapter_dir
    assert raw.headers["x-adapter-digest"] == server.adapter(adapter_dir)["digest"]
    assert completion.usage.prompt_tokens == len(prompt_ids)
    assert completion.usage.completion_tokens == 16

    *chunks, usage_chunk = client.completions.create(
        prompt=prompt_ids, stream=True, stream_options={"include_usage": True}, **request
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 15 + ["length"]
    assert (usage_chunk.choices, usage_chunk.usage) == ([], completion.usage)


def test_echoed_logprobs_match_peft(client, llama, adapter):
    adapter_dir = adapter()
    prompt = tiny_tokenizer().encode(PROMPT)
    expected = all_logprobs(load_peft(llama, adapter_dir), prompt)
    request = {"model": str(adapter_dir), "prompt": PROMPT, "echo": True, "logprobs": 1}
    [choice] = client.completions.create(max_tokens=1, temperature=0, **request).choices
    logprobs = choice.logprobs
    next_tokens = [*prompt[1:], int(expected[-1].argmax())]
    expected_logprobs = expected[range(len(prompt)), next_tokens]
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == pytest.approx(expected_logprobs.tolist(), abs=TOLERANCE)
    best = [max(top.values()) for top in logprobs.top_logprobs[1:]]
    assert best == pytest.approx(expected.amax(dim=1).tolist(), abs=TOLERANCE)
    assert best[-1] == logprobs.token_logprobs[-1]
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert choice.text.startswith(token, offset)

    prompt_only = client.completions.create(
        max_tokens=0, extra_body={"return_token_ids": True}, **request
    )
    assert prompt_only.choices[0].token_ids == []
    assert (prompt_only.choices[0].text, prompt_only.usage.completion_tokens) == (PROMPT, 0)
    assert prompt_only.choices[0].logprobs.token_logprobs == logprobs.token_logprobs[:-1]
    chunks = client.completions.create(max_tokens=1, temperature=0, stream=True, **request)
    assert [chunk.choices[0].logprobs for chunk in chunks] == [logprobs]


def test_multiple_prompts_with_n_samples_match_individual_requests(server, client, adapter):
    adapter_dir = str(adapter())
    prompts = [PROMPT * 20, "seven wizards"]
    request = {"model": adapter_dir, "prompt": prompts, "n": 3, "seed": 5, "stop": ["a", "o"]}
    batched = client.completions.create(**request)
    individual = [
        server.complete(prompt, adapter_dir, temperature=1, seed=5 + sample, stop=request["stop"])
        for prompt in prompts
        for sample in range(3)
    ]
    expected = [response["choices"][0]["text"] for response in individual]
    assert [(choice.index, choice.text) for choice in batched.choices] == list(enumerate(expected))
    assert len(set(expected)) == 6
    usages = [response["usage"] for response in individual]
    assert batched.usage.prompt_tokens == sum(usage["prompt_tokens"] for usage in usages[::3])
    assert batched.usage.completion_tokens == sum(usage["completion_tokens"] for usage in usages)

    request["prompt"] = tiny_tokenizer()(prompts).input_ids
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, usage_chunk = client.completions.create(stream=True, stream_options=options, **request)
    texts = defaultdict(str)
    for count, chunk in enumerate(chunks, 1):
        texts[chunk.choices[0].index] += chunk.choices[0].text
        assert chunk.usage.completion_tokens == count
    assert texts == dict(enumerate(expected)) and usage_chunk.choices == []


def test_identical_prompts_without_a_seed_are_sampled_independently(client):
    request = {"prompt": [PROMPT] * 4, "temperature": 100, "extra_body": {"ignore_eos": True}}
    choices = client.completions.create(model="", **request).choices
    assert len({choice.text for choice in choices}) == 4


def test_best_of_returns_the_sequences_with_the_highest_mean_logprob(client):
    request = {"model": "", "prompt": PROMPT, "seed": 1}
    ranked = client.completions.create(n=5, logprobs=0, **request).choices
    ranked.sort(key=lambda choice: -torch.tensor(choice.logprobs.token_logprobs).mean())
    best = client.completions.create(n=2, best_of=5, logprobs=None, **request).choices
    expected = [(0, ranked[0].text, None), (1, ranked[1].text, None)]
    assert [(choice.index, choice.text, choice.logprobs) for choice in best] == expected


def test_samples_follow_the_models_distribution(server, llama, adapter):
    adapter_dir = adapter()
    prompt = tiny_tokenizer().encode(PROMPT)
    logprobs = all_logprobs(load_peft(llama, adapter_dir), prompt)[-1]
    top = logprobs.topk(8)
    expected = (top.values / 0.7).softmax(dim=0) * 4000
    body = {"n": 100, "max_tokens": 1, "top_k": 8, "temperature": 0.7, "return_token_ids": True}
    responses = [server.complete([prompt], adapter_dir, seed=100 * i, **body) for i in range(40)]
    counts = Counter(
        choice["token_ids"][0] for response in responses for choice in response["choices"]
    )
    assert set(counts) == set(top.indices.tolist())
    observed = torch.tensor([counts[token_id] for token_id in top.indices.tolist()])
    # Chi-squared with 7 degrees of freedom exceeds this with probability 0.001.
    assert ((observed - expected) ** 2 / expected).sum() < 24.3


def test_a_seeded_request_is_unaffected_by_the_rest_of_its_batch(server, adapter):
    body = {"temperature": 1, "seed": -3, "max_tokens": 60, "ignore_eos": True, "top_p": 0.9}
    others = [{"model": str(adapter())}, {"guided_regex": "[a-z]{200}"}, {"seed": 4}]
    alone = only_choice(server, **body)
    again, *rest = concurrently(
        lambda overrides: only_choice(server, **body | overrides), [{}, *others]
    )
    assert again == alone and alone not in rest


def test_penalties_and_logit_bias_follow_openais_definition(server, llama):
    reference = load_peft(llama)
    tokens = tiny_tokenizer().encode(PROMPT)
    prompt_length = len(tokens)
    biased_id = tokens[1]
    for _ in range(40):
        logits = all_logprobs(reference, tokens)[-1]
        logits[biased_id] += 6
        for token, count in Counter(tokens[prompt_length:]).items():
            logits[token] -= 0.4 * count + 0.9
        tokens.append(int(logits.argmax()))
    penalties = {"frequency_penalty": 0.4, "presence_penalty": 0.9, "logit_bias": {biased_id: 6}}
    served = only_choice(server, max_tokens=40, ignore_eos=True, **penalties)
    assert served["prompt_token_ids"] + served["token_ids"] == tokens
    assert 1 < served["token_ids"].count(biased_id) < 40


def test_min_tokens_stop_token_ids_and_special_tokens_behave_as_in_vllm(server):
    [x, y] = tiny_tokenizer().convert_tokens_to_ids(["X", "Y"])
    params = {"logit_bias": {0: 100, y: 75, x: 50}}
    late = only_choice(server, min_tokens=3, **params)
    assert (late["text"], late["token_ids"], late["finish_reason"]) == ("YYY", [y, y, y, 0], "stop")
    params = {"logit_bias": {y: 100, x: 50}, "min_tokens": 2}
    assert only_choice(server, stop_token_ids=[y], **params)["text"] == "XX"
    kept = only_choice(server, stop_token_ids=[y], include_stop_str_in_output=True, **params)
    assert kept["text"] == "XXY"
    assert only_choice(server, stop="Y", **params)["text"] == "YY"

    only_eos = {"allowed_token_ids": [0], "ignore_eos": True, "max_tokens": 2}
    assert only_choice(server, **only_eos)["text"] == ""
    assert only_choice(server, skip_special_tokens=False, **only_eos)["text"] == "<eos><eos>"


def test_truncate_prompt_tokens_keeps_the_end_of_the_prompt(server):
    ids = tiny_tokenizer().encode(PROMPT)
    assert only_choice(server, truncate_prompt_tokens=3) == only_choice(server, ids[-3:])
    fitted = server.complete(
        "~" * 9000,
        truncate_prompt_tokens=-1,
        max_tokens=8096,
        stop_token_ids=[1],
        allowed_token_ids=[1],
    )
    assert fitted["usage"]["prompt_tokens"] == 96


def test_prompt_logprobs_match_peft(server, llama):
    prompt_ids = tiny_tokenizer().encode(PROMPT)
    first, *entries = only_choice(server, prompt_logprobs=2)["prompt_logprobs"]
    assert first is None
    distributions = all_logprobs(load_peft(llama), prompt_ids)[:-1]
    for prompt_id, entry, logprobs in zip(prompt_ids[1:], entries, distributions, strict=True):
        assert set(map(int, entry)) == {prompt_id, *logprobs.topk(2).indices.tolist()}
        for token_id, served in entry.items():
            expected = logprobs[int(token_id)]
            assert served["logprob"] == pytest.approx(float(expected), abs=TOLERANCE)
            assert served["rank"] == 1 + (logprobs > expected).sum()
