"""The Responses API, on a model whose output each test scripts."""

import asyncio

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from harness.weather import HERMES_CALL, QUESTION, TOOLS, script

pytest_plugins = ["harness.parrot"]

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
FLAT_TOOLS = [
    {"type": "function", "strict": False, "description": None} | tool["function"] for tool in TOOLS
]


@pytest.fixture
def server(parrot_server):
    return parrot_server


def respond(server, request, **overrides):
    """Sends a request with and without streaming, and checks that both agree.

    Both must validate against the types of OpenAI's SDK. Returns the response, and the type and
    text of each of its output items.
    """
    body = request | {"input": "Weather?"} | overrides
    body.setdefault("max_output_tokens", body.pop("max_tokens"))
    response = Response.model_validate(server.post("/v1/responses", **body).json())
    lines = server.post("/v1/responses", **body, stream=True).text.split("\n")

    def values(prefix):
        return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]

    events = [EVENT.validate_json(data) for data in values("data: ")]
    assert values("event: ") == [event.type for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")

    def text(item):
        return item.arguments if item.type == "function_call" else item.content[0].text

    streamed = events[-1].response.output
    delta_events = [event for event in events if event.type.endswith(".delta")]
    for index, item in enumerate(streamed):
        deltas = [
            event.delta
            for event in delta_events
            if (event.output_index, event.item_id) == (index, item.id)
        ]
        assert "".join(deltas) == text(item)
    items = [(item.type, text(item)) for item in response.output]
    assert items == [(item.type, text(item)) for item in streamed]
    return response, items


def test_reasoning_content_and_tool_calls_are_output_items_that_can_be_sent_back(server, parrot):
    request = script(parrot, f"<think>\nHm, so\n</think>\n\nWait.\n{HERMES_CALL}")
    response, items = respond(server, request, tools=FLAT_TOOLS)
    [chat] = server.chat(QUESTION, **request, tools=TOOLS)["choices"]
    message = chat["message"]
    assert items == [
        ("reasoning", message["reasoning"]),
        ("message", message["content"]),
        ("function_call", '{"city": "Rome"}'),
    ]
    assert (response.status, response.output[2].name) == ("completed", "weather")
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    truncated, items = respond(server, request, max_output_tokens=2)
    assert (truncated.incomplete_details.reason, items[-1][0]) == ("max_output_tokens", "reasoning")
    assert respond(server, script(parrot, ""))[1] == [("message", "")]

    # Sent back as input, the output items give the same prompt as the equivalent chat.
    call = response.output[2]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    question = {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}
    history = [question, *(item.model_dump(exclude_none=True) for item in response.output), result]
    salt = {"cache_salt": "x" * 9, "max_tokens": 1}
    system = {"role": "system", "content": "Be brief."}
    messages = [system, *QUESTION, message, {"role": "tool", "content": "sunny"}]
    tools = [
        {"type": "function", "function": {"strict": False} | tool["function"]} for tool in TOOLS
    ]
    length = server.chat(messages, **request | salt, tools=tools)["usage"]["prompt_tokens"]
    again, _ = respond(
        server, request | salt, input=history, instructions="Be brief.", tools=FLAT_TOOLS
    )
    assert again.usage.input_tokens == length
    assert again.usage.input_tokens_details.cached_tokens == (length - 1) // 64 * 64


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"store": True}, "`store`.*nothing is stored"),
        ({"previous_response_id": "resp_1"}, "`previous_response_id`"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, r"input\[0\].*item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"include": ["message.output_text.logprobs"]}, "log-probabilities"),
        ({"extra_body": {"prompt_logprobs": 1}}, "`prompt_logprobs`"),
        ({"extra_body": {"chat_template": "x"}}, "`chat_template`"),
        ({"extra_body": {"max_tokens": 5}}, "use `max_output_tokens`"),
        ({"extra_body": {"include_reasoning": False}}, "`include_reasoning`.*except as true"),
    ],
    ids=str,
)
def test_unsupported_responses_features_are_rejected_by_name(server, fields, expected_error):
    with pytest.raises(openai.BadRequestError, match=expected_error):
        server.openai.responses.create(**{"model": "", "input": "Hello"} | fields)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_agents_sdk_runs_a_tool_and_gets_typed_output(server, parrot, monkeypatch, is_streamed):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)
    cities = []
    turns = [script(parrot, text) for text in (HERMES_CALL, '{"sky": "blue"}')]
    for turn in turns:
        turn["max_output_tokens"] = turn.pop("max_tokens")

    class Forecast(pydantic.BaseModel):
        sky: str

    @agents.function_tool
    def weather(city: str) -> str:
        cities.append(city)
        # The parrot needs another script for its second turn.
        agent.model_settings.extra_body = turns[1]
        return "sunny"

    client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    agent = agents.Agent(
        name="Forecaster",
        instructions="Be brief.",
        model=agents.OpenAIResponsesModel(turns[0]["model"], client),
        model_settings=agents.ModelSettings(extra_body=turns[0]),
        tools=[weather],
        output_type=Forecast,
    )

    async def run():
        if not is_streamed:
            return await agents.Runner.run(agent, "Weather?")
        result = agents.Runner.run_streamed(agent, "Weather?")
        assert [event async for event in result.stream_events()]
        return result

    assert (asyncio.run(run()).final_output, cities) == (Forecast(sky="blue"), ["Rome"])
    with pytest.raises(openai.NotFoundError, match="not stored"):
        server.openai.responses.retrieve("resp_1")
