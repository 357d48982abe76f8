"""No request field is silently ignored: each is applied, known to be harmless, or rejected."""

import re

import lorax.types
import pytest
from anthropic.types.beta import message_create_params
from huggingface_hub import TextGenerationInputGenerateParameters
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from harness.fields import declared_fields, examples, fields_of, objects_in, required_fields
from harness.models import tiny_tokenizer

PROMPT = "the quick brown fox"
MESSAGES = [{"role": "user", "content": PROMPT}]
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
ANTHROPIC = "/v1/messages"
TOKENS_ROUTE = "/inference/v1/generate"
BODIES = {
    "/generate": {"inputs": PROMPT, "parameters": {"max_new_tokens": 2}},
    "/generate_stream": {"inputs": PROMPT, "parameters": {"max_new_tokens": 2}},
    "/": {"inputs": PROMPT, "parameters": {"max_new_tokens": 2}},
    "/invocations": {"inputs": PROMPT, "parameters": {"max_new_tokens": 2}},
    "/embed": {"inputs": PROMPT},
    "/classify_batch": {"inputs": [PROMPT]},
    COMPLETIONS: {"prompt": PROMPT, "max_tokens": 2, "temperature": 0},
    CHAT: {"messages": MESSAGES, "max_tokens": 2, "temperature": 0},
    RESPONSES: {"input": PROMPT, "max_output_tokens": 2, "temperature": 0},
    ANTHROPIC: {"messages": MESSAGES, "max_tokens": 2, "temperature": 0},
    f"{ANTHROPIC}/count_tokens": {"messages": MESSAGES},
    TOKENS_ROUTE: {"token_ids": [5, 6], "sampling_params": {"max_tokens": 2, "temperature": 0}},
    "/v1/embeddings": {"input": PROMPT},
    "/classify": {"input": PROMPT},
    "/v1/rerank": {"query": PROMPT, "documents": [PROMPT]},
    "/rerank": {"query": PROMPT, "documents": [PROMPT]},
    "/score": {"text_1": PROMPT, "text_2": PROMPT},
    "/tokenize": {"prompt": PROMPT},
    "/detokenize": {"tokens": [5, 6]},
}
LORAX_ROUTES = [route for route, body in BODIES.items() if "inputs" in body]

SDK_PARAMETERS = {
    CHAT: chat_create_params.CompletionCreateParamsStreaming,
    COMPLETIONS: completion_create_params.CompletionCreateParamsStreaming,
    RESPONSES: response_create_params.ResponseCreateParamsStreaming,
    "/v1/embeddings": embedding_create_params.EmbeddingCreateParams,
    ANTHROPIC: message_create_params.MessageCreateParamsStreaming,
}
# An object of any other `type` must be rejected.
SUPPORTED_TYPES = {
    *("text", "image_url", "refusal", "content", "json_schema", "json_object"),
    *("function", "allowed_tools", "function_call", "function_call_output"),
    *("message", "reasoning", "reasoning_text", "input_text", "output_text", "input_image"),
}
ANTHROPIC_TYPES = {
    *("text", "image", "base64", "url", "thinking", "tool_use", "tool_result", "custom"),
    *("auto", "any", "tool", "none", "enabled", "adaptive", "disabled", "json_schema"),
}
# Applied, although the OpenAPI schema does not list them.
APPLIED_AS_JSON = {
    # The chat template gets whole messages and tools.
    *("messages.name", "messages.tool_call_id", "messages.tool_calls.id", "messages.function_call"),
    *("tools.function.description", "tools.output_schema"),
    # Fields of the Responses API that are translated to chat fields.
    *("text.format.schema", "tool_choice.name", "tool_choice.mode", "tool_choice.tools"),
}
# Fields that may be ignored, by the end of their dotted path.
HARMLESS = {
    # Accounts, billing and storage at OpenAI.
    *("metadata", "service_tier", "store", "storage_routing"),
    *("access_programs", "background_options", "include_obfuscation"),
    # Hints to a cache.
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_breakpoint"),
    *("prompt_cache_options.mode", "prompt_cache_options.ttl", "comparison_response_id"),
    # These concern only built-in tools, which are rejected, and optional parts of a response.
    *("max_tool_calls", "include", "reasoning.summary", "reasoning.generate_summary"),
    # Labels of a schema, which is always enforced.
    *("json_schema.name", "json_schema.description", "json_schema.strict"),
    *("format.name", "format.description", "format.strict"),
    # Metadata on the items of earlier responses.
    *("input.id", "input.status", "input.phase", "input.summary", "input.caller", "input.async"),
    *("content.annotations", "content.logprobs"),
    # Accounts and speed at Anthropic, and its retries after a refusal. The SDK sends the last three
    # as headers.
    *("billing_policy", "inference_geo", "speed", "fallbacks", "fallback_credit_token"),
    *("betas", "user_profile_id", "workspace_id"),
    # Hints to Anthropic's cache, and checks of its signatures.
    *("cache_control", "diagnostics", "thinking.block_binding"),
    # Arguments are always streamed as they come.
    "tools.eager_input_streaming",
    # Metadata on the blocks of earlier messages.
    *("citations", "content.caller"),
}
# Objects that are not declared, and of which some fields are harmless and others rejected.
MIXED = {"prompt_cache_options", "image"}
MIXED |= {"messages.content.transformations", "messages.content.content.transformations"}
# Declared objects that may have any keys.
FREE_FORM = {"tools.input_schema"}


