"""Thoughts, tool calls and stop strings, on a model that says what each test scripts."""

import json

import jsonschema
import openai
import pytest

from harness.models import tiny_tokenizer
from harness.parrot import Parrot, byte_fallback_tokenizer, pieces
from harness.templates import template
from harness.weather import HERMES, QUESTION, TAGS, TOOLS, script

HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
HARMONY += ["<|call|>", "<|return|>"]
CALLS = [
    ("weather", {"city": '中 "x"\n}', "zip": "123", "days": [1, 2], "warm": True, "unit": "C"}),
    ("weather_now", {}),
]
ANALYSIS, PREAMBLE, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
NEXT = "<|end|><|start|>assistant"
ROME = [("weather", {"city": "Rome"})]


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return Parrot(tmp_path_factory.mktemp("parrot"))


@pytest.fixture(scope="module")
def server(start, parrot):
    with start(parrot.model) as server:
        yield server


def ask(client, request, **more):
    """The thought, the answer and the calls of a reply, which a stream must add up to."""
    request = {"messages": QUESTION} | request | more
    [whole] = client.chat.completions.create(**request).choices
    chunks = client.chat.completions.create(stream=True, **request)
    deltas = [chunk.choices[0].delta for chunk in chunks]

    def summary(parts):
        calls = []
        for call in (call.function for part in parts for call in part.tool_calls or []):
            calls += [[call.name, ""]] if call.name else []
            calls[-1][1] += call.arguments
        thought = "".join(getattr(part, "reasoning", "") for part in parts)
        text = "".join(part.content or "" for part in parts)
        return thought, text, [(name, json.loads(arguments)) for name, arguments in calls]

    assert summary(deltas) == summary([whole.message])
    return summary(deltas)


@pytest.mark.parametrize("special", [TAGS, []], ids=["one token", "several tokens"])
@pytest.mark.parametrize(("name", "opening"), [("qwen3", "<think>\n"), ("deepseek_r1_distill", "")])
def test_grammars_calls_and_stops_apply_after_the_thought(client, parrot, name, opening, special):
    thought = "Is it STOP, {or} <tool_call>?"

    def say(answer):
        return script(parrot, f"{opening}{thought}\n</think>\n\n{answer}", name, special)

    free = say("Sunny. STOP here")
    assert ask(client, free) == (thought, "Sunny. STOP here", [])
    assert ask(client, free, stop="STOP") == (thought, "Sunny. ", [])
    assert ask(client, free, stop="</think>") == (thought, "", [])
    assert ask(client, free, tools=TOOLS) == (thought, "Sunny. STOP here", [])
    choice = {"extra_body": {"guided_choice": ["Sunny. STOP"]}}
    assert ask(client, free, **choice) == (thought, "Sunny. STOP", [])
    json_object = {"response_format": {"type": "json_object"}}
    assert ask(client, say('{"a": 1}'), **json_object) == (thought, '{"a": 1}', [])
    calling = say(HERMES)
    for more in ({}, {"tool_choice": "required"}, json_object):
        assert ask(client, calling, tools=TOOLS, **more) == (thought, "", ROME)


def test_the_template_decides_whether_there_is_a_thought(client, parrot):
    text = "<think>Hm</think>Yes"
    assert ask(client, script(parrot, text, "qwen2_5", [])) == ("", text, [])
    assert ask(client, script(parrot, text, special=[]), reasoning_effort="none") == ("", text, [])
    assert ask(client, script(parrot, "So " + text, special=[])) == ("", "So " + text, [])
    assert ask(client, script(parrot, HERMES), tools=TOOLS) == ("", "", ROME)
    assert ask(client, script(parrot, "7"), extra_body={"guided_regex": r"\d"}) == ("", "7", [])
    mistral = script(parrot, "[THINK]Hm[/THINK]Yes", "mistral_medium_3_5")
    assert ask(client, mistral) == ("Hm", "Yes", [])
    gemma = script(parrot, "<|channel>thought\nHm\n<channel|>Yes", "gemma4")
    assert ask(client, gemma, reasoning_effort="low") == ("Hm", "Yes", [])
    begun = [*QUESTION, {"role": "assistant", "content": "<think>Well"}]
    continued = {"messages": begun, "extra_body": {"continue_final_message": True}}
    assert ask(client, script(parrot, ", hm</think>Yes"), **continued) == (", hm", "Yes", [])


