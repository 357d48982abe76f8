"""Defines what a client's methods return."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Output:
    """Holds one generated sequence."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    logprobs: list[float] | None
    """Each of `token_ids` has its logprob here, if `logprobs` was true."""
    finish_reason: str
    """The reason is `stop`, `length` or `tool_calls`."""
    adapter: str | None
    adapter_version: int | None
    """Only an uploaded adapter has a version."""
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """Tool calls are in OpenAI's format."""


@dataclass(frozen=True)
class Embedding:
    embedding: list[float]
    adapter: str | None
    adapter_version: int | None


@dataclass(frozen=True)
class Classification:
    """Holds a text's label, or a token classifier's label for each token."""

    label: str | None
    probs: list[float] | None
    tokens: list[dict[str, Any]] | None
    """Each token has an `id`, a `label` and `probs`."""
    entities: list[dict[str, Any]] | None
    adapter: str | None
    adapter_version: int | None


def read_outputs(response: dict[str, Any], adapter: str | None) -> Iterator[Output]:
    """Yields the outputs in a completion or chat response."""
    for choice in response["choices"]:
        message = choice.get("message")
        logprobs = choice["logprobs"]
        if logprobs and message:
            logprobs = [token["logprob"] for token in logprobs["content"]]
        elif logprobs:
            logprobs = logprobs["token_logprobs"]
        yield Output(
            text=(message["content"] or "") if message else choice["text"],
            token_ids=choice["token_ids"],
            prompt_token_ids=(response if message else choice)["prompt_token_ids"],
            logprobs=logprobs,
            finish_reason=choice["finish_reason"],
            adapter=adapter,
            adapter_version=response.get("adapter_version"),
            reasoning=message and message.get("reasoning"),
            tool_calls=message and message.get("tool_calls"),
        )