@pytest.fixture(scope="module")
def openapi(server):
    return server.http.get("/openapi.json").json()


def error_of(response):
    """Returns the error message of a response, or an empty string if it succeeded."""
    if response.is_success:
        return ""
    assert response.status_code in (400, 404, 422), response.text
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


def send(server, route, query=None, **fields):
    return server.http.post(route, params=query, json=BODIES[route] | fields)


def is_rejected(response, path):
    return f"`{path}` is not supported" in re.sub(r"\[\d+\]", "", error_of(response))


@pytest.mark.parametrize("route", SDK_PARAMETERS)
def test_every_sdk_field_is_applied_harmless_or_rejected(server, openapi, route):
    declared = declared_fields(openapi, route)
    if route == RESPONSES:
        declared |= declared_fields(openapi, CHAT) - {"top_logprobs"}
    if route == ANTHROPIC:
        declared |= {"model", "stream"}
    supported_types = ANTHROPIC_TYPES if route == ANTHROPIC else SUPPORTED_TYPES
    outcomes = {}

    def visit(typed_dict, prefix, post):
        """Classifies an object's fields. `post` sends a request that holds such an object."""
        for name, annotation in fields_of(typed_dict).items():
            path = prefix + name
            if name == "type" or path in APPLIED_AS_JSON | FREE_FORM:
                continue
            if path in declared | MIXED:
                outcomes.setdefault(path, "applied")
                for inner, depth in objects_in(annotation):
                    visit_inner(inner, depth, name, path, post)
                continue
            if any(f".{path}".endswith(f".{suffix}") for suffix in HARMLESS):
                outcome = "harmless"
            elif any(is_rejected(post({name: value}), path) for value in examples(annotation)):
                outcome = "rejected"
            else:
                outcome = None
            # A path occurs once for each member of a union, and must be handled in all of them.
            outcomes[path] = outcomes.get(path, outcome) and outcome

    def visit_inner(typed_dict, depth, name, path, post):
        minimal = required_fields(typed_dict)

        def post_inner(fields):
            value = fields | minimal | fields  # first, as an error names only one field
            for _ in range(depth):
                value = [value]
            return post({name: value})

        kind = minimal.get("type")
        if kind is None or kind in supported_types:
            visit(typed_dict, f"{path}.", post_inner)
        else:
            response = post_inner({})
            by_field = any(is_rejected(response, f"{path}.{field}") for field in minimal)
            rejected = by_field or kind in error_of(response) or f"{path}: " in error_of(response)
            outcomes[f"{path} of type {kind}"] = "rejected" if rejected else None

    visit(SDK_PARAMETERS[route], "", lambda fields: send(server, route, **fields))
    missing = [path for path, outcome in outcomes.items() if not outcome]
    assert not missing, "\n".join(missing)
    user = "metadata.user_id" if route == ANTHROPIC else "user"
    assert outcomes["model"] == outcomes[user] == "applied"


