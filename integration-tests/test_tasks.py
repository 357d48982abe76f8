"""One decoder as classifier, embedder, reranker, judge and writer."""

import json
from functools import partial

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


@pytest.fixture(scope="module")
def made(llama, tmp_path_factory):
    """Each adapter's directory, and PEFT's output for `IDS`."""
    root, made = tmp_path_factory.mktemp("tasks"), {}
    forms = {
        "moods": (AutoModelForSequenceClassification, "SEQ_CLS", {"id2label": LABELS}),
        "reward": (AutoModelForSequenceClassification, "SEQ_CLS", {"num_labels": 1}),
        "tags": (AutoModelForTokenClassification, "TOKEN_CLS", {"num_labels": 37}),
        "vectors": (AutoModel, "FEATURE_EXTRACTION", {}),
    }
    torch.manual_seed(0)
    for name, (kind, task, options) in forms.items():
        model = adapt(kind.from_pretrained(llama, **options), root / name, task_type=task)
        made[name] = root / name, model(input_ids=torch.tensor([IDS]))[0][0]
        if name == "moods":
            model.config.save_pretrained(root / name)
    return made


def test_all_tasks_share_steps_with_generation_and_match_peft(server, llama, made, adapter):
    writer = adapter()
    classify = partial(server.pool, "/classify", input=TEXT)
    calls = [
        lambda: classify(made["moods"][0]),
        lambda: classify(made["reward"][0], use_activation=False),
        lambda: classify(made["tags"][0]),
        lambda: server.pool("/v1/embeddings", made["vectors"][0], input=IDS),
        lambda: server.generate(TEXT, writer, decoder_input_details=True),
    ]
    assert len(IDS) > 256  # more than a step
    with server.stream("fox", max_new_tokens=8000) as events:
        next(events)
        *replies, text = concurrently(lambda call: call(), calls)
    moods, reward, tags, vector = (reply["data"][0] for reply in replies)
    assert_close(moods["probs"], made["moods"][1].softmax(-1))
    assert (moods["label"], moods["num_classes"]) == (LABELS[int(made["moods"][1].argmax())], 3)
    assert_close(reward["probs"], made["reward"][1])
    assert_close([token["probs"] for token in tags["tokens"]], made["tags"][1].softmax(-1))
    assert_close(vector["embedding"], torch.nn.functional.normalize(made["vectors"][1][-1], dim=0))
    assert difference(text, load_peft(llama, writer)) < TOLERANCE

    again = classify(made["moods"][0])
    assert again["usage"]["cached_tokens"] >= 256
    assert_close(again["data"][0]["probs"], made["moods"][1].softmax(-1))


