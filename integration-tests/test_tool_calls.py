"""Tool call parsers and their grammars, on a model whose output each test scripts."""

import json

import jsonschema
import openai
import pytest

from harness.models import tiny_tokenizer
from harness.parrot import split_into_tokens
from harness.templates import template, template_case
from harness.weather import HERMES_CALL, QUESTION, ROME_CALLS, TOOLS, ask, script

pytest_plugins = ["harness.parrot"]

CALLS = [
    ("weather", {"city": '中 "x"\n}', "zip": "123", "days": [1, 2], "warm": True, "unit": "C"}),
    ("weather_now", {}),
]


@pytest.fixture
def server(parrot_server):
    return parrot_server


def test_legacy_function_call_and_an_empty_final_message_reach_the_prompt(server, parrot):
    def prompt(name, *messages, **overrides):
        model = script(parrot, "x", name)["model"]
        tokens = server.post("/tokenize", model=model, messages=messages, **overrides).json()[
            "tokens"
        ]
        return server.post("/detokenize", model=model, tokens=tokens).json()["prompt"]

    call = {"name": "weather", "arguments": '{"city": "Rome"}'}
    assert HERMES_CALL in prompt("qwen2_5", *QUESTION, {"role": "assistant", "function_call": call})
    system = {"role": "system", "content": "Rule"}
    empty = {"role": "assistant", "content": ""}
    continued = prompt("gemma", system, *QUESTION, empty, continue_final_message=True)
    assert continued.endswith("Weather?<end_of_turn>\n<start_of_turn>model")


@pytest.mark.parametrize(
    ("name", "trigger", "count"),
    [
        ("qwen2_5", "<tool_call>", 2),
        ("qwen3_coder", "<tool_call>", 2),
        ("qwen3_5_nothink", "<tool_call>", 2),
        template_case("granite4", "<tool_call>", 2),
        ("gemma4_v10", "<|tool_call>", 2),
        ("gptoss", " to=functions.", 1),
        ("mistral_v3_like", "[TOOL_CALLS]", 2),
        ("mistral_medium_3_5", "[TOOL_CALLS]", 2),
        ("olmo3_instruct", "<function_calls>", 2),
        ("llama3_1", '{"name"', 1),
    ],
)
def test_tool_calls_in_each_templates_format_are_parsed_and_can_be_sent_back(
    client, parrot, name, trigger, count
):
    calls = [
        {"id": "abcDEF123", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in CALLS[:count]
    ]
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<eos>"
    messages = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
    text = tokenizer.apply_chat_template(messages, chat_template=template(name), tokenize=False)
    text = text[text.index(trigger) :]
    for end in (
        "<|im_end|>",
        "<|eot_id|>",
        "<eos>",
        "</s>",
        "<|end_of_text|>",
        "<|tool_response>",
        "<|call|>",
    ):
        text = text.partition(end)[0]
    request = script(parrot, text, name) | {"tools": TOOLS}
    for choice in ("auto", "required"):
        assert ask(client, request, tool_choice=choice) == ("", "", CALLS[:count])
    plain = script(
        parrot,
        ("<|channel|>final<|message|>" if name == "gptoss" else "") + "No {call} [here]",
        name,
    )
    parsed = ask(client, plain, tools=TOOLS)
    assert (parsed.content, parsed.tool_calls) == ("No {call} [here]", [])

    message = client.chat.completions.create(messages=QUESTION, **request).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls
    ]
    assert ask(client, request, messages=[*QUESTION, message, *results]).tool_calls == CALLS[:count]


@pytest.mark.parametrize("tag", ["<|python_tag|>", ""])
def test_llama_tool_calls_may_have_a_type_field_and_a_python_tag(client, parrot, tag):
    text = tag + '{"type": "function", "name": "weather", "parameters": {"city": "Rome"}}'
    assert ask(client, script(parrot, text, "llama3_1"), tools=TOOLS) == ("", "", ROME_CALLS)


@pytest.mark.real_model
def test_granite_tool_call_lists_and_response_tags_are_parsed(client, parrot):
    text = 'So<|tool_call|>[{"name": "weather", "arguments": {"city": "Rome"}}]'
    assert ask(client, script(parrot, text, "granite3_3"), tools=TOOLS) == ("", "So", ROME_CALLS)
    thinking = script(parrot, "<think>Hm</think><response>1 </ 2</response>", "granite3_3", [])
    assert ask(client, thinking, reasoning_effort="low") == ("Hm", "1 </ 2", [])
    granite_3_2 = "Here is my thought process:\nHm\n\nHere is my response:\n\nYes"
    request = parrot.script(
        split_into_tokens(granite_3_2), "{{ messages }} Write 'Here is my response:' first."
    )
    assert ask(client, request) == ("Hm", "Yes", [])


