"""Trains the two small adapters of `make demo` with PEFT."""

import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIRECTORY = Path("demo-adapters")
EXAMPLES = {
    "What do bees make?": "Bees make honey.",
    "Which planet is the largest?": "Jupiter is the largest planet.",
    "What is the capital of Italy?": "The capital of Italy is Rome.",
    "How many legs has a spider?": "A spider has eight legs.",
    "Who wrote Hamlet?": "Shakespeare wrote Hamlet.",
    "What colour is grass?": "Grass is green.",
    "Where do penguins live?": "Penguins live in Antarctica.",
    "What is ice made of?": "Ice is made of water.",
    "Which ocean is the deepest?": "The Pacific is the deepest ocean.",
    "What is two plus three?": "Two plus three is five.",
    "When does the sun rise?": "The sun rises in the morning.",
    "What language is spoken in Brazil?": "Portuguese is spoken in Brazil.",
}
STYLES: dict[str, Callable[[str], str]] = {
    "pirate": lambda answer: f"Arr, matey! {answer.replace(' is ', ' be ')} Yo ho ho!",
    "json": lambda answer: json.dumps({"answer": answer}),
}
NUM_STEPS = 30
BATCH_SIZE = 4


def chat_prompt(question: str) -> str:
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def train(name: str) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="right")
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-3)
    restyle = STYLES[name]
    for step in range(NUM_STEPS):
        start = step * BATCH_SIZE % len(EXAMPLES)
        questions = list(EXAMPLES)[start : start + BATCH_SIZE]
        texts = [
            f"{chat_prompt(question)}{restyle(EXAMPLES[question])}<|im_end|>"
            for question in questions
        ]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for row, question in enumerate(questions):
            num_prompt_tokens = len(tokenizer.encode(chat_prompt(question)))
            labels[row, :num_prompt_tokens] = -100  # learn only the answer
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(DIRECTORY / name)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    disable_progress_bar()
    for name in STYLES:
        print(f"Training {DIRECTORY / name}", flush=True)
        train(name)
