"""/v1/chat/completions, /tokenize and /detokenize, compared with transformers and PEFT."""

import json

import openai
import pytest
from transformers import AutoTokenizer

from harness.adapters import make_adapter
from harness.models import VOCABULARY_SIZE, tiny_tokenizer
from harness.reference import TOLERANCE, all_logprobs, load_peft

QUESTION = [{"role": "user", "content": "the quick brown fox"}]
ARGUMENTS = {"zone": "Zürich <b> 😀", "at": [1, 2.0, 1e-7, 1e22, None, True], "none": {}}
TOOLS = [
    {
        "function": {
            "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}},
            "name": "clock",
            "description": 'It\'s "now"\n',
        },
        "type": "function",
    }
]
HISTORY = [
    {"role": "system", "content": "  Be brief. "},
    {"role": "user", "content": "中文 time?", "name": "ann"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "clock", "arguments": ARGUMENTS}}
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "noon"},
    {"role": "assistant", "content": "<think>hm</think>\n\nWell."},
    {"role": "assistant", "content": "It is "},
]
# The server rewrites messages that a template would drop, so each template must render them all.
EVERY_MESSAGE = """{% for m in messages %}
{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}{{ m.content }}{% endfor %}"""
TEMPLATES = {
    "blocks": """{% for m in messages %}
    {% if m.role == 'system' %}{{ m.content }}{% continue %}{% endif %}
    {% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}
    {%- set text = (m.content or '').split('</think>')[-1].lstrip('\\n') %}
  <{{ m['role'] | upper }}{{ loop.index0 }} {{ m.get('name', '-') }}>
    {% generation %}
{{ text | trim }}{{ eos_token if not loop.last }}
    {%- endgeneration %}

{% endfor %}
{# a comment #}
{% if add_generation_prompt and tools is not none %}go{% endif %}
""",
    "tests": """{% set tools = tools or [] %}
{% for value in [none, 'a', {}, [], 1, missing] %}{{ value is iterable }} {{ value is sequence }}
{% endfor %}"""
    + EVERY_MESSAGE,
    "json": """{{ tools | tojson }} {{ tools | tojson(indent=2) }}
{% for m in messages %}{% for call in m.tool_calls %}
{{ call.function.arguments | tojson }} {{ call.function.arguments | tojson(ensure_ascii=true) }}
{{ call | tojson(separators=(',', ':'), sort_keys=true) }}
{% endfor %}{{ m.content }}{% endfor %}""",
    "python": """{% set state = namespace(last=-1) %}{% for m in messages[::-1] %}
{% if state.last < 0 and m.role.startswith(('us', 'x')) %}{% set state.last = loop.revindex0 %}
{% endif %}{% endfor %}{{ state.last }} {{ messages | map(attribute='role') | join(',') }}
{{ tools[0].function.parameters }} {{ messages[2].content is defined }} {{ none }} {{ 7 // 2 }}
{% for key, value in messages[1].items() %}{{ key ~ '=' ~ value }}{% endfor %}
{{ bos_token }}{{ mood }} {{ documents }} {{ strftime_now('%Y') | length }}
{{ messages | selectattr('role', 'equalto', 'tool') | list | length }}
"""
    + EVERY_MESSAGE,
}


def with_string_arguments(messages):
    """Converts tool call arguments from an object to a JSON string, as OpenAI's API has them."""
    as_object = json.dumps(ARGUMENTS)
    as_string = json.dumps(as_object)
    return json.loads(json.dumps(messages).replace(as_object, as_string))