def test_a_verdict_is_read_before_padding(server, llama, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(llama, pad_token_id=0)
    (model := adapt(base, tmp_path, task_type="SEQ_CLS")).config.save_pretrained(tmp_path)
    [served] = server.pool("/classify", tmp_path, input=[5, 0, 7, 0, 0])["data"]
    assert_close(served["probs"], model(torch.tensor([[5, 0, 7]])).logits[0].softmax(-1))


def test_a_reranker_that_answers_yes_or_no(server, llama, tmp_path):
    chain = [Transformer(str(llama), transformer_task="text-generation"), LogitScore(70, 80)]
    reranker, pairs = CrossEncoder(modules=chain), [("a fox", "the lazy dog"), ("a fox", "wizards")]
    reranker.tokenizer.pad_token = reranker.tokenizer.eos_token
    reranker.save(str(tmp_path), create_model_card=False)
    (tmp_path / "model.safetensors").unlink()
    adapt(reranker[0].auto_model, tmp_path)
    reply = server.pool("/score", tmp_path, text_1="a fox", text_2=[text for _, text in pairs])
    expected = reranker.predict(pairs, batch_size=1, convert_to_tensor=True)
    assert_close([each["score"] for each in reply["data"]], expected)


def test_the_wrong_task_is_a_clear_error(server, made, adapter):
    def refusal(response):
        assert response.status_code in (400, 422, 424), response.text
        return response.text

    moods, writer = str(made["moods"][0]), adapter()
    assert "is a classifier" in refusal(server.try_generate("fox", moods))
    assert "use /classify" in refusal(server.post("/v1/embeddings", model=moods, input="fox"))
    assert "SEQ_CLS" in refusal(server.post("/classify", model=str(writer), input="fox"))
    assert "one label" in refusal(server.post("/score", model=moods, text_1="a", text_2="b"))
    assert "empty" in refusal(server.post("/v1/embeddings", input=["fox", ""]))
    merge = {"lora_adapters": [moods, str(made["reward"][0])]}
    assert "differ in their task" in refusal(server.post("/classify", input="fox", **merge))
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    assert "takes no images" in refusal(server.post("/v1/chat/completions", messages=image))
    (writer / "modules.json").write_text("{")
    assert "modules.json" in refusal(server.post("/v1/embeddings", model=str(writer), input="fox"))
    assert server.generate("fox", writer)["generated_text"]


def test_the_python_api_and_batch_jobs(server, llama, made, tmp_path):
    client, (vectors, states) = lorabay.Client(server.url), made["vectors"]
    base = AutoModelForSequenceClassification.from_pretrained(llama, id2label=LABELS)
    client.push("moods", live := adapt(base, tmp_path / "live", task_type="SEQ_CLS"))
    [verdict], logits = client.classify(TEXT, "moods"), live(torch.tensor([IDS])).logits[0]
    client.delete("moods")
    assert (verdict.label, verdict.adapter_version) == (LABELS[int(logits.argmax())], 1)
    assert_close(verdict.probs, logits.softmax(-1))
    own, plain = client.embed([TEXT, TEXT], [vectors, None], normalize=False)
    assert_close(own.embedding, states[-1])
    assert_close(plain.embedding, load_base(llama).model(torch.tensor([IDS]))[0][0, -1])
    assert client.score(TEXT, [TEXT, "fox"], vectors)[0] == pytest.approx(1)

    body = {"model": str(vectors), "input": TEXT, "normalize": False}
    lines = [{"url": "/v1/embeddings", "body": body}]
    lines.append({"url": "/classify", "body": {"model": str(made["moods"][0]), "input": TEXT}})
    (requests := tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    assert command("batch", requests, "-o", tmp_path / "out", "--url", server.url).returncode == 0
    records = map(json.loads, (tmp_path / "out").read_text().splitlines())
    embedded, classified = (record["response"]["body"]["data"][0] for record in records)
    assert_close(embedded["embedding"], states[-1])
    assert_close(classified["probs"], made["moods"][1].softmax(-1))


def test_alora_matches_peft_and_shares_what_precedes_its_invocation(server, llama, adapter):
    calls = [[7, 8, 9], [9, 8]]
    judges = [adapter(f"judge-{n}", alora_invocation_tokens=call) for n, call in enumerate(calls)]
    judges += [adapter(f"twin-{n}", seed=1, alora_invocation_tokens=[n]) for n in (11, 12)]
    conversation = [*calls[0], *IDS[:200]]
    prompts = [[*conversation, *call, 20, 21] for call in calls]
    # Twins differ only in their invocations, and the last judge is never invoked.
    prompts += [[*conversation, 11, 12, *IDS[:90]]] * 2 + [conversation]
    judges.append(judges[1])
    server.complete(conversation, max_tokens=1)
    for judge, prompt in zip(judges, prompts, strict=True):
        options = {"max_tokens": 3, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        reply = server.complete(prompt, judge, allowed_token_ids=[*range(30, 300)], **options)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 192
        [choice], reference = reply["choices"], load_peft(llama, judge)
        ids, served = (
            prompt + choice["token_ids"],
            torch.tensor(choice["logprobs"]["token_logprobs"]),
        )
        assert (served - logprobs(reference, ids)[-3:]).abs().max() < TOLERANCE
        is_base = (served - logprobs(load_peft(llama), ids)[-3:]).abs().max() < 10 * TOLERANCE
        assert is_base == (prompt is conversation)

    mixed = adapter("mixed", alora_invocation_tokens=[7], modules_to_save=["lm_head"])
    assert "nothing but plain LoRA" in server.try_generate("fox", mixed).text


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_pissa_and_olora_are_served_as_saved(server, llama, tmp_path, method):
    forms = [{"r": 4, "lora_alpha": 10}, {"r": 7, "use_dora": True, "use_rslora": True}]
    for index, form in enumerate(forms):
        folder = make_adapter(llama, tmp_path / str(index), init_lora_weights=method, **form)
        reply = server.generate(TEXT[:90], folder, decoder_input_details=True)
        assert difference(reply, load_peft(llama, folder)) < TOLERANCE
