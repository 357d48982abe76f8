"""Rewards, similarities and rankings, against the trainers and models that saved the adapters."""

import json

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from sentence_transformers import (
    CrossEncoder,
    CrossEncoderTrainer,
    CrossEncoderTrainingArguments,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Pooling
from trl import RewardConfig, RewardTrainer

from harness.models import edit_json, tiny_tokenizer

QUERY, DOCUMENTS = "a quick fox", ["the lazy dog", "seven wizards pack boxes"]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
TRAINING = {"max_steps": 2, "learning_rate": 0.05, "use_cpu": True, "bf16": False}
TRAINING |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
MESSAGES = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"


def assert_close(served, expected):
    expected = torch.as_tensor(expected).detach()
    torch.testing.assert_close(torch.tensor(served), expected, atol=1e-4, rtol=1e-4)


def scores(server, adapter, **body):
    reply = server.pool("/score", adapter, text_1=QUERY, text_2=DOCUMENTS, **body)
    return [each["score"] for each in reply["data"]]


def transformer(llama, template, task="feature-extraction"):
    """Its texts go through `template`, unless that is None."""
    arguments = {"chat_template": template, "pad_token": "<eos>"}
    module = Transformer(str(llama), transformer_task=task, processor_kwargs=arguments)
    if template is None:
        module.processor.chat_template = None
        module.modality_config.pop("message", None)
    return module


def save_with_lora(model, folder):
    torch.manual_seed(0)
    model.add_adapter(LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.save(str(folder), create_model_card=False)
    return model.eval()


@pytest.mark.parametrize(
    "lora",
    [{"task_type": "SEQ_CLS"}, {"modules_to_save": ["score"]}],
    ids=["with a task type", "as TRL's docs have it"],
)
def test_a_reward_model_has_its_trainers_scores(server, llama, tmp_path, lora):
    """The tokenizer has no pad token, so the trainer pads with the one that ends each chat."""
    chats = [
        [{"role": "user", "content": QUERY}, {"role": "assistant", "content": answer}]
        for answer in DOCUMENTS
    ]
    trainer = RewardTrainer(
        str(llama),
        RewardConfig(str(tmp_path), gradient_checkpointing=False, **TRAINING),
        train_dataset=Dataset.from_dict({"chosen": chats[:1], "rejected": chats[1:]}),
        peft_config=LoraConfig(**lora),
    )
    trainer.train()
    trainer.save_model()
    batch = trainer.data_collator([trainer.train_dataset[0]])
    expected = trainer.model.eval()(batch["input_ids"], batch["attention_mask"]).logits
    for chat, reward in zip(chats, expected, strict=True):
        reply = server.pool("/classify", tmp_path, messages=chat, use_activation=False)
        assert_close(reply["data"][0]["probs"], reward)


def test_an_embedder_has_its_trainers_embeddings(server, llama, tmp_path):
    torch.manual_seed(0)
    modules = [transformer(llama, None), Pooling(72, "mean"), Dense(72, 16), Normalize()]
    model = SentenceTransformer(modules=modules, prompts={"query": "find ", "document": "text "})
    model.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION"))
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(str(tmp_path), **TRAINING),
        train_dataset=Dataset.from_dict({"anchor": [QUERY, "boxes"], "positive": DOCUMENTS}),
        loss=MultipleNegativesRankingLoss(model),
    )
    trainer.train()
    trainer.save_model()
    reply = server.pool("/v1/embeddings", tmp_path, input=DOCUMENTS, prompt_name="document")
    assert_close([each["embedding"] for each in reply["data"]], model.encode_document(DOCUMENTS))


def test_a_cross_encoder_has_its_trainers_scores(server, llama, tmp_path):
    torch.manual_seed(0)
    module = transformer(llama, MESSAGES + "{{ eos_token }}", "sequence-classification")
    model = CrossEncoder(modules=[module], activation_fn=torch.nn.Identity())
    model.add_adapter(LoraConfig(modules_to_save=["score"]))
    columns = {"query": [QUERY] * 2, "document": DOCUMENTS, "label": [1.0, 0.0]}
    arguments = CrossEncoderTrainingArguments(str(tmp_path), **TRAINING)
    trainer = CrossEncoderTrainer(model, arguments, train_dataset=Dataset.from_dict(columns))
    trainer.train()
    trainer.save_model()
    assert_close(scores(server, tmp_path), model.predict(PAIRS))


@pytest.mark.parametrize("normalizes", [False, True])
def test_a_score_is_the_saved_similarity_function(server, llama, tmp_path, normalizes):
    template = "{{ task }} " + MESSAGES
    modules = [transformer(llama, template), Pooling(72, "mean")] + normalizes * [Normalize()]
    model = save_with_lora(SentenceTransformer(modules=modules, truncate_dim=40), tmp_path)
    embeddings = model.encode_query([QUERY]), model.encode_document(DOCUMENTS)
    for name in SentenceTransformer.SUPPORTED_SIMILARITY_FN_NAMES:
        model.similarity_fn_name = name
        model.save(str(tmp_path / name), create_model_card=False)
        assert_close(scores(server, tmp_path / name), model.similarity(*embeddings)[0])


def test_a_text_is_cut_on_the_tokenizers_side(server, llama, tmp_path):
    model = SentenceTransformer(modules=[transformer(llama, None), Pooling(72, "mean")])
    model.tokenizer.truncation_side, model.max_seq_length = "left", 3
    save_with_lora(model, tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", truncation_side="left")
    assert len(tiny_tokenizer().encode(DOCUMENTS[1])) > 3
    reply = server.pool("/v1/embeddings", tmp_path, input=DOCUMENTS[1], truncate_prompt_tokens=-1)
    assert_close(reply["data"][0]["embedding"], model.encode(DOCUMENTS[1]))


def reranker(llama, folder, template):
    modules = [transformer(llama, template, "text-generation"), LogitScore(70, 80)]
    return save_with_lora(CrossEncoder(modules=modules), folder)


def test_a_rerankers_template_gets_the_requests_variables(server, llama, tmp_path):
    template = "{{ instruction | default('judge') }} {{ tone }} " + MESSAGES
    model = reranker(llama, tmp_path, template)

    def expected(**variables):
        return model.predict(PAIRS, processing_kwargs={"chat_template": variables})

    both = {"instruction": "over", "tone": "brown"}
    assert abs(expected(**both) - expected()).min() > 0.01
    assert_close(scores(server, tmp_path), expected())
    assert_close(scores(server, tmp_path, instruction="jumps"), expected(instruction="jumps"))
    body = {"instruction": "jumps", "chat_template_kwargs": both}
    results = server.pool("/v1/rerank", tmp_path, query=QUERY, documents=DOCUMENTS, **body)
    results = sorted(results["results"], key=lambda result: result["index"])
    assert_close([result["relevance_score"] for result in results], expected(**both))


def test_an_instruction_is_otherwise_the_system_message(server, llama, tmp_path):
    # It shows a content that is a string, but not as it shows a list of parts.
    template = (
        "{% for m in messages %}{{ m.role }}: "
        "{{ m.content if m.content is string else '- ' + m.content[0].text }}{% endfor %}"
    )
    model = reranker(llama, tmp_path, template)
    saved = json.loads((tmp_path / "sentence_bert_config.json").read_text())
    assert saved["modality_config"]["message"]["format"] == "structured"
    for field in ("instruction", "instruct"):
        served = scores(server, tmp_path, **{field: "jumps"})
        assert_close(served, model.predict(PAIRS, prompt="jumps"))


@pytest.mark.parametrize("body", [{"instruction": "x"}, {"chat_template_kwargs": {"tone": "x"}}])
def test_variables_are_refused_where_no_template_runs(server, body):
    response = server.post("/v1/rerank", query=QUERY, documents=DOCUMENTS, **body)
    assert response.status_code == 400 and f"`{next(iter(body))}`" in response.text


def test_an_adapter_that_custom_code_pooled_only_generates(server, adapter):
    folder = adapter()
    (folder / "config.json").write_text('{"auto_map": {"AutoModel": "own.BidirectionalModel"}}')
    response = server.post("/v1/embeddings", model=str(folder), input=QUERY)
    assert response.status_code == 400 and "--skip-check custom-code" in response.text
    assert server.generate(QUERY, folder)["generated_text"]
