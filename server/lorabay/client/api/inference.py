"""Implements the client's methods that run the model."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, TypeVar, Unpack, overload

from lorabay.client.api import responses
from lorabay.client.api.options import (
    ChatOptions,
    ClassifierOptions,
    EmbeddingOptions,
    SamplingOptions,
    ScoreOptions,
    check_timeout,
    request_fields,
)
from lorabay.client.api.outputs import Adapter, Classification, Embedding, Output
from lorabay.client.api.requests import Request, as_prompts, build_requests, send_requests
from lorabay.client.api.stream import Stream
from lorabay.client.endpoint import Deadline, Endpoint
from lorabay.client.prompt_logprobs import PROMPT_LOGPROBS_FIELDS, PROMPT_ONLY_FIELDS
from lorabay.utils.errors import UserError

Prompt = str | Sequence[int]
Prompts = Prompt | Sequence[Prompt]
Conversation = Sequence[Mapping[str, Any]]
Conversations = Conversation | Sequence[Conversation]
Adapters = Adapter | os.PathLike[str] | Sequence[Adapter | os.PathLike[str]]

T = TypeVar("T")


class InferenceClient:
    """The part of `Client` that generates, embeds, classifies and scores.

    Each method takes one input or a list. Its `adapter` is an id, a `MergedAdapters` or `None` for
    the base model, or a list with one of those for each input. With `return_exceptions`, a failed
    input's error takes the place of its outputs, and the other inputs continue."""

    def __init__(self, endpoint: Endpoint, timeout: float | None) -> None:
        self._endpoint = endpoint
        self._timeout = check_timeout(timeout)

    @overload
    def generate(
        self,
        prompts: Prompts,
        adapter: Adapters = None,
        *,
        stream: Literal[False] = False,
        return_exceptions: Literal[False] = False,
        **options: Unpack[SamplingOptions],
    ) -> list[Output]: ...

    @overload
    def generate(
        self,
        prompts: Prompts,
        adapter: Adapters = None,
        *,
        stream: Literal[False] = False,
        return_exceptions: bool,
        **options: Unpack[SamplingOptions],
    ) -> list[Output | UserError]: ...

    @overload
    def generate(
        self,
        prompts: Prompts,
        adapter: Adapters = None,
        *,
        stream: Literal[True],
        **options: Unpack[SamplingOptions],
    ) -> Stream: ...

    def generate(
        self,
        prompts: Prompts,
        adapter: Adapters = None,
        *,
        stream: bool = False,
        return_exceptions: bool = False,
        **options: Unpack[SamplingOptions],
    ) -> Sequence[Output | UserError] | Stream:
        """Continues texts or lists of token ids. Each prompt gets `n` consecutive outputs.

        With `prompt_logprobs=True` and `max_tokens=0`, it only scores the prompts."""
        fields = _generation_fields(options, SamplingOptions)
        fields["logprobs"] = 0 if options.get("logprobs") else None
        read = responses.read_outputs
        if options.get("max_tokens") == 0:
            if not options.get("prompt_logprobs") or options.get("logprobs"):
                raise UserError("`max_tokens=0` needs `prompt_logprobs=True`, and no `logprobs`")
            fields |= PROMPT_ONLY_FIELDS
            read = _read_outputs_without_echo
        bodies = [fields | {"prompt": prompt} for prompt in as_prompts(prompts, Integral)]
        requests = build_requests("/v1/completions", bodies, adapter)
        if stream:
            return self._stream(requests, return_exceptions, options)
        return self._send(requests, read, return_exceptions, options)

    @overload
    def chat(
        self,
        messages: Conversations,
        adapter: Adapters = None,
        *,
        stream: Literal[False] = False,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> list[Output]: ...

    @overload
    def chat(
        self,
        messages: Conversations,
        adapter: Adapters = None,
        *,
        stream: Literal[False] = False,
        return_exceptions: bool,
        **options: Unpack[ChatOptions],
    ) -> list[Output | UserError]: ...

    @overload
    def chat(
        self,
        messages: Conversations,
        adapter: Adapters = None,
        *,
        stream: Literal[True],
        **options: Unpack[ChatOptions],
    ) -> Stream: ...

    def chat(
        self,
        messages: Conversations,
        adapter: Adapters = None,
        *,
        stream: bool = False,
        return_exceptions: bool = False,
        **options: Unpack[ChatOptions],
    ) -> Sequence[Output | UserError] | Stream:
        """Answers one conversation or several, as `generate` continues prompts."""
        fields = _generation_fields(options, ChatOptions)
        bodies = [fields | {"messages": chat} for chat in as_prompts(messages, Mapping)]
        requests = build_requests("/v1/chat/completions", bodies, adapter)
        if stream:
            return self._stream(requests, return_exceptions, options)
        return self._send(requests, responses.read_outputs, return_exceptions, options)

    @overload
    def embed(
        self,
        texts: Prompts,
        adapter: Adapters = None,
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[EmbeddingOptions],
    ) -> list[Embedding]: ...

    @overload
    def embed(
        self,
        texts: Prompts,
        adapter: Adapters = None,
        *,
        return_exceptions: bool,
        **options: Unpack[EmbeddingOptions],
    ) -> list[Embedding | UserError]: ...

    def embed(
        self,
        texts: Prompts,
        adapter: Adapters = None,
        *,
        return_exceptions: bool = False,
        **options: Unpack[EmbeddingOptions],
    ) -> Sequence[Embedding | UserError]:
        """Returns one embedding for each text or list of token ids."""
        fields = request_fields(options, EmbeddingOptions)
        bodies = [fields | {"input": text} for text in as_prompts(texts, Integral)]
        requests = build_requests("/v1/embeddings", bodies, adapter)
        return self._send(requests, responses.read_embeddings, return_exceptions, options)

    @overload
    def classify(
        self,
        texts: Prompts,
        adapter: Adapters = None,
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ClassifierOptions],
    ) -> list[Classification]: ...

    @overload
    def classify(
        self,
        texts: Prompts,
        adapter: Adapters = None,
        *,
        return_exceptions: bool,
        **options: Unpack[ClassifierOptions],
    ) -> list[Classification | UserError]: ...

    def classify(
        self,
        texts: Prompts,
        adapter: Adapters = None,
        *,
        return_exceptions: bool = False,
        **options: Unpack[ClassifierOptions],
    ) -> Sequence[Classification | UserError]:
        """Returns one classification for each text or list of token ids."""
        fields = request_fields(options, ClassifierOptions)
        bodies = [fields | {"input": text} for text in as_prompts(texts, Integral)]
        requests = build_requests("/classify", bodies, adapter)
        return self._send(requests, responses.read_classifications, return_exceptions, options)

    @overload
    def score(
        self,
        query: str,
        documents: str | Sequence[str],
        adapter: Adapters = None,
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ScoreOptions],
    ) -> list[float]: ...

    @overload
    def score(
        self,
        query: str,
        documents: str | Sequence[str],
        adapter: Adapters = None,
        *,
        return_exceptions: bool,
        **options: Unpack[ScoreOptions],
    ) -> list[float | UserError]: ...

    def score(
        self,
        query: str,
        documents: str | Sequence[str],
        adapter: Adapters = None,
        *,
        return_exceptions: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Sequence[float | UserError]:
        """Returns each document's relevance: a reranker's score, or the embeddings' similarity."""
        fields = request_fields(options, ScoreOptions) | {"text_1": query}
        bodies = [fields | {"text_2": text} for text in as_prompts(documents, Integral)]
        requests = build_requests("/score", bodies, adapter)
        return self._send(requests, responses.read_scores, return_exceptions, options)

    def _begin_call(self, timeout: float | None = None) -> Endpoint:
        """Returns the endpoint for a call that begins now, with the deadline of its timeout."""
        seconds = check_timeout(timeout) or self._timeout
        return replace(self._endpoint, deadline=Deadline(seconds) if seconds else None)

    def _send(
        self,
        requests: list[Request],
        read: Callable[[dict[str, Any], Adapter], Sequence[T]],
        return_exceptions: bool,
        options: Mapping[str, Any],
    ) -> list[T | UserError]:
        endpoint = self._begin_call(options.get("timeout"))
        return send_requests(endpoint, requests, read, return_exceptions)

    def _stream(
        self, requests: list[Request], return_exceptions: bool, options: Mapping[str, Any]
    ) -> Stream:
        if len(requests) != 1:
            raise ValueError(f"a stream takes one prompt, not {len(requests)}")
        if return_exceptions:
            raise ValueError("a stream raises its error, so it takes no `return_exceptions`")
        return Stream(self._begin_call(options.get("timeout")), requests[0], client=self)


def _generation_fields(options: Mapping[str, Any], options_type: type) -> dict[str, Any]:
    fields = request_fields(options, options_type) | {"return_token_ids": True}
    if fields.pop("prompt_logprobs", False):
        fields |= PROMPT_LOGPROBS_FIELDS
    return fields


def _read_outputs_without_echo(response: dict[str, Any], adapter: Adapter) -> list[Output]:
    """Reads a response that generated nothing, and whose text only repeats the prompt."""
    return [replace(output, text="") for output in responses.read_outputs(response, adapter)]
