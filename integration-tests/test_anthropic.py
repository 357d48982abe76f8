"""Anthropic's Messages API through its SDK, compared with PEFT, transformers and the chat route."""

import json

import anthropic
import pydantic
import pytest
import torch
from anthropic.types import Message, RawMessageStreamEvent
from transformers import AutoTokenizer

from harness.models import tiny_tokenizer
from harness.reference import load_peft
from harness.templates import template
from harness.weather import HERMES_CALL, QUESTION, TAGS, WEATHER_PARAMETERS, script

pytest_plugins = ["harness.parrot"]

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": WEATHER_PARAMETERS}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
TOOLS = [WEATHER, CLOCK]
CLOCK_CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
ROME = ("weather", {"city": "Rome"})
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(text, **fields):
    return {"type": "text", "text": text} | fields


def arguments(request):
    """Returns the SDK's arguments for a request. It has none for sampling parameters."""
    extra_body = {"messages": QUESTION, "max_tokens": 8, "model": ""} | request
    required = {name: extra_body.pop(name) for name in ("model", "messages", "max_tokens")}
    return required | {"extra_body": extra_body}


def summary(message):
    def content(block):
        if block.type == "tool_use":
            return block.name, block.input
        return block.type, getattr(block, block.type)

    return [content(block) for block in message.content], message.stop_reason


def create(server, request, **overrides):
    """Sends a request with and without streaming, checks that both agree, and returns the second.

    The message and the events must also validate against the SDK's types.
    """
    request = arguments(request | overrides)
    response = server.anthropic.messages.with_raw_response.create(**request)
    message = Message.model_validate(response.json())
    with server.anthropic.messages.stream(**request) as stream:
        events = [event for event in stream if event.type.startswith(("message", "content_block"))]
        streamed = stream.get_final_message()
    for event in events:
        EVENT.validate_python(event.to_dict())
    expected_order = ["message_start"]
    expected_order += ["content_block_start", "content_block_stop"] * len(message.content)
    order = [event.type for event in events if event.type != "content_block_delta"]
    assert order == [*expected_order, "message_delta", "message_stop"]
    assert summary(streamed) == summary(message)
    assert streamed.stop_sequence == message.stop_sequence
    assert streamed.usage.output_tokens == message.usage.output_tokens
    # Some clients read the prompt's usage only from the first event.
    assert events[0].message.usage.input_tokens == streamed.usage.input_tokens
    return streamed


