"""Implements `lorabay.Client`."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import date
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Unpack

from lorabay.client import evaluation, uploads, usage
from lorabay.client.api.options import (
    ChatOptions,
    ClassifierOptions,
    EmbeddingOptions,
    SamplingOptions,
    ScoreOptions,
    check_keywords,
)
from lorabay.client.api.outputs import Classification, Embedding, Output, read_outputs
from lorabay.client.batch import Server
from lorabay.client.concurrency import SECONDS_BEFORE_PROGRESS, send_all
from lorabay.client.endpoint import Endpoint
from lorabay.client.http import call, run
from lorabay.utils.errors import UserError

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedTokenizerBase

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
AdapterId = str | os.PathLike[str] | None

_BASE_MODEL = "__base_model__"
_MAX_CONCURRENT_SEQUENCES = 256


class Client:
    """Calls a server that is running. Whatever it refuses raises `lorabay.Error`.

    With the admin's key, `tenant` names a tenant to act as."""

    def __init__(self, url: str, api_key: str | None = None, tenant: str | None = None) -> None:
        self._endpoint = Endpoint(url, api_key, tenant)

    @property
    def url(self) -> str:
        return self._endpoint.url

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[SamplingOptions],
    ) -> list[Output]:
        """Continues texts or lists of token ids. Each prompt gets `n` consecutive outputs.

        `adapter` is one id, or one for each prompt. `None` is the base model."""
        check_keywords(options, SamplingOptions)
        logprobs = {"logprobs": 0 if options.get("logprobs") else None}
        bodies = [
            {**options, **logprobs, "prompt": prompt} for prompt in _as_prompts(prompts, Integral)
        ]
        return self._complete("/v1/completions", bodies, adapter)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[ChatOptions],
    ) -> list[Output]:
        """Answers one conversation or several, as `generate` continues prompts."""
        check_keywords(options, ChatOptions)
        bodies = [{**options, "messages": chat} for chat in _as_prompts(messages, Mapping)]
        return self._complete("/v1/chat/completions", bodies, adapter)

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[EmbeddingOptions],
    ) -> list[Embedding]:
        """Returns one embedding for each text or list of token ids."""
        check_keywords(options, EmbeddingOptions)
        bodies = [{**options, "input": text} for text in _as_prompts(texts, Integral)]
        return [
            Embedding(response["data"][0]["embedding"], adapter_id, response.get("adapter_version"))
            for response, adapter_id in self._request_all("/v1/embeddings", bodies, adapter)
        ]

    def classify(
        self,
        texts: Prompt | Sequence[Prompt],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[ClassifierOptions],
    ) -> list[Classification]:
        """Returns one classification for each text or list of token ids."""
        check_keywords(options, ClassifierOptions)
        bodies = [{**options, "input": text} for text in _as_prompts(texts, Integral)]
        classifications = []
        for response, adapter_id in self._request_all("/classify", bodies, adapter):
            result = response["data"][0]
            classification = Classification(
                label=result.get("label"),
                probs=result.get("probs"),
                tokens=result.get("tokens"),
                entities=result.get("entities"),
                adapter=adapter_id,
                adapter_version=response.get("adapter_version"),
            )
            classifications.append(classification)
        return classifications

    def score(
        self,
        query: str,
        documents: str | Sequence[str],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[ScoreOptions],
    ) -> list[float]:
        """Returns each document's relevance: a reranker's score, or the embeddings' similarity."""
        check_keywords(options, ScoreOptions)
        bodies = [
            {**options, "text_1": query, "text_2": text}
            for text in _as_prompts(documents, Integral)
        ]
        return [
            response["data"][0]["score"]
            for response, _ in self._request_all("/score", bodies, adapter)
        ]

    def push(
        self,
        name: str,
        adapter: "PeftModel | str | os.PathLike[str]",
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        *,
        stage: bool = False,
    ) -> int:
        """Uploads a directory, a GGUF file or a PEFT model's adapter, and returns its version.

        Pass the `tokenizer` too if the model has new tokens or its own chat template. With
        `stage`, the version takes no traffic until it is promoted."""
        if isinstance(adapter, str | os.PathLike):
            if tokenizer is not None:
                raise TypeError("a directory's tokenizer must be saved in it")
            return self._push_path(name, Path(adapter), stage)
        from lorabay.client.api.saving import save_adapter

        vocab_size = json.loads(call(self._endpoint, "/info"))["vocab_size"]
        with TemporaryDirectory() as temporary:
            directory = save_adapter(adapter, tokenizer, Path(temporary), vocab_size)
            return self._push_path(name, directory, stage)

    def versions(self, name: str) -> dict[str, Any]:
        """Returns a name's stored versions, as `GET /adapters/NAME` does."""
        return uploads.versions(self._endpoint, name)

    def pull(self, adapter: str, directory: str | os.PathLike[str]) -> int:
        """Downloads `NAME@2`, or a name's current version, and returns its number."""
        from lorabay.client import downloads

        return downloads.pull(self._endpoint, adapter, Path(directory), SECONDS_BEFORE_PROGRESS)

    def evaluate(
        self,
        adapters: AdapterId | Sequence[AdapterId],
        data: str | os.PathLike[str],
        max_tokens: int | None = None,
    ) -> dict[str, Any]:
        """Compares adapters on a JSON Lines file, as `lorabay adapters eval --json` does."""
        is_single = adapters is None or isinstance(adapters, str | os.PathLike)
        entries: Any = [adapters] if is_single else adapters
        ids = [_BASE_MODEL if entry is None else os.fspath(entry) for entry in entries]
        return evaluation.evaluate(self._endpoint, ids, Path(data), max_tokens)

    def promote(self, name: str, version: int, share: float | None = None) -> None:
        """Gives a version all traffic, or with `share` that part and the current one the rest."""
        uploads.promote(self._endpoint, name, version, share)

    def rollback(self, name: str, version: int | None = None) -> int:
        """Gives a version all traffic, and returns it.

        By default, that ends a split, or else returns to the version that was replaced."""
        return uploads.rollback(self._endpoint, name, version)

    def delete(self, name: str) -> None:
        """Removes a name with its versions, or as `NAME@2` one that takes no traffic."""
        uploads.delete(self._endpoint, name)

    def usage(
        self, start: date | str | None = None, end: date | str | None = None
    ) -> list[dict[str, Any]]:
        """Returns the rows of `GET /usage` for the days from `start` to `end`, both included."""
        return usage.fetch(self._endpoint, start, end)

    def _push_path(self, name: str, path: Path, stage: bool) -> int:
        stored = uploads.push(self._endpoint, name, path, SECONDS_BEFORE_PROGRESS, stage)
        return int(stored["version"])

    def _complete(
        self, route: str, bodies: list[dict[str, Any]], adapter: AdapterId | Sequence[AdapterId]
    ) -> list[Output]:
        responses = self._request_all(
            route, [body | {"return_token_ids": True} for body in bodies], adapter
        )
        outputs: list[Output] = []
        for response, adapter_id in responses:
            outputs.extend(read_outputs(response, adapter_id))
        return outputs

    def _request_all(
        self, route: str, bodies: list[dict[str, Any]], adapter: AdapterId | Sequence[AdapterId]
    ) -> list[tuple[dict[str, Any], str | None]]:
        """Sends each body to its adapter, and returns each response with that adapter's id."""
        is_shared = adapter is None or isinstance(adapter, str | os.PathLike)
        adapters: Any = [adapter] * len(bodies) if is_shared else adapter
        if len(adapters) != len(bodies):
            raise ValueError(f"there are {len(bodies)} prompts, but {len(adapters)} adapters")
        ids = [entry and os.fspath(entry) for entry in adapters]
        for body, adapter_id in zip(bodies, ids, strict=True):
            body["model"] = _BASE_MODEL if adapter_id is None else adapter_id
        return list(zip(run(self._post_all(route, bodies)), ids, strict=True))

    async def _post_all(self, route: str, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Posts the bodies concurrently, and returns the responses in order."""

        async def post(server: Server, index: int) -> dict[str, Any]:
            response = await server.post(route, bodies[index])
            if response.status != 200:
                prefix = f"prompt {index}: " if len(bodies) > 1 else ""
                raise UserError(prefix + response.error)
            return dict(json.loads(response.text))

        num_samples = max(bodies[0].get("n") or 1, 1) if bodies else 1
        concurrency = max(_MAX_CONCURRENT_SEQUENCES // num_samples, 1)
        return await send_all(self._endpoint, range(len(bodies)), post, concurrency, "prompt")


def _as_prompts(prompts: Any, item_type: type) -> list[Any]:
    """Turns one prompt or several into a list of prompts.

    One prompt is a text or a list of `item_type`. Lists may come as tensors or dataset columns."""
    if isinstance(prompts, Mapping):
        raise TypeError("expected a list, not a mapping; of a tokenizer's output, give `input_ids`")
    if isinstance(prompts, str):
        return [prompts]
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [items] if items and isinstance(items[0], item_type) else items
