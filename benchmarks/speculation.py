"""Trains an adapter for each of three tasks, and times how fast a server decodes its answers."""

import json
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, permutations
from pathlib import Path
from pydoc_data.topics import topics
from threading import Barrier
from typing import NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.contenders import Lorabay
from benchmarks.models import Setup
from benchmarks.report import Figures
from harness.server import concurrently

_BATCH_SIZE = 2
_FIRST_NAMES = "Ada Bo Cem Dana Eli Femi Gus Hana Ivo Jun Kai Lena Mona Nils Omar Pia Raj Sara"
_LAST_NAMES = "Berg Costa Diaz Evans Fox Gill Haas Ito Jones Kim Lund Mehta Novak Okoro Park Roy"
_CITIES = "Lima Oslo Cairo Kyoto Perth Quito Riga Seoul Turin Accra Dublin Hanoi Lyon Porto"
_ITEMS = "lamps chairs kettles towels mugs rugs clocks desks pans vases mirrors shelves"
_TOPICS = "gardens music travel history cooking oceans friendship cities winter reading sport maps"
_CHAT_PROMPTS = (
    "Tell me something about {} and {}.",
    "Write a short story about {} and {}.",
    "What do {} and {} have in common?",
)


class Example(NamedTuple):
    question: str
    answer: str


@dataclass(frozen=True)
class Task:
    """Describes a task. Training, earlier requests and timed ones all get different examples."""

    examples: Callable[[], Iterator[Example]]
    training_steps: int = 24
    earlier_requests: int = 1  # which a server answers before any is timed
    temperature: float = 0
    max_tokens: int = 200


def decode_speed(lorabay: Lorabay, task: Task, requests: int, concurrency: int) -> Figures:
    """Streams chats in waves. Each wave is timed from when all have their first token."""
    setup = lorabay.setup
    adapter = setup.directory / task.examples.__name__
    steps = setup.size(task.training_steps, tiny=1)
    if not adapter.exists():
        _train(setup, list(islice(task.examples(), steps * _BATCH_SIZE)), adapter)
    if lorabay not in setup.shared:
        setup.shared[lorabay] = islice(task.examples(), steps * _BATCH_SIZE, None)
        earlier = _take(setup.shared[lorabay], setup.size(task.earlier_requests, tiny=2))
        _run_waves(lorabay, task, adapter, earlier, concurrency=16)

    examples = _take(setup.shared[lorabay], setup.size(requests, tiny=4))
    counters = {
        "draft tokens": "lorabay_draft_tokens_total",
        "accepted": "lorabay_accepted_draft_tokens_total",
    }
    before = {name: lorabay.server.metric(metric) for name, metric in counters.items()}
    figures = {"tokens/s": _run_waves(lorabay, task, adapter, examples, concurrency)}
    for name, metric in counters.items():
        figures[name] = lorabay.server.metric(metric) - before[name]
    return figures


def editing() -> Iterator[Example]:
    """Yields paragraphs to correct, in which two words have two letters swapped."""
    rng = random.Random(0)
    for text in _paragraphs():
        words = text.split()
        for index in rng.sample([index for index, word in enumerate(words) if len(word) > 4], 2):
            word = words[index]
            words[index] = word[0] + word[2] + word[1] + word[3:]
        yield Example(f"Correct the spelling:\n{' '.join(words)}", text)


def orders() -> Iterator[Example]:
    """Yields orders to write as JSON, whose keys are not in the prompt."""
    rng = random.Random(0)
    for number in rng.sample(range(100, 1000), 900):
        first_name = rng.choice(_FIRST_NAMES.split())
        last_name = rng.choice(_LAST_NAMES.split())
        city = rng.choice(_CITIES.split())
        item = rng.choice(_ITEMS.split())
        count = rng.randint(2, 9)
        is_urgent = rng.random() < 0.5
        when = "as soon as possible" if is_urgent else "when convenient"
        order = {
            "order_id": number,
            "customer": {"first_name": first_name, "last_name": last_name},
            "product": item,
            "quantity": count,
            "ship_to": city,
            "priority": "high" if is_urgent else "normal",
        }
        text = f"{first_name} {last_name} wants {count} {item} sent to {city} {when}. Ref {number}."
        yield Example(text, json.dumps(order))


def open_chat() -> Iterator[Example]:
    """Yields open questions. Their answers only give the adapter a style."""
    pairs = list(permutations(_TOPICS.split(), 2))
    questions = [prompt.format(*pair) for prompt in _CHAT_PROMPTS for pair in pairs]
    return map(Example, random.Random(0).sample(questions, len(questions)), _paragraphs())


def _paragraphs() -> list[str]:
    """Returns paragraphs of three sentences of Python's reference manual. No sentence repeats."""
    text = " ".join(re.sub(r'["*]', "", " ".join(topics.values())).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][\w ,;()'-]{60,160}\.(?= )", text)))
    starts = range(0, len(sentences) - 2, 3)
    paragraphs = [" ".join(sentences[start : start + 3]) for start in starts]
    return random.Random(0).sample(paragraphs, len(paragraphs))


def _take(examples: Iterator[Example], count: int) -> list[Example]:
    taken = list(islice(examples, count))
    assert len(taken) == count, "the task has too few examples for so many rounds"
    return taken


def _train(setup: Setup, examples: Sequence[Example], adapter: Path) -> None:
    torch.manual_seed(0)
    tokenizer = setup.tokenizer
    base = AutoModelForCausalLM.from_pretrained(setup.model_path(), dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for count, example in enumerate(examples, start=1):
        messages = [{"role": "user", "content": example.question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        output = tokenizer.encode(example.answer + tokenizer.eos_token)
        input_ids = torch.tensor([prompt + output[:-1]])
        logits = model(input_ids=input_ids, logits_to_keep=len(output)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(output)).backward()
        if count % _BATCH_SIZE == 0:
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(adapter)


def _run_waves(
    lorabay: Lorabay, task: Task, adapter: Path, examples: Sequence[Example], concurrency: int
) -> float:
    """Returns the output tokens per second, and checks that drafts change no answer."""

    def ask(example: Example) -> list[float]:
        barrier.wait()
        chunks = lorabay.server.openai.chat.completions.create(
            model=str(adapter),
            messages=[{"role": "user", "content": example.question}],
            max_tokens=lorabay.setup.size(task.max_tokens, tiny=48),
            temperature=task.temperature,
            seed=0,
            stream=True,
        )
        arrivals = []
        answer = ""
        for chunk in chunks:
            arrivals.append(time.perf_counter())
            answer += chunk.choices[0].delta.content or ""
        first_answer = lorabay.setup.shared.setdefault((lorabay.baseline, example), answer)
        assert answer == first_answer, "the answers with and without drafts differ"
        return arrivals

    tokens = 0
    seconds = 0.0
    for first in range(0, len(examples), concurrency):
        wave = examples[first : first + concurrency]
        barrier = Barrier(len(wave))
        streams = concurrently(ask, wave)
        start = max(arrivals[0] for arrivals in streams)
        tokens += sum(arrival > start for arrivals in streams for arrival in arrivals)
        seconds += max(arrivals[-1] for arrivals in streams) - start
    return tokens / seconds