def prompt_token_ids(server, model, messages, **body):
    messages = with_string_arguments(messages)
    response = server.chat(messages, model, max_tokens=1, return_token_ids=True, **body)
    return response["prompt_token_ids"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_adapters_template_renders_as_in_transformers(server, adapter, name):
    adapter_dir = adapter()
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATES[name]
    tokenizer.bos_token = "the"
    tokenizer.save_pretrained(adapter_dir)
    tokenizer = AutoTokenizer.from_pretrained(adapter_dir)
    for options in ({"add_generation_prompt": True}, {"continue_final_message": True}):
        expected = tokenizer.apply_chat_template(HISTORY, TOOLS, mood="calm", **options).input_ids
        body = {"tools": TOOLS, "chat_template_kwargs": {"mood": "calm"}, **options}
        served = prompt_token_ids(server, adapter_dir, HISTORY, **body)
        assert tokenizer.decode(served) == tokenizer.decode(expected)
        assert served == expected


def test_null_assistant_content_renders_as_empty(server):
    null = [*QUESTION, {"role": "assistant", "content": None}]
    empty = [*QUESTION, {"role": "assistant", "content": ""}]
    assert prompt_token_ids(server, None, null) == prompt_token_ids(server, None, empty)


def test_a_chat_template_is_loaded_from_every_file_format(server, adapter):
    source = "a\n{% if true %}\nb\n{% endif %}\n{{ messages[0].content }}\n"
    files = [
        ("chat_template.jinja", source),
        ("chat_template.jinja", "\ufeff" + source.replace("\n", "\r\n")),
        ("tokenizer_config.json", json.dumps({"chat_template": source})),
        (
            "tokenizer_config.json",
            json.dumps({"chat_template": [{"name": "default", "template": source}]}),
        ),
    ]
    tokenizer = tiny_tokenizer()
    for index, (name, content) in enumerate(files):
        adapter_dir = adapter(f"a{index}")
        (adapter_dir / name).write_bytes(content.encode())
        assert (
            tokenizer.decode(prompt_token_ids(server, adapter_dir, QUESTION))
            == "a\nb\nthe quick brown fox"
        )
    inherited = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    assert prompt_token_ids(server, adapter("plain"), QUESTION) == inherited


@pytest.mark.parametrize(
    ("source", "expected_error"),
    [
        ("{% if %}", "syntax error"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "fuel"),
    ],
)
def test_a_broken_template_fails_chat_but_not_completions(
    server, client, adapter, source, expected_error
):
    adapter_dir = adapter()
    (adapter_dir / "chat_template.jinja").write_text(source)
    with pytest.raises(openai.BadRequestError, match=expected_error):
        client.chat.completions.create(model=str(adapter_dir), messages=QUESTION)
    assert server.complete("fox", adapter_dir)["choices"]


def test_chat_matches_peft_with_and_without_streaming(server, client, llama, tmp_path):
    adapter_dir = str(make_adapter(llama, tmp_path / "a"))
    tokenizer = tiny_tokenizer()
    parts = [{"type": "text", "text": text} for text in ("the quick", "brown fox")]
    request = {
        "model": adapter_dir,
        "messages": [{"role": "user", "content": parts}],
        "temperature": 0,
        "max_completion_tokens": 12,
        "logprobs": True,
        "top_logprobs": 3,
        "n": 2,
    }
    extra_body = {"return_token_ids": True, "ignore_eos": True}
    raw = client.chat.completions.with_raw_response.create(**request, extra_body=extra_body)
    completion = raw.parse()
    assert (completion.object, completion.model) == ("chat.completion", adapter_dir)
    assert raw.headers["x-adapter-digest"] == server.adapter(adapter_dir)["digest"]
    prompt = tokenizer.decode(completion.prompt_token_ids)
    assert prompt == "user: the quick\nbrown fox<eos>assistant: "

    choice = completion.choices[1]
    token_ids = completion.prompt_token_ids + choice.token_ids
    expected = all_logprobs(load_peft(llama, adapter_dir), token_ids)[-13:-1].topk(3)
    assert choice.token_ids == expected.indices[:, 0].tolist()
    for entry, values in zip(choice.logprobs.content, expected.values.tolist(), strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values, abs=TOLERANCE)
        best = entry.top_logprobs[0]
        assert (entry.token, entry.logprob) == (best.token, best.logprob)
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)

    *chunks, usage_chunk = client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **request, extra_body=extra_body
    )
    assert {(chunk.object, chunk.model, chunk.id) for chunk in chunks} == {
        ("chat.completion.chunk", adapter_dir, usage_chunk.id)
    }
    parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == 1]
    assert "".join(part.delta.content for part in parts) == choice.message.content
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * 11
    assert [part.finish_reason for part in parts] == [None] * 11 + ["length"]
    assert (usage_chunk.choices, usage_chunk.usage) == ([], completion.usage)
    streamed = server.post("/v1/chat/completions", stream=True, **request, **extra_body)
    assert streamed.headers["x-adapter-digest"] == raw.headers["x-adapter-digest"]


def allowed_tools(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(
    ("body", "expected_error"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
        ({"messages": [{"content": "x"}]}, "role"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": allowed_tools("auto", "other")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": allowed_tools("required")}, "tool_choice"),
        ({"max_tokens": 4.5}, "max_tokens"),
        ({"tools": TOOLS * 2}, "clock"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"chat_template": "x"}, "chat_template"),
        ({"adapter_name": "sql"}, "adapter_name"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_invalid_chat_requests_are_rejected_with_the_reason(server, body, expected_error, stream):
    response = server.post(
        "/v1/chat/completions", **{"messages": QUESTION, "stream": stream} | body
    )
    assert response.status_code == 400 and expected_error in response.json()["error"]["message"]


def test_tokenize_uses_the_adapters_chat_template(server, adapter):
    adapter_dir = adapter()
    (adapter_dir / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    tokenizer = tiny_tokenizer()
    ids = tokenizer.encode("the quick brown fox!")
    max_model_len = server.http.get("/info").json()["max_total_tokens"]
    expected = {
        "count": len(ids),
        "max_model_len": max_model_len,
        "tokens": ids,
        "token_strs": None,
    }
    assert server.post("/tokenize", model=str(adapter_dir), messages=QUESTION).json() == expected
    response = server.post(
        "/tokenize", prompt="the quick brown fox!", return_token_strs=True
    ).json()
    assert response == expected | {"token_strs": tokenizer.convert_ids_to_tokens(ids)}
    missing = server.post("/tokenize", prompt="x", model="mispelt")
    assert (missing.status_code, missing.json()["error"]["type"]) == (404, "NotFoundError")


def test_detokenize_uses_the_adapters_tokenizer(server, adapter):
    adapter_dir = adapter(vocabulary=VOCABULARY_SIZE + 1)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens("<new>")
    tokenizer.save_pretrained(adapter_dir)
    text = "the <new> 😀<eos>"
    ids = tokenizer.encode(text)
    assert server.post("/detokenize", model=str(adapter_dir), tokens=ids).json() == {"prompt": text}
    rejected = server.post("/detokenize", tokens=ids)
    assert rejected.status_code == 400 and "vocabulary" in rejected.json()["error"]["message"]
