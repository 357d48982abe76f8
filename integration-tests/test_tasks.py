"""One decoder that serves classification, embedding, reranking and generation adapters."""

import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore, Transformer
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

import lorabay
from harness.adapters import adapt, make_adapter
from harness.models import tiny_tokenizer
from harness.reference import TOLERANCE, difference, load_base, load_peft, logprobs
from harness.server import concurrently
from harness.server import lorabay as command

TEXT = "the quick brown fox jumps over the lazy dog, " * 25
IDS = tiny_tokenizer().encode(TEXT)
LABELS = {0: "sad", 1: "calm", 2: "glad"}


def assert_close(served, expected):
    torch.testing.assert_close(torch.tensor(served), expected.detach(), atol=1e-4, rtol=1e-4)


class TaskAdapter(NamedTuple):
    path: Path
    output: torch.Tensor  # PEFT's logits or hidden states for `IDS`


@pytest.fixture(scope="module")
def tasks(llama, tmp_path_factory):
    """Saves an adapter for each pooling task, and returns them by name."""
    root = tmp_path_factory.mktemp("tasks")
    configs = {
        "classifier": (AutoModelForSequenceClassification, "SEQ_CLS", {"id2label": LABELS}),
        "reward": (AutoModelForSequenceClassification, "SEQ_CLS", {"num_labels": 1}),
        "tagger": (AutoModelForTokenClassification, "TOKEN_CLS", {"num_labels": 37}),
        "embedder": (AutoModel, "FEATURE_EXTRACTION", {}),
    }
    torch.manual_seed(0)
    adapters = {}
    for name, (model_class, task_type, options) in configs.items():
        path = root / name
        model = adapt(model_class.from_pretrained(llama, **options), path, task_type=task_type)
        [output] = model(input_ids=torch.tensor([IDS]))[0]
        adapters[name] = TaskAdapter(path, output)
        if name == "classifier":
            model.config.save_pretrained(path)  # for its labels
    return adapters


def test_pooling_tasks_are_batched_with_generation_and_match_peft(server, llama, tasks, adapter):
    generator = adapter()
    classifier = tasks["classifier"]
    classify = partial(server.pool, "/classify", input=TEXT)
    requests = [
        lambda: classify(classifier.path),
        lambda: classify(tasks["reward"].path, use_activation=False),
        lambda: classify(tasks["tagger"].path),
        lambda: server.pool("/v1/embeddings", tasks["embedder"].path, input=IDS),
        lambda: server.generate(TEXT, generator, decoder_input_details=True),
    ]
    assert len(IDS) > 256  # so the prefill is chunked
    with server.stream("fox", max_new_tokens=8000) as events:
        next(events)
        *pooled, generated = concurrently(lambda send: send(), requests)
    classified, reward, tagged, embedded = (response["data"][0] for response in pooled)
    assert_close(classified["probs"], classifier.output.softmax(-1))
    assert classified["label"] == LABELS[int(classifier.output.argmax())]
    assert classified["num_classes"] == 3
    assert_close(reward["probs"], tasks["reward"].output)
    assert_close([token["probs"] for token in tagged["tokens"]], tasks["tagger"].output.softmax(-1))
    last_hidden_state = tasks["embedder"].output[-1]
    assert_close(embedded["embedding"], torch.nn.functional.normalize(last_hidden_state, dim=0))
    assert difference(generated, load_peft(llama, generator)) < TOLERANCE

    again = classify(classifier.path)
    assert again["usage"]["cached_tokens"] >= 256
    assert_close(again["data"][0]["probs"], classifier.output.softmax(-1))


