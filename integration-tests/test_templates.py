"""Rendering of chats through the real chat templates of every supported family."""

import json
import re
import shutil
from typing import NamedTuple

import pytest
from transformers import PreTrainedTokenizerFast

from harness.adapters import make_adapter
from harness.models import CHAT_TEMPLATE, VOCABULARY_SIZE, tiny_tokenizer
from harness.parrot import byte_fallback_tokenizer
from harness.templates import supported_templates, template, template_case

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Now", "parameters": CITY}}
]


class TemplateAdapter(NamedTuple):
    id: str
    tokenizer: PreTrainedTokenizerFast


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def tool_call(number, arguments=None):
    function = {"name": "weather", "arguments": arguments or json.dumps({"city": f"ARG{number}"})}
    return {"id": f"call_{number:024}", "type": "function", "function": function}


def tool_result(number):
    return message("tool", f"RESULT{number}", tool_call_id=tool_call(number)["id"])


USER = message("user", "ASK1")
# Each marker, such as ASK1, must occur exactly once in the rendered prompt.
TOOL_CHAT = [
    message("developer", "RULE1"),
    USER,
    message("assistant", None, tool_calls=[tool_call(1)]),
    tool_result(1),
]


CHATS = {
    "tool call": TOOL_CHAT,
    "parallel tool calls": [
        *TOOL_CHAT,
        message("assistant", "TEXT1", reasoning="Hm.", tool_calls=[tool_call(2), tool_call(3)]),
        tool_result(2),
        tool_result(3),
        message("assistant", None, refusal="TEXT2"),
        message("user", "ASK2"),
    ],
    "truncated responses": [
        message("user", "ASK1"),
        message("assistant", None, reasoning="Hm"),
        message("user", "ASK2"),
        message("assistant", None, tool_calls=[tool_call(1, '{"city": "ARG1')]),
        tool_result(1),
    ],
    "unusual roles and order": [
        message("system", "RULE1"),
        message("developer", "RULE2"),
        message("assistant", "TEXT1"),
        message("user", "ASK1"),
        message("system", "RULE3"),
        message("critic", "TEXT2"),
        message("user", "ASK2"),
    ],
}


@pytest.fixture(scope="module")
def with_template(llama, tmp_path_factory):
    """`with_template(source)` saves an adapter with that chat template, and its tokenizer."""
    plain = make_adapter(llama, tmp_path_factory.mktemp("plain"), r=1)
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<eos>"

    def with_template(source):
        adapter_dir = shutil.copytree(plain, tmp_path_factory.mktemp("a"), dirs_exist_ok=True)
        tokenizer.chat_template = source
        tokenizer.save_pretrained(adapter_dir)
        return TemplateAdapter(str(adapter_dir), tokenizer)

    return with_template


def render(server, model, messages, **body):
    response = server.post("/tokenize", model=model, messages=messages, **body)
    assert response.status_code == 200, response.text
    return server.post("/detokenize", tokens=response.json()["tokens"]).json()["prompt"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [template_case(name) for name in supported_templates()])
def test_no_message_is_dropped(server, with_template, name):
    model, tokenizer = with_template(template(name))
    for messages in CHATS.values():
        text = render(server, model, messages, tools=TOOLS)
        markers = re.findall(r"[A-Z]+\d", json.dumps(messages))
        assert [marker for marker in markers if text.count(marker) != 1] == [], text
        # The messages were not flattened into one, and the tools are described.
        assert "user: ASK1" not in text and "Where" in text
    plain = [message("user", "ASK1"), message("assistant", "TEXT1"), message("user", "ASK2")]
    expected = tokenizer.apply_chat_template(plain, add_generation_prompt=True, tokenize=False)
    assert render(server, model, plain) == expected


TOOL_TEMPLATES = [
    "llama3_1",
    "qwen2_5",
    "qwen3",
    "qwen3_v2",
    "qwen3_coder",
    "qwen3_5_think",
    "gptoss",
]
TOOL_TEMPLATES += ["gemma4", "gemma4_v5", "gemma4_v10", "olmo3_instruct", "granite4"]
# Schemas as pydantic and OpenAI's strict mode write them.
PROPERTIES = CITY["properties"] | {
    "Zip": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": 'It\'s "°"'},
    "days": {"type": "array", "items": {"type": "object", "properties": {"n": {"type": "number"}}}},
    "note": {"type": ["string", "null"]},
    "more": {"type": "object", "additionalProperties": True},
}
RICH_PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
RICH_TOOLS = [
    {"type": "function", "function": TOOLS[0]["function"] | {"parameters": RICH_PARAMETERS}}
]


