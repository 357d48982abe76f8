"""Three kinds of work, and adapters that are trained for them.

The prose is Python's own reference manual, as `pydoc_data` has it.
"""

import json
import random
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

# A question and its answer. No two of one kind are about the same thing.
Examples = Iterator[tuple[str, str]]
STEPS, BATCH = 24, 2

_FIRST_NAMES = "Ada Bo Cem Dana Eli Femi Gus Hana Ivo Jun Kai Lena Mona Nils Omar Pia Raj Sara"
_LAST_NAMES = "Berg Costa Diaz Evans Fox Gill Haas Ito Jones Kim Lund Mehta Novak Okoro Park Roy"
_CITIES = "Lima Oslo Cairo Kyoto Perth Quito Riga Seoul Turin Accra Dublin Hanoi Lyon Porto"
_ITEMS = "lamps chairs kettles towels mugs rugs clocks desks pans vases mirrors shelves"
_TOPICS = "gardens music travel history cooking oceans friendship cities winter reading sport maps"
_ASKS = (
    "Tell me something about {} and {}.",
    "Write a short story about {} and {}.",
    "What do {} and {} have in common?",
)


def _paragraphs() -> list[str]:
    """Of three sentences each. No sentence comes twice."""
    text = " ".join(re.sub(r'["*]', "", " ".join(topics.values())).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][\w ,;()'-]{60,160}\.(?= )", text)))
    prose = [" ".join(sentences[at : at + 3]) for at in range(0, len(sentences) - 2, 3)]
    return random.Random(0).sample(prose, len(prose))


def editing() -> Examples:
    """Two words of a paragraph have two letters swapped."""
    dice = random.Random(0)
    for text in _paragraphs():
        words = text.split()
        for at in dice.sample([at for at, word in enumerate(words) if len(word) > 4], 2):
            words[at] = words[at][0] + words[at][2:0:-1] + words[at][3:]
        yield f"Correct the spelling:\n{' '.join(words)}", text


def orders() -> Examples:
    """The keys of the JSON are not in the prompt, and its values differ each time."""
    dice = random.Random(0)
    for number in dice.sample(range(100, 1000), 900):
        first, last, city, item = (
            dice.choice(w.split()) for w in (_FIRST_NAMES, _LAST_NAMES, _CITIES, _ITEMS)
        )
        count, is_urgent = dice.randint(2, 9), dice.random() < 0.5
        when = "as soon as possible" if is_urgent else "when convenient"
        order = {
            "order_id": number,
            "customer": {"first_name": first, "last_name": last},
            "product": item,
            "quantity": count,
            "ship_to": city,
            "priority": "high" if is_urgent else "normal",
        }
        yield (
            f"{first} {last} wants {count} {item} sent to {city} {when}. Ref {number}.",
            json.dumps(order),
        )


def chat() -> Examples:
    """The answers only give the adapter a voice."""
    subjects = _TOPICS.split()
    asks = [ask.format(a, b) for ask in _ASKS for a in subjects for b in subjects if a != b]
    return zip(random.Random(0).sample(asks, len(asks)), _paragraphs(), strict=False)


WORK: dict[str, Callable[[], Examples]] = {"editing": editing, "JSON": orders, "chat": chat}


def train(model: Path, examples: Examples, folder: Path, steps: int = STEPS) -> Path:
    """On the first examples, which it takes from the iterator."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], lr=1e-3)
    for index, (question, answer) in enumerate(islice(examples, steps * BATCH), 1):
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        output = tokenizer.encode(answer + tokenizer.eos_token)
        ids = torch.tensor([prompt + output[:-1]])
        logits = adapted(input_ids=ids, logits_to_keep=len(output)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(output)).backward()
        if index % BATCH == 0:
            optimizer.step()
            optimizer.zero_grad()
    adapted.save_pretrained(folder)
    return folder