def test_a_thought_takes_nothing_from_what_a_grammar_allows(client, parrot):
    lark = {"guided_grammar": 'start: "<" NAME ">"\nNAME: "table" | "div"'}
    table = parrot.script(["<", "table", ">"], template("qwen3"))
    assert ask(client, table, extra_body=lark) == ("", "<table>", [])
    lines = parrot.script(["<think>", "Hm", "</think>", "\n\n", "\n", "7"], template("qwen3"))
    assert ask(client, lines, extra_body={"guided_regex": r"\n\d"}) == ("Hm", "\n7", [])


def test_a_budget_for_thinking_is_refused_only_where_there_is_a_thought(client, parrot):
    budget = {"extra_body": {"thinking_token_budget": 0}}
    assert ask(client, script(parrot, "Yes", "qwen2_5"), **budget)[1] == "Yes"
    with pytest.raises(openai.BadRequestError, match="thinking_token_budget"):
        ask(client, script(parrot, "Yes"), **budget)


def test_an_older_call_and_an_empty_message_to_continue_reach_the_prompt(server, parrot):
    def prompt(name, *messages, **more):
        model = script(parrot, "x", name)["model"]
        tokens = server.post("/tokenize", model=model, messages=messages, **more).json()["tokens"]
        return server.post("/detokenize", model=model, tokens=tokens).json()["prompt"]

    call = {"name": "weather", "arguments": '{"city": "Rome"}'}
    assert HERMES in prompt("qwen2_5", *QUESTION, {"role": "assistant", "function_call": call})
    system, empty = {"role": "system", "content": "Rule"}, {"role": "assistant", "content": ""}
    continued = prompt("gemma", system, *QUESTION, empty, continue_final_message=True)
    assert continued.endswith("Weather?<end_of_turn>\n<start_of_turn>model")


def test_a_thought_is_counted_and_may_be_cut_off_or_left_out(server, parrot):
    request = parrot.script(["<th", "ink>", "Hm", "</think>", "Yes"], template("qwen3"))

    def reply(**more):
        reply = server.chat(QUESTION, **request | more)
        return reply["choices"][0]["message"], reply["usage"]["completion_tokens_details"]

    role = {"role": "assistant"}
    assert reply(n=2) == (role | {"content": "Yes", "reasoning": "Hm"}, {"reasoning_tokens": 8})
    assert reply(include_reasoning=False) == (role | {"content": "Yes"}, {"reasoning_tokens": 4})
    cut = (role | {"content": None, "reasoning": "Hm"}, {"reasoning_tokens": 3})
    assert reply(max_tokens=3) == cut


@pytest.mark.parametrize(
    ("name", "trigger", "count"),
    [
        ("qwen2_5", "<tool_call>", 2),
        ("qwen3_coder", "<tool_call>", 2),
        ("qwen3_5_nothink", "<tool_call>", 2),
        ("granite4", "<tool_call>", 2),
        ("gemma4_v10", "<|tool_call>", 2),
        ("gptoss", " to=functions.", 1),
        ("mistral_v3_like", "[TOOL_CALLS]", 2),
        ("mistral_medium_3_5", "[TOOL_CALLS]", 2),
        ("olmo3_instruct", "<function_calls>", 2),
        ("llama3_1", '{"name"', 1),
    ],
)
def test_calls_as_a_template_writes_them_are_read_and_can_be_sent_back(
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
    plain = script(parrot, (FINAL if name == "gptoss" else "") + "No {call} [here]", name)
    assert ask(client, plain, tools=TOOLS)[1:] == ("No {call} [here]", [])

    message = client.chat.completions.create(messages=QUESTION, **request).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in message.tool_calls]
    assert ask(client, request, messages=[*QUESTION, message, *results])[2] == CALLS[:count]


@pytest.mark.parametrize("tag", ["<|python_tag|>", ""])
def test_llamas_other_forms(client, parrot, tag):
    text = tag + '{"type": "function", "name": "weather", "parameters": {"city": "Rome"}}'
    assert ask(client, script(parrot, text, "llama3_1"), tools=TOOLS) == ("", "", ROME)


def test_granites_list_of_calls_and_its_tags_around_an_answer(client, parrot):
    text = 'So<|tool_call|>[{"name": "weather", "arguments": {"city": "Rome"}}]'
    assert ask(client, script(parrot, text, "granite3_3"), tools=TOOLS) == ("", "So", ROME)
    thinking = script(parrot, "<think>Hm</think><response>1 </ 2</response>", "granite3_3", [])
    assert ask(client, thinking, reasoning_effort="low") == ("Hm", "1 </ 2", [])
    older = "Here is my thought process:\nHm\n\nHere is my response:\n\nYes"
    request = parrot.script(pieces(older), "{{ messages }} Write 'Here is my response:' first.")
    assert ask(client, request) == ("Hm", "Yes", [])