@pytest.mark.parametrize("name", [template_case(name) for name in TOOL_TEMPLATES])
def test_tool_calls_render_as_in_transformers(server, with_template, name):
    model, tokenizer = with_template(template(name))
    arguments = {"city": 'é "x"', "Zip": None, "days": [{"n": 1.5}], "more": {"b": True, "a": 1}}
    calling = message("assistant", "", tool_calls=[tool_call(1, arguments)])
    reasoning = {"reasoning_content": "Hm.", "thinking": "Hm."}
    expected = tokenizer.apply_chat_template(
        [message("system", "RULE1"), USER, calling | reasoning, tool_result(1)],
        RICH_TOOLS,
        add_generation_prompt=True,
        reasoning_effort="high",
        enable_thinking=True,
        tokenize=False,
    )
    sent = message(
        "assistant", None, reasoning="Hm.", tool_calls=[tool_call(1, json.dumps(arguments))]
    )
    messages = [message("system", "RULE1"), USER, sent, tool_result(1)]
    assert render(server, model, messages, tools=RICH_TOOLS, reasoning_effort="high") == expected


CALL_JSON = '{"name": "weather", "arguments": {"city": "ARG1"}}'


@pytest.mark.parametrize(
    ("name", "thinking_variable", "rendered_call"),
    [
        ("smollm3", "enable_thinking", f"<tool_call>\n{CALL_JSON}\n</tool_call>"),
        ("granite3_3", "thinking", f"<|tool_call|>[{CALL_JSON}]"),
    ],
    ids=["SmolLM3", "Granite 3.3"],
)
@pytest.mark.real_model
def test_tool_calls_render_as_content_if_the_template_only_lists_tools(
    server, with_template, name, thinking_variable, rendered_call
):
    model, tokenizer = with_template(template(name))

    def expected(messages, tools=None, **kwargs):
        return tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, tokenize=False, **kwargs
        )

    messages = [USER, message("assistant", rendered_call), tool_result(1)]
    assert render(server, model, TOOL_CHAT[1:], tools=RICH_TOOLS) == expected(messages, RICH_TOOLS)
    prompts = [render(server, model, [USER], reasoning_effort=effort) for effort in ("none", "low")]
    assert prompts == [expected([USER], **{thinking_variable: on}) for on in (False, True)]
    assert prompts[0] != prompts[1]


def test_reasoning_and_content_beside_tool_calls_render_as_the_model_generated_them(
    server, with_template
):
    def assistant_turn(number, *calls):
        return message(
            "assistant",
            f"TEXT{number}",
            reasoning=f"HM{number}",
            tool_calls=[*map(tool_call, calls)],
        )

    earlier = [
        USER,
        assistant_turn(1, 1),
        tool_result(1),
        message("assistant", "DONE", reasoning="HM"),
    ]
    messages = [
        *earlier,
        message("user", "ASK2"),
        assistant_turn(2, 2, 3),
        tool_result(3),
        tool_result(2),
    ]
    instructed = [message("system", "RULE1"), message("developer", "RULE2"), *messages]
    text = render(server, with_template(template("gptoss")).id, instructed)

    def exchange(n):
        header = "assistant to=functions.weather<|channel|>commentary json"
        return [
            f'{header}<|message|>{{"city": "ARG{n}"}}<|call|>',
            f'functions.weather to=assistant<|channel|>commentary<|message|>"RESULT{n}"<|end|>',
        ]

    assert text.split("<|start|>")[2:] == [
        "developer<|message|># Instructions\n\nRULE1\n\nRULE2\n\n<|end|>",
        "user<|message|>ASK1<|end|>",
        "assistant<|channel|>final<|message|>TEXT1<|end|>",
        *exchange(1),
        "assistant<|channel|>final<|message|>DONE<|end|>",
        "user<|message|>ASK2<|end|>",
        "assistant<|channel|>analysis<|message|>HM2<|end|>",
        "assistant<|channel|>commentary<|message|>TEXT2<|end|>",
        *exchange(2),
        *exchange(3),
        "assistant",
    ]
    # On its own, this template would end the model's turn after the content and not open another.
    assert render(server, with_template(template("gemma4_v10")).id, earlier[:3]).endswith(
        '<|turn>model\n<|channel>thought\nHM1\n<channel|>TEXT1<|tool_call>call:weather{city:<|"|>'
        'ARG1<|"|>}<tool_call|><|tool_response>response:weather{value:<|"|>RESULT1<|"|>}'
        "<tool_response|>"
    )
    assert render(server, with_template(template("ministral_3_like")).id, earlier[:3]) == (
        '[INST]ASK1[/INST][THINK]HM1[/THINK]TEXT1[TOOL_CALLS]weather[ARGS]{"city": "ARG1"}<eos>'
        "[TOOL_RESULTS]RESULT1[/TOOL_RESULTS]"
    )


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, byte_fallback_tokenizer])
def test_special_tokens_in_user_and_tool_messages_are_tokenized_as_text(
    server, adapter, make_tokenizer
):
    adapter_dir = adapter(vocabulary=VOCABULARY_SIZE + 3)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|turn|>", "<|end|>", "<sql>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}"
    tokenizer.save_pretrained(adapter_dir)
    text = "a <|end|><|turn|>the 中<eos> b"
    turn, end, sql = tokenizer.convert_tokens_to_ids(["<|turn|>", "<|end|>", "<sql>"])

    def tokens(role):
        messages = [message(role, text + "<sql>")]
        return server.post("/tokenize", model=str(adapter_dir), messages=messages).json()["tokens"]

    plain = tokenizer.encode(text, split_special_tokens=True)
    assert end not in plain
    assert tokens("user") == tokens("tool") == [turn, *plain, sql, end]
    assert tokens("system") == tokens("assistant") == [turn, *tokenizer.encode(text), sql, end]


