"""The directories that TRL's trainers write, served untouched, against the trainers' own models."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from harness.adapters import adapt, make_adapter
from harness.models import tiny_model, tiny_tokenizer
from harness.reference import TOLERANCE, difference, load_base, load_peft, scored
from lorabay.client import uploads
from lorabay.utils.errors import UserError

QUESTION = [{"role": "user", "content": "the quick <tool> fox"}]
GOOD = [{"role": "assistant", "content": "jumps over <tool>"}]
BAD = [{"role": "assistant", "content": "seven wizards"}]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def settings(folder):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    exact = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    steps = {"max_steps": 3, "save_steps": 2, "learning_rate": 0.03}
    return {"output_dir": str(folder)} | quiet | exact | steps


def sft(model, folder, tokenizer, lora, **options):
    return SFTTrainer(
        model,
        SFTConfig(**settings(folder), **options),
        train_dataset=Dataset.from_list([{"messages": QUESTION + GOOD}] * 2),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora),
    )


def sft_with_a_cloned_template(llama, folder):
    source = tiny_tokenizer()
    source.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    source.chat_template = CHATML
    source.save_pretrained(template := folder.parent / "template")
    return sft(load_base(llama), folder, tiny_tokenizer(), {}, chat_template_path=str(template))


def sft_with_an_added_token(llama, folder):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    lora = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    return sft(load_base(llama, len(tokenizer)), folder, tokenizer, lora)


def dpo_of_an_adapter(llama, folder):
    """It saves the adapter that it started from in `ref/`."""
    model = load_peft(llama, make_adapter(llama, folder.parent / "start"))
    model.set_requires_grad("default")
    pairs = [{"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}] * 2
    return DPOTrainer(
        model,
        args=DPOConfig(**settings(folder)),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tiny_tokenizer(),
    )


@pytest.mark.parametrize("make_trainer", [sft_with_an_added_token, dpo_of_an_adapter])
def test_an_output_directory_answers_as_the_trained_model(server, llama, tmp_path, make_trainer):
    assert_serves_output(server, llama, tmp_path, make_trainer)


def test_a_cloned_chat_template_comes_with_its_tokens(launch, tmp_path):
    """With tied weights, TRL wraps the head twice, and neither it nor PEFT can run the model."""
    untied = tiny_model(tmp_path / "untied", tie_word_embeddings=False)
    assert_serves_output(launch(untied), untied, tmp_path, sft_with_a_cloned_template)


def assert_serves_output(server, llama, tmp_path, make_trainer):
    torch.manual_seed(0)
    trainer = make_trainer(llama, output := tmp_path / "output")
    trainer.train()
    trainer.save_model()
    model, tokenizer = trainer.model.eval(), trainer.processing_class
    prompt = tokenizer.apply_chat_template(QUESTION + GOOD, tokenize=False)
    ids = tokenizer(prompt).input_ids
    name = make_trainer.__name__
    uploads.push(server.url, name, output, None)
    for adapter in (output, output / "checkpoint-3", name):
        reply = server.generate(prompt, adapter, decoder_input_details=True)
        assert scored(reply)[0][: len(ids)] == ids
        assert difference(reply, model) < TOLERANCE
        chat = {"messages": QUESTION + GOOD, "add_generation_prompt": False}
        assert server.post("/tokenize", model=str(adapter), **chat).json()["tokens"] == ids
    earlier = server.generate(prompt, output / "checkpoint-2", decoder_input_details=True)
    assert difference(earlier, model) > 10 * TOLERANCE
    uploads.delete(server.url, name, None)


def test_a_head_that_the_trainer_untied_has_no_trained_tokens(server, llama, tmp_path):
    base = load_base(llama)
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.clone())
    base.config.tie_word_embeddings = False
    base.all_tied_weights_keys = {}
    tokens = tiny_tokenizer().encode(prompt := "the quick brown fox")[:3]
    trained = adapt(base, tmp_path, trainable_token_indices=tokens, modules_to_save=["lm_head"])
    reply = server.generate(prompt, tmp_path, decoder_input_details=True)
    assert difference(reply, trained) < TOLERANCE


def test_a_push_lets_the_server_refuse_a_file_that_it_does_not_send(server, adapter):
    folder = adapter()
    for name in ("vit.safetensors", 'tower "2"\n.bin'):
        (folder / name).write_bytes(b"trained")
    with pytest.raises(UserError, match=r"tower.*vit.safetensors.*unused-weights"):
        uploads.push(server.url, "with-tower", folder, None)
    assert "with-tower" not in server.names()
