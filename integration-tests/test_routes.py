"""/generate, and request validation on it and on /v1/completions."""

import json

import anthropic
import openai
import pytest
import torch

from harness.models import tiny_tokenizer
from harness.reference import assert_same_output, load_peft
from harness.server import concurrently, lorabay

PROMPT = "the quick brown fox"


def token_ids(response):
    return [token["id"] for token in response["details"]["tokens"]]


def test_greedy_output_with_a_repetition_penalty_matches_transformers(server, llama, adapter):
    adapter_dir = adapter()
    prompt = tiny_tokenizer().encode(PROMPT)
    settings = {"max_new_tokens": 20, "repetition_penalty": 1.5}
    response = server.generate(PROMPT, adapter_dir, ignore_eos_token=False, **settings)
    expected = load_peft(llama, adapter_dir).generate(input_ids=torch.tensor([prompt]), **settings)
    assert prompt + token_ids(response) == expected[0].tolist()
    assert response["details"]["seed"] is None and response["details"]["prefill"] == []


def test_the_reported_seed_reproduces_a_sample_in_any_batch(server):
    def sample(seed):
        return server.generate(PROMPT, temperature=1.5, top_p=0.9, top_k=40, seed=seed)

    first = sample(None)
    again, *others = concurrently(sample, [first["details"]["seed"], 1, 2, 3])
    assert token_ids(again) == token_ids(first)
    assert len({tuple(token_ids(response)) for response in others}) == 3


def test_null_means_absent_and_unknown_keys_are_ignored(server, llama):
    nulls = dict.fromkeys(["temperature", "top_k", "seed", "stop", "best_of", "merged_adapters"])
    disabled = {
        "watermark": False,
        "return_full_text": False,
        "frequency_penalty": 0,
        "colour": "red",
    }
    for base in ("", "__base_model__", llama):
        assert_same_output(
            server.generate(PROMPT, base, **nulls, **disabled), server.generate(PROMPT)
        )
    assert set(server.generate(PROMPT, details=False)) == {"generated_text"}


def test_integer_parameters_may_be_written_as_floats(server):
    def outputs(number_type):
        counts = {"top_k": number_type(5), "seed": number_type(1)}
        native = server.generate(
            PROMPT, max_new_tokens=number_type(4), truncate=number_type(3), **counts
        )
        counts |= {
            "max_tokens": number_type(4),
            "n": number_type(2),
            "stop_token_ids": [number_type(7)],
        }
        completion = server.complete([[number_type(5)]], logprobs=number_type(1), **counts)
        chat = server.chat([{"role": "user", "content": PROMPT}], **counts)
        texts = [choice["text"] for choice in completion["choices"]]
        return native["generated_text"], texts, chat["choices"]

    assert outputs(float) == outputs(int)


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    ("parameters", "expected_error"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 2**64 - 1}, "maximum context length"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": 1e300}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": "high"}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": list("abcde")}, "stop"),
        ({"stop": [""]}, "stop"),
        ({"best_of": 2}, "sampling"),
        ({"best_of": 3, "do_sample": True}, "--max-best-of"),
        ({"best_of": 2, "do_sample": True, "seed": 1}, "seed"),
        ({"truncate": 0}, "truncate"),
        ({"typical_p": 1.5}, "typical_p"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"return_k_alternatives": 0}, "return_k_alternatives"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"watermark": True}, "watermark"),
        ({"adapter_name": "sql"}, "adapter_name"),
        ({"adapter_id": "a\nb"}, "control"),
        ({"adapter_id": "a" * 2000}, "1024"),
    ],
)
def test_invalid_generate_parameters_are_rejected_with_the_reason(
    server, route, parameters, expected_error
):
    response = server.post(route, inputs=PROMPT, parameters=parameters)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert expected_error in response.json()["error"]


@pytest.mark.parametrize(
    ("content", "status", "expected_error"),
    [
        ("{", 422, "not valid JSON"),
        ("[" * 10_000, 422, "--max-json-depth"),
        ("[]", 422, "object"),
        ("{}", 422, "inputs"),
        ('{"inputs": ""}', 422, "inputs"),
        ('{"inputs": "x", "adapter_id": "sql"}', 422, "adapter_id"),
        (json.dumps({"inputs": "~" * 9000}), 422, "maximum context length"),
        (json.dumps({"inputs": "x" * (2 << 20)}), 413, "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_bodies_are_rejected_with_the_reason(server, content, status, expected_error):
    headers = {"Content-Type": "application/json"}
    response = server.http.post("/generate", content=content, headers=headers)
    assert response.status_code == status and expected_error in response.json()["error"]


@pytest.mark.parametrize(
    ("body", "expected_error"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [1, 301]}, "301"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": ["a", ""]}, "empty"),
        ({"prompt": ["a"] * 600, "n": 2}, "--max-concurrent-requests"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logprobs": 21}, "logprobs"),
        ({"n": 0}, "`n`"),
        ({"n": 129}, "`n`"),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"temperature": "hot"}, "temperature"),
        ({"model": 7}, "model"),
        ({"min_p": 2}, "min_p"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"301": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"stop_token_ids": [301]}, "stop_token_ids"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"guided_regex": 1}, "guided_regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"prompt": [1] * 2000, "n": 32, "echo": True, "logprobs": 20}, "limit is 524288"),
        ({"suffix": "x"}, "suffix"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"stop": 3}, "stop"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        *(({key: "sql"}, key) for key in ("adapter_id", "adapter_name", "lora", "lora_path")),
    ],
)
def test_invalid_completion_requests_are_rejected_with_the_reason(server, body, expected_error):
    response = server.post("/v1/completions", **{"prompt": PROMPT} | body)
    assert response.status_code == 400 and expected_error in response.json()["error"]["message"]


