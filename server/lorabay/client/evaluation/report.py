"""Scores every example with every adapter, and sums up the results."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lorabay.client.background import run
from lorabay.client.batch import Server
from lorabay.client.concurrency import send_all
from lorabay.client.endpoint import Endpoint
from lorabay.client.evaluation.examples import Example, read_examples
from lorabay.client.evaluation.scoring import Score, Scorer, answer_text
from lorabay.utils.errors import UserError

_CONCURRENT_EXAMPLES = 16


def evaluate(
    endpoint: Endpoint,
    adapters: Sequence[str],
    data: Path,
    max_tokens: int | None = None,
) -> dict[str, Any]:
    """Returns each adapter's totals, and the examples, those that differ most first."""
    if not adapters:
        raise UserError("name at least one adapter")
    examples = read_examples(data)

    async def prepare(server: Server, adapter: str) -> Scorer:
        scorer = Scorer(await _pin_version(server, adapter), max_tokens)
        await scorer.prepare(server)
        return scorer

    async def score(server: Server, example: Example) -> list[Score]:
        scores = []
        for scorer in scorers:
            try:
                scores.append(await scorer.score(server, example))
            except UserError as error:
                cause = getattr(error, "cause", error)
                raise UserError(f"{data}, line {example.line}, {scorer.adapter}: {cause}") from None
        return scores

    scorers = run(send_all(endpoint, adapters, prepare, len(adapters), "adapter"))
    rows = run(send_all(endpoint, examples, score, _CONCURRENT_EXAMPLES, "example"))
    columns = zip(*rows, strict=True)
    described = [_describe(example, row) for example, row in zip(examples, rows, strict=True)]
    return {
        "adapters": [
            _totals(scorer.adapter, scores) for scorer, scores in zip(scorers, columns, strict=True)
        ],
        "examples": sorted(described, key=_loss_spread, reverse=True),
    }


async def _pin_version(server: Server, adapter: str) -> str:
    """Turns an uploaded name into `NAME@N` for its current version, so that no split applies."""
    card = await _model_card(server, adapter)
    if "adapter_version" not in card or "@" in adapter:
        return adapter
    pinned = f"{adapter}@{card['adapter_version']}"
    # If a tenant has staged versions under one of the operator's names, `NAME@N` is the tenant's.
    pinned_card = await _model_card(server, pinned)
    is_same = all(pinned_card.get(key) == card.get(key) for key in ("tenant", "adapter_version"))
    return pinned if is_same else adapter


async def _model_card(server: Server, adapter: str) -> dict[str, Any]:
    """Returns an empty card for an id that is no name."""
    response = await server.get(f"/v1/models/{quote(adapter, safe='')}")
    return dict(json.loads(response.text)) if response.status == 200 else {}


def _totals(adapter: str, scores: Sequence[Score]) -> dict[str, Any]:
    num_tokens = sum(score.num_tokens for score in scores)
    return {
        "adapter": adapter,
        "loss": sum(score.total_loss for score in scores) / num_tokens,
        "tokens": num_tokens,
        "exact_matches": sum(score.is_match is True for score in scores),
        "answers": sum(score.is_match is not None for score in scores),
    }


def _describe(example: Example, scores: list[Score]) -> dict[str, Any]:
    results = [
        {
            "loss": score.total_loss / score.num_tokens,
            "tokens": score.num_tokens,
            "answer": score.answer,
            "exact_match": score.is_match,
        }
        for score in scores
    ]
    content = example.prompt or example.whole
    return {
        "line": example.line,
        "prompt": answer_text(content if isinstance(content, str) else content[-1]),
        "expected": None if example.expected is None else answer_text(example.expected),
        "results": results,
    }


def _loss_spread(example: dict[str, Any]) -> tuple[float, float]:
    """Orders examples by how far the adapters' losses are apart, and then by the highest loss."""
    losses = [result["loss"] for result in example["results"]]
    return max(losses) - min(losses), max(losses)
