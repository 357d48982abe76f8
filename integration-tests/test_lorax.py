"""Compatibility with LoRAX's clients, routes and flags, and with vLLM's flags."""

import asyncio
import json

import lorax
import pytest
from huggingface_hub import InferenceClient, constants
from huggingface_hub.errors import GenerationError
from lorax.types import MergedAdapters

from harness.models import tiny_tokenizer
from harness.reference import TOLERANCE, all_logprobs, assert_same_output, load_peft
from harness.server import lorabay

PROMPT = "the quick brown fox"
SHORT = {"max_new_tokens": 8, "ignore_eos_token": True}
SCHEMA = {"enum": [{"a": 1}, {"b": 2}]}


def test_sync_and_async_lorax_clients_get_the_same_text_with_and_without_streaming(server, adapter):
    request = {"adapter_id": str(adapter()), "adapter_source": "local", **SHORT}
    expected = server.generate(PROMPT, request["adapter_id"])["generated_text"]

    async def asynchronously():
        client = lorax.AsyncClient(server.url)
        events = [event async for event in client.generate_stream(PROMPT, **request)]
        return await client.generate(PROMPT, **request), events

    client = lorax.Client(server.url)
    blocking = client.generate(PROMPT, **request), list(client.generate_stream(PROMPT, **request))
    for response, events in (blocking, asyncio.run(asynchronously())):
        assert response.generated_text == events[-1].generated_text == expected
        assert "".join(event.token.text for event in events if not event.token.special) == expected
        assert response.details.finish_reason == events[-1].details.finish_reason == "length"


def test_the_lorax_client_supports_merges_structured_output_and_errors(server, adapter):
    client = lorax.Client(server.url)
    ids = [str(adapter("a")), str(adapter("b"))]
    merged = MergedAdapters(ids=ids, weights=[1, 0], density=0)
    text = client.generate(PROMPT, merged_adapters=merged, **SHORT).generated_text
    assert text == server.generate(PROMPT, ids[0])["generated_text"]
    response = client.generate(PROMPT, response_format={"type": "json_object", "schema": SCHEMA})
    assert json.loads(response.generated_text) in SCHEMA["enum"]
    with pytest.raises(lorax.errors.GenerationError, match="mispelt"):
        list(client.generate_stream(PROMPT, adapter_id="mispelt"))
    with pytest.raises(lorax.errors.ValidationError, match="watermark"):
        client.generate(PROMPT, watermark=True)
    with pytest.raises(lorax.errors.ValidationError, match="no classification head"):
        client.classify(PROMPT)


def test_best_of_returns_the_best_sequence_and_lists_the_others(server):
    def mean_logprob(tokens):
        return sum(token.logprob for token in tokens) / len(tokens)

    for _ in range(5):
        best = lorax.Client(server.url).generate(PROMPT, best_of=2, do_sample=True, **SHORT)
        [other] = best.details.best_of_sequences
        assert mean_logprob(best.details.tokens) > mean_logprob(other.tokens)
        again = server.generate(PROMPT, do_sample=True, seed=other.seed)
        assert again["generated_text"] == other.generated_text


def test_return_k_alternatives_truncate_and_return_full_text(server, llama):
    client = lorax.Client(server.url)
    long_prompt = "~" * 5000 + PROMPT
    kept_ids = tiny_tokenizer().encode(long_prompt)[-3:]
    request = {"truncate": 3, "return_full_text": True, **SHORT}
    response = client.generate(
        long_prompt, return_k_alternatives=4, decoder_input_details=True, **request
    )
    assert [token.id for token in response.details.prefill] == kept_ids
    assert (
        response.generated_text
        == long_prompt + server.complete(kept_ids, max_tokens=8)["choices"][0]["text"]
    )
    assert (
        list(client.generate_stream(long_prompt, **request))[-1].generated_text
        == response.generated_text
    )
    expected = all_logprobs(load_peft(llama), kept_ids)[-1].topk(4)
    top = response.details.tokens[0].alternative_tokens
    assert [token.id for token in top] == expected.indices.tolist()
    assert [token.logprob for token in top] == pytest.approx(
        expected.values.tolist(), abs=TOLERANCE
    )

    filtered = client.generate(PROMPT, top_k=2, typical_p=0.99, return_k_alternatives=4, **SHORT)
    assert all(len(token.alternative_tokens) <= 2 for token in filtered.details.tokens)


