"""Fuzzes the HTTP API: each request must succeed or get a client error, never a server error."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.adapters import make_adapter
from harness.fuzzing import altered, cases, damaged, json_values
from harness.server import TIMEOUT, isolated_environment

pytestmark = pytest.mark.slow

SCHEMATHESIS_CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
MERGE = {"ids": ["a", "a"], "weights": [1, 2], "merge_strategy": "ties", "density": 0.5}
SAMPLING = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.1, "stop": ["x"]}
TOOL_CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
TOOL_USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "1", "content": "x"}
BODIES = {  # valid requests that use many features at once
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
    "/v1/messages": {
        "model": "a",
        "system": [{"type": "text", "text": "be"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "so"}, TOOL_USE]},
            {"role": "user", "content": [TOOL_RESULT]},
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "none"},
        "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
        "stop_sequences": ["x"],
        "max_tokens": 2,
    },
    "/tokenize": {
        "model": "a",
        "messages": [
            {"role": "assistant", "tool_calls": [TOOL_CALL]},
            {"role": "tool", "content": "x"},
        ],
        "tools": [{"function": {"name": "f", "parameters": SCHEMA}}],
        "chat_template_kwargs": {"eos_token": "x"},
        "continue_final_message": True,
    },
    "/v1/load_lora_adapter": {"lora_name": "b", "lora_path": "a", "load_inplace": True},
}
REPLACEMENTS = json_values("a", "type", "text", "content", "role", "$ref", "#", "org/repo", "../a")


@pytest.fixture(scope="module")
def server(start, llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fuzz")
    adapter = make_adapter(llama, directory / "a", r=2)
    (adapter / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    with start(llama, "--adapter-dir", directory, "--max-total-tokens", 96) as server:
        yield server


@pytest.mark.parametrize("route", BODIES)
def test_a_mutated_request_never_causes_a_server_error(server, route):
    def send(content):
        return server.http.post(
            route, content=content, headers={"Content-Type": "application/json"}
        )

    @cases(100)
    @given(st.data())
    def fuzz(data):
        bodies = altered(BODIES[route], REPLACEMENTS).map(json.dumps)
        response = send(data.draw(st.one_of(bodies, bodies, damaged(valid_body))))
        assert response.status_code in (200, 400, 404, 422, 424), response.text
        assert response.is_success or response.json()["error"]

    valid_body = json.dumps(BODIES[route]).encode()
    assert send(valid_body).status_code == 200
    fuzz()
    assert "panicked" not in server.log and "Traceback" not in server.log


def successes_by_route(server):
    return {
        sample.labels["route"]: sample.value
        for sample in server.metrics()["lorabay_requests_total"]
        if sample.labels["status"] == "200"
    }


def test_schemathesis_finds_no_violation_of_the_openapi_schema(server, tmp_path):
    before = successes_by_route(server)
    result = subprocess.run(
        [
            Path(sys.executable).with_name("schemathesis"),
            *("run", f"{server.url}/api-doc/openapi.json", "--checks", SCHEMATHESIS_CHECKS),
            *("--phases", "examples,coverage,fuzzing", "--max-examples", "25"),
            *("--exclude-path", "/pause"),  # which would block all the other requests
            *("--exclude-path", "/v1/messages/count_tokens"),  # which repeats /v1/messages
            *("--generation-deterministic", "--suppress-health-check", "all"),
            *("--request-timeout", str(TIMEOUT)),
        ],
        env=isolated_environment(PYTHONHASHSEED="0"),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:]
    after = successes_by_route(server)
    served = {route for route, count in after.items() if count > before.get(route, 0)}
    assert served >= {"/generate", "/v1/completions", "/v1/chat/completions", "/tokenize"}
