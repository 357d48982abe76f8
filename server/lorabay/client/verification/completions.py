"""Collects a server's predictions through /v1/completions, with whatever that server supports."""

import json
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, TypeVar

from lorabay.client.api.requests import BASE_MODEL
from lorabay.client.background import run
from lorabay.client.batch import Server
from lorabay.client.batch.errors import Interruption, TransientFailure
from lorabay.client.concurrency import send_all
from lorabay.client.endpoint import Endpoint
from lorabay.client.verification.predictions import Continuation, Prediction
from lorabay.client.verification.responses import Completion, parse_completion
from lorabay.client.verification.vocabulary import BROKEN_UTF8, Vocabulary
from lorabay.utils.errors import UserError

_NUM_POSITIONS = 160  # over all prompts
_MIN_OUTPUT_TOKENS = 8
_CONCURRENCY = 8
# From the most informative to the plainest. OpenAI allows at most 5 top logprobs.
_LOGPROB_FIELDS: list[dict[str, Any]] = [
    {"logprobs": 10, "return_tokens_as_token_ids": True},
    {"logprobs": 5},
    {"logprobs": 1},
    {},
]
# llama.cpp ignores `model`. It gives the adapters that this field leaves out a scale of 0 too.
_LLAMA_CPP_BASE_FIELDS = {"lora": [{"id": 0, "scale": 0}]}

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class ServedModel:
    """Says how a request selects a model."""

    name: str
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Dialect:
    """Says which optional features the requests use."""

    fields: dict[str, Any]
    sends_token_ids: bool = True
    added_ids: list[int] = field(default_factory=list)
    """What the server puts before a prompt that is sent as text."""


class Refusal(UserError):
    """The server answered a request with an error."""