GEMMA = '<|tool_call>call:weather{city:<|"|>Rome<|"|>}<tool_call|>'
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n"
XML += "</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "thought", "call"),
    [
        ("qwen3_5_think", "Hm\n</think>\n\n", XML),
        ("gemma4_v10", "<|channel>thought\nHm\n<channel|>", GEMMA),
        ("ministral_3_like", "[THINK]Hm[/THINK]", '[TOOL_CALLS]weather[ARGS]{"city": "Rome"}'),
        ("smollm3", "<think>\nHm\n</think>\n", HERMES),
        ("olmo3_think", "Hm</think>\n\n", HERMES),
    ],
    ids=["Qwen3.5", "Gemma 4", "Ministral 3", "SmolLM3", "OLMo 3"],
)
def test_each_family_thinks_and_then_calls_or_answers(client, parrot, name, thought, call):
    effort = {"reasoning_effort": "high"}
    calling = script(parrot, thought + call, name) | effort | {"tools": TOOLS}
    for choice in ("auto", "required"):
        assert ask(client, calling, tool_choice=choice) == ("Hm", "", ROME)
    answering = (
        parrot.script([*pieces(thought, TAGS), '{"a": 1}', " or so"], template(name), TAGS) | effort
    )
    assert ask(client, answering) == ("Hm", '{"a": 1} or so', [])
    assert ask(client, answering, response_format={"type": "json_object"}) == ("Hm", '{"a": 1}', [])


def test_gemmas_prompt_opens_or_closes_the_thought_after_a_result(client, parrot):
    call = {"id": "1", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, result]
    opened = script(parrot, "Hm<channel|>Yes", "gemma4_v10")
    assert ask(client, opened, messages=messages, reasoning_effort="low") == ("Hm", "Yes", [])
    empty = script(parrot, "<|channel>thought\n<channel|>Yes", "gemma4_v10")
    assert ask(client, empty, messages=messages, tools=TOOLS) == ("", "Yes", [])


def test_gemmas_arguments_may_nest_and_have_any_keys(client, parrot):
    node = {"name": {"type": "string"}, "kids": {"type": "array", "items": {"$ref": "#/$defs/n"}}}
    properties = {"tree": {"$ref": "#/$defs/n"}, "Free": {"type": "object"}}
    schema = {"properties": properties, "$defs": {"n": {"type": "object", "properties": node}}}
    text = "Free:{a b:[-1.5,null,{}],中:'x\\,y:}'},tree:{kids:[{kids:[],name:''}],name:'<|\"'}"
    text = "<|tool_call>call:f{" + text.replace("'", '<|"|>') + "}<tool_call|>"
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    tree = {"kids": [{"kids": [], "name": ""}], "name": '<|"'}
    arguments = {"Free": {"a b": [-1.5, None, {}], "中": "x\\,y:}"}, "tree": tree}
    assert ask(client, script(parrot, text, "gemma4"), tools=tools)[2] == [("f", arguments)]


def harmony(parrot, *messages, end="<|return|>"):
    return script(parrot, NEXT.join(messages) + end + "too far", "gptoss", HARMONY)


def test_channels_part_the_thought_from_the_answer(server, client, parrot):
    thought = "Is <|end|> a STOP?"
    request = harmony(parrot, ANALYSIS + thought, FINAL + '{"a": 1} STOP here')
    for more in ({}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}):
        assert ask(client, request, **more) == (thought, '{"a": 1} STOP here', [])
        assert ask(client, request, stop="STOP", **more) == (thought, '{"a": 1} ', [])
    # The grammar passes over the preamble, and ends the answer.
    tokens = [ANALYSIS + thought + NEXT, PREAMBLE, FINAL + '{"a": "' + NEXT + '"}', " or so"]
    request = parrot.script(tokens, template("gptoss"))
    for more in ({}, {"tools": TOOLS}):
        reply = ask(client, request, response_format={"type": "json_object"}, **more)
        assert reply == (thought, '{"a": "' + NEXT + '"}', [])
    several = harmony(parrot, ANALYSIS + "A", PREAMBLE + "B", ANALYSIS + "C", FINAL + "D")
    assert ask(client, several) == ask(client, several, tools=TOOLS) == ("A\nC", "B\nD", [])
    typed = harmony(parrot, "<|channel|>final <|constrain|>json<|message|>7")
    assert ask(client, typed, extra_body={"guided_regex": r"\d"}) == ("", "7", [])

    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    continued = {"messages": begun, "extra_body": {"continue_final_message": True}}
    for more in ({}, {"tools": TOOLS}):
        assert ask(client, harmony(parrot, " to=be"), **continued, **more) == ("", " to=be", [])

    tokens = ["<|channel|>", "analysis", "<|message|>", "Hm", "<|end|>", "<|start|>", "assistant"]
    counted = parrot.script([*tokens, FINAL, "Yes"], template("gptoss"), HARMONY)
    for limit, content, count in [(5, None, 5), (8, "", 6), (20, "Yes", 6)]:
        reply = server.chat(QUESTION, **counted | {"max_tokens": limit})
        message = {"role": "assistant", "content": content, "reasoning": "Hm"}
        assert reply["choices"][0]["message"] == message
        assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": count}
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
def test_a_message_with_a_recipient_is_a_call(client, parrot, header):
    call = header + '<|message|>{"city": "Rome"}'
    request = harmony(parrot, ANALYSIS + "Hm", call, end="<|call|>") | {"tools": TOOLS}
    named = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    for more in (
        {},
        {"tool_choice": "required"},
        named,
        {"response_format": {"type": "json_object"}},
    ):
        assert ask(client, request, **more) == ("Hm", "", ROME)
    [choice] = client.chat.completions.create(messages=QUESTION, **request).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)