def test_gemma_tool_arguments_may_be_nested_and_have_any_keys(client, parrot):
    node = {"name": {"type": "string"}, "kids": {"type": "array", "items": {"$ref": "#/$defs/n"}}}
    properties = {"tree": {"$ref": "#/$defs/n"}, "Free": {"type": "object"}}
    schema = {"properties": properties, "$defs": {"n": {"type": "object", "properties": node}}}
    text = "Free:{a b:[-1.5,null,{}],中:'x\\,y:}'},tree:{kids:[{kids:[],name:''}],name:'<|\"'}"
    text = "<|tool_call>call:f{" + text.replace("'", '<|"|>') + "}<tool_call|>"
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    tree = {"kids": [{"kids": [], "name": ""}], "name": '<|"'}
    arguments = {"Free": {"a b": [-1.5, None, {}], "中": "x\\,y:}"}, "tree": tree}
    assert ask(client, script(parrot, text, "gemma4"), tools=tools).tool_calls == [("f", arguments)]


@pytest.mark.parametrize("name", ["qwen3_coder", "olmo3_instruct", "gemma4"])
def test_sampled_tool_calls_in_non_json_formats_match_their_schema(client, parrot, name):
    short = {"type": "string", "minLength": 1, "maxLength": 3}
    pair = {"a:b": {"type": ["string", "null"], "enum": ["x", None, 1]}, "c": short}
    pair = {"type": "object", "properties": pair, "required": ["c"], "additionalProperties": False}
    properties = {
        "text": short,
        "maybe": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "count": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 9}, {"type": "null"}]},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        "flag": {"type": "boolean"},
        "pairs": {"type": "array", "items": pair, "minItems": 1, "maxItems": 1},
    }
    schema = {"properties": properties, "required": ["text", "maybe", "count"]}
    schema |= {"$defs": {"unit": {"enum": ["1", "true"]}}, "additionalProperties": False}
    # These tags get a logit bias, as generating them character by character would be slow.
    tags = parrot.script(['<|"|>', "<|tool_call>", "<tool_call|>", "<channel|>"], template(name))
    choices = client.chat.completions.create(
        model=tags["model"],
        logit_bias=dict.fromkeys(tags["logit_bias"], 3),
        messages=QUESTION,
        tools=[{"function": {"name": "f", "parameters": schema, "strict": True}}],
        tool_choice={"type": "function", "function": {"name": "f"}},
        n=24,
        temperature=2,  # so that each optional key is sampled at least once
        seed=0,
    ).choices
    sampled = [json.loads(choice.message.tool_calls[0].function.arguments) for choice in choices]
    for arguments in sampled:
        jsonschema.validate(arguments, schema)
    assert {key for arguments in sampled for key in arguments} == set(properties)


@pytest.mark.parametrize(
    "extra",
    [
        {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
        {"type": "string", "format": "path"},
        {"type": "object", "propertyNames": {"type": "string"}},
        {"not": {"type": "null"}},
        {"type": "string", "pattern": "^(?!\\.)[a-z.]+$"},
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        {"type": "dict"},
    ],
    ids=str,
)
def test_an_unenforceable_schema_is_rejected_only_for_strict_tools(client, parrot, extra):
    city = {"type": "string"} if extra == {"type": "dict"} else {"const": "Oslo"}
    parameters = {"properties": {"city": city, "extra": extra}, "required": ["city"]}
    function = {"name": "weather", "parameters": parameters}
    tokens = ['<tool_call>\n{"name": "weather", "arguments": {"city": ', "5", '"Oslo"']
    request = parrot.script([*tokens, "}}\n</tool_call>"], template("qwen2_5"))
    # The grammar still rules out the number.
    assert ask(client, request, tools=[{"function": function}]).tool_calls == [
        ("weather", {"city": "Oslo"})
    ]
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        ask(client, request, tools=[{"function": function | {"strict": True}}])


@pytest.mark.real_model
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("flag", [{"type": "boolean"}, {"type": "boolean", "enum": ["true"]}])
def test_an_optional_tool_argument_may_follow_a_required_one(client, parrot, choice, flag):
    schema = {"properties": {"dry_run": flag, "path": {"type": "string"}}, "required": ["path"]}
    arguments = {"path": "/home/amy", "dry_run": True}
    call = json.dumps({"name": "rm", "arguments": arguments})
    request = script(parrot, f"<tool_call>\n{call}\n</tool_call>", "granite4")
    tools = [{"type": "function", "function": {"name": "rm", "parameters": schema}}]
    assert ask(client, request, tools=tools, tool_choice=choice).tool_calls == [("rm", arguments)]


def test_content_may_follow_a_tool_call(client, parrot):
    request = script(parrot, HERMES_CALL + "Done.", "qwen2_5")
    assert ask(client, request, tools=TOOLS) == ("", "Done.", ROME_CALLS)
