"""Real encoder models, called through real clients and compared with sentence-transformers."""

import lorax
import numpy as np
import openai
import pytest
import torch
from peft import LoraConfig
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    pipeline,
)

from harness.adapters import adapt
from harness.models import DISTILBERT, MINILM, MODERNBERT, MPNET, MS_MARCO, real_model
from harness.server import concurrently

pytestmark = pytest.mark.real_model

TEXTS = ["Naïve readers 😀 in Zürich", "x", "A patent clerk published four papers. " * 20]
LONG = "Seven wizards pack boxes of liquor jugs. " * 70
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is well known for its museums.", "Berlin has 3.5 million inhabitants.", LONG]


def assert_close(served, expected, tolerance=1e-5):
    np.testing.assert_allclose(served, expected, atol=tolerance)


def embeddings_of(response):
    return [item.embedding for item in response.data]


@pytest.fixture(scope="module")
def minilm(start):
    with start(real_model(MINILM)) as server:
        yield server


@pytest.fixture(scope="module")
def base_reference():
    return SentenceTransformer(str(real_model(MINILM)))


def test_embeddings_match_sentence_transformers_for_each_adapter(minilm, base_reference, tmp_path):
    torch.manual_seed(0)
    peft_model = SentenceTransformer(str(real_model(MINILM)))
    st_model = SentenceTransformer(str(real_model(MINILM)))
    peft_id = str(tmp_path / "peft")
    st_id = str(tmp_path / "sentence-transformers")
    adapt(peft_model[0].auto_model, peft_id, 0.03, task_type="FEATURE_EXTRACTION", r=16)

    # An adapter that sentence-transformers saves has its own pooling and prompts.
    lora = LoraConfig(r=4, target_modules=["query", "dense"], init_lora_weights=False)
    st_model.add_adapter(lora)
    st_model.prompts = {"query": "Find: ", "document": "Text: "}
    st_model.default_prompt_name = "document"
    st_model.max_seq_length = 100
    st_model[1].include_prompt = False
    del st_model[2]  # the normalization
    st_model.save(st_id, create_model_card=False)
    references = {"__base_model__": base_reference, peft_id: peft_model, st_id: st_model}

    embed = minilm.openai.embeddings.create
    truncate = {"truncate_prompt_tokens": -1}
    responses = concurrently(
        lambda model_id: embed(model=model_id, input=TEXTS, extra_body=truncate), references
    )
    for response, reference in zip(responses, references.values(), strict=True):
        assert_close(embeddings_of(response), reference.encode(TEXTS))
    assert (
        np.abs(np.subtract(embeddings_of(responses[0]), embeddings_of(responses[1]))).max() > 0.01
    )

    query = embed(model=st_id, input=QUERY, extra_body={"prompt_name": "query"})
    assert_close(embeddings_of(query), st_model.encode_query([QUERY]))
    scores = minilm.pool("/score", st_id, text_1=QUERY, text_2=TEXTS[:2])["data"]
    [expected] = st_model.similarity(
        st_model.encode_query(QUERY), st_model.encode_document(TEXTS[:2])
    )
    assert_close([item["score"] for item in scores], expected)


def test_embeddings_in_fixed_point_are_near_those_in_float32(launch, base_reference):
    server = launch(real_model(MINILM), "--dtype", "bfloat16")
    served = embeddings_of(server.openai.embeddings.create(model="", input=TEXTS))
    # Both have unit length, so these are cosines.
    assert (base_reference.encode(TEXTS) * served).sum(axis=1).min() > 0.99999


def test_an_encoder_applies_length_limits_truncation_and_dimensions(minilm, base_reference):
    embed = minilm.openai.embeddings.create
    with pytest.raises(openai.BadRequestError, match="is 256 tokens"):
        embed(model="", input=["short", LONG])
    response = embed(model="", input=LONG, extra_body={"truncate_prompt_tokens": -1})
    assert response.usage.prompt_tokens == 256
    assert_close(embeddings_of(response), base_reference.encode([LONG]))
    huge = " ".join(map(str, range(100_000)))
    with pytest.raises(openai.BadRequestError, match="has over"):
        embed(model="", input=huge)
    for side, kept_part in (("right", huge[:2000]), ("left", huge[-2000:])):
        truncate = {"truncate_prompt_tokens": 50, "truncation_side": side}
        assert_close(*embeddings_of(embed(model="", input=[huge, kept_part], extra_body=truncate)))
    short = embed(model="", input=TEXTS[0], dimensions=32, encoding_format="float")
    assert_close(
        embeddings_of(short),
        base_reference.encode(TEXTS[:1], truncate_dim=32, normalize_embeddings=True),
    )
    assert_close(
        lorax.Client(minilm.url).embed(TEXTS[0]).embeddings, base_reference.encode(TEXTS[0])
    )
    assert "is an encoder" in minilm.try_generate("fox").text
    assert minilm.http.get("/startup").status_code == 200