def test_a_preamble_is_content_and_the_choice_of_tools_decides_the_channel(client, parrot):
    call = '<|channel|>commentary to=functions.weather<|message|>{"city": "Rome"}'
    request = harmony(parrot, ANALYSIS + "Hm", PREAMBLE + "I will look.", call, end="<|call|>")
    assert ask(client, request, tools=TOOLS) == ("Hm", "I will look.", ROME)
    for choice, tokens, expected in [
        ("none", [call, FINAL + "Yes"], ("", "Yes", [])),
        ("required", [FINAL + "Yes", call], ("", "", ROME)),
        ("auto", [call.replace("weather", "other"), FINAL + "Yes"], ("", "Yes", [])),
    ]:
        request = parrot.script(tokens, template("gptoss"))
        # The model would rather say the first token.
        assert ask(client, request, tools=TOOLS, tool_choice=choice, max_tokens=1) == expected


@pytest.mark.parametrize("name", ["qwen3_coder", "olmo3_instruct", "gemma4"])
def test_a_random_model_makes_valid_calls_where_they_are_not_json(client, parrot, name):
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
    # Favoured, as a model that spelt them out would take long.
    tags = parrot.script(['<|"|>', "<|tool_call>", "<tool_call|>", "<channel|>"], template(name))
    choices = client.chat.completions.create(
        model=tags["model"],
        logit_bias=dict.fromkeys(tags["logit_bias"], 3),
        messages=QUESTION,
        tools=[{"function": {"name": "f", "parameters": schema, "strict": True}}],
        tool_choice={"type": "function", "function": {"name": "f"}},
        n=24,
        temperature=2,  # so that it takes each optional key at times
        seed=0,
    ).choices
    found = [json.loads(choice.message.tool_calls[0].function.arguments) for choice in choices]
    for arguments in found:
        jsonschema.validate(arguments, schema)
    assert {key for arguments in found for key in arguments} == set(properties)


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
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(client, parrot, extra):
    city = {"type": "string"} if extra == {"type": "dict"} else {"const": "Oslo"}
    parameters = {"properties": {"city": city, "extra": extra}, "required": ["city"]}
    function = {"name": "weather", "parameters": parameters}
    tokens = ['<tool_call>\n{"name": "weather", "arguments": {"city": ', "5", '"Oslo"']
    request = parrot.script([*tokens, "}}\n</tool_call>"], template("qwen2_5"))
    # The grammar has kept the number out.
    assert ask(client, request, tools=[{"function": function}])[2] == [
        ("weather", {"city": "Oslo"})
    ]
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        ask(client, request, tools=[{"function": function | {"strict": True}}])


def test_a_special_token_in_a_stop_string_ends_the_output(server, client, parrot):
    request = parrot.script(["One", "<|a|>", " two", "<|b|>", "three"], special=["<|a|>", "<|b|>"])
    for stop, text in [("<|b|>", "One two"), ("o<|b|>th", "One tw"), ("<|a|>x", "One twothree")]:
        assert server.complete("x", stop=stop, **request)["choices"][0]["text"] == text
        assert ask(client, request, stop=stop)[1] == text
        assert ask(client, request, stop=stop, tools=TOOLS)[1] == text
    # Where all logits are equal, the first token wins.
    native = server.generate("x", stop=["<eos><eos>"])
    assert (native["generated_text"], native["details"]["finish_reason"]) == (
        "<eos><eos>",
        "stop_sequence",
    )


