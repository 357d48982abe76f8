"""/v1/chat/completions, and templates against transformers."""

import json

import openai
import pytest
from transformers import AutoTokenizer

from harness.adapters import make_adapter
from harness.models import SMOL, VOCABULARY_SIZE, real_model, tiny_tokenizer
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
# Without this, the messages would be rewritten until the template showed them all.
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


def as_openai(messages):
    """There, arguments are text."""
    return json.loads(
        json.dumps(messages).replace(json.dumps(ARGUMENTS), json.dumps(json.dumps(ARGUMENTS)))
    )


def prompt(server, model, messages, **body):
    reply = server.chat(as_openai(messages), model, max_tokens=1, return_token_ids=True, **body)
    return reply["prompt_token_ids"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_adapters_template_renders_as_in_transformers(server, adapter, name):
    tokenizer, folder = tiny_tokenizer(), adapter()
    tokenizer.chat_template, tokenizer.bos_token = TEMPLATES[name], "the"
    tokenizer.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for options in ({"add_generation_prompt": True}, {"continue_final_message": True}):
        expected = tokenizer.apply_chat_template(HISTORY, TOOLS, mood="calm", **options).input_ids
        body = {"tools": TOOLS, "chat_template_kwargs": {"mood": "calm"}, **options}
        served = prompt(server, folder, HISTORY, **body)
        assert tokenizer.decode(served) == tokenizer.decode(expected)
        assert served == expected


def test_a_real_models_template_renders_as_in_transformers(launch):
    model = real_model(SMOL)
    server, tokenizer = launch(model), AutoTokenizer.from_pretrained(model)
    for messages in (QUESTION, [*HISTORY[:2], HISTORY[-1], *QUESTION]):
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        assert prompt(server, None, messages) == expected
    question = [{"role": "user", "content": "What is the capital of France? Be brief."}]
    [choice] = server.chat(question)["choices"]
    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"


def test_an_answer_without_content_is_empty(server):
    null, empty = ([*QUESTION, {"role": "assistant", "content": text}] for text in (None, ""))
    assert prompt(server, None, null) == prompt(server, None, empty)


def test_a_template_is_found_however_it_was_saved(server, adapter):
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
        ((folder := adapter(f"a{index}")) / name).write_bytes(content.encode())
        assert tokenizer.decode(prompt(server, folder, QUESTION)) == "a\nb\nthe quick brown fox"
    inherited = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    assert prompt(server, adapter("plain"), QUESTION) == inherited


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% if %}", "syntax error"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "fuel"),
    ],
)
def test_a_failing_template_fails_only_chat(server, client, adapter, source, cause):
    ((folder := adapter()) / "chat_template.jinja").write_text(source)
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(model=str(folder), messages=QUESTION)
    assert server.complete("fox", folder)["choices"]


def test_chat_is_pefts_answer_streamed_or_not(server, client, llama, tmp_path):
    folder = str(make_adapter(llama, tmp_path / "a"))
    parts = [{"type": "text", "text": text} for text in ("the quick", "brown fox")]
    request = {"model": folder, "messages": [{"role": "user", "content": parts}], "temperature": 0}
    request |= {"max_completion_tokens": 12, "logprobs": True, "top_logprobs": 3, "n": 2}
    request["extra_body"] = {"return_token_ids": True, "ignore_eos": True}
    raw = client.chat.completions.with_raw_response.create(**request)
    whole = raw.parse()
    assert (whole.object, whole.model) == ("chat.completion", folder)
    assert raw.headers["x-adapter-digest"] == server.adapter(folder)["digest"]
    assert (
        tiny_tokenizer().decode(whole.prompt_token_ids)
        == "user: the quick\nbrown fox<eos>assistant: "
    )

    choice = whole.choices[1]
    ids = whole.prompt_token_ids + choice.token_ids
    expected = all_logprobs(load_peft(llama, folder), ids)[-13:-1].topk(3)
    assert choice.token_ids == expected.indices[:, 0].tolist()
    for entry, values in zip(choice.logprobs.content, expected.values.tolist(), strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values, abs=TOLERANCE)
        assert (entry.token, entry.logprob) == (
            entry.top_logprobs[0].token,
            entry.top_logprobs[0].logprob,
        )
    assert choice.message.content == tiny_tokenizer().decode(
        choice.token_ids, skip_special_tokens=True
    )

    *chunks, last = client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **request
    )
    assert {(chunk.object, chunk.model, chunk.id) for chunk in chunks} == {
        ("chat.completion.chunk", folder, last.id)
    }
    parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == 1]
    assert "".join(part.delta.content for part in parts) == choice.message.content
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * 11
    assert [part.finish_reason for part in parts] == [None] * 11 + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    request |= request.pop("extra_body")
    streamed = server.post("/v1/chat/completions", stream=True, **request)
    assert streamed.headers["x-adapter-digest"] == raw.headers["x-adapter-digest"]


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(
    ("body", "cause"),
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
        ({"tools": TOOLS, "tool_choice": allowed("auto", "other")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "tool_choice"),
        ({"max_tokens": 4.5}, "max_tokens"),
        ({"tools": TOOLS * 2}, "clock"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"chat_template": "x"}, "chat_template"),
        ({"adapter_name": "sql"}, "adapter_name"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_chats_are_named(server, body, cause, stream):
    response = server.post(
        "/v1/chat/completions", **{"messages": QUESTION, "stream": stream} | body
    )
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_vllms_tokenize_uses_the_adapters_template(server, adapter):
    ((folder := adapter()) / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    tokenizer = tiny_tokenizer()
    ids = tokenizer.encode("the quick brown fox!")
    context = server.http.get("/info").json()["max_total_tokens"]
    expected = {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": None}
    assert server.post("/tokenize", model=str(folder), messages=QUESTION).json() == expected
    reply = server.post("/tokenize", prompt="the quick brown fox!", return_token_strs=True).json()
    assert reply == expected | {"token_strs": tokenizer.convert_ids_to_tokens(ids)}
    missing = server.post("/tokenize", prompt="x", model="mispelt")
    assert (missing.status_code, missing.json()["error"]["type"]) == (404, "NotFoundError")


def test_detokenize_uses_the_adapters_tokenizer(server, adapter):
    tokenizer, folder = tiny_tokenizer(), adapter(vocabulary=VOCABULARY_SIZE + 1)
    tokenizer.add_tokens("<new>")
    tokenizer.save_pretrained(folder)
    ids = tokenizer.encode(text := "the <new> 😀<eos>")
    assert server.post("/detokenize", model=str(folder), tokens=ids).json() == {"prompt": text}
    refused = server.post("/detokenize", tokens=ids)
    assert refused.status_code == 400 and "vocabulary" in refused.json()["error"]["message"]
