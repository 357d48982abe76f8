"""Reward models, embedders and rerankers, compared with the libraries that trained them."""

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

QUERY = "a quick fox"
DOCUMENTS = ["the lazy dog", "seven wizards pack boxes"]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
TRAINING_ARGS = {"max_steps": 2, "learning_rate": 0.05, "use_cpu": True, "bf16": False}
TRAINING_ARGS |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
MESSAGES_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"


def assert_close(served, expected):
    expected = torch.as_tensor(expected).detach()
    torch.testing.assert_close(torch.tensor(served), expected, atol=1e-4, rtol=1e-4)


def served_scores(server, adapter, **body):
    response = server.pool("/score", adapter, text_1=QUERY, text_2=DOCUMENTS, **body)
    return [item["score"] for item in response["data"]]


def transformer_module(llama, template, task="feature-extraction"):
    """Builds a sentence-transformers module that applies the chat template, if one is given."""
    arguments = {"chat_template": template, "pad_token": "<eos>"}
    module = Transformer(str(llama), transformer_task=task, processor_kwargs=arguments)
    if template is None:
        module.processor.chat_template = None
        module.modality_config.pop("message", None)
    return module


def save_with_lora(model, adapter_dir):
    torch.manual_seed(0)
    model.add_adapter(LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.save(str(adapter_dir), create_model_card=False)
    return model.eval()


@pytest.mark.parametrize(
    "lora",
    [{"task_type": "SEQ_CLS"}, {"modules_to_save": ["score"]}],
    ids=["with a task type", "as TRL's docs have it"],
)
def test_reward_scores_match_trls_reward_trainer(server, llama, tmp_path, lora):
    """The tokenizer has no pad token, so the trainer pads with the one that ends each chat."""
    chats = [
        [{"role": "user", "content": QUERY}, {"role": "assistant", "content": answer}]
        for answer in DOCUMENTS
    ]
    trainer = RewardTrainer(
        str(llama),
        RewardConfig(str(tmp_path), gradient_checkpointing=False, **TRAINING_ARGS),
        train_dataset=Dataset.from_dict({"chosen": chats[:1], "rejected": chats[1:]}),
        peft_config=LoraConfig(**lora),
    )
    trainer.train()
    trainer.save_model()
    batch = trainer.data_collator([trainer.train_dataset[0]])
    expected = trainer.model.eval()(batch["input_ids"], batch["attention_mask"]).logits
    for chat, reward in zip(chats, expected, strict=True):
        response = server.pool("/classify", tmp_path, messages=chat, use_activation=False)
        assert_close(response["data"][0]["probs"], reward)


def test_embeddings_match_the_sentence_transformers_trainer(server, llama, tmp_path):
    torch.manual_seed(0)
    modules = [transformer_module(llama, None), Pooling(72, "mean"), Dense(72, 16), Normalize()]
    model = SentenceTransformer(modules=modules, prompts={"query": "find ", "document": "text "})
    model.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION"))
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(str(tmp_path), **TRAINING_ARGS),
        train_dataset=Dataset.from_dict({"anchor": [QUERY, "boxes"], "positive": DOCUMENTS}),
        loss=MultipleNegativesRankingLoss(model),
    )
    trainer.train()
    trainer.save_model()
    response = server.pool("/v1/embeddings", tmp_path, input=DOCUMENTS, prompt_name="document")
    assert_close([item["embedding"] for item in response["data"]], model.encode_document(DOCUMENTS))


def test_scores_match_the_cross_encoder_trainer(server, llama, tmp_path):
    torch.manual_seed(0)
    module = transformer_module(
        llama, MESSAGES_TEMPLATE + "{{ eos_token }}", "sequence-classification"
    )
    model = CrossEncoder(modules=[module], activation_fn=torch.nn.Identity())
    model.add_adapter(LoraConfig(modules_to_save=["score"]))
    columns = {"query": [QUERY] * 2, "document": DOCUMENTS, "label": [1.0, 0.0]}
    arguments = CrossEncoderTrainingArguments(str(tmp_path), **TRAINING_ARGS)
    trainer = CrossEncoderTrainer(model, arguments, train_dataset=Dataset.from_dict(columns))
    trainer.train()
    trainer.save_model()
    assert_close(served_scores(server, tmp_path), model.predict(PAIRS))


