"""The harmony format of gpt-oss, on a model whose output each test scripts."""

import openai
import pytest

from harness.templates import template
from harness.weather import QUESTION, ROME_CALLS, TOOLS, ask, script

pytest_plugins = ["harness.parrot"]

HARMONY_TAGS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
HARMONY_TAGS += ["<|call|>", "<|return|>"]
ANALYSIS = "<|channel|>analysis<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>"
FINAL = "<|channel|>final<|message|>"
NEXT_MESSAGE = "<|end|><|start|>assistant"


@pytest.fixture
def server(parrot_server):
    return parrot_server


def harmony_script(parrot, *messages, end="<|return|>"):
    """Scripts harmony messages, followed by text that must never be generated."""
    return script(parrot, NEXT_MESSAGE.join(messages) + end + "too far", "gptoss", HARMONY_TAGS)


def test_harmony_channels_separate_reasoning_from_content(server, client, parrot):
    reasoning = "Is <|end|> a STOP?"
    request = harmony_script(parrot, ANALYSIS + reasoning, FINAL + '{"a": 1} STOP here')
    for overrides in ({}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}):
        assert ask(client, request, **overrides) == (reasoning, '{"a": 1} STOP here', [])
        assert ask(client, request, stop="STOP", **overrides) == (reasoning, '{"a": 1} ', [])
    # The grammar rules out the preamble, and ends the response after the JSON object.
    tokens = [
        ANALYSIS + reasoning + NEXT_MESSAGE,
        PREAMBLE,
        FINAL + '{"a": "' + NEXT_MESSAGE + '"}',
        " or so",
    ]
    request = parrot.script(tokens, template("gptoss"))
    for overrides in ({}, {"tools": TOOLS}):
        response = ask(client, request, response_format={"type": "json_object"}, **overrides)
        assert response == (reasoning, '{"a": "' + NEXT_MESSAGE + '"}', [])
    several = harmony_script(parrot, ANALYSIS + "A", PREAMBLE + "B", ANALYSIS + "C", FINAL + "D")
    assert ask(client, several) == ask(client, several, tools=TOOLS) == ("A\nC", "B\nD", [])
    typed = harmony_script(parrot, "<|channel|>final <|constrain|>json<|message|>7")
    assert ask(client, typed, extra_body={"guided_regex": r"\d"}) == ("", "7", [])

    prefilled = [*QUESTION, {"role": "assistant", "content": "It is"}]
    continued = {"messages": prefilled, "extra_body": {"continue_final_message": True}}
    for overrides in ({}, {"tools": TOOLS}):
        assert ask(client, harmony_script(parrot, " to=be"), **continued, **overrides) == (
            "",
            " to=be",
            [],
        )

    tokens = ["<|channel|>", "analysis", "<|message|>", "Hm", "<|end|>", "<|start|>", "assistant"]
    counted = parrot.script([*tokens, FINAL, "Yes"], template("gptoss"), HARMONY_TAGS)
    for limit, content, count in [(5, None, 5), (8, "", 6), (20, "Yes", 6)]:
        response = server.chat(QUESTION, **counted | {"max_tokens": limit})
        message = {"role": "assistant", "content": content, "reasoning": "Hm"}
        assert response["choices"][0]["message"] == message
        assert response["usage"]["completion_tokens_details"] == {"reasoning_tokens": count}
    with pytest.raises(openai.BadRequestError, match="low, medium or high"):
        ask(client, counted, reasoning_effort="none")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        "<|channel|>analysis to=functions.weather code",
        " to=functions.weather<|channel|>commentary json",
    ],
)
def test_a_harmony_message_with_a_recipient_is_a_tool_call(client, parrot, header):
    call = header + '<|message|>{"city": "Rome"}'
    request = harmony_script(parrot, ANALYSIS + "Hm", call, end="<|call|>") | {"tools": TOOLS}
    named = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    for overrides in (
        {},
        {"tool_choice": "required"},
        named,
        {"response_format": {"type": "json_object"}},
    ):
        assert ask(client, request, **overrides) == ("Hm", "", ROME_CALLS)
    [choice] = client.chat.completions.create(messages=QUESTION, **request).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)


def test_a_harmony_preamble_is_content_and_tool_choice_restricts_the_channel(client, parrot):
    call = '<|channel|>commentary to=functions.weather<|message|>{"city": "Rome"}'
    request = harmony_script(
        parrot, ANALYSIS + "Hm", PREAMBLE + "I will look.", call, end="<|call|>"
    )
    assert ask(client, request, tools=TOOLS) == ("Hm", "I will look.", ROME_CALLS)
    for choice, tokens, expected in [
        ("none", [call, FINAL + "Yes"], ("", "Yes", [])),
        ("required", [FINAL + "Yes", call], ("", "", ROME_CALLS)),
        ("auto", [call.replace("weather", "other"), FINAL + "Yes"], ("", "Yes", [])),
    ]:
        request = parrot.script(tokens, template("gptoss"))
        # The first token has the highest logit, so only the grammar can rule it out.
        assert ask(client, request, tools=TOOLS, tool_choice=choice, max_tokens=1) == expected