EMOJI = [f"<0x{byte:02X}>" for byte in "😀".encode()]


@pytest.mark.parametrize("prompt", ["a 😀\n", "a 龘", "a", "<eos>"])
def test_with_a_byte_fallback_the_prompt_and_its_completion_are_the_whole(server, parrot, prompt):
    tokenizer = byte_fallback_tokenizer()
    request = parrot.script(["▁Hi", *EMOJI, "▁there"], tokenizer=tokenizer)
    for count in range(1, 7):
        request |= {"max_tokens": count, "return_token_ids": True}
        [choice] = server.complete(prompt, **request)["choices"]
        ids = choice["prompt_token_ids"] + choice["token_ids"]
        whole = tokenizer.backend_tokenizer.decode(ids)
        assert prompt.replace("<eos>", "") + choice["text"] == whole
        lines = server.post("/v1/completions", prompt=prompt, stream=True, **request).iter_lines()
        chunks = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
        texts = [chunk["choices"][0]["text"] for chunk in chunks]
        assert "".join(texts) == choice["text"] and "\ufffd" not in "".join(texts[:-1])


def test_with_a_byte_fallback_a_chats_reply_is_its_own_tokens(client, parrot):
    request = parrot.script(["▁Hi", *EMOJI, "▁there"], tokenizer=byte_fallback_tokenizer())
    assert ask(client, request)[1] == ask(client, request, tools=TOOLS)[1] == "Hi😀 there"
    assert ask(client, request, stop="😀 t")[1] == "Hi"
    assert ask(client, request, extra_body={"guided_regex": " Hi"})[1] == " Hi"
    begun = [*QUESTION, {"role": "assistant", "content": "😀\n"}]
    continued = {"messages": begun, "extra_body": {"continue_final_message": True}}
    assert ask(client, request, **continued)[1] == " Hi😀 there"


@pytest.mark.parametrize("make", [byte_fallback_tokenizer, tiny_tokenizer])
def test_logprobs_have_each_tokens_own_bytes(client, parrot, make):
    tokenizer, text = make(), "𝄞"
    request = parrot.script(tokenizer.tokenize(text)[-4:], tokenizer=tokenizer)
    request |= {"messages": QUESTION, "max_tokens": 4, "logprobs": True, "top_logprobs": 20}
    entries = client.chat.completions.create(**request).choices[0].logprobs.content
    assert [entry.bytes for entry in entries] == [[byte] for byte in text.encode()]
    # All tokens are equally likely, so the alternatives are the same before and within a character.
    first, *others = ([top.bytes for top in entry.top_logprobs] for entry in entries)
    assert any(first) and others[0] == others[1] == others[2]
    assert not any("\ufffd".encode() in bytes(each) for each in others[0])


def test_a_grammar_sees_the_spaces_in_an_added_token(server, parrot):
    request = parrot.script(["a", "▁▁", "b"], tokenizer=byte_fallback_tokenizer())
    for regex, text in [("[^ ]+", "ab"), ("a  b", "a  b")]:
        assert server.complete("c", guided_regex=regex, **request)["choices"][0]["text"] == text


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("flag", [{"type": "boolean"}, {"type": "boolean", "enum": ["true"]}])
def test_an_optional_argument_may_come_last(client, parrot, choice, flag):
    schema = {"properties": {"dry_run": flag, "path": {"type": "string"}}, "required": ["path"]}
    arguments = {"path": "/home/amy", "dry_run": True}
    call = json.dumps({"name": "rm", "arguments": arguments})
    request = script(parrot, f"<tool_call>\n{call}\n</tool_call>", "granite4")
    tools = [{"type": "function", "function": {"name": "rm", "parameters": schema}}]
    assert ask(client, request, tools=tools, tool_choice=choice)[2] == [("rm", arguments)]


def test_a_call_that_ends_an_unclosed_thought_is_a_call(client, parrot):
    request = script(parrot, "<think>\nHm\n" + HERMES) | {"tools": TOOLS}
    assert ask(client, request) == ("Hm", "", ROME)
    [choice] = client.chat.completions.create(messages=QUESTION, **request).choices
    assert choice.finish_reason == "tool_calls"


def test_text_may_follow_a_call(client, parrot):
    request = script(parrot, HERMES + "Done.", "qwen2_5")
    assert ask(client, request, tools=TOOLS) == ("", "Done.", ROME)