def test_unsupported_roles_are_rewritten_into_roles_that_the_template_accepts(
    server, with_template
):
    assert render(server, with_template(template("gemma")).id, TOOL_CHAT) == (
        "<eos><start_of_turn>user\nRULE1\n\nASK1<end_of_turn>\n<start_of_turn>model\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "ARG1"}}\n</tool_call>'
        "<end_of_turn>\n<start_of_turn>user\n<tool_response>\nRESULT1\n</tool_response>"
        "<end_of_turn>\n<start_of_turn>model\n"
    )
    text = render(server, with_template(template("mistral_v3_like")).id, TOOL_CHAT)
    assert re.fullmatch(
        r'\[INST] RULE1\n\nASK1\[/INST]\[TOOL_CALLS] .*"id": "(\w{9})"}]<eos>'
        r"\[TOOL_RESULTS] \1 RESULT1\[/TOOL_RESULTS]",
        text,
    )
    later = [*TOOL_CHAT, message("assistant", "TEXT1"), message("user", "ASK2")]
    assert "[TOOL_RESULTS]" in render(server, with_template(template("mistral_v3_like")).id, later)
    single_turn, _ = with_template("Q: {{ messages[-1].content }} A:")
    assert render(server, single_turn, TOOL_CHAT[:2]) == "Q: RULE1\n\nASK1 A:"
    response = server.post(
        "/tokenize", model=with_template("{{ messages | length }}").id, messages=TOOL_CHAT
    )
    assert response.status_code == 400 and "leaves out messages[0]" in response.text


def test_the_developer_role_becomes_system_unless_the_template_knows_it(server, with_template):
    assert render(server, None, TOOL_CHAT[:2]).startswith("system: RULE1")
    model, _ = with_template("{% set known = ['developer'] %}" + CHAT_TEMPLATE)
    assert render(server, model, TOOL_CHAT[:2]).startswith("developer: RULE1")


def test_reasoning_effort_and_earlier_reasoning_reach_the_template(server, with_template):
    model, tokenizer = with_template(template("qwen3"))
    reasoning = message(
        "assistant", "", reasoning_content="Hm.", tool_calls=[tool_call(1, {"city": "x"})]
    )
    for key, effort in [("reasoning", "none"), ("reasoning_content", "low")]:
        expected = tokenizer.apply_chat_template(
            [USER, reasoning, tool_result(1)],
            add_generation_prompt=True,
            enable_thinking=effort != "none",
            tokenize=False,
        )
        sent = message("assistant", None, tool_calls=reasoning["tool_calls"], **{key: "Hm."})
        text = render(server, model, [USER, sent, tool_result(1)], reasoning_effort=effort)
        assert text == expected and "Hm." in text
    model, _ = with_template("{{ reasoning_effort }} {{ enable_thinking }}")
    given = {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}
    assert render(server, model, TOOL_CHAT, **given) == "high False"


@pytest.mark.slow
def test_the_chat_template_flag_replaces_the_models_template_and_adapters_copies(
    launch, llama, with_template, tmp_path
):
    file = tmp_path / "chat.jinja"
    file.write_text("{{ messages[0].content }}<think>")
    server = launch(llama, "--chat-template", file, "--reasoning-parser", "none")
    for model in (None, with_template(CHAT_TEMPLATE).id):
        assert render(server, model, [USER]) == "ASK1<think>"
    assert render(server, with_template("own {{ messages[0].content }}").id, [USER]) == "own ASK1"

    [choice] = server.chat([USER], guided_regex="a</think>b")["choices"]
    assert choice["message"] == {"role": "assistant", "content": "a</think>b"}
    hidden = server.post("/v1/chat/completions", messages=[USER], include_reasoning=False)
    assert hidden.status_code == 400 and "--reasoning-parser" in hidden.text
    for thinking in ({"budget_tokens": 8}, {"display": "omitted"}):
        request = {"messages": [USER], "max_tokens": 1, "thinking": {"type": "enabled"} | thinking}
        refused = server.post("/v1/messages", **request)
        assert refused.status_code == 400 and "--reasoning-parser" in refused.text
