"""Structured output and tool calls, on a random model whose output only a grammar makes valid."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

import jsonschema
import openai
import psutil
import pydantic
import pytest

from harness.adapters import make_adapter
from harness.models import VOCABULARY_SIZE, tiny_tokenizer
from harness.reference import assert_same_output
from harness.server import concurrently, wait_until

QUESTION = [{"role": "user", "content": "the lazy dog"}]
SHORT_STRING = {"type": "string", "maxLength": 6}
SMALL_INT = {"type": "integer", "minimum": -3, "maximum": 9}
# A logit bias that makes strings, arrays and objects close before max_tokens.
CLOSING_BIAS = {tiny_tokenizer().convert_tokens_to_ids(token): 4 for token in '"]}'}


def object_schema(**properties):
    rest = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **rest}


SCHEMAS = [
    {"type": "object"},
    {"type": "string"},
    object_schema(name=SHORT_STRING, age=SMALL_INT, ok={"type": "boolean"}),
    object_schema(**{'é "😀': {"enum": ["中文", 1.5, None, {"a": [1]}]}, "b": {"const": "\n"}}),
    {"type": "array", "items": object_schema(x_id=SMALL_INT), "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [SHORT_STRING, SMALL_INT], "items": False},
    {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[a-f]{2}-\\d{3}$"}]},
    {
        "oneOf": [
            object_schema(kind={"const": "a"}),
            object_schema(kind={"const": "b"}, n=SMALL_INT),
        ]
    },
    {"allOf": [SMALL_INT, {"multipleOf": 3}]},
    {"type": "number", "exclusiveMinimum": 0.25, "maximum": 5.5, "multipleOf": 0.125},
    {"type": "integer", "minimum": 2**53 - 9, "maximum": 2**63 - 1},
    object_schema(
        id={"const": 2**53 + 1}, n={"minimum": 2**60 + 1, "maximum": 2**60 + 9, "type": "integer"}
    ),
    {"type": "string", "format": "date"},
    {
        "type": "object",
        "properties": {"a": SMALL_INT, "b": SHORT_STRING},
        "additionalProperties": SMALL_INT,
    },
    {
        "$defs": {
            "node": object_schema(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
        },
        "$ref": "#/$defs/node",
    },
]
PARAMETERS = {
    "add": object_schema(a=SMALL_INT, b=SMALL_INT),
    "say": object_schema(text={"enum": ['}"{', "\\"]}),
    "now": None,
}
TOOLS = [
    {"type": "function", "function": function}
    for function in (
        # Even without `additionalProperties`, no argument may be invented.
        {
            "name": "add",
            "parameters": {"properties": {"a": SMALL_INT, "b": SMALL_INT}, "required": ["a", "b"]},
        },
        {"name": "say", "parameters": PARAMETERS["say"]},
        {"name": "now"},
    )
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_finished_output_matches_its_json_schema(client, schema):
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": schema, "strict": True},
    }
    choices = client.chat.completions.create(
        model="",
        messages=QUESTION,
        response_format=response_format,
        n=20,
        seed=40,
        max_tokens=400,
        logit_bias=CLOSING_BIAS,
    ).choices
    finished = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert len(finished) >= 10 and len(set(finished)) > 1
    for text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_the_openai_client_parses_a_pydantic_model(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=0, le=4)

    class Home(pydantic.BaseModel):
        pet: Pet | None
        warm: bool

    response = client.chat.completions.parse(
        model="", messages=QUESTION, response_format=Home, seed=1
    )
    assert isinstance(response.choices[0].message.parsed, Home)


def test_every_structured_output_parameter_constrains_the_output(server):
    def complete(**body):
        closing = {"logit_bias": CLOSING_BIAS, "temperature": 1, "seed": 0}
        response = server.complete("x", max_tokens=2000, ignore_eos=True, **closing, **body)
        assert response["choices"][0]["finish_reason"] == "stop"
        return response["choices"][0]["text"]

    schema = SCHEMAS[2]
    response_format = {"type": "json_object", "schema": schema}
    native = server.generate("x", max_new_tokens=400, response_format=response_format)[
        "generated_text"
    ]
    grammar = {"type": "json", "value": json.dumps(schema)}
    assert server.generate("x", max_new_tokens=400, grammar=grammar)["generated_text"] == native
    stops = {"stop": ":", "stop_token_ids": [*CLOSING_BIAS]}
    texts = [native, complete(response_format=response_format, **stops)]
    texts.append(complete(guided_json=json.dumps(schema)))
    for text in [*texts, complete(structured_outputs={"json": schema})]:
        jsonschema.validate(json.loads(text), schema)
    assert isinstance(json.loads(complete(response_format={"type": "json_object"})), dict)
    assert re.fullmatch(r"\d{3}-中", complete(structured_outputs={"regex": "[0-9]{3}-中"}))
    assert complete(guided_choice=['a"\\', "b.*"]) in ('a"\\', "b.*")
    assert complete(guided_grammar='start: "(" start ")" | "yes"').strip("()") == "yes"


@pytest.mark.slow
def test_preemption_does_not_change_constrained_or_free_outputs(server, launch, llama, adapter):
    adapter_dir = adapter()
    long_array = {"type": "array", "items": SMALL_INT, "minItems": 200}
    constrained = {"type": "json_object", "schema": long_array}
    requests = [
        {
            "max_new_tokens": 150,
            "do_sample": True,
            "seed": seed,
            "response_format": constrained if seed % 2 else None,
        }
        for seed in range(8)
    ]
    # The KV cache has room for two of them, so the others are preempted.
    small_cache = launch(llama, "--max-batch-total-tokens", 384)
    responses = concurrently(
        lambda params: small_cache.generate("x", adapter_dir, **params), requests
    )
    for params, response in zip(requests, responses, strict=True):
        assert_same_output(response, server.generate("x", adapter_dir, **params))


def ref_chain(length):
    links = {f"d{i}": object_schema(a={"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("body", "expected_error"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json": {"oneOf": [SMALL_INT, {"type": "number"}]}}, "oneOf"),
        ({"json": {"type": "string", "format": "colour"}}, "colour"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": {"$ref": "http://127.0.0.1:9/schema"}}, "127.0.0.1:9"),
        ({"json": ref_chain(10_000)}, "cannot be enforced"),
        ({"regex": "a?" * 100_000}, "exceeds the limits"),
        ({"json": object_schema(default={"type": "object", "minProperties": 2})}, "minProperties"),
        ({"grammar": "start: <|none|>"}, r"none\|>[^|]*$"),
        ({"json": [1]}, "object"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"grammar": "root ::= x"}, "cannot be enforced"),
        (
            {"grammar": "start: A0\n" + "".join(f'A{i}: "a" A{i + 1}\n' for i in range(80_000))},
            "grammar",
        ),
        ({"regex": "a", "choice": ["a"]}, "only one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unenforceable_constraints_are_rejected_with_the_reason(client, body, expected_error):
    with pytest.raises(openai.BadRequestError, match=expected_error):
        client.completions.create(
            model="", prompt="x", stream=True, extra_body={"structured_outputs": body}
        )


def sandbox_cpu_seconds(launcher):
    """Returns the CPU time that each sandboxed process has used."""
    seconds = {}
    for child in launcher.children():
        with suppress(psutil.NoSuchProcess):
            if "lorabay.worker" in child.cmdline():
                seconds[child] = sum(child.cpu_times()[:2])
    return seconds


def test_new_grammars_reuse_a_sandboxed_process(server):
    launcher = psutil.Process(server.process.pid)
    server.complete("x", guided_regex="first")
    sandboxes = sandbox_cpu_seconds(launcher).keys()
    assert server.complete("x", guided_regex="second")["choices"][0]["text"] == "second"
    assert sandboxes and sandbox_cpu_seconds(launcher).keys() == sandboxes


@pytest.mark.slow
def test_other_requests_are_served_while_a_grammar_compiles(server, llama, tmp_path):
    adapter = make_adapter(llama, tmp_path)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    response_format = {"type": "json_object", "schema": SCHEMAS[2]}
    expected = server.generate("x", response_format=response_format)
    launcher = psutil.Process(server.process.pid)
    before = sandbox_cpu_seconds(launcher)

    def busy_sandboxes():
        now = sandbox_cpu_seconds(launcher)
        return [process for process in now if now[process] - before.get(process, 0) > 0.1]

    with ThreadPoolExecutor() as pool:
        slow_request = pool.submit(
            server.post, "/v1/completions", prompt="x", guided_regex="b?" * 100_000
        )
        [compiler] = wait_until(busy_sandboxes, "the grammar is compiling")
        compiler.suspend()
        try:
            assert server.generate("x", response_format=response_format) == expected
            assert server.complete("x", guided_regex="new")["choices"][0]["text"] == "new"
            chat = {"model": str(adapter), "messages": QUESTION, "max_tokens": 1}
            assert server.post("/v1/chat/completions", **chat).status_code == 200
        finally:
            compiler.resume()
        assert slow_request.result().status_code == 400


def valid_tool_calls(choice):
    """Validates a choice's tool calls against their schemas, and returns names and arguments."""
    calls = [
        (call.function.name, json.loads(call.function.arguments))
        for call in choice.message.tool_calls or []
    ]
    for name, arguments in calls:
        jsonschema.validate(arguments, PARAMETERS[name] or object_schema())
    return calls


