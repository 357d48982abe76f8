"""A chat about the weather with two tools, and helpers that script and parse its responses."""

import json
from typing import NamedTuple

from harness.parrot import split_into_tokens
from harness.templates import template

QUESTION = [{"role": "user", "content": "Weather?"}]
# The tags that mark reasoning and tool calls in the supported families.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|im_end|>"]
TAGS += ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"]
TAGS += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_call|>"]
WEATHER_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}},
        "warm": {"type": "boolean"},
        "unit": {"enum": ["C", "F"]},
    },
    "required": ["city"],
    "$defs": {"day": {"type": "integer"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER_PARAMETERS}},
    {"type": "function", "function": {"name": "weather_now"}},
]
# One tool call, as the model writes it in the Hermes format and as `ask` returns it.
HERMES_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
ROME_CALLS = [("weather", {"city": "Rome"})]


class Parsed(NamedTuple):
    """The parts into which the server's output parser splits a response."""

    reasoning: str
    content: str
    tool_calls: list[tuple[str, dict]]  # the name and the arguments of each


def script(parrot, text, template_name="qwen3", special=TAGS):
    """Returns the request fields that make the parrot generate `text` under a chat template."""
    return parrot.script(split_into_tokens(text, special), template(template_name), special)


def ask(client, request, **overrides):
    """Sends a chat with and without streaming, checks that both agree, and returns `Parsed`."""
    request = {"messages": QUESTION} | request | overrides
    [choice] = client.chat.completions.create(**request).choices
    chunks = client.chat.completions.create(stream=True, **request)
    streamed = _accumulate([chunk.choices[0].delta for chunk in chunks])
    assert streamed == _accumulate([choice.message])
    return streamed


def _accumulate(deltas):
    calls = []
    for delta in deltas:
        for call in delta.tool_calls or []:
            if call.function.name:
                calls.append({"name": call.function.name, "arguments": ""})
            calls[-1]["arguments"] += call.function.arguments
    return Parsed(
        reasoning="".join(getattr(delta, "reasoning", "") for delta in deltas),
        content="".join(delta.content or "" for delta in deltas),
        tool_calls=[(call["name"], json.loads(call["arguments"])) for call in calls],
    )
