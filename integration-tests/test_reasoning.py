"""Reasoning parsers, on a model whose output each test scripts."""

import openai
import pytest

from harness.parrot import split_into_tokens
from harness.templates import template, template_case
from harness.weather import HERMES_CALL, QUESTION, ROME_CALLS, TAGS, TOOLS, ask, script

pytest_plugins = ["harness.parrot"]

GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Rome<|"|>}<tool_call|>'
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n"
XML_CALL += "</function>\n</tool_call>"


@pytest.fixture
def server(parrot_server):
    return parrot_server


@pytest.mark.parametrize("special", [TAGS, []], ids=["one token", "several tokens"])
@pytest.mark.parametrize(("name", "opening"), [("qwen3", "<think>\n"), ("deepseek_r1_distill", "")])
def test_grammars_tool_calls_and_stop_strings_apply_only_after_the_reasoning(
    client, parrot, name, opening, special
):
    reasoning = "Is it STOP, {or} <tool_call>?"

    def with_content(answer):
        return script(parrot, f"{opening}{reasoning}\n</think>\n\n{answer}", name, special)

    unconstrained = with_content("Sunny. STOP here")
    assert ask(client, unconstrained) == (reasoning, "Sunny. STOP here", [])
    assert ask(client, unconstrained, stop="STOP") == (reasoning, "Sunny. ", [])
    assert ask(client, unconstrained, stop="</think>") == (reasoning, "", [])
    assert ask(client, unconstrained, tools=TOOLS) == (reasoning, "Sunny. STOP here", [])
    choice = {"extra_body": {"guided_choice": ["Sunny. STOP"]}}
    assert ask(client, unconstrained, **choice) == (reasoning, "Sunny. STOP", [])
    json_object = {"response_format": {"type": "json_object"}}
    assert ask(client, with_content('{"a": 1}'), **json_object) == (reasoning, '{"a": 1}', [])
    calling = with_content(HERMES_CALL)
    for overrides in ({}, {"tool_choice": "required"}, json_object):
        assert ask(client, calling, tools=TOOLS, **overrides) == (reasoning, "", ROME_CALLS)


def test_the_chat_template_decides_whether_reasoning_is_parsed(client, parrot):
    text = "<think>Hm</think>Yes"
    assert ask(client, script(parrot, text, "qwen2_5", [])) == ("", text, [])
    assert ask(client, script(parrot, text, special=[]), reasoning_effort="none") == ("", text, [])
    assert ask(client, script(parrot, "So " + text, special=[])) == ("", "So " + text, [])
    assert ask(client, script(parrot, HERMES_CALL), tools=TOOLS) == ("", "", ROME_CALLS)
    assert ask(client, script(parrot, "7"), extra_body={"guided_regex": r"\d"}) == ("", "7", [])
    mistral = script(parrot, "[THINK]Hm[/THINK]Yes", "mistral_medium_3_5")
    assert ask(client, mistral) == ("Hm", "Yes", [])
    gemma = script(parrot, "<|channel>thought\nHm\n<channel|>Yes", "gemma4")
    assert ask(client, gemma, reasoning_effort="low") == ("Hm", "Yes", [])
    prefilled = [*QUESTION, {"role": "assistant", "content": "<think>Well"}]
    continued = {"messages": prefilled, "extra_body": {"continue_final_message": True}}
    assert ask(client, script(parrot, ", hm</think>Yes"), **continued) == (", hm", "Yes", [])


def test_reasoning_tags_do_not_restrict_what_a_grammar_allows(client, parrot):
    lark = {"guided_grammar": 'start: "<" NAME ">"\nNAME: "table" | "div"'}
    table = parrot.script(["<", "table", ">"], template("qwen3"))
    assert ask(client, table, extra_body=lark) == ("", "<table>", [])
    lines = parrot.script(["<think>", "Hm", "</think>", "\n\n", "\n", "7"], template("qwen3"))
    assert ask(client, lines, extra_body={"guided_regex": r"\n\d"}) == ("Hm", "\n7", [])


def test_thinking_token_budget_is_rejected_only_for_reasoning_models(client, parrot):
    budget = {"extra_body": {"thinking_token_budget": 0}}
    assert ask(client, script(parrot, "Yes", "qwen2_5"), **budget).content == "Yes"
    with pytest.raises(openai.BadRequestError, match="thinking_token_budget"):
        ask(client, script(parrot, "Yes"), **budget)


def test_reasoning_tokens_are_counted_even_if_truncated_or_excluded(server, parrot):
    request = parrot.script(["<th", "ink>", "Hm", "</think>", "Yes"], template("qwen3"))

    def message_and_usage(**overrides):
        response = server.chat(QUESTION, **request | overrides)
        return response["choices"][0]["message"], response["usage"]["completion_tokens_details"]

    role = {"role": "assistant"}
    assert message_and_usage(n=2) == (
        role | {"content": "Yes", "reasoning": "Hm"},
        {"reasoning_tokens": 8},
    )
    assert message_and_usage(include_reasoning=False) == (
        role | {"content": "Yes"},
        {"reasoning_tokens": 4},
    )
    truncated = (role | {"content": None, "reasoning": "Hm"}, {"reasoning_tokens": 3})
    assert message_and_usage(max_tokens=3) == truncated


@pytest.mark.parametrize(
    ("name", "reasoning", "call"),
    [
        template_case("qwen3_5_think", "Hm\n</think>\n\n", XML_CALL),
        template_case("gemma4_v10", "<|channel>thought\nHm\n<channel|>", GEMMA_CALL),
        template_case(
            "ministral_3_like", "[THINK]Hm[/THINK]", '[TOOL_CALLS]weather[ARGS]{"city": "Rome"}'
        ),
        template_case("smollm3", "<think>\nHm\n</think>\n", HERMES_CALL),
        template_case("olmo3_think", "Hm</think>\n\n", HERMES_CALL),
    ],
)
def test_each_family_parses_reasoning_followed_by_tool_calls_or_content(
    client, parrot, name, reasoning, call
):
    effort = {"reasoning_effort": "high"}
    calling = script(parrot, reasoning + call, name) | effort | {"tools": TOOLS}
    for choice in ("auto", "required"):
        assert ask(client, calling, tool_choice=choice) == ("Hm", "", ROME_CALLS)
    tokens = [*split_into_tokens(reasoning, TAGS), '{"a": 1}', " or so"]
    answering = parrot.script(tokens, template(name), TAGS) | effort
    assert ask(client, answering) == ("Hm", '{"a": 1} or so', [])
    assert ask(client, answering, response_format={"type": "json_object"}) == ("Hm", '{"a": 1}', [])


def test_gemma_reasoning_after_a_tool_result_follows_the_prompt(client, parrot):
    call = {"id": "1", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, result]
    opened = script(parrot, "Hm<channel|>Yes", "gemma4_v10")
    assert ask(client, opened, messages=messages, reasoning_effort="low") == ("Hm", "Yes", [])
    empty = script(parrot, "<|channel>thought\n<channel|>Yes", "gemma4_v10")
    assert ask(client, empty, messages=messages, tools=TOOLS) == ("", "Yes", [])


def test_a_tool_call_at_the_end_of_unclosed_reasoning_is_parsed(client, parrot):
    request = script(parrot, "<think>\nHm\n" + HERMES_CALL) | {"tools": TOOLS}
    assert ask(client, request) == ("Hm", "", ROME_CALLS)
    [choice] = client.chat.completions.create(messages=QUESTION, **request).choices
    assert choice.finish_reason == "tool_calls"
