"""Real encoders with real clients, against sentence-transformers and PEFT."""

import lorax
import numpy as np
import openai
import pytest
import torch
from peft import LoraConfig
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForTokenClassification, AutoTokenizer, pipeline

from harness.adapters import adapt
from harness.models import MINILM, MS_MARCO, real_model
from harness.server import concurrently

TEXTS = ["Naïve readers 😀 in Zürich", "x", "A patent clerk published four papers. " * 20]
LONG = "Seven wizards pack boxes of liquor jugs. " * 70
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is well known for its museums.", "Berlin has 3.5 million inhabitants.", LONG]


def assert_close(served, expected, tolerance=1e-5):
    np.testing.assert_allclose(served, expected, atol=tolerance)


def vectors(reply):
    return [each.embedding for each in reply.data]


@pytest.fixture(scope="module")
def minilm(start):
    with start(real_model(MINILM)) as server:
        yield server


@pytest.fixture(scope="module")
def base():
    return SentenceTransformer(str(real_model(MINILM)))


def test_each_requests_adapter_matches_sentence_transformers(minilm, base, tmp_path):
    torch.manual_seed(0)
    # One as PEFT saves it, and one as sentence-transformers does, with its own pooling and prompts.
    plain, whole = (SentenceTransformer(str(real_model(MINILM))) for _ in range(2))
    adapt(plain[0].auto_model, tmp_path / "plain", 0.03, task_type="FEATURE_EXTRACTION", r=16)
    whole.add_adapter(LoraConfig(r=4, target_modules=["query", "dense"], init_lora_weights=False))
    whole.prompts, whole.default_prompt_name = {"query": "Find: ", "document": "Text: "}, "document"
    whole[1].include_prompt, whole.max_seq_length = False, 100
    del whole[2]
    whole.save(str(tmp_path / "whole"), create_model_card=False)
    references = {
        "__base_model__": base,
        str(tmp_path / "plain"): plain,
        str(tmp_path / "whole"): whole,
    }

    embed, cut = minilm.openai.embeddings.create, {"truncate_prompt_tokens": -1}
    replies = concurrently(lambda id: embed(model=id, input=TEXTS, extra_body=cut), references)
    for reply, reference in zip(replies, references.values(), strict=True):
        assert_close(vectors(reply), reference.encode(TEXTS))
    assert np.abs(np.subtract(*map(vectors, replies[:2]))).max() > 0.01

    id = str(tmp_path / "whole")
    named = embed(model=id, input=QUERY, extra_body={"prompt_name": "query"})
    assert_close(vectors(named), whole.encode_query([QUERY]))
    scores = minilm.pool("/score", id, text_1=QUERY, text_2=TEXTS[:2])["data"]
    expected = whole.similarity(whole.encode_query(QUERY), whole.encode_document(TEXTS[:2]))[0]
    assert_close([each["score"] for each in scores], expected)


def test_long_texts_are_refused_or_cut_and_dimensions_are_kept(minilm, base):
    embed = minilm.openai.embeddings.create
    with pytest.raises(openai.BadRequestError, match="is 256 tokens"):
        embed(model="", input=["short", LONG])
    reply = embed(model="", input=LONG, extra_body={"truncate_prompt_tokens": -1})
    assert reply.usage.prompt_tokens == 256
    assert_close(vectors(reply), base.encode([LONG]))
    huge = " ".join(map(str, range(100_000)))
    with pytest.raises(openai.BadRequestError, match="has over"):
        embed(model="", input=huge)
    for side, end in (("right", huge[:2000]), ("left", huge[-2000:])):
        cut = {"truncate_prompt_tokens": 50, "truncation_side": side}
        assert_close(*vectors(embed(model="", input=[huge, end], extra_body=cut)))
    short = embed(model="", input=TEXTS[0], dimensions=32, encoding_format="float")
    assert_close(vectors(short), base.encode(TEXTS[:1], truncate_dim=32, normalize_embeddings=True))
    assert_close(lorax.Client(minilm.url).embed(TEXTS[0]).embeddings, base.encode(TEXTS[0]))
    assert "is an encoder" in minilm.try_generate("fox").text
    assert minilm.http.get("/startup").status_code == 200


def test_a_reranker_and_a_tagger_on_a_cross_encoder(launch, tmp_path):
    model, (tuned, tagger) = real_model(MS_MARCO), (tmp_path / "tuned", tmp_path / "tagger")
    torch.manual_seed(0)
    references = {None: CrossEncoder(str(model)), tuned: CrossEncoder(str(model))}
    adapt(references[tuned].model, tuned, 0.02, task_type="SEQ_CLS")
    labels = dict(enumerate(["O", "B-CITY", "I-CITY"]))
    tags = AutoModelForTokenClassification.from_pretrained(
        model, id2label=labels, ignore_mismatched_sizes=True
    )
    adapt(tags, tagger, 0.02, task_type="TOKEN_CLS").config.save_pretrained(tagger)
    server = launch(model, "--lora-modules", f"tagger={tagger}", "--adapter-id", "tagger")

    def rerank(id):
        body = {"query": QUERY, "documents": DOCUMENTS, "truncate_prompt_tokens": -1}
        return server.pool("/v1/rerank", id or "__base_model__", **body)["results"]

    for results, reference in zip(
        concurrently(rerank, references), references.values(), strict=True
    ):
        expected = reference.rank(QUERY, DOCUMENTS)
        assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
        scores = [each["relevance_score"] for each in results]
        assert_close(scores, [each["score"] for each in expected], 1e-4)

    tokenizer = AutoTokenizer.from_pretrained(model)
    ner = pipeline("ner", tags, tokenizer=tokenizer, aggregation_strategy="simple")
    client, texts = lorax.Client(server.url), [TEXTS[0], DOCUMENTS[1]]
    replies = [client.classify(texts[0]), *client.classify_batch(texts)]
    for reply, expected in zip(replies, ner([texts[0], *texts]), strict=True):
        assert expected and len(reply.entities) == len(expected)
        for ours, theirs in zip(reply.entities, expected, strict=True):
            assert all(ours[key] == theirs[key] for key in ("entity_group", "start", "end"))
            assert_close(ours["score"], theirs["score"], 1e-4)
