"""Reads the logprobs of a completion, in OpenAI's shape or in llama.cpp's."""

import json
from dataclasses import dataclass
from typing import Any

from lorabay.client.verification.predictions import Prediction
from lorabay.client.verification.vocabulary import Vocabulary
from lorabay.utils.errors import UserError

# Servers write minus infinity as -9999 or as the lowest float.
_LOWEST_LOGPROB = -1000


@dataclass(frozen=True)
class Completion:
    text: str
    num_prompt_tokens: int | None
    predictions: list[Prediction]
    """One for each output token, up to the first that cannot be identified."""
    has_logprobs: bool


def parse_completion(body: str, vocabulary: Vocabulary) -> Completion:
    try:
        response = json.loads(body)
        choice = response["choices"][0]
        logprobs = choice.get("logprobs") or {}
        usage = response.get("usage") or {}
        if entries := logprobs.get("content"):
            is_complete = len(entries) == usage.get("completion_tokens")
            predictions = _read_entries(entries, is_complete, vocabulary)
        else:
            predictions = _read_lists(logprobs, vocabulary)
        # Logprobs that are taken after a temperature of 0 say nothing: they are all 0.
        values = [value for prediction in predictions for value in prediction.logprobs.values()]
        has_tokens = bool(entries or logprobs.get("tokens"))
        return Completion(
            text=str(choice["text"] or ""),
            num_prompt_tokens=usage.get("prompt_tokens") or None,
            predictions=predictions,
            has_logprobs=any(values) if predictions else has_tokens,
        )
    except (ValueError, TypeError, LookupError, AttributeError):
        raise UserError(f"the server's answer is not a completion: {body[:200]!r}") from None


def _read_lists(logprobs: dict[str, Any], vocabulary: Vocabulary) -> list[Prediction]:
    predictions = []
    for index, token in enumerate(logprobs.get("tokens") or []):
        token_id = vocabulary.find(token)
        if token_id is None:
            break
        top = logprobs["top_logprobs"][index] if logprobs.get("top_logprobs") else None
        by_id = {vocabulary.find(other): value for other, value in (top or {}).items()}
        by_id[token_id] = logprobs["token_logprobs"][index]
        predictions.append(Prediction(token_id, _usable(by_id)))
    return predictions


def _read_entries(
    entries: list[dict[str, Any]], is_complete: bool, vocabulary: Vocabulary
) -> list[Prediction]:
    def find(entry: dict[str, Any]) -> int | None:
        return vocabulary.find(f"token_id:{entry['id']}" if "id" in entry else entry["token"])

    predictions = []
    for entry in entries:
        token_id = find(entry)
        # Of the tokens that make up one character, llama.cpp lists only the last.
        if token_id is None or (not is_complete and vocabulary.is_partial_character(token_id)):
            break
        candidates = [*(entry.get("top_logprobs") or []), entry]
        by_id = {find(other): other["logprob"] for other in candidates}
        predictions.append(Prediction(token_id, _usable(by_id)))
    return predictions


def _usable(logprobs: dict[int | None, float | None]) -> dict[int, float]:
    return {
        token_id: float(value)
        for token_id, value in logprobs.items()
        if token_id is not None and value is not None and _LOWEST_LOGPROB < value < 1
    }