def prompt_length(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_matches_peft_and_reports_its_cached_tokens(server, llama, adapter):
    adapter_dir = adapter()
    system = "the lazy dog " * 40
    chat = [{"role": "system", "content": system}, *QUESTION]
    tokenizer = AutoTokenizer.from_pretrained(llama)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    output = load_peft(llama, adapter_dir).generate(
        input_ids=torch.tensor([prompt]), max_new_tokens=8, do_sample=False
    )
    expected = tokenizer.decode(output[0, len(prompt) :])

    message = create(server, {"model": str(adapter_dir), "system": system, "top_k": 1})
    assert summary(message) == ([("text", expected)], "max_tokens")
    assert summary(create(server, {"system": system, "top_k": 1})) != summary(message)
    assert (message.model, message.usage.output_tokens) == (str(adapter_dir), 8)
    assert prompt_length(message) == len(prompt)
    assert message.usage.cache_read_input_tokens == (len(prompt) - 1) // 64 * 64 > 0


def test_reasoning_text_and_tool_calls_are_content_blocks(parrot_server, parrot):
    request = script(parrot, f"<think>\nHm, so\n</think>\n\nWait.\n{HERMES_CALL}\n{CLOCK_CALL}")
    request |= {"tools": TOOLS}
    message = create(parrot_server, request)
    blocks = [("thinking", "Hm, so"), ("text", "Wait.\n"), ROME, ("clock", {})]
    assert summary(message) == (blocks, "tool_use")
    assert message.content[0].signature and message.content[2].id != message.content[3].id
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens

    serial = {"type": "auto", "disable_parallel_tool_use": True}
    assert summary(create(parrot_server, request, tool_choice=serial)) == (blocks[:3], "tool_use")
    assert summary(create(parrot_server, script(parrot, ""))) == ([], "end_turn")

    # A call that is cut off has no input, and is not announced as `tool_use`.
    tokens = ["<tool_call>", '\n{"name": "weather", "arguments": {', '"city": "Ro', 'me"}}']
    cut_off = parrot.script(tokens, template("qwen3"), TAGS) | {"tools": TOOLS, "max_tokens": 3}
    assert summary(create(parrot_server, cut_off)) == ([("weather", {})], "max_tokens")


def test_tool_choice_forces_or_forbids_a_call(parrot_server, parrot):
    def blocks(output, **choice):
        tokens = ["Hello. ", "<tool_call>", output.removeprefix("<tool_call>")]
        request = parrot.script(tokens, template("qwen2_5"), ["<tool_call>"])
        return summary(create(parrot_server, request, tools=TOOLS, tool_choice=choice))[0]

    assert blocks(HERMES_CALL, type="auto") == [("text", "Hello. "), ROME]
    assert blocks(HERMES_CALL, type="any") == [ROME]
    assert blocks(HERMES_CALL, type="tool", name="weather") == [ROME]
    assert [name for name, _ in blocks(HERMES_CALL, type="tool", name="clock")] == ["clock"]
    assert [kind for kind, _ in blocks(HERMES_CALL, type="none")] == ["text"]


def test_the_sdks_tool_runner_and_typed_output_work(parrot_server, parrot):
    cities = []

    class Forecast(pydantic.BaseModel):
        sky: str

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        cities.append(city)
        return "sunny"

    messages = parrot_server.anthropic.beta.messages
    calling = arguments(script(parrot, HERMES_CALL))
    # The runner first asks for a stored thread, and must recover from the refusal.
    first, second = messages.tool_runner(**calling, tools=[weather], max_iterations=2)
    assert cities[0] == "Rome" and prompt_length(second) > prompt_length(first)
    answer = arguments(parrot.script(['{"sky": "blue"}', " or so"]))
    assert messages.parse(**answer, output_format=Forecast).parsed_output == Forecast(sky="blue")


def assert_prompt(server, model, request, chat, **options):
    """Checks that a request gives exactly the prompt that transformers renders from `chat`.

    The prefix cache is the witness: a completion first fills it with transformers' tokens.
    """
    tokenizer = AutoTokenizer.from_pretrained(model)
    options.setdefault("add_generation_prompt", "continue_final_message" not in options)
    expected = tokenizer.apply_chat_template(chat, **options)["input_ids"]
    server.complete(expected, model, max_tokens=1)
    request = arguments(request | {"model": str(model), "max_tokens": 1})
    message = server.anthropic.beta.messages.create(**request)
    assert prompt_length(message) == len(expected)
    assert message.usage.cache_read_input_tokens == (len(expected) - 1) // 64 * 64
    del request["max_tokens"]
    assert server.anthropic.messages.count_tokens(**request).input_tokens == len(expected)


@pytest.fixture
def qwen3(adapter):
    """Makes an adapter that has Qwen3's chat template."""
    adapter_dir = adapter()
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template("qwen3")
    tokenizer.save_pretrained(adapter_dir)
    return adapter_dir


def test_a_coding_agents_request_gives_the_prompt_of_the_equivalent_chat(server, qwen3):
    padding = "so " * 64  # This pushes all that matters into whole blocks of the cache.
    calls = [
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Rome"}},
        {"type": "tool_use", "id": "toolu_2", "name": "clock", "input": {}},
    ]
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "from-claude"}
    results = [
        {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("sunny"), text("warm")]},
        {"type": "tool_result", "tool_use_id": "toolu_2", "content": "stopped", "is_error": True},
    ]
    request = {
        "system": [
            text("x-anthropic-billing-header: cc_version=2.1; cch=1fdf3;"),
            text("Be brief.", **CACHED),
            text("Be kind."),
        ],
        "messages": [
            {"role": "user", "content": "Weather?"},
            {"role": "user", "content": [text("And the time?", **CACHED)]},
            {"role": "assistant", "content": [thinking, text("Wait.", citations=None), *calls]},
            {"role": "user", "content": [*results, text(padding)]},
        ],
        "tools": [WEATHER | {"type": "custom"}, CLOCK | CACHED],
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": json.dumps({"session_id": "1"})},
    }
    chat_calls = [{"function": {"name": c["name"], "arguments": c["input"]}} for c in calls]
    chat = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        {"role": "user", "content": "Weather?\nAnd the time?"},
        {"role": "assistant", "content": "Wait.", "tool_calls": chat_calls},
        {"role": "tool", "content": "sunny\nwarm"},
        {"role": "tool", "content": "Error:\nstopped"},
        {"role": "user", "content": padding},
    ]
    tools = []
    for tool in TOOLS:
        function = {key.replace("input_schema", "parameters"): tool[key] for key in tool}
        tools.append({"type": "function", "function": function})
    assert_prompt(server, qwen3, request, chat, tools=tools)

    # Without a new question, the template also shows the reasoning.
    request["messages"][-1]["content"].pop()
    chat[2]["reasoning_content"] = "Hm."
    assert_prompt(server, qwen3, request, chat[:-1], tools=tools)


