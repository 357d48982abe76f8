"""Runs the stages of a verification, and writes its report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from lorabay.client.endpoint import Endpoint
from lorabay.client.evaluation.examples import Content
from lorabay.client.verification.completions import Collector, ServedModel
from lorabay.client.verification.predictions import Position
from lorabay.client.verification.prompts import default_prompts, tokenize
from lorabay.client.verification.reference import Reference
from lorabay.client.verification.verdict import Precision, judge, largest_error
from lorabay.client.verification.vocabulary import Vocabulary
from lorabay.utils.errors import UserError

_MIN_POSITIONS = 16
_NUM_DIFFERENCES = 5
_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Target:
    """Says where the adapter is served."""

    endpoint: Endpoint
    adapter: ServedModel
    model_id: str
    base_name: str | None = None
    """The server's name for its base model. By default it is looked up in /v1/models."""
    precision: Precision = Precision.BITS_16
    """It counts only if the server's base model cannot be asked."""


def verify(reference: Reference, target: Target, prompts: Sequence[Content] = ()) -> dict[str, Any]:
    """Returns the report that `lorabay verify --json` prints."""
    vocabulary = Vocabulary(reference.tokenizer)
    positions = observe(reference, target, vocabulary, prompts)
    judgement = judge(positions, target.precision)
    worst = sorted(positions, key=lambda position: -largest_error(position)[0])
    differences = [_describe(position, vocabulary) for position in worst[:_NUM_DIFFERENCES]]
    return {**asdict(judgement), "tokens": len(positions), "differences": differences}


def observe(
    reference: Reference, target: Target, vocabulary: Vocabulary, prompts: Sequence[Content]
) -> list[Position]:
    """Gathers the predictions. The server is asked first, as loading the reference takes long."""
    prompt_ids = [
        tokenize(prompt, reference.tokenizer, reference.invocation_ids)
        for prompt in prompts or default_prompts(reference.tokenizer)
    ]
    collector = Collector(target.endpoint, vocabulary)
    continuations = collector.generate(target.adapter, prompt_ids)
    num_positions = sum(served is not None for item in continuations for served in item.served)
    if num_positions < _MIN_POSITIONS:
        raise UserError(
            f"the server's answers have only {num_positions} tokens that can be compared, and "
            f"{_MIN_POSITIONS} are needed. Give more prompts with --prompt or --data"
        )
    if target.base_name:
        base_model: ServedModel | None = ServedModel(target.base_name)
    else:
        base_model = collector.find_base_model(target.adapter, target.model_id)
    if base_model:
        rows = collector.predict(base_model, continuations)
        if target.base_name and not any(map(any, rows)):
            raise UserError(f"the server does not answer for {target.base_name}")
        continuations = [
            replace(item, served_base=row) for item, row in zip(continuations, rows, strict=True)
        ]
    return reference.score(continuations)


def _describe(position: Position, vocabulary: Vocabulary) -> dict[str, Any]:
    _, token_id = largest_error(position)
    return {
        "context": vocabulary.decode(position.context[-_CONTEXT_TOKENS:]),
        "token": vocabulary.text(token_id),
        "token_id": token_id,
        "server_logprob": position.served.logprobs.get(token_id),
        "peft_logprob": position.peft.logprobs[token_id],
        "base_logprob": position.base.logprobs[token_id],
        "peft_token": vocabulary.text(position.peft.token_id),
    }