def test_reranking_and_token_classification_adapters_share_a_cross_encoder(launch, tmp_path):
    model = real_model(MS_MARCO)
    tuned = tmp_path / "tuned"
    tagger = tmp_path / "tagger"
    torch.manual_seed(0)
    references = {None: CrossEncoder(str(model)), tuned: CrossEncoder(str(model))}
    adapt(references[tuned].model, tuned, 0.02, task_type="SEQ_CLS")
    labels = dict(enumerate(["O", "B-CITY", "I-CITY"]))
    token_classifier = AutoModelForTokenClassification.from_pretrained(
        model, id2label=labels, ignore_mismatched_sizes=True
    )
    adapt(token_classifier, tagger, 0.02, task_type="TOKEN_CLS").config.save_pretrained(tagger)
    server = launch(model, "--lora-modules", f"tagger={tagger}", "--adapter-id", "tagger")

    def rerank(model_id):
        body = {"query": QUERY, "documents": DOCUMENTS, "truncate_prompt_tokens": -1}
        return server.pool("/v1/rerank", model_id or "__base_model__", **body)["results"]

    rankings = concurrently(rerank, references)
    for results, reference in zip(rankings, references.values(), strict=True):
        expected = reference.rank(QUERY, DOCUMENTS)
        assert [item["index"] for item in results] == [item["corpus_id"] for item in expected]
        scores = [item["relevance_score"] for item in results]
        assert_close(scores, [item["score"] for item in expected], 1e-4)

    tokenizer = AutoTokenizer.from_pretrained(model)
    ner = pipeline("ner", token_classifier, tokenizer=tokenizer, aggregation_strategy="simple")
    client = lorax.Client(server.url)
    texts = [TEXTS[0], DOCUMENTS[1]]
    responses = [client.classify(texts[0]), *client.classify_batch(texts)]
    for response, expected in zip(responses, ner([texts[0], *texts]), strict=True):
        assert expected and len(response.entities) == len(expected)
        for entity, expected_entity in zip(response.entities, expected, strict=True):
            assert all(
                entity[key] == expected_entity[key] for key in ("entity_group", "start", "end")
            )
            assert_close(entity["score"], expected_entity["score"], 1e-4)


@torch.no_grad()
def test_modernbert_embeds_ranks_and_classifies_tokens_beyond_its_window(launch, tmp_path):
    model = real_model(MODERNBERT)
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = TEXTS[2]
    inputs = tokenizer(text, return_tensors="pt")
    assert inputs.input_ids.shape[1] > 128
    torch.manual_seed(0)
    reranker = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    reranker = adapt(reranker, tmp_path / "reranker", 0.02, task_type="SEQ_CLS")
    tagger = AutoModelForTokenClassification.from_pretrained(model, num_labels=3)
    tagger = adapt(tagger, tmp_path / "tagger", 0.02, task_type="TOKEN_CLS")
    server = launch(model, "--threads", 1)
    assert server.http.get("/info").json()["model_impl"] == "native"

    mean = AutoModel.from_pretrained(model)(**inputs).last_hidden_state.mean(dim=1)
    response = server.openai.embeddings.create(model="", input=text)
    assert_close(embeddings_of(response), mean / mean.norm())

    body = {"query": QUERY, "documents": DOCUMENTS[:1]}
    [result] = server.pool("/v1/rerank", tmp_path / "reranker", **body)["results"]
    logit = reranker(**tokenizer(QUERY, DOCUMENTS[0], return_tensors="pt")).logits
    assert_close(result["relevance_score"], logit.sigmoid().item(), 1e-4)

    [item] = server.pool("/classify", tmp_path / "tagger", input=QUERY)["data"]
    expected = tagger(**tokenizer(QUERY, return_tensors="pt")).logits[0].softmax(dim=-1)
    assert_close([token["probs"] for token in item["tokens"]], expected, 1e-4)


def test_mpnet_embeds_through_transformers_as_sentence_transformers_does(launch, tmp_path):
    model = real_model(MPNET)
    reference = SentenceTransformer(str(model))
    expected = {"__base_model__": reference.encode(TEXTS)}
    torch.manual_seed(0)
    adapt(reference[0].auto_model, tmp_path, 0.03, task_type="FEATURE_EXTRACTION")
    expected[str(tmp_path)] = reference.encode(TEXTS)
    assert np.abs(np.subtract(*expected.values())).max() > 0.01
    server = launch(model, "--threads", 1)
    assert server.http.get("/info").json()["model_impl"] == "transformers"

    embed = server.openai.embeddings.create
    responses = concurrently(lambda model_id: embed(model=model_id, input=TEXTS), expected)
    for response, embeddings in zip(responses, expected.values(), strict=True):
        assert_close(embeddings_of(response), embeddings)
    with pytest.raises(openai.BadRequestError, match="is 384 tokens"):
        embed(model="", input=LONG)


@torch.no_grad()
def test_distilbert_classifies_and_ranks_through_transformers(launch, tmp_path):
    model = real_model(DISTILBERT)
    tokenizer = AutoTokenizer.from_pretrained(model)
    torch.manual_seed(0)
    references = {}
    for name, num_labels in (("moods", 3), ("reranker", 1)):
        base = AutoModelForSequenceClassification.from_pretrained(model, num_labels=num_labels)
        references[name] = adapt(base, tmp_path / name, 0.02, task_type="SEQ_CLS")
    server = launch(model, "--threads", 1)

    def logits(name, *texts):
        return references[name](**tokenizer(*texts, return_tensors="pt")).logits[0]

    items = server.pool("/classify", tmp_path / "moods", input=TEXTS)["data"]
    for item, text in zip(items, TEXTS, strict=True):
        assert_close(item["probs"], logits("moods", text).softmax(dim=-1), 1e-4)
    body = {"query": QUERY, "documents": DOCUMENTS[:2]}
    results = server.pool("/v1/rerank", tmp_path / "reranker", **body)["results"]
    assert len(results) == 2
    for result in results:
        logit = logits("reranker", QUERY, DOCUMENTS[result["index"]])
        assert_close(result["relevance_score"], logit.sigmoid().item(), 1e-4)

    mean = AutoModel.from_pretrained(model)(**tokenizer(QUERY, return_tensors="pt"))[0].mean(dim=1)
    response = server.openai.embeddings.create(model="", input=QUERY)
    assert_close(embeddings_of(response), mean / mean.norm())