def test_a_final_assistant_message_is_continued_and_thinking_can_be_disabled(server, qwen3):
    prefilled = [*QUESTION, {"role": "assistant", "content": "It is " * 30}]
    assert_prompt(server, qwen3, {"messages": prefilled}, prefilled, continue_final_message=True)
    empty_prefill = [*QUESTION, {"role": "assistant", "content": ""}]
    assert_prompt(server, qwen3, {"messages": empty_prefill}, QUESTION)
    disabled = {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}
    assert_prompt(server, qwen3, disabled, QUESTION, enable_thinking=False)


def test_thinking_and_effort_reach_the_template(server, qwen3):
    (qwen3 / "chat_template.jinja").write_text(
        "{{ enable_thinking }} {{ reasoning_effort }} {{ messages[0].content * 20 }}"
    )
    for request, effort in [
        ({"thinking": {"type": "adaptive"}}, "high"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
        ({"output_config": {"effort": "max"}}, "max"),
    ]:
        assert_prompt(
            server, qwen3, request, QUESTION, enable_thinking=True, reasoning_effort=effort
        )


def test_reasoning_ends_the_response_only_if_it_outlasts_its_budget(parrot_server, parrot):
    request = parrot.script(["<think>", "a1", "b2", "</think>", '{"c": 3}'], template("qwen3"))
    as_json = {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}}
    for structure in ({}, as_json):

        def within(budget, request=request | structure):
            thinking = {"type": "enabled", "budget_tokens": budget}
            return summary(create(parrot_server, request, thinking=thinking))

        assert within(3) == ([("thinking", "a1b2"), ("text", '{"c": 3}')], "end_turn")
        assert within(2) == ([("thinking", "a1b2")], "max_tokens")


def test_omitted_reasoning_returns_to_the_model_in_its_signature(parrot_server, parrot):
    request = script(parrot, f"<think>\nHm, é\n</think>\n\n{HERMES_CALL}") | {"tools": TOOLS}

    def next_prompt_length(**thinking):
        message = create(parrot_server, request, thinking={"type": "adaptive"} | thinking)
        result = {"type": "tool_result", "tool_use_id": message.content[1].id}
        history = [*QUESTION, message.to_param(), {"role": "user", "content": [result]}]
        count = parrot_server.anthropic.messages.count_tokens
        return message.content[0].thinking, count(model=request["model"], messages=history)

    shown, expected = next_prompt_length()
    assert (shown, next_prompt_length(display="omitted")) == ("Hm, é", ("", expected))


