"""Defines what a client's methods return."""

from dataclasses import dataclass, field
from typing import Any

from lorabay.client.api.merging import MergedAdapters

Adapter = str | MergedAdapters | None


@dataclass(frozen=True)
class Usage:
    """Counts an output's tokens. The sum over a call's outputs is what the server bills.

    A prompt is billed once, so only the first of its `n` outputs counts it."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int
    """These are the prompt tokens that came from the prefix cache."""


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
    adapter: Adapter
    adapter_version: int | None
    """Only an uploaded adapter has a version."""
    reasoning: str | None
    tool_calls: list[dict[str, Any]] | None
    """Tool calls are in OpenAI's format."""
    prompt_logprobs: list[float | None] | None
    """Each of `prompt_token_ids` has its logprob here, if `prompt_logprobs` was true.

    The first is `None`, since nothing predicts that token."""
    # Equal answers stay equal when one of them came from the prefix cache.
    usage: Usage = field(compare=False)


@dataclass(frozen=True)
class Delta:
    """Holds what one token adds to a streamed sequence."""

    index: int
    """It says which of the `n` sequences this is."""
    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    """These are OpenAI's deltas: the first of an `index` has the name, and all have arguments."""
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: str | None
    """Only a sequence's last delta has it."""


@dataclass(frozen=True)
class Embedding:
    embedding: list[float]
    adapter: Adapter
    adapter_version: int | None
    usage: Usage = field(compare=False)


@dataclass(frozen=True)
class Classification:
    """Holds a text's label, or a token classifier's label for each token."""

    label: str | None
    probs: list[float] | None
    tokens: list[dict[str, Any]] | None
    """Each token has an `id`, a `label` and `probs`."""
    entities: list[dict[str, Any]] | None
    adapter: Adapter
    adapter_version: int | None
    usage: Usage = field(compare=False)
