"""Serves the output directories of TRL's trainers, and compares with the trained models."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from harness.adapters import adapt, make_adapter
from harness.models import tiny_model, tiny_tokenizer
from harness.reference import TOLERANCE, difference, load_base, load_peft, scored
from lorabay.client import uploads
from lorabay.client.endpoint import Endpoint
from lorabay.utils.errors import UserError

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "the quick <tool> fox"}]
GOOD = [{"role": "assistant", "content": "jumps over <tool>"}]
BAD = [{"role": "assistant", "content": "seven wizards"}]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def training_arguments(output_dir):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    exact = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    steps = {"max_steps": 3, "save_steps": 2, "learning_rate": 0.03}
    return {"output_dir": str(output_dir)} | quiet | exact | steps


def sft(model, output_dir, tokenizer, lora, **options):
    return SFTTrainer(
        model,
        SFTConfig(**training_arguments(output_dir), **options),
        train_dataset=Dataset.from_list([{"messages": QUESTION + GOOD}] * 2),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora),
    )


def sft_with_a_cloned_template(llama, output_dir):
    source = tiny_tokenizer()
    source.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    source.chat_template = CHATML
    template = output_dir.parent / "template"
    source.save_pretrained(template)
    return sft(load_base(llama), output_dir, tiny_tokenizer(), {}, chat_template_path=str(template))


def sft_with_an_added_token(llama, output_dir):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    lora = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    return sft(load_base(llama, len(tokenizer)), output_dir, tokenizer, lora)


def dpo_of_an_adapter(llama, output_dir):
    """Returns a DPO trainer, which also saves the adapter that it started from in `ref/`."""
    model = load_peft(llama, make_adapter(llama, output_dir.parent / "start"))
    model.set_requires_grad("default")
    pairs = [{"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}] * 2
    return DPOTrainer(
        model,
        args=DPOConfig(**training_arguments(output_dir)),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tiny_tokenizer(),
    )


@pytest.mark.parametrize("make_trainer", [sft_with_an_added_token, dpo_of_an_adapter])
def test_an_output_directory_matches_the_trained_model(server, llama, tmp_path, make_trainer):
    assert_serves_output(server, llama, tmp_path, make_trainer)


def test_a_cloned_chat_template_comes_with_its_tokens(launch, tmp_path):
    """With tied weights, TRL wraps the head twice, and neither it nor PEFT can run the model."""
    untied = tiny_model(tmp_path / "untied", tie_word_embeddings=False)
    assert_serves_output(launch(untied), untied, tmp_path, sft_with_a_cloned_template)


def assert_serves_output(server, llama, tmp_path, make_trainer):
    torch.manual_seed(0)
    output = tmp_path / "output"
    trainer = make_trainer(llama, output)
    trainer.train()
    trainer.save_model()
    model = trainer.model.eval()
    tokenizer = trainer.processing_class
    prompt = tokenizer.apply_chat_template(QUESTION + GOOD, tokenize=False)
    ids = tokenizer(prompt).input_ids
    name = make_trainer.__name__
    uploads.push(Endpoint(server.url), name, output)
    for adapter in (output, output / "checkpoint-3", name):
        response = server.generate(prompt, adapter, decoder_input_details=True)
        assert scored(response)[0][: len(ids)] == ids
        assert difference(response, model) < TOLERANCE
        chat = {"messages": QUESTION + GOOD, "add_generation_prompt": False}
        assert server.post("/tokenize", model=str(adapter), **chat).json()["tokens"] == ids
    earlier = server.generate(prompt, output / "checkpoint-2", decoder_input_details=True)
    assert difference(earlier, model) > 10 * TOLERANCE
    uploads.delete(Endpoint(server.url), name)


def test_trainable_tokens_do_not_apply_to_a_head_that_the_trainer_untied(server, llama, tmp_path):
    base = load_base(llama)
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.clone())
    base.config.tie_word_embeddings = False
    base.all_tied_weights_keys = {}
    prompt = "the quick brown fox"
    tokens = tiny_tokenizer().encode(prompt)[:3]
    trained = adapt(base, tmp_path, trainable_token_indices=tokens, modules_to_save=["lm_head"])
    response = server.generate(prompt, tmp_path, decoder_input_details=True)
    assert difference(response, trained) < TOLERANCE


def test_a_push_is_rejected_if_the_directory_has_unused_weight_files(server, adapter):
    adapter_dir = adapter()
    for name in ("vit.safetensors", 'tower "2"\n.bin'):
        (adapter_dir / name).write_bytes(b"trained")
    with pytest.raises(UserError, match=r"tower.*vit.safetensors.*unused-weights"):
        uploads.push(Endpoint(server.url), "with-tower", adapter_dir)
    assert "with-tower" not in server.names()
