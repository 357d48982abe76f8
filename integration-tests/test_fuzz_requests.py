"""Bodies that use every feature, each with one part changed, are served or refused."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.adapters import make_adapter
from harness.fuzzing import altered, cases, damaged, json_values

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
MERGE = {"ids": ["a", "a"], "weights": [1, 2], "merge_strategy": "ties", "density": 0.5}
SAMPLING = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.1, "stop": ["x"]}
CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
BODIES = {
    "/generate": {
        "inputs": "the fox",
        "parameters": SAMPLING
        | {"merged_adapters": MERGE, "truncate": 2, "best_of": 2, "typical_p": 0.9}
        | {"decoder_input_details": True, "return_k_alternatives": 2, "max_new_tokens": 2},
    },
    "/generate_stream": {
        "inputs": "the fox",
        "parameters": {"adapter_id": "a", "max_new_tokens": 2, "seed": 1, "api_token": "hf_x"},
    },
    "/v1/completions": SAMPLING
    | {"model": "a", "prompt": [[1, 2], [3]], "n": 2, "echo": True, "logprobs": 2, "max_tokens": 2}
    | {"logit_bias": {"1": 2}, "allowed_token_ids": [1, 2], "stop_token_ids": [2], "min_tokens": 1}
    | {"truncate_prompt_tokens": 2, "min_p": 0.1, "presence_penalty": 1, "seed": 1},
    "/v1/chat/completions": {
        "model": "a",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "the fox"}]}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 2,
    },
    "/tokenize": {
        "model": "a",
        "messages": [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "x"}],
        "tools": [{"function": {"name": "f", "parameters": SCHEMA}}],
        "chat_template_kwargs": {"eos_token": "x"},
        "continue_final_message": True,
    },
    "/v1/load_lora_adapter": {"lora_name": "b", "lora_path": "a", "load_inplace": True},
}
values = json_values("a", "type", "text", "content", "role", "$ref", "#", "org/repo", "../a")


@pytest.fixture(scope="module")
def server(start, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    adapter = make_adapter(llama, folder / "a", r=2)
    (adapter / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    with start(llama, "--adapter-dir", folder, "--max-total-tokens", 64) as server:
        yield server


@pytest.mark.parametrize("route", BODIES)
def test_an_altered_body_is_never_the_servers_fault(server, route):
    def send(content):
        return server.http.post(
            route, content=content, headers={"Content-Type": "application/json"}
        )

    @cases(100)
    @given(st.data())
    def fuzz(data):
        bodies = altered(BODIES[route], values).map(json.dumps)
        reply = send(data.draw(st.one_of(bodies, bodies, damaged(whole))))
        assert reply.status_code in (200, 400, 404, 422, 424), reply.text
        assert reply.is_success or reply.json()["error"]

    whole = json.dumps(BODIES[route]).encode()
    assert send(whole).status_code == 200
    fuzz()
    assert "panicked" not in server.log and "Traceback" not in server.log