def test_penalties_on_generate_count_the_prompt_tokens(server, llama):
    ids = tiny_tokenizer().encode(PROMPT * 2)
    logits = all_logprobs(load_peft(llama), ids)[-1]
    for token_id in set(ids):
        logits[token_id] += 2 * ids.count(token_id) / len(ids) + 1.5
    response = server.generate(PROMPT * 2, frequency_penalty=-2, presence_penalty=-1.5)
    first = response["details"]["tokens"][0]
    assert first["logprob"] == pytest.approx(float(logits.log_softmax(dim=0).max()), abs=TOLERANCE)


def test_huggingface_inference_client_generates_and_chats(server, hub, adapter, monkeypatch):
    # In offline mode, the client would refuse to call even a server on loopback.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", hub.environment["HF_ENDPOINT"])
    client = InferenceClient(server.url, token="none")
    adapter_dir = str(adapter())
    request = {"adapter_id": adapter_dir, "max_new_tokens": 8}
    expected = server.generate(PROMPT, adapter_dir, ignore_eos_token=False)
    assert client.text_generation(PROMPT, **request) == expected["generated_text"]
    events = list(client.text_generation(PROMPT, stream=True, details=True, **request))
    expected_ids = [token["id"] for token in expected["details"]["tokens"]]
    assert [event.token.id for event in events] == expected_ids
    text = client.text_generation(PROMPT, grammar={"type": "json", "value": SCHEMA})
    assert json.loads(text) in SCHEMA["enum"]
    with pytest.raises(GenerationError, match="mispelt"):
        client.text_generation(PROMPT, adapter_id="mispelt")

    request = {
        "messages": [{"role": "user", "content": PROMPT}],
        "model": adapter_dir,
        "max_tokens": 8,
    }
    [choice] = client.chat_completion(temperature=0, **request).choices
    assert choice.message.content == server.chat(**request)["choices"][0]["message"]["content"]
    chunks = client.chat_completion(temperature=0, stream=True, **request)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content


def test_health_invocations_and_tokenize_routes(server):
    for route in ("/", "/ping", "/health", "/startup"):
        response = server.http.get(route)
        assert (response.status_code, response.content) == (200, b"")
    body = {"inputs": PROMPT, "parameters": SHORT}
    assert server.post("/invocations", **body).json() == [server.post("/generate", **body).json()]

    text = "é the 中文<eos>"
    expected = tiny_tokenizer()(text, return_offsets_mapping=True)
    assert server.post("/tokenize", inputs=text).json() == [
        {"id": token_id, "text": token, "start": start, "stop": stop}
        for token_id, token, (start, stop) in zip(
            expected.input_ids, expected.tokens(), expected.offset_mapping, strict=True
        )
    ]


def test_info_has_every_field_of_lorax(server):
    info = server.http.get("/info").json()
    fields_by_type = {
        str: "model_id model_dtype model_device_type version model_pipeline_tag",
        type(None): "model_sha sha docker_label request_logger_url",
        int: "max_concurrent_requests max_best_of max_stop_sequences max_input_length "
        "max_total_tokens max_batch_total_tokens max_waiting_tokens validation_workers",
        float: "waiting_served_ratio",
        bool: "eager_prefill",
    }
    for field_type, names in fields_by_type.items():
        assert {type(info[name]) for name in names.split()} == {field_type}


