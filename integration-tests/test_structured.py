"""Structured output and tools, on a random model whose output only a grammar makes valid."""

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
SHORT = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": -3, "maximum": 9}
# So that open strings, lists and objects end in time.
CLOSING = {tiny_tokenizer().convert_tokens_to_ids(token): 4 for token in '"]}'}


def record(**properties):
    rest = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **rest}


SCHEMAS = [
    {"type": "object"},
    {"type": "string"},
    record(name=SHORT, age=DIGIT, ok={"type": "boolean"}),
    record(**{'é "😀': {"enum": ["中文", 1.5, None, {"a": [1]}]}, "b": {"const": "\n"}}),
    {"type": "array", "items": record(x=DIGIT), "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [SHORT, DIGIT], "items": False},
    {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[a-f]{2}-\\d{3}$"}]},
    {"oneOf": [record(kind={"const": "a"}), record(kind={"const": "b"}, n=DIGIT)]},
    {"allOf": [DIGIT, {"multipleOf": 3}]},
    {"type": "number", "exclusiveMinimum": 0.25, "maximum": 5.5, "multipleOf": 0.125},
    {"type": "integer", "minimum": 2**53 - 9, "maximum": 2**63 - 1},
    record(
        id={"const": 2**53 + 1}, n={"minimum": 2**60 + 1, "maximum": 2**60 + 9, "type": "integer"}
    ),
    {"type": "string", "format": "date"},
    {"type": "object", "properties": {"a": DIGIT, "b": SHORT}, "additionalProperties": DIGIT},
    {
        "$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
        "$ref": "#/$defs/node",
    },
]
PARAMETERS = {
    "add": record(a=DIGIT, b=DIGIT),
    "say": record(text={"enum": ['}"{', "\\"]}),
    "now": None,
}
TOOLS = [
    {"type": "function", "function": function}
    for function in (
        # Even without `additionalProperties`, no argument may be invented.
        {
            "name": "add",
            "parameters": {"properties": {"a": DIGIT, "b": DIGIT}, "required": ["a", "b"]},
        },
        {"name": "say", "parameters": PARAMETERS["say"]},
        {"name": "now"},
    )
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_finished_reply_fits_its_schema(client, schema):
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    choices = client.chat.completions.create(
        model="",
        messages=QUESTION,
        response_format=format,
        n=20,
        seed=40,
        max_tokens=400,
        logit_bias=CLOSING,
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

    reply = client.chat.completions.parse(model="", messages=QUESTION, response_format=Home, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Home)


def test_every_dialect_constrains_the_output(server):
    def complete(**body):
        closing = {"logit_bias": CLOSING, "temperature": 1, "seed": 0}
        reply = server.complete("x", max_tokens=2000, ignore_eos=True, **closing, **body)
        assert reply["choices"][0]["finish_reason"] == "stop"
        return reply["choices"][0]["text"]

    schema = SCHEMAS[2]
    format = {"type": "json_object", "schema": schema}
    native = server.generate("x", max_new_tokens=400, response_format=format)["generated_text"]
    grammar = {"type": "json", "value": json.dumps(schema)}
    assert server.generate("x", max_new_tokens=400, grammar=grammar)["generated_text"] == native
    stops = {"stop": ":", "stop_token_ids": [*CLOSING]}
    texts = [native, complete(response_format=format, **stops)]
    texts.append(complete(guided_json=json.dumps(schema)))
    for text in [*texts, complete(structured_outputs={"json": schema})]:
        jsonschema.validate(json.loads(text), schema)
    assert isinstance(json.loads(complete(response_format={"type": "json_object"})), dict)
    assert re.fullmatch(r"\d{3}-中", complete(structured_outputs={"regex": "[0-9]{3}-中"}))
    assert complete(guided_choice=['a"\\', "b.*"]) in ('a"\\', "b.*")
    assert complete(guided_grammar='start: "(" start ")" | "yes"').strip("()") == "yes"


def test_constrained_and_free_requests_share_a_tight_batch(server, launch, llama, adapter):
    folder, settings = adapter(), {"max_new_tokens": 150, "do_sample": True}
    long = {"type": "array", "items": DIGIT, "minItems": 200}
    jobs = [
        settings
        | {
            "seed": seed,
            "response_format": {"type": "json_object", "schema": long} if seed % 2 else None,
        }
        for seed in range(8)
    ]
    # Room for two of them, so the others are preempted.
    tight = launch(llama, "--max-batch-total-tokens", 384)
    together = concurrently(lambda job: tight.generate("x", folder, **job), jobs)
    for job, reply in zip(jobs, together, strict=True):
        assert_same_output(reply, server.generate("x", folder, **job))


def chain(length):
    links = {f"d{i}": record(a={"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json": {"oneOf": [DIGIT, {"type": "number"}]}}, "oneOf"),
        ({"json": {"type": "string", "format": "colour"}}, "colour"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": {"$ref": "http://127.0.0.1:9/schema"}}, "127.0.0.1:9"),
        ({"json": chain(10_000)}, "cannot be enforced"),
        ({"regex": "a?" * 100_000}, "exceeds the limits"),
        ({"json": record(default={"type": "object", "minProperties": 2})}, "minProperties"),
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
def test_what_cannot_be_enforced_is_refused_with_the_reason(client, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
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


def test_others_are_served_while_a_grammar_compiles(server, llama, tmp_path):
    adapter = make_adapter(llama, tmp_path)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    format = {"type": "json_object", "schema": SCHEMAS[2]}
    expected = server.generate("x", response_format=format)
    launcher = psutil.Process(server.process.pid)
    before = sandbox_cpu_seconds(launcher)

    def busy_sandboxes():
        now = sandbox_cpu_seconds(launcher)
        return [process for process in now if now[process] - before.get(process, 0) > 0.1]

    with ThreadPoolExecutor() as pool:
        slow = pool.submit(server.post, "/v1/completions", prompt="x", guided_regex="b?" * 100_000)
        [trial] = wait_until(busy_sandboxes, "the trial runs")
        trial.suspend()
        try:
            assert server.generate("x", response_format=format) == expected
            assert server.complete("x", guided_regex="new")["choices"][0]["text"] == "new"
            chat = {"model": str(adapter), "messages": QUESTION, "max_tokens": 1}
            assert server.post("/v1/chat/completions", **chat).status_code == 200
        finally:
            trial.resume()
        assert slow.result().status_code == 400


def calls(choice):
    found = [
        (call.function.name, json.loads(call.function.arguments))
        for call in choice.message.tool_calls or []
    ]
    for name, arguments in found:
        jsonschema.validate(arguments, PARAMETERS[name] or record())
    return found


def ask(client, model="", **request):
    """The choices of a whole reply, which a stream must add up to."""
    request = {
        "model": str(model),
        "messages": QUESTION,
        "tools": TOOLS,
        "n": 12,
        "seed": 0,
        "max_tokens": 900,
    } | request
    whole = client.chat.completions.create(**request).choices
    with client.chat.completions.stream(**request) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices

    def summary(choice):
        functions = [
            (c.function.name, c.function.arguments) for c in choice.message.tool_calls or []
        ]
        return choice.message.content or None, functions, choice.finish_reason

    assert list(map(summary, streamed)) == list(map(summary, whole))
    return whole


@pytest.mark.parametrize("template", [None, "{{ tools }}", '{{ tools }} "parameters": '])
def test_a_required_call_is_always_valid(client, adapter, template):
    folder = adapter()
    if template:
        (folder / "chat_template.jinja").write_text(template)
    choices = ask(client, folder, tool_choice="required", temperature=100)
    assert {(choice.message.content, choice.finish_reason) for choice in choices} == {
        (None, "tool_calls")
    }
    assert {name for choice in choices for name, _ in calls(choice)} == set(PARAMETERS)
    ids = [call.id for choice in choices for call in choice.message.tool_calls]
    assert len(set(ids)) == len(ids)


def test_tool_choice_decides_which_calls_are_made(client):
    more = {"logit_bias": {0: -1}, "max_tokens": 4000}
    assert max(len(calls(choice)) for choice in ask(client, tool_choice="required", **more)) > 1
    single = ask(client, tool_choice="required", parallel_tool_calls=False, **more)
    assert {len(calls(choice)) for choice in single} == {1}
    for choice in ask(client, tool_choice={"type": "function", "function": {"name": "say"}}):
        assert [name for name, _ in calls(choice)] == ["say"] and choice.finish_reason == "stop"
    allowed = {"mode": "required", "tools": TOOLS[1:]}
    choices = ask(client, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert {name for choice in choices for name, _ in calls(choice)} == {"say", "now"}


def test_auto_lets_the_model_answer_or_call(client, adapter):
    tokenizer, folder = tiny_tokenizer(), adapter(vocabulary=VOCABULARY_SIZE + 1)
    tokenizer.add_tokens("<tool_call>", special_tokens=True)
    tokenizer.save_pretrained(folder)
    likely = {"logit_bias": {VOCABULARY_SIZE: 4, 0: 4}}
    choices = ask(client, folder, **likely)
    assert {(bool(calls(c)), c.finish_reason) for c in choices} == {
        (True, "tool_calls"),
        (False, "stop"),
    }
    assert any(choice.message.content and calls(choice) for choice in choices)
    assert not any("<tool_call>" in (choice.message.content or "") for choice in choices)
    assert not any(map(calls, ask(client, folder, tool_choice="none", **likely)))
    stops = {"stop": ["\n", "name"], "extra_body": {"stop_token_ids": [*CLOSING]}}
    for request in ({"logit_bias": {VOCABULARY_SIZE: 100}}, {"tool_choice": "required"}):
        request |= {"parallel_tool_calls": False}
        assert all(map(calls, ask(client, folder, **request, **stops)))
    [x] = tokenizer.encode("X")
    for stop in ({"stop": "X"}, {"extra_body": {"stop_token_ids": [x]}}):
        [choice] = ask(client, folder, n=1, logit_bias={x: 100}, **stop)
        assert (choice.message.content, choice.finish_reason) == ("", "stop")

    format = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": {"const": "<tool_call>"}},
    }
    answers = {choice.message.content for choice in ask(client, folder, response_format=format)}
    assert {answer and json.loads(answer) for answer in answers} == {None, "<tool_call>"}


def test_a_template_without_tools_still_shows_them_and_earlier_calls(server, client):
    [choice] = ask(client, n=1, tool_choice={"type": "function", "function": {"name": "now"}})
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "noon"}
    messages = [*QUESTION, choice.message.model_dump(), result]
    ids = server.post("/tokenize", messages=messages, tools=TOOLS).json()["tokens"]
    text = tiny_tokenizer().decode(ids)
    assert all(json.dumps(tool["function"]) in text for tool in TOOLS)
    assert text.endswith(
        'dog<eos>assistant: <tool_call>\n{"name": "now", "arguments": {}}\n</tool_call><eos>'
        "tool: noon<eos>assistant: "
    )