@pytest.mark.parametrize("normalizes", [False, True])
def test_score_uses_the_saved_similarity_function(server, llama, tmp_path, normalizes):
    template = "{{ task }} " + MESSAGES_TEMPLATE
    modules = [transformer_module(llama, template), Pooling(72, "mean")]
    if normalizes:
        modules.append(Normalize())
    model = save_with_lora(SentenceTransformer(modules=modules, truncate_dim=40), tmp_path)
    embeddings = model.encode_query([QUERY]), model.encode_document(DOCUMENTS)
    for name in SentenceTransformer.SUPPORTED_SIMILARITY_FN_NAMES:
        model.similarity_fn_name = name
        model.save(str(tmp_path / name), create_model_card=False)
        assert_close(served_scores(server, tmp_path / name), model.similarity(*embeddings)[0])


def test_truncation_follows_the_tokenizers_truncation_side(server, llama, tmp_path):
    model = SentenceTransformer(modules=[transformer_module(llama, None), Pooling(72, "mean")])
    model.tokenizer.truncation_side = "left"
    model.max_seq_length = 3
    save_with_lora(model, tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", truncation_side="left")
    assert len(tiny_tokenizer().encode(DOCUMENTS[1])) > 3
    response = server.pool(
        "/v1/embeddings", tmp_path, input=DOCUMENTS[1], truncate_prompt_tokens=-1
    )
    assert_close(response["data"][0]["embedding"], model.encode(DOCUMENTS[1]))


def reranker(llama, adapter_dir, template):
    modules = [transformer_module(llama, template, "text-generation"), LogitScore(70, 80)]
    return save_with_lora(CrossEncoder(modules=modules), adapter_dir)


def test_a_rerankers_template_gets_instruction_and_chat_template_kwargs(server, llama, tmp_path):
    template = "{{ instruction | default('judge') }} {{ tone }} " + MESSAGES_TEMPLATE
    model = reranker(llama, tmp_path, template)

    def expected(**variables):
        return model.predict(PAIRS, processing_kwargs={"chat_template": variables})

    both = {"instruction": "over", "tone": "brown"}
    assert abs(expected(**both) - expected()).min() > 0.01
    assert_close(served_scores(server, tmp_path), expected())
    assert_close(
        served_scores(server, tmp_path, instruction="jumps"), expected(instruction="jumps")
    )
    body = {"instruction": "jumps", "chat_template_kwargs": both}
    results = server.pool("/v1/rerank", tmp_path, query=QUERY, documents=DOCUMENTS, **body)
    results = sorted(results["results"], key=lambda result: result["index"])
    assert_close([result["relevance_score"] for result in results], expected(**both))


def test_instruction_becomes_the_system_message_if_the_template_has_no_such_variable(
    server, llama, tmp_path
):
    # This template renders string content differently from a list of content parts.
    template = (
        "{% for m in messages %}{{ m.role }}: "
        "{{ m.content if m.content is string else '- ' + m.content[0].text }}{% endfor %}"
    )
    model = reranker(llama, tmp_path, template)
    saved = json.loads((tmp_path / "sentence_bert_config.json").read_text())
    assert saved["modality_config"]["message"]["format"] == "structured"
    for field in ("instruction", "instruct"):
        served = served_scores(server, tmp_path, **{field: "jumps"})
        assert_close(served, model.predict(PAIRS, prompt="jumps"))


@pytest.mark.parametrize("body", [{"instruction": "x"}, {"chat_template_kwargs": {"tone": "x"}}])
def test_template_variables_are_rejected_when_no_template_is_used(server, body):
    response = server.post("/v1/rerank", query=QUERY, documents=DOCUMENTS, **body)
    assert response.status_code == 400 and f"`{next(iter(body))}`" in response.text


def test_an_adapter_that_needs_custom_code_for_pooling_can_only_generate(server, adapter):
    adapter_dir = adapter()
    (adapter_dir / "config.json").write_text(
        '{"auto_map": {"AutoModel": "own.BidirectionalModel"}}'
    )
    response = server.post("/v1/embeddings", model=str(adapter_dir), input=QUERY)
    assert response.status_code == 400 and "--skip-check custom-code" in response.text
    assert server.generate(QUERY, adapter_dir)["generated_text"]
