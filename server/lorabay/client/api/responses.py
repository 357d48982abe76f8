"""Turns the server's responses and chunks into outputs."""

from collections import defaultdict
from typing import Any

from lorabay.client.api.outputs import (
    Adapter,
    Classification,
    Delta,
    Embedding,
    Output,
    Usage,
)
from lorabay.client.prompt_logprobs import read_prompt_field, read_prompt_logprobs


class OutputBuilder:
    """Builds a prompt's outputs from the chunks of a stream. A whole response is a single chunk."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._first_chunk: dict[str, Any] = {}  # the one that describes the prompt
        self._deltas_by_sequence: dict[int, list[Delta]] = defaultdict(list)
        self._usage: dict[str, Any] = {}

    @property
    def is_complete(self) -> bool:
        """Says whether the usage has arrived, which is the last that the server sends."""
        return bool(self._usage)

    def add(self, chunk: dict[str, Any]) -> list[Delta]:
        """Records a chunk, and returns its deltas."""
        self._first_chunk = self._first_chunk or chunk
        self._usage = chunk.get("usage") or {}
        deltas = [_read_delta(choice) for choice in chunk["choices"]]
        for delta in deltas:
            self._deltas_by_sequence[delta.index].append(delta)
        return deltas

    def outputs(self) -> list[Output]:
        return [self._output(index) for index in sorted(self._deltas_by_sequence)]

    def _output(self, index: int) -> Output:
        deltas = self._deltas_by_sequence[index]
        token_ids = [token_id for delta in deltas for token_id in delta.token_ids]
        logprobs = [logprob for delta in deltas for logprob in delta.logprobs or []]
        finish_reason = deltas[-1].finish_reason
        assert finish_reason is not None
        return Output(
            text="".join(delta.text for delta in deltas),
            token_ids=token_ids,
            prompt_token_ids=list(read_prompt_field(self._first_chunk, "prompt_token_ids")),
            logprobs=None if deltas[0].logprobs is None else logprobs,
            finish_reason=finish_reason,
            adapter=self._adapter,
            adapter_version=self._first_chunk.get("adapter_version"),
            reasoning="".join(delta.reasoning for delta in deltas) or None,
            tool_calls=_join_tool_calls(deltas) or None,
            prompt_logprobs=read_prompt_logprobs(self._first_chunk),
            usage=self._usage_of_sequence(index, len(token_ids)),
        )

    def _usage_of_sequence(self, index: int, num_tokens: int) -> Usage:
        is_first = index == 0
        prompt_tokens = self._usage["prompt_tokens"] if is_first else 0
        return Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=num_tokens,
            total_tokens=prompt_tokens + num_tokens,
            cached_tokens=self._usage["prompt_tokens_details"]["cached_tokens"] if is_first else 0,
        )


def read_outputs(response: dict[str, Any], adapter: Adapter) -> list[Output]:
    builder = OutputBuilder(adapter)
    builder.add(response)
    return builder.outputs()


def read_embeddings(response: dict[str, Any], adapter: Adapter) -> list[Embedding]:
    return [Embedding(response["data"][0]["embedding"], **_pooling_attributes(response, adapter))]


def read_classifications(response: dict[str, Any], adapter: Adapter) -> list[Classification]:
    result = response["data"][0]
    classification = Classification(
        label=result.get("label"),
        probs=result.get("probs"),
        tokens=result.get("tokens"),
        entities=result.get("entities"),
        **_pooling_attributes(response, adapter),
    )
    return [classification]


def read_scores(response: dict[str, Any], _: Adapter) -> list[float]:
    return [float(response["data"][0]["score"])]


def _pooling_attributes(response: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    """Returns the attributes that embeddings and classifications share."""
    usage = Usage(
        prompt_tokens=response["usage"]["prompt_tokens"],
        completion_tokens=0,
        total_tokens=response["usage"]["total_tokens"],
        cached_tokens=response["usage"]["cached_tokens"],
    )
    return {"adapter": adapter, "adapter_version": response.get("adapter_version"), "usage": usage}


def _read_delta(choice: dict[str, Any]) -> Delta:
    message = choice.get("message") or choice.get("delta") or {}
    logprobs = choice["logprobs"]
    if logprobs and message:
        logprobs = [token["logprob"] for token in logprobs["content"]]
    elif logprobs:
        logprobs = logprobs["token_logprobs"]
    return Delta(
        index=choice["index"],
        text=(message["content"] or "") if message else choice["text"],
        reasoning=message.get("reasoning", ""),
        tool_calls=message.get("tool_calls", []),
        token_ids=choice["token_ids"],
        logprobs=logprobs,
        finish_reason=choice["finish_reason"],
    )


def _join_tool_calls(deltas: list[Delta]) -> list[dict[str, Any]]:
    """Joins the parts of each tool call. A part with an `id` begins a new call."""
    parts_by_call: list[list[dict[str, Any]]] = []
    for delta in deltas:
        for part in delta.tool_calls:
            if "id" in part:
                parts_by_call.append([])
            parts_by_call[-1].append(part)
    return [
        {
            "id": parts[0]["id"],
            "type": parts[0]["type"],
            "function": {
                "name": parts[0]["function"]["name"],
                "arguments": "".join(part["function"]["arguments"] for part in parts),
            },
        }
        for parts in parts_by_call
    ]