def test_every_lorax_and_hub_client_field_is_applied_or_rejected(server, openapi):
    models = {
        "": lorax.types.Request,
        "parameters.": lorax.types.Parameters,
        "parameters.merged_adapters.": lorax.types.MergedAdapters,
        "parameters.response_format.": lorax.types.ResponseFormat,
    }
    paths = {
        prefix + (field.alias or name)
        for prefix, model in models.items()
        for name, field in model.model_fields.items()
    }
    paths |= {f"parameters.{name}" for name in fields_of(TextGenerationInputGenerateParameters)}
    undeclared = paths - declared_fields(openapi, "/generate")
    assert "parameters.watermark" in undeclared
    for path in undeclared:
        parameters = {path.removeprefix("parameters."): 2}
        assert is_rejected(send(server, "/generate", parameters=parameters), path), path


@pytest.mark.parametrize("route", ["/generate", COMPLETIONS, CHAT])
def test_no_route_ignores_an_option_of_another_route(server, openapi, route):
    def options(route):
        paths = (path.removeprefix("parameters.") for path in declared_fields(openapi, route))
        return {path for path in paths if "." not in path}

    others = options("/generate") | options(COMPLETIONS) | options(CHAT)
    ignored = set()
    for name in others - options(route) - {"inputs"}:
        value = {"effort": "low"} if name == "reasoning" else 2
        fields = {name: value}
        if route == "/generate":
            fields = {"parameters": BODIES[route]["parameters"] | fields}
        if f"{name}`" not in error_of(send(server, route, **fields)):
            ignored.add(name)
    # `prediction` only affects speed. The others only modify a rejected field, or a stream.
    harmless = {"prediction", "parallel_tool_calls", "return_tokens_as_token_ids", "stream_options"}
    assert ignored <= harmless


@pytest.mark.parametrize("route", BODIES)
def test_unknown_fields_that_look_like_adapter_selectors_are_rejected(server, route):
    selectors = {
        **dict.fromkeys(["adapter", "adapter_id", "adapter_name", "adapterId", "model_id"], "sql"),
        **dict.fromkeys(["lora_path", "lora_adapter_id", "LORA", "peft_model"], "sql"),
        "lora_id": 0,
        "lora": [{"id": 0, "scale": 0.5}],
        "lora_request": {"lora_name": "sql"},
        "adapter_version": 1,
        "lora_scale": 0,
        "use_lora": False,
        "weights": [1, 2],
        "extra_body": {"model": "sql"},
    }
    is_lorax = route in LORAX_ROUTES
    for name, value in (selectors | ({"model": "sql"} if is_lorax else {})).items():
        assert f"`{name}`" in error_of(send(server, route, **{name: value}))
        if is_lorax and name != "adapter_id":
            response = send(server, route, parameters={name: value})
            assert f"`parameters.{name}`" in error_of(response)
    if not is_lorax:
        assert "`parameters`" in error_of(send(server, route, parameters={"adapter_id": "sql"}))
    for name in ("model", "adapter_id", "lora-scale"):
        assert f"query parameter `{name}`" in error_of(send(server, route, {name: "0.5"}))


@pytest.mark.parametrize("key", ["strategy", "weight", "colour"])
def test_merged_adapters_rejects_unknown_fields(server, key):
    merge = {"merged_adapters": {"ids": ["a", "b"], key: "ties"}}
    for response in (send(server, CHAT, **merge), send(server, "/generate", parameters=merge)):
        assert key in error_of(response) and "`merge_strategy`" in error_of(response)


def test_adapter_management_routes_reject_all_unknown_fields(server, adapter):
    adapter_dir = adapter()
    route = "/adapters/strict"
    files = {path.name: path.read_bytes() for path in adapter_dir.iterdir()}
    assert server.http.put(route, files=files).is_success
    staged = {"stage": "true"}
    rejections = [
        (server.http.put(route, files=files, params=staged), "`stage`"),
        (server.post(f"{route}/activate", version=1, weight=0.1), "`weight`"),
        (server.http.get(route, params={"limit": 1}), "`limit`"),
        (server.http.get("/adapters", params={"state": "resident"}), "`state`"),
        (server.http.delete(route, params={"version": 1}), "`version`"),
        (server.http.request("DELETE", route, json={"version": 1}), "no body"),
    ]
    for response, expected_error in rejections:
        assert expected_error in error_of(response)
    assert len(server.versions("strict")[1]) == 1
    assert server.http.request("DELETE", route, json={}).is_success