def chat_choices(client, model="", **request):
    """Sends a chat with and without streaming, checks that both agree, and returns the choices."""
    request = {
        "model": str(model),
        "messages": QUESTION,
        "tools": TOOLS,
        "n": 12,
        "seed": 0,
        "max_tokens": 900,
    } | request
    choices = client.chat.completions.create(**request).choices
    with client.chat.completions.stream(**request) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices

    def summary(choice):
        functions = [
            (call.function.name, call.function.arguments)
            for call in choice.message.tool_calls or []
        ]
        return choice.message.content or None, functions, choice.finish_reason

    assert list(map(summary, streamed)) == list(map(summary, choices))
    return choices


@pytest.mark.parametrize("template", [None, "{{ tools }}", '{{ tools }} "parameters": '])
def test_tool_choice_required_always_gives_valid_tool_calls(client, adapter, template):
    adapter_dir = adapter()
    if template:
        (adapter_dir / "chat_template.jinja").write_text(template)
    choices = chat_choices(client, adapter_dir, tool_choice="required", temperature=100)
    assert {(choice.message.content, choice.finish_reason) for choice in choices} == {
        (None, "tool_calls")
    }
    assert {name for choice in choices for name, _ in valid_tool_calls(choice)} == set(PARAMETERS)
    ids = [call.id for choice in choices for call in choice.message.tool_calls]
    assert len(set(ids)) == len(ids)


