"""Drafts save steps and change no output. A seeded request that is sent again can be foreseen."""

import json

import openai
import pytest

from harness.server import concurrently

DRAFTED, ACCEPTED = "lorabay_draft_tokens_total", "lorabay_accepted_draft_tokens_total"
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
FORMATTED = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
}


@pytest.fixture(scope="module")
def plain(start, llama):
    with start(llama, "--speculative-tokens", 0) as server:
        yield server


def ask(server, model=None, **options):
    """The choices, and the guesses that were right."""
    before = server.metric(ACCEPTED)
    choices = server.chat(QUESTION, model, **SEEDED | options)["choices"]
    return choices, server.metric(ACCEPTED) - before


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "top_logprobs": 2},
        {"top_p": 0.8, "repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 1},
        {"ignore_eos": False, "min_tokens": 30, "logit_bias": {"0": 9}},
        {"n": 2},
        {"guided_regex": "([a-z]{3} ){12}"},
        FORMATTED,
    ],
    ids=str,
)
def test_an_adapters_earlier_output_saves_steps_and_changes_nothing(
    server, plain, adapter, options
):
    folder = adapter(seed=len(str(options)))
    expected, _ = ask(plain, folder, **options)
    (first, _), (second, accepted) = (ask(server, folder, **options) for _ in range(2))
    assert first == second == expected
    assert accepted > len(expected[0]["logprobs"]["content"]) / 2
    assert plain.metric(DRAFTED) == plain.metric("lorabay_draft_history_bytes") == 0
    assert server.metric("lorabay_draft_history_bytes") > 0


def test_a_stream_stops_within_a_draft(server, plain):
    options = {"max_new_tokens": 60, "do_sample": True, "seed": 11}
    whole = [server.try_generate("the fox", **options).json()["details"] for _ in range(2)][1]
    assert whole["skipped_tokens"] == sum(token["skipped"] for token in whole["tokens"]) > 30
    drafted = [t["text"] for t in whole["tokens"][20:] if t["skipped"] and t["text"].isalnum()]

    def events(server):
        with server.stream("the fox", stop=drafted[:1], **options) as events:
            return [(e["token"]["id"], e["token"]["logprob"], e["details"]) for e in events]

    assert (stopped := events(server)) == events(plain)
    assert stopped[-1][2]["finish_reason"] == "stop_sequence"


def test_no_other_salt_or_adapter_gains_from_an_output(server, adapter):
    """Without any change to the base model, an adapter writes the same."""
    options = {"seed": 99, "temperature": 2}
    expected, _ = ask(server, cache_salt="one", **options)
    for model, salt in [(None, "two"), (None, None), (adapter(strength=0), "one")]:
        choices, accepted = ask(server, model, cache_salt=salt, **options)
        assert choices[0]["message"] == expected[0]["message"] and accepted < 5
    assert ask(server, cache_salt="one", **options)[1] > 30


def test_what_a_grammar_forces_takes_no_steps_of_its_own(server, plain):
    """Each byte of these keys is a token."""
    choices, accepted = ask(server, cache_salt="forced", **FORMATTED)
    assert choices == ask(plain, **FORMATTED)[0] and accepted >= 18
    assert list(json.loads(choices[0]["message"]["content"])) == SCHEMA["required"]


def test_looking_ahead_does_not_exhaust_a_grammar_that_forces_much(server, plain):
    options = {"guided_regex": "(the ){250000}", "max_tokens": 30}
    assert ask(server, **options)[0] == ask(plain, **options)[0]


def test_a_prediction_is_honoured(server, plain):
    # Each of these is a token that joins no other, so the text tokenises as it was written.
    digits = {"logit_bias": {str(16 + digit): 100 for digit in range(10)}, "logprobs": False}
    expected = plain.chat(QUESTION, **SEEDED | digits)["choices"][0]["message"]["content"]
    edited = expected[:30] + "xx" + expected[31:]
    for salt, content in enumerate([edited, [{"type": "text", "text": t} for t in edited]]):
        reply = server.openai.chat.completions.create(
            model="",
            messages=QUESTION,
            prediction={"type": "content", "content": content},
            extra_body=SEEDED | digits | {"cache_salt": f"predicted {salt}"},
        )
        assert reply.choices[0].message.content == expected
        details = reply.usage.completion_tokens_details
        assert details.accepted_prediction_tokens > 40 > details.rejected_prediction_tokens > 0
    for wrong in ({"type": "content", "content": 3}, {"type": "other", "content": ""}):
        with pytest.raises(openai.BadRequestError, match="prediction"):
            server.openai.chat.completions.create(model="", messages=QUESTION, prediction=wrong)


@pytest.mark.parametrize(
    "env",
    [{}, {"LORABAY_KERNELS": "reference", "LORABAY_STEPS_IN_FLIGHT": "2"}],
    ids=["rust", "as a GPU steps"],
)
def test_preemption_and_a_shards_death_change_nothing(launch, llama, plain, env):
    """Three requests of three blocks each share six."""
    server = launch(llama, "--max-batch-total-tokens", 384, env=env)
    options = {"max_new_tokens": 180, "do_sample": True, "repetition_penalty": 1.2}

    def ids(server, seed, is_deadly=False):
        with server.stream("the fox", seed=seed, **options) as events:
            start = [next(events) for _ in range(20)]
            if is_deadly:
                server.shard().kill()
            return [event["token"]["id"] for event in (*start, *events)]

    expected = [ids(plain, seed) for seed in range(3)]
    assert [ids(server, seed) for seed in range(3)] == expected
    assert concurrently(lambda seed: ids(server, seed), range(3)) == expected
    assert server.metric(ACCEPTED) > 300
    assert concurrently(lambda seed: ids(server, seed, seed == 0), range(3)) == expected
