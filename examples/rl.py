"""Runs reinforcement learning in one script: each step pushes the policy, samples and trains.

The reward is for answering in capitals. The server also serves a second adapter throughout."""

import string
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from lorabay import LLM, Output

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["bees", "Rome", "the moon", "rain", "chess", "owls", "bread", "trains"]
NUM_STEPS = 20
PROMPTS_PER_STEP = 2
GROUP_SIZE = 8
OUTPUT_TOKENS = 12


def reward(output: Output) -> float:
    """Returns the fraction of the output's characters that are capitals."""
    num_capitals = sum(letter in string.ascii_uppercase for letter in output.text)
    return num_capitals / max(len(output.text), 1)


def question(number: int) -> list[dict[str, str]]:
    topic = TOPICS[number % len(TOPICS)]
    return [
        {"role": "system", "content": "Help."},
        {"role": "user", "content": f"Describe {topic}."},
    ]


def learn(model: Any, group: list[Output]) -> None:
    """Adds the gradient that favours the better samples of one prompt, as GRPO does."""
    rewards = torch.tensor([reward(output) for output in group])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    ids = torch.tensor([output.prompt_token_ids + output.token_ids for output in group])
    logits = model(input_ids=ids[:, :-1], logits_to_keep=OUTPUT_TOKENS).logits
    logprobs = logits.log_softmax(dim=-1).gather(-1, ids[:, -OUTPUT_TOKENS:, None]).squeeze(-1)
    (-advantages[:, None] * logprobs).mean().backward()


def serve_other(llm: LLM, is_done: threading.Event) -> list[str]:
    """Asks the second adapter one question every few seconds, and returns its answers."""
    answers = []
    while not is_done.wait(3):
        [output] = llm.chat(question(0), "other", max_tokens=8, temperature=0)
        answers.append(output.text)
    return answers


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=3e-4)
    start = time.monotonic()
    is_done = threading.Event()

    with LLM(MODEL, dtype="float32") as llm, ThreadPoolExecutor() as background:
        llm.push("other", model)
        answers = background.submit(serve_other, llm, is_done)
        try:
            for step in range(NUM_STEPS):
                version = llm.push("policy", model)
                chats = [
                    question(step * PROMPTS_PER_STEP + index) for index in range(PROMPTS_PER_STEP)
                ]
                outputs = llm.chat(
                    chats,
                    "policy",
                    n=GROUP_SIZE,
                    max_tokens=OUTPUT_TOKENS,
                    min_tokens=OUTPUT_TOKENS,
                    seed=step * GROUP_SIZE,
                )
                for first in range(0, len(outputs), GROUP_SIZE):
                    learn(model, outputs[first : first + GROUP_SIZE])
                optimizer.step()
                optimizer.zero_grad()
                mean = sum(map(reward, outputs)) / len(outputs)
                seconds = time.monotonic() - start
                print(
                    f"{seconds:3.0f} s  version {version:2}  reward {mean:.2f}  {outputs[0].text!r}"
                )
        finally:
            is_done.set()
        print(f"The other adapter answered {len(answers.result())} times: {set(answers.result())}")


if __name__ == "__main__":
    main()