@pytest.mark.slow
def test_tool_choice_and_parallel_tool_calls_restrict_the_calls(client):
    params = {"logit_bias": {0: -1}, "max_tokens": 4000}
    assert (
        max(
            len(valid_tool_calls(choice))
            for choice in chat_choices(client, tool_choice="required", **params)
        )
        > 1
    )
    single = chat_choices(client, tool_choice="required", parallel_tool_calls=False, **params)
    assert {len(valid_tool_calls(choice)) for choice in single} == {1}
    for choice in chat_choices(
        client, tool_choice={"type": "function", "function": {"name": "say"}}
    ):
        assert [name for name, _ in valid_tool_calls(choice)] == [
            "say"
        ] and choice.finish_reason == "stop"
    allowed = {"mode": "required", "tools": TOOLS[1:]}
    choices = chat_choices(client, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert {name for choice in choices for name, _ in valid_tool_calls(choice)} == {"say", "now"}


@pytest.mark.slow
def test_tool_choice_auto_allows_text_or_tool_calls(client, adapter):
    adapter_dir = adapter(vocabulary=VOCABULARY_SIZE + 1)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens("<tool_call>", special_tokens=True)
    tokenizer.save_pretrained(adapter_dir)
    biased = {"logit_bias": {VOCABULARY_SIZE: 4, 0: 4}}
    choices = chat_choices(client, adapter_dir, **biased)
    assert {(bool(valid_tool_calls(choice)), choice.finish_reason) for choice in choices} == {
        (True, "tool_calls"),
        (False, "stop"),
    }
    assert any(choice.message.content and valid_tool_calls(choice) for choice in choices)
    assert not any("<tool_call>" in (choice.message.content or "") for choice in choices)
    assert not any(
        map(valid_tool_calls, chat_choices(client, adapter_dir, tool_choice="none", **biased))
    )
    stops = {"stop": ["\n", "name"], "extra_body": {"stop_token_ids": [*CLOSING_BIAS]}}
    for request in ({"logit_bias": {VOCABULARY_SIZE: 100}}, {"tool_choice": "required"}):
        request |= {"parallel_tool_calls": False}
        assert all(map(valid_tool_calls, chat_choices(client, adapter_dir, **request, **stops)))
    [x_id] = tokenizer.encode("X")
    for stop in ({"stop": "X"}, {"extra_body": {"stop_token_ids": [x_id]}}):
        [choice] = chat_choices(client, adapter_dir, n=1, logit_bias={x_id: 100}, **stop)
        assert (choice.message.content, choice.finish_reason) == ("", "stop")

    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": {"const": "<tool_call>"}},
    }
    answers = {
        choice.message.content
        for choice in chat_choices(client, adapter_dir, response_format=response_format)
    }
    assert {answer and json.loads(answer) for answer in answers} == {None, "<tool_call>"}


def test_a_template_without_tool_support_still_renders_tools_and_earlier_calls(server, client):
    [choice] = chat_choices(
        client, n=1, tool_choice={"type": "function", "function": {"name": "now"}}
    )
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "noon"}
    messages = [*QUESTION, choice.message.model_dump(), result]
    ids = server.post("/tokenize", messages=messages, tools=TOOLS).json()["tokens"]
    text = tiny_tokenizer().decode(ids)
    assert all(json.dumps(tool["function"]) in text for tool in TOOLS)
    assert text.endswith(
        'dog<eos>assistant: <tool_call>\n{"name": "now", "arguments": {}}\n</tool_call><eos>'
        "tool: noon<eos>assistant: "
    )
