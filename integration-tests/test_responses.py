"""`/v1/responses`, on a model that says what each test scripts."""

import asyncio

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from harness.parrot import Parrot
from harness.weather import HERMES, QUESTION, TOOLS, script

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
FLAT_TOOLS = [
    {"type": "function", "strict": False, "description": None} | t["function"] for t in TOOLS
]


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return Parrot(tmp_path_factory.mktemp("parrot"))


@pytest.fixture(scope="module")
def server(start, parrot):
    with start(parrot.model) as server:
        yield server


def respond(server, request, **more):
    """A response, which its stream must add up to. Both must fit the types of OpenAI's client."""
    body = request | {"input": "Weather?"} | more
    body.setdefault("max_output_tokens", body.pop("max_tokens"))
    whole = Response.model_validate(server.post("/v1/responses", **body).json())
    lines = server.post("/v1/responses", **body, stream=True).text.split("\n")
    events = [EVENT.validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [line[7:] for line in lines if line.startswith("event: ")] == [e.type for e in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")

    def text(item):
        return item.arguments if item.type == "function_call" else item.content[0].text

    streamed = events[-1].response.output
    deltas = [event for event in events if event.type.endswith(".delta")]
    for index, item in enumerate(streamed):
        own = [
            each.delta for each in deltas if (each.output_index, each.item_id) == (index, item.id)
        ]
        assert "".join(own) == text(item)
    items = [[(item.type, text(item)) for item in output] for output in (whole.output, streamed)]
    assert items[0] == items[1]
    return whole, items[0]


def test_a_response_has_an_item_for_its_thought_its_text_and_each_call(server, parrot):
    request = script(parrot, f"<think>\nHm, so\n</think>\n\nWait.\n{HERMES}")
    whole, items = respond(server, request, tools=FLAT_TOOLS)
    [chat] = server.chat(QUESTION, **request, tools=TOOLS)["choices"]
    message = chat["message"]
    assert items == [
        ("reasoning", message["reasoning"]),
        ("message", message["content"]),
        ("function_call", '{"city": "Rome"}'),
    ]
    assert (whole.status, whole.output[2].name) == ("completed", "weather")
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens

    cut, items = respond(server, request, max_output_tokens=2)
    assert (cut.incomplete_details.reason, items[-1][0]) == ("max_output_tokens", "reasoning")
    assert respond(server, script(parrot, ""))[1] == [("message", "")]

    # The output comes back as input, and makes the prompt that chat makes of the same.
    call = whole.output[2]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    asked = {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}
    history = [asked, *(item.model_dump(exclude_none=True) for item in whole.output), result]
    salt = {"cache_salt": "x" * 9, "max_tokens": 1}
    system = {"role": "system", "content": "Be brief."}
    messages = [system, *QUESTION, message, {"role": "tool", "content": "sunny"}]
    tools = [{"type": "function", "function": {"strict": False} | t["function"]} for t in TOOLS]
    length = server.chat(messages, **request | salt, tools=tools)["usage"]["prompt_tokens"]
    again, _ = respond(
        server, request | salt, input=history, instructions="Be brief.", tools=FLAT_TOOLS
    )
    assert again.usage.input_tokens == length
    assert again.usage.input_tokens_details.cached_tokens == (length - 1) // 64 * 64


@pytest.mark.parametrize(
    ("fields", "cause"),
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
def test_what_a_response_cannot_have_is_refused_by_name(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.openai.responses.create(**{"model": "", "input": "Hello"} | fields)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_agents_sdk_runs_a_tool_and_gets_typed_output(server, parrot, monkeypatch, is_streamed):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)
    cities, turns = [], [script(parrot, text) for text in (HERMES, '{"sky": "blue"}')]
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