class Collector:
    def __init__(self, endpoint: Endpoint, vocabulary: Vocabulary) -> None:
        self._endpoint = endpoint
        self._vocabulary = vocabulary
        self._dialect = _Dialect({})

    def find_base_model(self, adapter: ServedModel, model_id: str) -> ServedModel | None:
        """Looks in /v1/models for the adapter's base model."""
        [response] = self._send_all([None], lambda server, _: server.get("/v1/models"))
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            return _base_model_in(json.loads(response.text)["data"], adapter.name, model_id)
        return None

    def generate(self, adapter: ServedModel, prompts: list[list[int]]) -> list[Continuation]:
        """Has the adapter continue each prompt greedily."""
        self._send_all(prompts[:1], lambda server, ids: self._choose_dialect(server, adapter, ids))
        max_tokens = max(_MIN_OUTPUT_TOKENS, math.ceil(_NUM_POSITIONS / len(prompts)))
        answers = self._send_all(
            prompts, lambda server, ids: self._complete(server, adapter, ids, max_tokens)
        )
        has_logprobs = any(completion.has_logprobs for _, completion in answers)
        continuations = []
        for prompt_ids, completion in answers:
            served: list[Prediction | None] = list(completion.predictions)
            output_ids = [prediction.token_id for prediction in completion.predictions]
            if not has_logprobs:
                # A text does not show its tokens, so `predict` asks for each of them again.
                text = completion.text.replace(BROKEN_UTF8, "")
                output_ids = self._vocabulary.encode(text)[:max_tokens]
                served = [None] * len(output_ids)
            if served:
                continuations.append(
                    Continuation(prompt_ids + output_ids, served, [None] * len(served))
                )
        if not has_logprobs:
            for continuation, row in zip(
                continuations, self.predict(adapter, continuations), strict=True
            ):
                continuation.served[:] = row
        return continuations

    def predict(
        self, model: ServedModel, continuations: Sequence[Continuation]
    ) -> list[list[Prediction | None]]:
        """Asks for one token at each position, since few servers can score a given text."""

        async def predict_row(server: Server, item: Continuation) -> list[Prediction | None]:
            contexts = map(item.context, range(len(item.served)))
            return [await self._predict_token(server, model, context) for context in contexts]

        return self._send_all(continuations, predict_row)

    async def _predict_token(
        self, server: Server, model: ServedModel, context: list[int]
    ) -> Prediction | None:
        # A base model refuses an adapter's added tokens, and llama.cpp half of a character.
        with suppress(Refusal):
            prompt_ids, completion = await self._complete(server, model, context, max_tokens=1)
            if prompt_ids != context:
                return None
            if completion.has_logprobs:
                return next(iter(completion.predictions), None)
            token_id = self._vocabulary.find(completion.text)
            return None if token_id is None else Prediction(token_id, {})
        return None

    async def _choose_dialect(self, server: Server, model: ServedModel, prompt: list[int]) -> None:
        """Finds the first dialect that the server accepts, or raises the plainest ones' errors."""
        for fields in _LOGPROB_FIELDS:
            as_text = [
                _Dialect(fields, sends_token_ids=False, added_ids=added_ids)
                for added_ids in self._vocabulary.bos_candidates()
            ]
            refusals = []
            for self._dialect in [_Dialect(fields), *as_text]:
                try:
                    await self._complete(server, model, prompt, max_tokens=1)
                    return
                except Refusal as refusal:
                    refusals.append(str(refusal))
        raise Refusal(". With a text as the prompt, ".join(dict.fromkeys(refusals[:2])))

    async def _complete(
        self, server: Server, model: ServedModel, prompt_ids: list[int], max_tokens: int
    ) -> tuple[list[int], Completion]:
        """Returns the prompt's tokens as the server read them, and its completion."""
        prompt: list[int] | str = prompt_ids
        if not self._dialect.sends_token_ids:
            added_ids = self._dialect.added_ids
            if prompt_ids[: len(added_ids)] == added_ids:
                prompt_ids = prompt_ids[len(added_ids) :]
            prompt = self._vocabulary.decode(prompt_ids)
            prompt_ids = added_ids + self._vocabulary.encode(prompt)
        body = {"model": model.name, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        try:
            response = await server.post(
                "/v1/completions", body | self._dialect.fields | model.fields
            )
        except Interruption as error:
            if isinstance(error, TransientFailure) or error.__cause__:  # an outage, not an answer
                raise
            raise Refusal(error.cause) from None
        if response.status != 200:
            raise Refusal(f"the server refused {model.name}: {response.error}")
        completion = parse_completion(response.text, self._vocabulary)
        if completion.num_prompt_tokens not in (None, len(prompt_ids)):
            raise Refusal(
                f"the server counts {completion.num_prompt_tokens} tokens in a prompt of "
                f"{len(prompt_ids)}, so it has another tokenizer or adds a template"
            )
        return prompt_ids, completion

    def _send_all(
        self, items: Sequence[Item], send: Callable[[Server, Item], Awaitable[Result]]
    ) -> list[Result]:
        return run(send_all(self._endpoint, items, send, _CONCURRENCY, unit="prompt"))


def _base_model_in(
    cards: list[dict[str, Any]], adapter_name: str, model_id: str
) -> ServedModel | None:
    for card in cards:
        if card.get("owned_by") == "llamacpp":
            return ServedModel(adapter_name, _LLAMA_CPP_BASE_FIELDS)
        if card.get("owned_by") == "lorabay":  # Under --adapter-id, the model's id gets an adapter.
            return ServedModel(BASE_MODEL)
        if card["id"] == adapter_name and card.get("parent"):
            return ServedModel(card["parent"])
    model_name = PurePosixPath(model_id).name
    roots = [card["id"] for card in cards if not card.get("parent")]
    names = [name for name in roots if PurePosixPath(name).name == model_name]
    # A server's only model is the base model, unless it is the adapter, merged into the weights.
    if len(roots) == 1 and (roots != [adapter_name] or len(cards) > 1):
        names = roots
    return ServedModel(names[0]) if names else None
