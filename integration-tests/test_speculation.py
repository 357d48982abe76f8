"""Speculative decoding saves steps and never changes the output.

Draft tokens come from earlier outputs, so a repeated seeded request has most of them accepted.
"""

import json
from typing import NamedTuple

import openai
import pytest

from harness.server import concurrently

DRAFTED = "lorabay_draft_tokens_total"
ACCEPTED = "lorabay_accepted_draft_tokens_total"
QUESTION = [{"role": "user", "content": "the lazy dog"}]
SEEDED = {"temperature": 1, "seed": 7, "max_tokens": 60, "ignore_eos": True, "logprobs": True}
SCHEMA = {
    "type": "object",
    "properties": {
        key: {"type": "integer", "minimum": 0, "maximum": 9} for key in ("€€€€", "二二二")
    },
    "required": ["€€€€", "二二二"],
    "additionalProperties": False,
}
WITH_SCHEMA = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
}


class ChatResult(NamedTuple):
    choices: list[dict]
    num_accepted: float


@pytest.fixture(scope="module")
def baseline(start, llama):
    """Starts a server without speculative decoding."""
    with start(llama, "--speculative-tokens", 0) as server:
        yield server


def chat(server, model=None, **options):
    """Sends a seeded chat, and counts the draft tokens that were accepted meanwhile."""
    before = server.metric(ACCEPTED)
    choices = server.chat(QUESTION, model, **SEEDED | options)["choices"]
    return ChatResult(choices, num_accepted=server.metric(ACCEPTED) - before)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "top_logprobs": 2},
        {"top_p": 0.8, "repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 1},
        {"ignore_eos": False, "min_tokens": 30, "logit_bias": {"0": 9}},
        {"n": 2},
        {"guided_regex": "([a-z]{3} ){12}"},
        WITH_SCHEMA,
    ],
    ids=str,
)
def test_drafts_from_an_earlier_output_are_accepted_and_do_not_change_the_output(
    server, baseline, adapter, options
):
    adapter_dir = adapter(seed=len(str(options)))
    expected = chat(baseline, adapter_dir, **options).choices
    first = chat(server, adapter_dir, **options)
    second = chat(server, adapter_dir, **options)
    assert first.choices == second.choices == expected
    assert second.num_accepted > len(expected[0]["logprobs"]["content"]) / 2
    assert baseline.metric(DRAFTED) == baseline.metric("lorabay_draft_history_bytes") == 0
    assert server.metric("lorabay_draft_history_bytes") > 0


def test_a_stop_string_ends_a_stream_in_the_middle_of_a_draft(server, baseline):
    options = {"max_new_tokens": 60, "do_sample": True, "seed": 11}
    server.generate("the fox", **options)  # fills the draft history
    details = server.try_generate("the fox", **options).json()["details"]
    tokens = details["tokens"]
    assert details["skipped_tokens"] == sum(token["skipped"] for token in tokens) > 30
    drafted = [
        token["text"] for token in tokens[20:] if token["skipped"] and token["text"].isalnum()
    ]

    def stream(server):
        with server.stream("the fox", stop=drafted[:1], **options) as events:
            return [
                {
                    "id": event["token"]["id"],
                    "logprob": event["token"]["logprob"],
                    "details": event["details"],
                }
                for event in events
            ]

    stopped = stream(server)
    assert stopped == stream(baseline)
    assert stopped[-1]["details"]["finish_reason"] == "stop_sequence"


def test_the_draft_history_is_isolated_by_cache_salt_and_adapter(server, adapter):
    """An adapter with zero weights has the base model's output, but must not get its drafts."""
    options = {"seed": 99, "temperature": 2}
    expected, _ = chat(server, cache_salt="one", **options)
    for model, salt in [(None, "two"), (None, None), (adapter(strength=0), "one")]:
        choices, accepted = chat(server, model, cache_salt=salt, **options)
        assert choices[0]["message"] == expected[0]["message"] and accepted < 5
    assert chat(server, cache_salt="one", **options).num_accepted > 30


def test_tokens_that_a_grammar_forces_are_drafted(server, baseline):
    """Each byte of these keys is a token."""
    choices, accepted = chat(server, cache_salt="forced", **WITH_SCHEMA)
    assert choices == chat(baseline, **WITH_SCHEMA).choices and accepted >= 18
    assert list(json.loads(choices[0]["message"]["content"])) == SCHEMA["required"]


def test_drafting_does_not_exhaust_a_grammar_with_a_long_forced_string(server, baseline):
    options = {"guided_regex": "(the ){250000}", "max_tokens": 30}
    assert chat(server, **options).choices == chat(baseline, **options).choices


def test_predicted_outputs_are_used_as_drafts(server, baseline):
    # Digits merge with no other token, so the prediction is tokenized as the output was generated.
    digits = {"logit_bias": {str(16 + digit): 100 for digit in range(10)}, "logprobs": False}
    expected = baseline.chat(QUESTION, **SEEDED | digits)["choices"][0]["message"]["content"]
    edited = expected[:30] + "xx" + expected[31:]
    for salt, content in enumerate(
        [edited, [{"type": "text", "text": character} for character in edited]]
    ):
        response = server.openai.chat.completions.create(
            model="",
            messages=QUESTION,
            prediction={"type": "content", "content": content},
            extra_body=SEEDED | digits | {"cache_salt": f"predicted {salt}"},
        )
        assert response.choices[0].message.content == expected
        details = response.usage.completion_tokens_details
        assert details.accepted_prediction_tokens > 40 > details.rejected_prediction_tokens > 0
    for wrong in ({"type": "content", "content": 3}, {"type": "other", "content": ""}):
        with pytest.raises(openai.BadRequestError, match="prediction"):
            server.openai.chat.completions.create(model="", messages=QUESTION, prediction=wrong)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [{}, {"LORABAY_KERNELS": "reference", "LORABAY_STEPS_IN_FLIGHT": "2"}],
    ids=["rust kernels", "two steps in flight"],
)
def test_preemption_and_a_shard_crash_do_not_change_the_output(launch, llama, baseline, env):
    """Three requests need three blocks each, and the KV cache has six."""
    server = launch(llama, "--max-batch-total-tokens", 384, env=env)
    options = {"max_new_tokens": 180, "do_sample": True, "repetition_penalty": 1.2}

    def stream_ids(server, seed, kill_shard=False):
        with server.stream("the fox", seed=seed, **options) as events:
            first_events = [next(events) for _ in range(20)]
            if kill_shard:
                server.shard().kill()
            return [event["token"]["id"] for event in (*first_events, *events)]

    expected = [stream_ids(baseline, seed) for seed in range(3)]
    assert [stream_ids(server, seed) for seed in range(3)] == expected
    assert concurrently(lambda seed: stream_ids(server, seed), range(3)) == expected
    assert server.metric(ACCEPTED) > 300
    assert (
        concurrently(lambda seed: stream_ids(server, seed, kill_shard=seed == 0), range(3))
        == expected
    )
