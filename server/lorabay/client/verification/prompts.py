"""Chooses the prompts of a verification, and tokenises them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorabay.client.evaluation.examples import Content, read_examples
from lorabay.utils.errors import UserError

MAX_EXAMPLES = 32

_TEXTS = (
    "The old lighthouse keeper opened the door and",
    "def parse_date(text):\n    ",
    "In 1969, the city council decided that",
    "SELECT name, total FROM orders WHERE",
    "Dear Dr. Okafor,\n\nThank you for",
    "The main side effects of this drug are",
    "Le marché du village ouvre",
    "Shares fell sharply on Tuesday after",
)
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a poem about rain.",
    "My order has not arrived. What now?",
    "What is 17 times 23?",
    "Suggest a name for a bakery.",
    "How do I sort a list in Python?",
    "Who are you?",
    "Plan a day in Lisbon.",
)


def read_prompts(texts: Sequence[str], data: Path | None) -> list[Content]:
    """Returns the user's prompts: the texts, and those of a dataset's first examples."""
    examples = read_examples(data)[:MAX_EXAMPLES] if data else []
    return [*texts, *(example.prompt or example.whole for example in examples)]


def default_prompts(tokenizer: Any) -> list[Content]:
    """Returns texts on many subjects. Half of them are chats if the model has a chat template."""
    if not tokenizer.chat_template:
        return [*_TEXTS, *_QUESTIONS]
    return [*_TEXTS, *([{"role": "user", "content": question}] for question in _QUESTIONS)]


def tokenize(prompt: Content, tokenizer: Any, invocation_ids: list[int]) -> list[int]:
    """Returns a prompt's token ids. An aLoRA's invocation tokens are added if it lacks them."""
    if isinstance(prompt, str):
        token_ids = list(tokenizer.encode(prompt))
    else:
        try:
            text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template can raise anything
            raise UserError(f"the chat template cannot render a prompt: {error}") from error
        token_ids = list(tokenizer.encode(text, add_special_tokens=False))
    if not token_ids:
        raise UserError("a prompt is empty")
    windows = (token_ids[start : start + len(invocation_ids)] for start in range(len(token_ids)))
    return token_ids if invocation_ids in windows else token_ids + invocation_ids