def test_a_missing_or_broken_adapter_is_an_error_on_every_route(server, client, adapter):
    for route in ("/generate", "/generate_stream", "/", "/invocations"):
        for selector in ({"adapter_id": "mispelt"}, {"adapter_id": "x", "adapter_source": "ftp"}):
            response = server.post(route, inputs=PROMPT, parameters=selector)
            assert (response.status_code, response.json()["error_type"]) == (424, "generation")
    broken = adapter()
    (broken / "tokenizer.json").write_text("{}")
    for stream in (False, True):
        with pytest.raises(openai.NotFoundError, match="mispelt"):
            client.completions.create(model="mispelt", prompt=PROMPT, stream=stream)
        with pytest.raises(openai.NotFoundError, match="mispelt"):
            messages = [{"role": "user", "content": PROMPT}]
            client.chat.completions.create(model="mispelt", messages=messages, stream=stream)
        with pytest.raises(openai.BadRequestError, match=r"tokenizer\.json"):
            client.completions.create(model=str(broken), prompt=PROMPT, stream=stream)


def test_an_adapter_with_non_finite_logits_fails_only_its_own_request(server, adapter):
    adapter_dir = adapter(strength=1e30)
    bad, good = concurrently(lambda id: server.try_generate(PROMPT, id), [adapter_dir, None])
    assert bad.status_code == 424 and "not finite" in bad.json()["error"]
    assert_same_output(good.json(), server.generate(PROMPT))


@pytest.mark.slow
def test_max_total_tokens_and_served_model_name_are_reported_and_applied(launch, llama):
    limits = ("--max-total-tokens", 30, "--max-concurrent-requests", 1)
    server = launch(llama, *limits, "--served-model-name", "tiny")
    info = server.http.get("/info").json()
    assert (info["max_total_tokens"], info["max_input_length"]) == (30, 29)
    assert server.http.get("/health").status_code == 200
    details = server.generate(PROMPT, max_new_tokens=None)["details"]
    assert details["prompt_tokens"] + details["generated_tokens"] == 30
    assert server.complete([1] * 25, ignore_eos=True)["usage"]["total_tokens"] == 30
    assert server.complete(PROMPT, "tiny")["model"] == "tiny"

    # Anthropic's `max_tokens` may exceed the context, but its prompt may not.
    def question(length):
        return {"model": "tiny", "messages": [{"role": "user", "content": "~" * length}]}

    messages = server.anthropic.messages
    room = 30 - messages.count_tokens(**question(0)).input_tokens
    for max_tokens, reason in [(3, "max_tokens"), (4, "model_context_window_exceeded")]:
        request = question(room - 3) | {"extra_body": {"ignore_eos": True}}
        message = messages.create(**request, max_tokens=max_tokens)
        assert (message.usage.output_tokens, message.stop_reason) == (3, reason)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        messages.create(**question(room + 5), max_tokens=1)
    assert messages.count_tokens(**question(room + 5)).input_tokens == 35


@pytest.mark.slow
def test_the_bench_command_reports_what_was_served(server, adapter):
    flags = ("--url", server.url, "--requests", 6, "--output-tokens", 5, "--mix", "zipf")
    result = lorabay("bench", *flags, "--json", "--adapters", adapter("a"), adapter("b"))
    report = json.loads(result.stdout)
    assert (report["completed"], report["failed"], report["output_tokens"]) == (6, 0, 30)
    assert set(report["latency_ms"]) == {"first_token", "token_gap", "request"}
    sampled = ("--no-stream", "--temperature", 1, "--top-p", 0.9)
    report = json.loads(lorabay("bench", *flags, *sampled, "--json").stdout)
    assert report["output_tokens"] == 30 and set(report["latency_ms"]) == {"request"}
    failed = lorabay("bench", *flags, "--model", "mispelt")
    assert failed.returncode == 1 and "mispelt" in failed.stderr