def test_classification_pools_the_last_token_before_the_padding(server, llama, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(llama, pad_token_id=0)
    model = adapt(base, tmp_path, task_type="SEQ_CLS")
    model.config.save_pretrained(tmp_path)
    [served] = server.pool("/classify", tmp_path, input=[5, 0, 7, 0, 0])["data"]
    assert_close(served["probs"], model(torch.tensor([[5, 0, 7]])).logits[0].softmax(-1))


def test_a_reranker_that_scores_by_yes_and_no_logits_matches_cross_encoder(server, llama, tmp_path):
    modules = [Transformer(str(llama), transformer_task="text-generation"), LogitScore(70, 80)]
    reranker = CrossEncoder(modules=modules)
    pairs = [("a fox", "the lazy dog"), ("a fox", "wizards")]
    reranker.tokenizer.pad_token = reranker.tokenizer.eos_token
    reranker.save(str(tmp_path), create_model_card=False)
    (tmp_path / "model.safetensors").unlink()
    adapt(reranker[0].auto_model, tmp_path)
    response = server.pool("/score", tmp_path, text_1="a fox", text_2=[text for _, text in pairs])
    expected = reranker.predict(pairs, batch_size=1, convert_to_tensor=True)
    assert_close([item["score"] for item in response["data"]], expected)


def test_using_an_adapter_for_the_wrong_task_is_a_clear_error(server, tasks, adapter):
    def error_of(response):
        assert response.status_code in (400, 422, 424), response.text
        return response.text

    classifier = str(tasks["classifier"].path)
    generator = adapter()
    assert "is a classifier" in error_of(server.try_generate("fox", classifier))
    assert "use /classify" in error_of(server.post("/v1/embeddings", model=classifier, input="fox"))
    assert "SEQ_CLS" in error_of(server.post("/classify", model=str(generator), input="fox"))
    assert "one label" in error_of(server.post("/score", model=classifier, text_1="a", text_2="b"))
    assert "empty" in error_of(server.post("/v1/embeddings", input=["fox", ""]))
    merge = {"lora_adapters": [classifier, str(tasks["reward"].path)]}
    assert "differ in their task" in error_of(server.post("/classify", input="fox", **merge))
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    assert "takes no images" in error_of(server.post("/v1/chat/completions", messages=image))
    (generator / "modules.json").write_text("{")
    assert "modules.json" in error_of(
        server.post("/v1/embeddings", model=str(generator), input="fox")
    )
    assert server.generate("fox", generator)["generated_text"]


def test_the_python_client_and_batch_jobs_support_pooling_tasks(server, llama, tasks, tmp_path):
    client = lorabay.Client(server.url)
    base = AutoModelForSequenceClassification.from_pretrained(llama, id2label=LABELS)
    live_model = adapt(base, tmp_path / "live", task_type="SEQ_CLS")
    client.push("moods", live_model)
    [result] = client.classify(TEXT, "moods")
    client.delete("moods")
    logits = live_model(torch.tensor([IDS])).logits[0]
    assert (result.label, result.adapter_version) == (LABELS[int(logits.argmax())], 1)
    assert_close(result.probs, logits.softmax(-1))
    assert result.usage == lorabay.Usage(len(IDS), 0, len(IDS), cached_tokens=0)

    embedder = tasks["embedder"]
    adapted, plain = client.embed([TEXT, TEXT], [embedder.path, None], normalize=False)
    assert_close(adapted.embedding, embedder.output[-1])
    base_states = load_base(llama).model(torch.tensor([IDS])).last_hidden_state
    assert_close(plain.embedding, base_states[0, -1])
    assert client.score(TEXT, [TEXT, "fox"], embedder.path)[0] == pytest.approx(1)

    classifier = tasks["classifier"]
    embed_body = {"model": str(embedder.path), "input": TEXT, "normalize": False}
    lines = [
        {"url": "/v1/embeddings", "body": embed_body},
        {"url": "/classify", "body": {"model": str(classifier.path), "input": TEXT}},
    ]
    requests = tmp_path / "in"
    requests.write_text("\n".join(map(json.dumps, lines)))
    assert command("batch", requests, "-o", tmp_path / "out", "--url", server.url).returncode == 0
    records = map(json.loads, (tmp_path / "out").read_text().splitlines())
    embedded, classified = (record["response"]["body"]["data"][0] for record in records)
    assert_close(embedded["embedding"], embedder.output[-1])
    assert_close(classified["probs"], classifier.output.softmax(-1))


def test_alora_matches_peft_and_reuses_the_base_models_prefix_cache(server, llama, adapter):
    first = adapter("first", alora_invocation_tokens=[7, 8, 9])
    second = adapter("second", alora_invocation_tokens=[9, 8])
    # These have the same weights, and differ only in their invocation tokens.
    twins = [adapter(f"twin-{n}", seed=1, alora_invocation_tokens=[n]) for n in (11, 12)]
    conversation = [7, 8, 9, *IDS[:200]]
    cases = [
        (first, [*conversation, 7, 8, 9, 20, 21]),
        (second, [*conversation, 9, 8, 20, 21]),
        *((twin, [*conversation, 11, 12, *IDS[:90]]) for twin in twins),
        (second, conversation),  # never invoked
    ]
    server.complete(conversation, max_tokens=1)
    options = {"max_tokens": 3, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    for adapter_dir, prompt in cases:
        response = server.complete(
            prompt, adapter_dir, allowed_token_ids=[*range(30, 300)], **options
        )
        assert response["usage"]["prompt_tokens_details"]["cached_tokens"] == 192
        [choice] = response["choices"]
        ids = prompt + choice["token_ids"]
        served = torch.tensor(choice["logprobs"]["token_logprobs"])
        assert (served - logprobs(load_peft(llama, adapter_dir), ids)[-3:]).abs().max() < TOLERANCE
        is_base = (served - logprobs(load_peft(llama), ids)[-3:]).abs().max() < 10 * TOLERANCE
        assert is_base == (prompt is conversation)

    mixed = adapter("mixed", alora_invocation_tokens=[7], modules_to_save=["lm_head"])
    assert "nothing but plain LoRA" in server.try_generate("fox", mixed).text


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_unconverted_pissa_and_olora_adapters_match_peft(server, llama, tmp_path, method):
    configs = [{"r": 4, "lora_alpha": 10}, {"r": 7, "use_dora": True, "use_rslora": True}]
    for index, config in enumerate(configs):
        adapter_dir = make_adapter(llama, tmp_path / str(index), init_lora_weights=method, **config)
        response = server.generate(TEXT[:90], adapter_dir, decoder_input_details=True)
        assert difference(response, load_peft(llama, adapter_dir)) < TOLERANCE