def test_responses_have_loraxs_headers(server, llama, hub, adapter):
    ids = [hub.publish("acme/headers", adapter("a")), str(adapter("中 b"))]
    response = server.try_generate("é" + PROMPT, merged_adapters={"ids": ids})
    headers = response.headers
    prompt_tokens = len(tiny_tokenizer().encode("é" + PROMPT))
    expected = {
        "x-compute-type": "cpu+optimized",
        "x-compute-characters": "20",
        "x-model-id": str(llama),
        "x-adapter-id": ",".join(ids).replace("中", "%E4%B8%AD"),
        "x-adapter-source": "hub",
        "x-prompt-tokens": str(prompt_tokens),
        "x-generated-tokens": "8",
        "x-skipped-tokens": str(response.json()["details"]["skipped_tokens"]),
        "x-total-tokens": str(prompt_tokens + 8),
    }
    assert {name: headers[name] for name in expected} == expected
    parts = sum(int(headers[f"x-{part}-time"]) for part in ("validation", "queue", "inference"))
    assert 0 <= int(headers["x-total-time"]) - parts <= 2  # each is rounded down
    times = (
        "x-compute-time",
        "x-time-per-token",
        "x-time-to-first-token",
        "x-time-per-output-token",
    )
    assert all(headers[name].isdigit() for name in times)
    streamed = server.post("/v1/completions", prompt=PROMPT, model=ids[1], stream=True).headers
    assert (streamed["x-adapter-source"], streamed["x-accel-buffering"]) == ("local", "no")


@pytest.mark.slow
def test_a_lorax_command_line_works_unchanged(server, launch, llama, hub, adapter, tmp_path):
    default = adapter("a")
    pinned = adapter("b")
    hub.publish("acme/lorax-base", llama, revision="v2", token="hf_made_up")
    flags = f"""--adapter-id {hub.publish("acme/lorax-default", default)} --adapter-source hub
        --preloaded-adapter-ids {pinned} --preloaded-adapter-source local --eager-prefill false
        --compile --num-shard 1 --sharded false --huggingface-hub-cache {tmp_path / "cache"}"""
    env = {"MAX_BEST_OF": "5", "HF_API_TOKEN": "hf_made_up", "MAX_WAITING_TOKENS": "20"}
    download = lorabay(
        "serve",
        "--model-id",
        "acme/lorax-base@v2",
        "--download-only",
        *flags.split(),
        env=hub.environment | env,
    )
    assert download.returncode == 0 and hub.downloads["acme/lorax-base", "model.safetensors"] == 1
    migrated = launch("acme/lorax-base@v2", *flags.split(), env=env)
    assert hub.downloads["acme/lorax-base", "model.safetensors"] == 1
    assert all(
        f"--{name} is not needed" in migrated.log for name in ("compile", "max-waiting-tokens")
    )
    info = migrated.http.get("/info").json()
    assert (info["model_id"], info["max_best_of"]) == ("acme/lorax-base", 5)

    assert_same_output(migrated.generate(PROMPT), server.generate(PROMPT, default))
    assert_same_output(migrated.generate(PROMPT, "__base_model__"), server.generate(PROMPT))
    response = migrated.generate(PROMPT, pinned, adapter_source="local")
    assert_same_output(response, server.generate(PROMPT, pinned))
    assert [entry["pinned"] for entry in migrated.status()["adapters"]] == [True, True]
    assert migrated.try_generate(PROMPT, default).status_code == 424  # a directory, not a Hub id


@pytest.mark.slow
def test_a_vllm_command_line_works_unchanged(server, launch, llama, adapter):
    adapter_dir = adapter(r=32)
    flags = f"""--host 127.0.0.1 --max-model-len 100 --tensor-parallel-size 1 --dtype float
        --enable-lora {llama} --max-lora-rank 8 --max-loras 2 --max-cpu-loras 4
        --lora-modules sql={adapter_dir}"""
    migrated = launch(None, *flags.split(), env={"OTLP_ENDPOINT": "", "NUM_SHARD": "", "DTYPE": ""})
    assert all(
        f"--{name} is not needed" in migrated.log for name in ("enable-lora", "max-lora-rank")
    )
    assert [card.max_model_len for card in migrated.openai.models.list()] == [100, None]
    assert (
        migrated.complete(PROMPT, "sql")["choices"]
        == server.complete(PROMPT, adapter_dir)["choices"]
    )