def test_load_unload_and_pause_handle_vllms_fields(server, adapter):
    adapter_dir = adapter()
    assert "`lora_scale`" in error_of(server.load("loaded", adapter_dir, lora_scale=0.5))
    assert server.load(
        "loaded", adapter_dir, base_model_name="a", is_3d_lora_weight=False
    ).is_success
    assert server.post("/v1/unload_lora_adapter", lora_name="loaded", lora_int_id=1).is_success
    pause = server.http.post("/pause", params={"wait_for_inflight_requests": "true"})
    assert "mode=wait" in error_of(pause)
    assert server.http.get("/is_paused").json() == {"is_paused": False}


def image(**fields):
    part = {"type": "image_url", "image_url": {"url": "data:,"} | fields}
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        (CHAT, {"max_new_tokens": 4}, "`max_new_tokens` is not supported; use `max_completion_t"),
        (CHAT, {"repeat_penalty": 1.1}, "except as 1; use `repetition_penalty`"),
        (CHAT, {"repeat_last_n": 64, "presence_penalty": 1}, "`repeat_last_n`"),
        (CHAT, {"regex": "a+"}, "use `structured_outputs`"),
        (CHAT, {"do_sample": True}, "use `temperature`"),
        (CHAT, {"thinking": {"type": "disabled"}}, "use `reasoning_effort`"),
        (CHAT, {"enable_thinking": False}, "use `reasoning_effort`"),
        (CHAT, {"web_search_options": {}}, "`web_search_options`"),
        (CHAT, image(max_dynamic_patch=1), "`messages[0].content[0].image_url.max_dynamic_patch`"),
        (CHAT, image(detail="lowest"), "`detail` must be"),
        (CHAT, {"messages": [MESSAGES[0] | {"prefix": True}]}, "use `continue_final_message`"),
        (CHAT, {"messages": [MESSAGES[0] | {"adapter": "sql"}]}, "`messages[0].adapter`"),
        (COMPLETIONS, {"thinking_token_budget": 0}, "`thinking_token_budget`"),
        (COMPLETIONS, {"truncation_side": "right"}, 'except as "left"'),
        (COMPLETIONS, {"structured_outputs": {"disable_any_whitespace": True}}, "any_whitespace`"),
        (RESPONSES, {"messages": MESSAGES}, "`messages`"),
        (RESPONSES, {"n": 2}, "`n`"),
        (TOKENS_ROUTE, {"sampling_params": {"bad_words": ["a"]}}, "`bad_words`"),
        (TOKENS_ROUTE, {"stream": True}, "`stream`"),
        ("/generate", {"temperature": 0.5}, "use `parameters.temperature`"),
        ("/generate", {"parameters": {"max_tokens": 4}}, "use `parameters.max_new_tokens`"),
        ("/v1/embeddings", {"embed_dtype": "float16"}, "`embed_dtype`"),
        ("/v1/rerank", {"max_tokens_per_doc": 8}, "use `truncate_prompt_tokens`"),
        ("/classify", {"inputs": PROMPT, "model": "sql"}, "use `parameters.adapter_id`"),
        ("/tokenize", {"messages": MESSAGES}, "only one of"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_unsupported_fields_that_would_change_the_output_are_rejected(
    server, route, fields, message
):
    assert message in error_of(send(server, route, **fields))


def output_of(response):
    """Returns the part of a response that is the same for equal requests."""
    assert response.is_success, response.text
    body = response.json()
    if "output" in body:
        return [item["content"] for item in body["output"]]
    return body.get("choices") or body.get("data") or body


@pytest.mark.parametrize(
    "route",
    ["/generate", COMPLETIONS, CHAT, RESPONSES, TOKENS_ROUTE, "/v1/embeddings", "/tokenize"],
)
def test_harmless_and_disabled_fields_do_not_change_the_output(server, llama, route):
    harmless = {
        "user": "amy",
        "metadata": {"adapter": "sql"},
        "prompt_cache_key": "a",
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "priority": 1,
        "cache_prompt": True,
        "mirostat_tau": 5,
        "flora": "exploration",
        "model": str(llama),
    }
    disabled = {
        **dict.fromkeys(["adapter", "lora_request", "moderation", "mm_processor_kwargs"]),
        **{"lora": [], "lora_path": [None], "lora_scale": 1.0, "extra_body": {}, "bad_words": []},
        **{"mirostat": 0, "repeat_penalty": 1.0, "repeat_last_n": 64, "top_n_sigma": -1},
        **{"verbosity": "medium", "modalities": ["text"], "function_call": "none", "store": False},
        "do_sample": False,
    }
    query = {"api-version": "2024-10-21"}
    with_extras = send(server, route, query, **harmless, **disabled)
    assert output_of(with_extras) == output_of(send(server, route))


def test_keys_inside_schemas_and_template_kwargs_are_not_validated_as_fields(server):
    schema = {"type": "object", "properties": {"adapter": {"type": "null"}, "lora": {"enum": [1]}}}
    response = send(
        server,
        CHAT,
        tools=[{"type": "function", "function": {"name": "load", "parameters": schema}}],
        tool_choice="none",
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        chat_template_kwargs={"adapter_name": "sql"},
    )
    assert response.is_success, response.text


def test_health_pages_and_listing_routes_ignore_query_parameters(server):
    routes = ["/", "/health", "/metrics", "/info", "/v1/models", "/server_info", "/dashboard"]
    for route in [*routes, "/docs/", "/openapi.json"]:
        assert server.http.get(route, params={"model": "a", "api-version": "1"}).is_success, route


def test_typical_p_reasoning_effort_and_skip_special_tokens_are_applied(server, adapter):
    sampling = {"temperature": 1.0, "seed": 1}
    native = server.generate(PROMPT, typical_p=0.2, **sampling)
    sampling |= {"max_tokens": 8, "ignore_eos_token": True, "return_token_ids": True}
    [typical] = server.complete(PROMPT, typical_p=0.2, **sampling)["choices"]
    [plain] = server.complete(PROMPT, **sampling)["choices"]
    assert typical["token_ids"] == [token["id"] for token in native["details"]["tokens"]]
    assert typical["token_ids"] != plain["token_ids"]

    adapter_dir = adapter()
    tokenizer = tiny_tokenizer()
    (adapter_dir / "chat_template.jinja").write_text(
        "{{ messages[0].content }} {{ reasoning_effort }}"
    )
    chat = server.chat(MESSAGES, adapter_dir, reasoning={"effort": "low"}, **sampling)
    assert chat["prompt_token_ids"] == tokenizer.encode(f"{PROMPT} low")

    tokens = [*tokenizer.encode(PROMPT), tokenizer.eos_token_id]
    for skip in (False, True):
        text = server.post("/detokenize", tokens=tokens, skip_special_tokens=skip).json()["prompt"]
        assert text == tokenizer.decode(tokens, skip_special_tokens=skip)


@pytest.mark.parametrize(
    ("route", "fields", "expected_error"),
    [
        (
            CHAT,
            {"tools": [{"function": {"name": "f", "input_schema": {}}}]},
            "`input_schema`",
        ),
        (CHAT, {"documents": [{"text": "a"}]}, "does not show `documents`"),
        (CHAT, {"chat_template_kwargs": {"tools": []}}, "cannot be set in"),
        ("/v1/embeddings", {"prompt_name": "query"}, "`prompt_name` needs"),
        (
            "/v1/embeddings",
            {"messages": None, "input": "x", "chat_template_kwargs": {"a": 1}},
            "except with `messages`",
        ),
    ],
)
def test_fields_that_would_not_reach_the_prompt_are_rejected(server, route, fields, expected_error):
    response = server.post(route, **{"messages": [{"role": "user", "content": "x"}]} | fields)
    assert response.status_code == 400 and expected_error in response.text
