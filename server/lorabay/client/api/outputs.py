"""What a client's methods return."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Output:
    """One sample for one prompt."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    logprobs: list[float] | None
    """Of each of `token_ids`, if `logprobs` was true."""
    finish_reason: str
    """`stop`, `length` or `tool_calls`."""
    adapter: str | None
    adapter_version: int | None
    """If the adapter is an upload."""
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """In OpenAI's form."""


@dataclass(frozen=True)
class Embedding:
    embedding: list[float]
    adapter: str | None
    adapter_version: int | None


@dataclass(frozen=True)
class Classification:
    """Of a whole text, or from a token classifier of its tokens."""

    label: str | None
    probs: list[float] | None
    tokens: list[dict[str, Any]] | None
    """Each has an `id`, a `label` and `probs`."""
    entities: list[dict[str, Any]] | None
    adapter: str | None
    adapter_version: int | None


def read_outputs(reply: dict[str, Any], adapter: str | None) -> Iterator[Output]:
    """Of a completion or a chat."""
    for choice in reply["choices"]:
        message, logprobs = choice.get("message"), choice["logprobs"]
        if logprobs and message:
            logprobs = [token["logprob"] for token in logprobs["content"]]
        elif logprobs:
            logprobs = logprobs["token_logprobs"]
        yield Output(
            text=(message["content"] or "") if message else choice["text"],
            token_ids=choice["token_ids"],
            prompt_token_ids=(reply if message else choice)["prompt_token_ids"],
            logprobs=logprobs,
            finish_reason=choice["finish_reason"],
            adapter=adapter,
            adapter_version=reply.get("adapter_version"),
            reasoning=message and message.get("reasoning"),
            tool_calls=message and message.get("tool_calls"),
        )
