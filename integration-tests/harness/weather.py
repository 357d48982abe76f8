"""A chat about the weather with two tools, and scripts for the parrot's replies to it."""

from harness.parrot import pieces
from harness.templates import template

QUESTION = [{"role": "user", "content": "Weather?"}]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|im_end|>"]
TAGS += ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"]
TAGS += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_call|>"]
PLACE = {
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
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "weather_now"}},
]
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'


def script(parrot, text, name="qwen3", special=TAGS):
    return parrot.script(pieces(text, special), template(name), special)