def test_the_stop_sequence_that_ends_a_message_is_named(parrot_server, parrot):
    request = script(parrot, "<think>\nSTOP?\n</think>\n\nSunny. STOP here")
    for stop, blocks in [("STOP", [("text", "Sunny. ")]), ("</think>", [])]:
        message = create(parrot_server, request, stop_sequences=["here", stop])
        assert summary(message) == ([("thinking", "STOP?"), *blocks], "stop_sequence")
        assert message.stop_sequence == stop
    unmatched = create(parrot_server, request, stop_sequences=["here!"])
    assert (unmatched.stop_reason, unmatched.stop_sequence) == ("end_turn", None)


def user_says(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


TOOL_USE = {"type": "tool_use", "id": "1", "name": "clock", "input": {}}


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"messages": []}, "`messages` cannot be empty"),
        ({"max_tokens": 0}, "`max_tokens` must be"),
        ({"messages": [{"role": "tool", "content": "x"}]}, r"messages\[0\].role.*`tool`"),
        ({"messages": [QUESTION[0] | {"tool_calls": [{"id": "1"}]}]}, "use `tool_use`"),
        ({"messages": [{"role": "assistant", "content": [TOOL_USE]}]}, "`tool_result` must follow"),
        (user_says(TOOL_USE), r"messages\[0\]: only an assistant's"),
        (user_says(text("x"), {"type": "document"}), r"content\[1\].*`document`"),
        (user_says({"type": "tool_result", "tool_use_id": "1", "status": "running"}), "`running`"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_2025"),
        ({"tools": [{"name": "clock"}]}, r"tools\[0\].*`input_schema`"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "needs a `name`"),
        ({"thinking": {"type": "adaptive", "display": "titles"}}, "thinking.display.*`titles`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`context_management`"),
        ({"stop_sequences": ["a"], "stop": "b"}, "`stop` cannot.*`stop_sequences`"),
        ({"reasoning": {"effort": "low"}}, "`reasoning`"),
        ({"n": 2}, "`n`"),
        ({"thread": {"type": "create"}}, "`thread`.*nothing is stored"),
        ({"adapter_id": "sql"}, "`adapter_id`.*use `model`"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_or_unsupported_requests_are_rejected_by_name(server, fields, expected_error):
    with pytest.raises(anthropic.BadRequestError, match=expected_error) as caught:
        server.anthropic.messages.create(**arguments(fields))
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_errors_have_anthropics_classes_and_format(server):
    client = server.anthropic.with_options(default_headers={"X-Request-Id": "abc"})

    def error_of(call, **request):
        with pytest.raises(anthropic.APIStatusError) as caught:
            call(**request)
        error = caught.value
        assert (error.body["type"], error.request_id) == ("error", "abc")
        return type(error), error.body["error"]["type"]

    not_found = (anthropic.NotFoundError, "not_found_error")
    send = client.messages.create
    assert error_of(send, **arguments({"model": "mispelt"}), stream=True) == not_found
    assert error_of(client.messages.count_tokens, model="mispelt", messages=QUESTION) == not_found
    assert error_of(client.messages.batches.list) == not_found
    too_large = (anthropic.RequestTooLargeError, "request_too_large")
    assert error_of(send, **arguments({"system": "x" * (40 << 20)})) == too_large
    forbidden = (anthropic.PermissionDeniedError, "permission_error")
    assert error_of(send, **arguments({}), extra_headers={"X-Lorabay-Tenant": "a"}) == forbidden


def test_the_sdk_lists_models(server, adapter):
    assert server.load("listed", adapter()).is_success
    models = list(server.anthropic.models.list())
    assert [model.id for model in models] == [card.id for card in server.openai.models.list()]
    model = server.anthropic.models.retrieve("listed")
    assert (model.type, model.display_name) == ("model", "listed")
    assert model.created_at.timestamp() == model.created
    assert server.unload("listed").is_success
